"""From the moment that the ranks take a folder to the one when its dataset is whole."""

import contextlib
import os
from typing import Any, Self

from shardscope import checks
from shardscope.errors import ConfigurationError
from shardscope.pipeline.nodes.tree import Tree
from shardscope.pipeline.spec.definition import Pipeline
from shardscope.plan import stable
from shardscope.plan.damage import differences
from shardscope.pytorch.writing.code import code_hash
from shardscope.pytorch.writing.team import Team
from shardscope.sources.finding import listing
from shardscope.sources.joins.parallel import JoinedSource
from shardscope.sources.source import Source
from shardscope.storage import urls
from shardscope.stream.client import Client
from shardscope.stream.settings import Options
from shardscope.writing.encoders import ENCODERS, Encoder, TokensEncoder
from shardscope.writing.folder import Folder
from shardscope.writing.leading import Leader, WriteResult
from shardscope.writing.plans import Plan
from shardscope_telemetry.redact import public_url


class Session:
    """Every rank makes the same calls."""

    is_resumed = False  # whether `begin` has kept the shards of an interrupted write

    def __init__(self, client: Client, url: str, rank: int, ranks: int, process_group: Any) -> None:
        self._client, self._url, self._held = client, url, contextlib.ExitStack()
        self._held.callback(client.close_idle)
        self.team = self._held.enter_context(Team(rank, ranks, process_group))

    def begin(self, plan: Plan, overwrite: bool, resume: bool | None) -> Folder | WriteResult:
        """A result if it is written already. Where functions could have changed, only under `resume`."""

        def decide(words: list[Any]) -> Any:
            for rank, own in enumerate(words):
                if changes := differences(words[0], own):
                    raise ConfigurationError(
                        f"The ranks would write different things. From rank 0 to rank {rank}, {changes}."
                    )
            self._leader = self._held.enter_context(contextlib.closing(Leader(self._client, self._url)))
            is_sure = resume or (resume is None and plan.code is None)
            if is_sure and not overwrite and (result := self._leader.finished(plan)):
                return {"result": vars(result)}
            folder = self._leader.begin(plan, overwrite, resume)
            return {
                "plan": vars(folder.plan),
                "claim": urls.base_name(folder.claim),
                "replaces": folder.replaces,
                "is_resumed": folder.plan.id != plan.id,
            }

        answer = self.team.meet(decide, plan.settings | {"the folder": public_url(self._url)})
        if "result" in answer:
            return WriteResult(**answer["result"])
        claim, self.is_resumed = urls.join(self._url, answer["claim"]), answer["is_resumed"]
        return Folder(self._client, self._url, Plan(**answer["plan"]), claim, answer["replaces"])

    def finish(self, folder: Folder, format: str, preshuffled: bool) -> WriteResult:
        def decide(_: object) -> Any:
            with contextlib.closing(self._leader):  # so that any rank may go on to write it anew
                return vars(self._leader.finish(folder, format, preshuffled))

        return WriteResult(**self.team.meet(decide))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *outcome: Any) -> None:
        self._held.__exit__(*outcome)


def client_for(pipeline: Pipeline, url: str, options: Options) -> Client:
    """One bucket's name must not mean one store for reading and another for writing."""
    for source in (part for each in pipeline.inputs for part in _parts(each.source)):
        if urls.origin(url) and urls.origin(url) == urls.origin(source.files[0].url):
            return Client(source.client.options | options, pipeline.name, source.client.schemes)
    return Client(options, pipeline.name)


def encoder_for(format: str, dtype: Any) -> Encoder:
    checks.one_of("format", format, ENCODERS)
    if dtype is None:
        return ENCODERS[format]()
    if format != TokensEncoder.name:
        raise ConfigurationError(f"dtype= is that of tokens, and does not apply to {format}. Leave it out.")
    return TokensEncoder(dtype)


def plan_of(tree: Tree, epoch: int, encoder: Encoder, **more: Any) -> Plan:
    pipeline = tree.pipeline
    described = tree.description
    settings = described["identity"] | {
        "the digest of the data": stable.digest(*map(described.get, ("sources", "cuttings", "pieces")))[:16],
        "the stages that hold samples": described["holders"],
        "the exclusions": [each.bans.digest for each in pipeline.inputs if each.bans],
        "epoch": epoch,
        "format": encoder.name,
        "dtype": encoder.dtype.name if isinstance(encoder, TokensEncoder) else None,
    }
    return Plan(settings | more, code_hash(pipeline))


def refuse_unless_writable(pipeline: Pipeline, url: str) -> None:
    if pipeline.endless or pipeline.batches_per_epoch:
        raise ConfigurationError(
            f"{pipeline.name!r} has no end, so it cannot be written. Leave out repeat(), batches_per_epoch= "
            'and until="forever".'
        )
    shard = _plain(urls.join(url, "shard-000000-000000"))
    for source in (part for each in pipeline.inputs for part in _parts(each.source)):
        files = [file.url for file in source.files]
        linked = map(os.path.realpath, filter(os.path.islink, files))
        folders = map(_plain, set(map(urls.parent, [*files, *linked])))
        if _plain(url) in folders or any(_reaches(source, each, shard) for each in source.locations):
            raise ConfigurationError(
                f"{url} lies where {source.name!r} is read from, so what is written there would turn into "
                "its samples. Write to a folder beside it."
            )


def _parts(source: Source) -> list[Source]:
    return list(source.parts.values()) if isinstance(source, JoinedSource) else [source]


def _plain(url: str) -> str:
    return os.path.realpath(url) if urls.abilities(url).is_local else public_url(url)


def _reaches(source: Source, location: str, shard: str) -> bool:
    """Whether reading that location again would find such a shard."""
    location = _plain(location)
    if pattern := urls.glob(location):
        root = urls.parent(pattern[0])
        is_inside = any(pattern[1].fullmatch(shard + each) for each in (".tar", ".parquet", ".bin"))
    else:
        is_inside = shard.startswith(root := urls.join(location, ""))
    return is_inside and (source.format.is_loose or not listing.is_hidden(root, shard))
