"""Finds a source, and makes the dataset that reads it."""

import functools
from collections.abc import Callable, Iterable, Mapping, Set
from typing import Any, NamedTuple, cast

from shardscope import checks
from shardscope.cache.cache import CacheAccess
from shardscope.errors import ConfigurationError, NotFoundError
from shardscope.pipeline.dataset import Dataset, Splitting
from shardscope.pipeline.spec.definition import Branches, Hashes, Input, Pipeline
from shardscope.pipeline.spec.revisions import Pins
from shardscope.plan import stable
from shardscope.plan.lease import Lease, selection_of
from shardscope.plan.view import View
from shardscope.sources.finding import listing
from shardscope.sources.finding.discovery import ManifestChoice
from shardscope.sources.source import DatasetOptions, Source, split_options
from shardscope.storage import hub_names, urls
from shardscope.stream.client import Client
from shardscope_telemetry.emit import events, trainer
from shardscope_telemetry.redact import printable, public_url


class Finding(NamedTuple):
    """The arguments of `StreamingDataset` that say where the data is."""

    source: listing.Locations
    manifest: ManifestChoice
    cache_dir: urls.Location | None
    cache_bytes: int | str | None
    name: str | None
    options: DatasetOptions


class Reading(NamedTuple):
    """Those that say how it is read."""

    shuffle: bool
    seed: int
    shuffle_bytes: int | str
    transform: Callable[[Any], Any] | None
    on_error: str
    lease: Lease | None
    preshuffled: bool | None


def open_dataset(
    finding: Finding,
    reading: Reading,
    hashes: Hashes,
    splitting: Splitting,
    pipeline_settings: Mapping[str, Any],
) -> Dataset:
    checks.one_of("shuffle", reading.shuffle, (True, False))
    checks.one_of("preshuffled", reading.preshuffled, (True, False, None))
    checks.one_of("on_error", reading.on_error, ("raise", "skip"))
    seed, lease = checks.whole_number("seed", reading.seed), reading.lease
    window_bytes = checks.byte_size("shuffle_bytes", reading.shuffle_bytes)
    if reading.transform is not None and not callable(reading.transform):
        raise ConfigurationError(f"transform must be a function of one sample, not {reading.transform!r}.")
    if lease is not None:
        if not isinstance(lease, Lease):
            raise ConfigurationError(f"lease must be a shardscope.leases.Lease, not {type(lease).__name__}.")
        chosen = (
            splitting.rank,
            splitting.world_size,
            pipeline_settings["batches_per_epoch"],
            pipeline_settings["partitions"],
            seed or None,
        )
        if any(each is not None for each in chosen) or splitting.uneven not in (None, "keep"):
            raise ConfigurationError(
                "A lease is read whole by one peer, in its own order. Leave out seed=, rank=, "
                "world_size=, uneven=, batches_per_epoch= and partitions=."
            )
        splitting, seed = (
            Splitting(splitting.batch_size, splitting.uneven, 0, 1),
            stable.number(lease.id) >> 32,
        )

    window = window_bytes if reading.shuffle else None
    finding = _on_filesystem(finding)
    finding = finding._replace(source=listing.expand(finding.source))
    input = _opened(finding, reading._replace(seed=seed), window, hashes, {})
    pipeline = Pipeline(input.source.name, input, is_named_by_folder=not finding.name, **pipeline_settings)
    return Dataset(pipeline, splitting)


def _opened(
    finding: Finding,
    reading: Reading,
    window: int | None,
    hashes: Hashes,
    commits: Mapping[str, str],  # for branches on the hub; any other is taken as it is now
) -> Input:
    lease = reading.lease
    source, commits = _found(finding, lease, commits)
    view = View(source.manifest, *hashes) if source.manifest else None
    selection = selection_of(lease, source.indexed, view.id) if lease and view else None
    branches = (
        Branches(commits, functools.partial(_opened, finding, reading, window, hashes)) if commits else None
    )
    return Input(
        source,
        reading.transform,
        reading.on_error == "skip",
        reading.seed,
        window,
        hashes,
        source.preshuffled if reading.preshuffled is None else reading.preshuffled,
        view,
        lease,
        selection,
        branches,
        with_column=functools.partial(_with_column, finding, commits),
    )


def _with_column(finding: Finding, commits: Mapping[str, str], name: str) -> Source:
    return _found(finding._replace(options={**finding.options, "columns": [name]}), None, commits)[0]


def _on_filesystem(finding: Finding) -> Finding:
    """With `filesystem=`, paths are on that filesystem."""
    source, manifest = finding.source, finding.manifest
    if (filesystem := finding.options.get("filesystem")) is None:
        return finding
    locate = functools.partial(urls.normalize, filesystem=filesystem)
    if isinstance(source, str) or not isinstance(source, Iterable):
        source = locate(source)
    else:
        source = set(map(locate, source)) if isinstance(source, Set) else list(map(locate, source))
    return finding._replace(
        source=source, manifest=manifest if isinstance(manifest, bool | None) else locate(manifest)
    )


def _found(
    finding: Finding, lease: Lease | None, commits: Mapping[str, str]
) -> tuple[Source, Mapping[str, str]]:
    if finding.cache_bytes is not None and finding.cache_dir is None:
        raise ConfigurationError("cache_bytes= limits a cache. Pass cache_dir= too.")
    locations = cast(list[str], finding.source)  # expanded by now
    name = printable(_default_name(locations) if finding.name is None else str(finding.name))
    events.announce(name)
    reading, access = split_options(finding.options)
    urls.check_endpoint(access, [*locations, finding.manifest])
    client = Client(access, name, urls.schemes_of([*locations, finding.manifest]))
    cache = None if finding.cache_dir is None else CacheAccess(finding.cache_dir, finding.cache_bytes)
    pins, manifest = Pins(client, cache, commits), finding.manifest
    trainer.count_build(name, hash(tuple(locations)))
    with trainer.preparing(name, "open"):
        if access.get("filesystem") is None:
            locations = list(map(pins.pinned, locations))
            manifest = pins.pinned(manifest) if isinstance(manifest, str) else manifest
        source = Source(client, locations, manifest, reading, cache, lease.manifest if lease else None)
    if lease and source.manifest is None:
        raise NotFoundError(f"A lease needs the manifest that it was planned from, and {name!r} has none.")
    if source.manifest is not None and not source.manifest.samples:
        raise NotFoundError(f"{public_url(locations[0])} holds no samples.")
    return source, pins.commits


def _default_name(locations: list[str]) -> str:
    first = locations[0]
    if pattern := urls.glob(first):
        first = urls.parent(pattern[0])
    elif listing.has_shard_suffix(first) or len(locations) > 1:
        first = urls.parent(first)
    if urls.abilities(first).has_commits:  # an endless mix must know it with or without @COMMIT
        first = hub_names.parse(first)._replace(revision=None).url
    return urls.base_name(first) or "data"
