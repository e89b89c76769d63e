"""What a dataset is made of."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardscope.errors import ConfigurationError
from shardscope.formats.columnar.base import ColumnarFormat
from shardscope.pipeline.spec.bans import Bans
from shardscope.pipeline.stages.base import Stage
from shardscope.pipeline.stages.subset import Subset
from shardscope.plan import stable
from shardscope.plan.lease import Lease
from shardscope.plan.manifest import view_id
from shardscope.plan.sampling import Sampling
from shardscope.plan.stable import Indices
from shardscope.plan.view import View
from shardscope.sources.joins.parallel import JoinedSource
from shardscope.sources.source import Source
from shardscope_telemetry.redact import public_url

BLOCK_BYTES = 64 << 20
SHUFFLE_BYTES = "128MiB"

Hashes = tuple[str | None, str | None]  # of the preprocessing and the tokenizer


@dataclass
class Branches:
    """The branches and tags on the hub that a source names: see `revisions`."""

    commits: Mapping[str, str]
    reopen: Callable[[Mapping[str, str]], "Input"]  # finds the source again, at other commits
    is_settled: bool = False  # the other ranks are known to have the same


@dataclass(frozen=True, eq=False)
class Input:
    """A source, and all that the user said about reading it."""

    source: Source
    transform: Callable[[Any], Any] | None
    skip: bool
    seed: int
    window_bytes: int | None  # None reads it in order
    hashes: Hashes = (None, None)
    is_preshuffled: bool = False
    view: View | None = None  # if it has a manifest
    lease: Lease | None = None
    selection: Mapping[int, range | Indices] | None = None  # by microshard: a lease's samples, or a split's
    branches: Branches | None = None
    splits: tuple[tuple[int, float, float], ...] = ()  # the seed and span of each split by microshard
    joined: "Mapping[str, Input] | None" = None  # of a join: its parts
    chosen: Indices | None = None  # by `select`: positions in stored order
    bans: Bans | None = None  # by `exclude`
    with_column: Callable[[str], Source] | None = None  # finds the source again, to read just that column

    @functools.cached_property
    def positions(self) -> Indices | None:
        """Where in stored order its samples are, whatever is excluded. None if it has them all."""
        if self.selection is None:
            return self.chosen
        starts = self.source.indexed.starts
        own = np.concatenate([starts[number] + np.asarray(each) for number, each in self.selection.items()])
        return own if self.chosen is None else self.chosen[np.isin(self.chosen, own)]

    @property
    def size(self) -> int:
        """Of an input with counts: how many those are."""
        return self.source.indexed.samples if self.positions is None else len(self.positions)

    def narrowed(self, column: str) -> Source:
        """A source that fetches just this column, if the format allows and the files are still the same."""
        if not (self.with_column and isinstance(self.source.format, ColumnarFormat)):
            return self.source
        narrow = self.with_column(column)
        return narrow if narrow.files == self.source.files else self.source

    @property
    def view_id(self) -> str:
        source, hashes = self.source, {key: part.hashes for key, part in (self.joined or {}).items()}
        if hashes and isinstance(source, JoinedSource):
            views = [view_id(source.parts[key].content_id, *hashes[key]) for key in source.largest_first]
            return stable.digest("join", views)[:32]
        return view_id(source.content_id, *self.hashes)

    @functools.cached_property
    def urls(self) -> frozenset[str]:
        return frozenset(public_url(file.url) for file in self.source.files)


@dataclass(frozen=True, eq=False)
class Pipeline:
    """An input or a mix of pipelines, and then stages."""

    name: str
    input: Input | None = None
    parts: tuple["Pipeline", ...] = ()
    weights: tuple[float, ...] = (1.0,)
    seed: int = 0  # of the mix
    until: str = "first"
    stages: tuple[Stage, ...] = ()
    batches_per_epoch: int | None = None
    block_bytes: int = BLOCK_BYTES
    partitions: int | None = None
    sampling: Sampling | None = None  # only of the pipeline that a loader runs
    is_named_by_folder: bool = False

    @functools.cached_property
    def inputs(self) -> tuple[Input, ...]:
        return (self.input,) if self.input else tuple(each for part in self.parts for each in part.inputs)

    @functools.cached_property
    def endless(self) -> bool:
        return self.until == "forever" or (bool(self.parts) and all(part.endless for part in self.parts))

    @functools.cached_property
    def keeps_count(self) -> bool:
        """Whether each sample that is read gives one output."""
        return all(stage.keeps_count for each in self.walk() for stage in each.stages)

    @functools.cached_property
    def has_bans(self) -> bool:
        return any(each.bans for each in self.inputs)

    @property
    def is_shuffled(self) -> bool:
        return any(each.window_bytes for each in self.inputs)

    @property
    def keyed_parts(self) -> dict[str, "Pipeline"]:
        """The sources of an endless mix may come and go, so they go by name, and others by number."""
        if self.until == "forever":
            return {part.name: part for part in self.parts}
        return {str(number): part for number, part in enumerate(self.parts)}

    @property
    def is_repeat(self) -> bool:
        """`repeat()` makes an endless mix of one, under that one's name."""
        return self.until == "forever" and [part.name for part in self.parts] == [self.name]

    @property
    def is_part_of_a_split(self) -> bool:
        return bool(self.input and self.input.splits) or any(isinstance(each, Subset) for each in self.stages)

    @property
    def gives_batches(self) -> bool:
        """Whether each output is a whole batch."""
        if self.sampling:
            return self.sampling.gives_batches
        return any(stage.gives_batches for each in self.walk() for stage in each.stages)

    def expect_no_lease(self) -> None:
        if any(each.lease for each in self.inputs):
            raise ConfigurationError(f"{self.name!r} has a lease, which is read whole, once and by itself.")

    def summary(self) -> str:
        """One line on what is read, and the stages that follow."""
        if self.input:
            read = self.input.source.summary() + ", some of its microshards" * bool(self.input.splits)
            read += f", {self.input.size:,} selected" if self.input.chosen is not None else ""
            read += ", some excluded" * self.has_bans
        elif len(self.parts) == 1:
            read = self.parts[0].summary() + ", repeated" * self.endless
        else:
            read = f"{'an endless' if self.endless else 'a'} mix of {len(self.parts)} datasets"
        return " > ".join([read, *(stage.name for stage in self.stages)])

    def walk(self) -> Iterator["Pipeline"]:
        yield self
        for part in self.parts:
            yield from part.walk()

    def sources(self, path: str = "") -> Iterator[tuple[str, Input]]:
        """Each input, by its path through the mixes."""
        if self.input:
            yield path, self.input
        for key, part in self.keyed_parts.items():
            yield from part.sources(f"{path}/{key}")

    def with_inputs(self, replace: Callable[[str, "Pipeline"], Input], path: str = "") -> "Pipeline":
        """The same over other inputs, or itself if `replace` changes none."""
        if self.input:
            input = replace(path, self)
            return self if input is self.input else dataclasses.replace(self, input=input)
        parts = tuple(part.with_inputs(replace, f"{path}/{key}") for key, part in self.keyed_parts.items())
        return self if parts == self.parts else dataclasses.replace(self, parts=parts)
