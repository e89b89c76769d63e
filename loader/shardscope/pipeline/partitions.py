"""A partition: one independent, ordered stream of batches, before they are collated.

kind        for a pipeline                      its cursor
_Indexed    with manifests, that keeps counts   a position in the plan, which a count of batches gives
_Scanned    the same without manifests          each input's place in its shards
_InBlocks   with any other stages or mix        the open block, and the outputs delivered of it
"""

import contextlib
from typing import Any, NamedTuple, Protocol

from shardscope.errors import CorruptDataError
from shardscope.pipeline import layouts, seeding
from shardscope.pipeline.blocks import Blocks, Cut, Stream
from shardscope.pipeline.calls import Skipped
from shardscope.pipeline.context import Context
from shardscope.pipeline.cursors import BlockCursor, PartitionCursor, partition_cursor
from shardscope.pipeline.definition import Pipeline, Share
from shardscope.pipeline.items import Item
from shardscope.pipeline.readers import IndexedReader, Reader, ScanReader, plan_of, scan_orders
from shardscope.pipeline.samples import SampleMaker
from shardscope.pipeline.streams import Laps, Samples, scope_of
from shardscope.plan.epoch import Segment
from shardscope.plan.sizing import apportion
from shardscope.plan.state import OpenBlock, PassState
from shardscope.plan.state_format import in_range
from shardscope_telemetry import catalogue
from shardscope_telemetry.emit import events

_ENDLESS = 1 << 60
_BATCH_DRAWS = 1  # flips a bit of the scope, so that a batch and a run at one position draw differently


class Taken(NamedTuple):
    items: list[Item]
    skipped: int = 0  # positions whose own sample was skipped
    repeats: int = 0  # items that only keep the steps equal, if the trainer is to count them


class Partition(Protocol):
    """Does no I/O before the first `take`. Built again from its `cursor`, it goes on where it stood."""

    @property
    def cursor(self) -> Any: ...

    @property
    def share_read(self) -> float: ...

    def take(self, count: int) -> Taken | None:
        """None after the end. If the context seeds, the draws that follow depend only on the cursor."""

    def close(self) -> None: ...


def open_partition(
    pipeline: Pipeline, state: PassState, rank: int, partition: int, cursor: Any, context: Context
) -> Partition:
    """Without a cursor, it starts where the state's counts say."""
    share = layouts.share_of(pipeline, state, rank, partition)
    if pipeline.in_blocks:
        endless = state.layout.uneven == "pad" and layouts.needs_agreement(pipeline, state.layout)
        carried = state.carried_by(rank, partition)
        return _InBlocks(
            pipeline, share, cursor, context, endless or bool(pipeline.batches_per_epoch), carried
        )
    if not pipeline.indexed:
        return _Scanned(pipeline, share, cursor, context)
    if cursor is None:
        cursor = layouts.batches_of_partition(pipeline, state, rank, partition) * state.layout.batch_size
    return _Indexed(pipeline, share, cursor, context)


class _CountKeeping:
    """What the partitions of a pipeline without blocks have in common."""

    share_read = 0.0

    def __init__(self, pipeline: Pipeline, share: Share, context: Context) -> None:
        self._pipeline, self._context = pipeline, context
        self._maker = SampleMaker(pipeline, context)
        self._scope = scope_of(pipeline, share) if context.seeding else None
        self._at_once = pipeline.wanted_at_once
        self._streams = contextlib.ExitStack()

    def close(self) -> None:
        self._streams.close()

    def _samples(self, reader: Reader, to_pass: int = 0) -> Stream:
        """A stage that wants more than a batch at once gets fixed runs, which a resume replays."""
        stream: Stream = Samples(reader, self._maker, None)
        if self._at_once > 1 or to_pass:
            runs, cut = Samples(reader, self._maker, self._scope), Cut(self._at_once, self._at_once)
            stream = Blocks(runs, BlockCursor(None, to_pass), lambda: cut, lambda chunks, *_: chunks, True)
        self._streams.callback(stream.close)
        return stream

    def _seed(self, place: int) -> None:
        if self._scope is not None:
            seeding.seed(self._scope ^ _BATCH_DRAWS, place)

    def _good(self, items: list[Item]) -> list[Item]:
        return [item for item in items if item[0].__class__ is not Skipped] if self._maker.may_skip else items


class _Indexed(_CountKeeping):
    """Its own positions of the plan and then padding, with gaps filled. Its cursor counts the positions."""

    def __init__(self, pipeline: Pipeline, share: Share, cursor: int, context: Context) -> None:
        super().__init__(pipeline, share, context)
        self._plan = plan = plan_of(pipeline, share, context)
        own, padding = plan.segments(share.rank, share.worker)
        self._own_size, self._size = own.size, own.size + padding.size
        self.cursor = min(in_range(cursor), self._size)
        self._own = self._opened(own, min(self.cursor, own.size), count_laps=True)
        self._padding = self._opened(padding, max(self.cursor - own.size, 0))
        self._spares = self._opened(plan.extra(own.start, _ENDLESS, shuffled=False), 0)
        self._keeps_steps = share.layout.uneven != "keep" or pipeline.batches_per_epoch is not None
        self._reports_dropped = (share.rank, share.worker) == (0, 0)

    def take(self, count: int) -> Taken | None:
        count = min(count, self._size - self.cursor)
        if count <= 0:
            self._maker.fail_if_nearly_all_bad()
            return None
        self._seed(self.cursor)
        own = min(count, max(self._own_size - self.cursor, 0))
        items = self._good(self._own.take(own)) if own else []
        if own < count:
            items += self._good(self._padding.take(count - own))
            self._repeated(count - own, "uneven")
        gaps = count - len(items)
        if gaps:
            self._fill(items, gaps)
        if self._at_once > 1:  # again for collate_fn, since only some batches begin a run, which draws too
            self._seed(self.cursor)
        self.cursor += count
        if self.cursor == self._size and self._reports_dropped:
            dropped = self._plan.deal.dropped
            events.add(catalogue.SAMPLES_SKIPPED, dropped, dataset=self._pipeline.name, reason="uneven")
        return Taken(items, gaps)

    def _fill(self, items: list[Item], gaps: int) -> None:
        """Puts other samples in place of the skipped ones, as far as equal steps need that."""
        least = 0
        if self._keeps_steps:
            least = len(items) + gaps
            self._repeated(gaps, "replacement")
            if items:  # repeating from the same batch costs no fetch
                items += [items[at % len(items)] for at in range(gaps)]
                events.add(catalogue.SAMPLES, gaps, dataset=self._pipeline.name)
        elif not items and self._plan.deal.layout.ranks > 1:
            # A batch that vanished would put this rank's count ahead of the others', which share a state.
            least = 1
            self._repeated(1, "replacement")
        while len(items) < least:
            items += self._good(self._spares.take(least - len(items)))

    def _opened(self, segment: Segment, cursor: int, count_laps: bool = False) -> Stream:
        to_pass = cursor % self._at_once if cursor < segment.size else 0
        reader = IndexedReader(self._pipeline, segment, cursor - to_pass, self._context, count_laps)
        return self._samples(reader, to_pass)

    def _repeated(self, count: int, reason: str) -> None:
        events.add(catalogue.SAMPLES_REPEATED, count, dataset=self._pipeline.name, reason=reason)


class _Scanned(_CountKeeping):
    """Whole shards. Its cursor is the position in the blend, the samples given, and each input's place.

    Within a run that a stage wants at once, those are of the run's start, and a fourth entry counts on.
    """

    def __init__(self, pipeline: Pipeline, share: Share, cursor: Any, context: Context) -> None:
        super().__init__(pipeline, share, context)
        position, given, places, *to_pass = cursor or (0, 0, [None] * len(pipeline.inputs))
        quota, self._given = pipeline.batches_per_epoch, in_range(given)
        self._reader = ScanReader(
            pipeline, share, cursor and (position, places), context, endless=bool(quota)
        )
        self._stream = self._samples(self._reader, *to_pass)
        self._limit = (
            _batches_by_size(pipeline, share, quota) * share.layout.batch_size if quota else _ENDLESS
        )

    @property
    def cursor(self) -> Any:
        at = self._stream.cursor
        (position, places), delivered = (at.start, at.delivered) if isinstance(at, BlockCursor) else (at, 0)
        cursor = position, self._given, places
        return (*cursor, delivered) if delivered else cursor

    def take(self, count: int) -> Taken | None:
        count, items = min(count, self._limit - self._given), list[Item]()
        self._seed(self._given)
        while (wanted := count - len(items)) > 0:
            made = self._stream.take(wanted)
            items += self._good(made)
            if len(made) < wanted:
                break
            if not self._given + len(items) and self._reader.laps > 1:
                raise CorruptDataError(
                    f"A worker's shards of {self._pipeline.name!r} hold no good sample. Remove them."
                )
        if not items:
            self._maker.fail_if_nearly_all_bad()
            return None
        if self._at_once > 1:  # again for collate_fn, since only some batches begin a run, which draws too
            self._seed(self._given)
        self._given += len(items)
        return Taken(items)


def _batches_by_size(pipeline: Pipeline, share: Share, batches: int) -> int:
    """A worker's part of a rank's batches, in proportion to the bytes of its shards."""
    files = pipeline.inputs[0].source.files
    shares = (share._replace(worker=worker) for worker in range(share.layout.workers))
    shards = [scan_orders(pipeline, each, True)[0].shards for each in shares]
    if any(files[shard].size is None for own in shards for shard in own):
        return apportion(batches, [*map(len, shards)])[share.worker]
    return apportion(batches, [sum(files[shard].size or 1 for shard in own) for own in shards])[share.worker]


class _InBlocks:
    """The outputs of stages or of a mix of streams."""

    def __init__(
        self,
        pipeline: Pipeline,
        share: Share,
        cursor: Any,
        context: Context,
        endless: bool,
        carried: tuple[OpenBlock, ...],
    ) -> None:
        at = partition_cursor(cursor)
        self._batches = in_range(at.batches)
        self._laps = Laps(pipeline, share, at.laps, context, endless, carried)
        self._scope = scope_of(pipeline, share) ^ _BATCH_DRAWS if context.seeding else None

    @property
    def cursor(self) -> PartitionCursor:
        return PartitionCursor(self._batches, self._laps.cursor)

    @property
    def share_read(self) -> float:
        return self._laps.share_read

    def take(self, count: int) -> Taken | None:
        repeats = self._laps.repeats
        items = self._laps.take(count)
        if not items:
            return None
        if self._scope is not None:
            seeding.seed(self._scope, self._batches)
        self._batches += 1
        return Taken(items, 0, self._laps.repeats - repeats)

    def close(self) -> None:
        self._laps.close()
