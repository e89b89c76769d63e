"""What a dataset is made of, and everything about its order that follows from that alone."""

import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from shardscope.formats.base import ScannedFormat
from shardscope.pipeline.scan_feed import probe_record_bytes
from shardscope.pipeline.stages.base import Stage
from shardscope.pipeline.stages.subset import Subset
from shardscope.plan import stable
from shardscope.plan.blend import epoch_counts
from shardscope.plan.deal import Layout
from shardscope.plan.epoch import EpochPlan
from shardscope.plan.lease import Lease
from shardscope.plan.sequence import RECORD_OVERHEAD, Ordering
from shardscope.plan.stable import Indices
from shardscope.plan.view import View
from shardscope.sources.source import Source
from shardscope_telemetry.redact import public_url

BLOCK_BYTES = 64 << 20


@dataclass
class Branches:
    """The branches and tags on the hub that a source names: see `revisions`."""

    commits: Mapping[str, str]
    reopen: Callable[[Mapping[str, str]], "Pipeline"]  # finds the source again, at other commits
    is_settled: bool = False  # the other ranks are known to have the same


@dataclass(frozen=True)
class Input:
    """A source, and all that the user said about reading it."""

    source: Source
    transform: Callable[[Any], Any] | None
    skip: bool
    seed: int
    window_bytes: int | None  # None reads it in order
    view: View | None = None  # if it has a manifest
    lease: Lease | None = None
    selection: Mapping[int, range | Indices] | None = None  # by microshard: a lease's samples, or a split's
    branches: Branches | None = None
    splits: tuple[tuple[int, float, float], ...] = ()  # the seed and span of each split by microshard

    @functools.cached_property
    def sample_bytes(self) -> int:
        """About the mean size of a record. Blocks are cut by it, so it is part of a state's format."""
        manifest = self.source.manifest
        if manifest is None:
            return probe_record_bytes(self.source) + RECORD_OVERHEAD
        stored = manifest.table["length"].clip(manifest.table["plain"])
        return int(stored.sum()) // max(manifest.samples, 1) + RECORD_OVERHEAD

    @functools.cached_property
    def stored_bytes(self) -> int:
        return sum(file.size or 0 for file in self.source.files)

    @functools.cached_property
    def urls(self) -> frozenset[str]:
        return frozenset(public_url(file.url) for file in self.source.files)


class Share(NamedTuple):
    """One partition's part of one epoch."""

    epoch: int
    layout: Layout
    rank: int
    worker: int  # the partition's number in its rank
    history: tuple[tuple[Layout, int | tuple[int, ...]], ...] = ()  # as `EpochPlan` takes it
    sharers: int = 1  # the datasets of a finite mix, which share the memory of one shuffle window
    known_as: tuple[str, ...] = ()  # its name in each endless mix that it is a source of


@dataclass(frozen=True, eq=False)
class Pipeline:
    """An input or a mix of pipelines, and then stages."""

    name: str
    view_id: str
    input: Input | None = None
    parts: tuple["Pipeline", ...] = ()
    weights: tuple[float, ...] = (1.0,)
    seed: int = 0  # of the mix
    until: str = "first"
    stages: tuple[Stage, ...] = ()
    batches_per_epoch: int | None = None
    block_bytes: int = BLOCK_BYTES
    partitions: int | None = None

    @functools.cached_property
    def inputs(self) -> tuple[Input, ...]:
        return (self.input,) if self.input else tuple(each for part in self.parts for each in part.inputs)

    @functools.cached_property
    def indexed(self) -> bool:
        return all(each.source.manifest is not None for each in self.inputs)

    @functools.cached_property
    def endless(self) -> bool:
        return self.until == "forever" or (bool(self.parts) and all(part.endless for part in self.parts))

    @functools.cached_property
    def keeps_count(self) -> bool:
        """Whether each sample that is read gives one output."""
        return all(stage.keeps_count for each in self.walk() for stage in each.stages)

    @functools.cached_property
    def flat(self) -> bool:
        """Whether all before its own stages is one sequence of records: one input, or a blend of inputs."""
        plain = all(part.input and part.keeps_count for part in self.parts)
        alike = self.indexed or all(isinstance(each.source.format, ScannedFormat) for each in self.inputs)
        return plain and alike and self.until != "forever"

    @functools.cached_property
    def in_blocks(self) -> bool:
        """Whether a cursor is a block and the outputs delivered of it. If not, states are of version 1."""
        simple = self.flat and self.keeps_count
        return not simple or (self.partitions is not None and not self.shares_state)

    @functools.cached_property
    def shares_state(self) -> bool:
        """Whether a count of batches says where every rank stands."""
        quota_over_partitions = self.partitions is not None and self.batches_per_epoch is not None
        return self.flat and self.keeps_count and self.indexed and not quota_over_partitions

    @property
    def is_repeat(self) -> bool:
        """`repeat()` makes an endless mix of one, under that one's name."""
        return self.until == "forever" and [part.name for part in self.parts] == [self.name]

    @property
    def has_stages(self) -> bool:
        return any(each.stages for each in self.walk())

    @property
    def calls_user_code(self) -> bool:
        return self.has_stages or any(each.transform for each in self.inputs)

    @property
    def wanted_at_once(self) -> int:
        return max((stage.wanted_at_once for each in self.walk() for stage in each.stages), default=1)

    @property
    def is_part_of_a_split(self) -> bool:
        return bool(self.input and self.input.splits) or any(isinstance(each, Subset) for each in self.stages)

    @property
    def gives_batches(self) -> bool:
        """Whether each output is a whole batch."""
        return any(stage.gives_batches for each in self.walk() for stage in each.stages)

    @functools.cached_property
    def input_bytes(self) -> int:
        """About the stored bytes behind each item that goes into this pipeline's own stages."""
        if self.input:
            return self.input.sample_bytes
        # Only a few, since for a source without a manifest this takes a request.
        heaviest = sorted(
            zip(self.weights, self.parts, strict=True), key=lambda each: (-each[0], each[1].name)
        )
        sizes = [(weight, part.output_bytes) for weight, part in heaviest[:8] if weight]
        mean = sum(weight * size for weight, size in sizes) / sum(weight for weight, _ in sizes)
        return round(float(f"{mean:.6g}"))  # without float noise, so that 70:30 and 0.7:0.3 cut alike

    @property
    def output_bytes(self) -> int:
        fixed = [stage.output_bytes for stage in self.stages if stage.output_bytes]
        return fixed[-1] if fixed else self.input_bytes

    def summary(self) -> str:
        """One line on what is read, and the stages that follow."""
        if self.input:
            read = self.input.source.summary() + ", some of its microshards" * bool(self.input.splits)
        elif len(self.parts) == 1:
            read = self.parts[0].summary() + ", repeated" * self.endless
        else:
            read = f"{'an endless' if self.endless else 'a'} mix of {len(self.parts)} datasets"
        return " > ".join([read, *(stage.name for stage in self.stages)])

    def walk(self) -> Iterator["Pipeline"]:
        yield self
        for part in self.parts:
            yield from part.walk()

    def identity(self) -> dict[str, Any]:
        """What a state must share with the dataset that it is loaded into. It never holds a function."""

        def each(field: str) -> Any:
            values = [getattr(input, field) for input in self.inputs]
            return values if len(values) > 1 else values[0]

        identity: dict[str, Any] = {"batches_per_epoch": self.batches_per_epoch}
        if self.flat:
            shuffle = any(input.window_bytes for input in self.inputs)
            identity |= {"manifest": self.indexed, "view": self.view_id, "seed": each("seed")}
            identity |= {"shuffle": shuffle, "shuffle_bytes": each("window_bytes")}
        elif self.until != "forever":  # the sources of an endless mix may change, and are matched by name
            identity["sources"] = [part.digest for part in self.parts]
        if len(self.inputs) > 1 or self.seed or not self.flat:
            identity |= {"mix seed": self.seed, "until": self.until}
            identity |= {} if self.until == "forever" else {"weights": list(self.weights)}
        if self.input and self.input.lease:
            identity["lease"] = self.input.lease.id
        if self.flat and any(input.splits for input in self.inputs):
            identity["splits"] = [[list(split) for split in input.splits] for input in self.inputs]
        if recorded := self.stages[self.first_recorded_stage :]:
            identity |= {"stages": [stage.settings() for stage in recorded], "block_bytes": self.block_bytes}
        return identity | ({"partitions": self.partitions} if self.partitions else {})

    @functools.cached_property
    def digest(self) -> str:
        """The identity of a mix's source."""
        inner = {part.name: part.digest for part in self.parts}, self.weights
        own = {name: value for name, value in self.identity().items() if name != "batches_per_epoch"}
        return stable.digest(own, inner if self.until == "forever" else None)[:12]

    @property
    def first_recorded_stage(self) -> int:
        """Stages before the first that changes the count move no sample, so they may come and go."""
        return next((at for at, stage in enumerate(self.stages) if not stage.keeps_count), len(self.stages))

    # The methods below apply only to a flat pipeline.

    def seed_of(self, input: int) -> tuple[object, ...]:
        return (self.inputs[input].seed, self.seed, input)

    def window_bytes(self, input: int, sharers: int = 1) -> int | None:
        whole = self.inputs[input].window_bytes
        return whole and max(whole // (len(self.inputs) * sharers), 1)

    def plan(self, share: Share) -> EpochPlan:
        orderings = [
            Ordering(
                each.source.indexed,
                self.seed_of(at),
                self.window_bytes(at, share.sharers),
                each.selection,
                each.source.format.is_loose,
            )
            for at, each in enumerate(self.inputs)
        ]
        counts = epoch_counts([each.samples for each in orderings], self.weights, self.until)
        first = share.history[0][0] if share.history else share.layout
        quota = None if self.in_blocks else self.batches_per_epoch
        samples = quota and quota * first.batch_size * first.ranks
        return EpochPlan(orderings, counts, share.epoch, share.history, share.layout, samples)

    def shards_of_rank(self, input: int, share: Share) -> list[int]:
        """Without a manifest, whole shards are dealt."""
        count, rank, ranks = len(self.inputs[input].source.files), share.rank, share.layout.ranks
        if self.inputs[input].window_bytes is None:
            return list(range(rank, count, ranks))
        order = stable.permutation(count, *self.seed_of(input), share.epoch)
        return list(order[rank::ranks].tolist())
