"""Records of whole shards, without a manifest.

A shuffled feed reads several shards at once, each in a *lane*, and fills a window from the lanes in turn.
Where a window starts is all that a resume needs: a position in each lane.
"""

import contextlib
import itertools
from collections.abc import Generator, Iterator
from typing import Any, NamedTuple

from shardscope.formats.base import RUN_BYTES, Damaged, Position, Run
from shardscope.pipeline.memory import Memory
from shardscope.pipeline.windows import Feed, OpenWindow
from shardscope.plan import stable
from shardscope.plan.sequence import RECORD_OVERHEAD
from shardscope.plan.state_format import expect, in_range
from shardscope.sources.source import Source
from shardscope.stream.read_ahead import ChunkedObjects
from shardscope.stream.settings import ReadAhead
from shardscope_telemetry.emit import events, stages
from shardscope_telemetry.redact import public_url

_LANES = 8
_MANY_SHARDS = 1000  # to a shuffle window
_SMALLEST_RANGE = 256 << 10  # smaller requests would be mostly latency
_PIECE_BYTES = (4 << 10, 64 << 10)  # the least and the most that a lane takes of a parked range at once


class WindowStart(NamedTuple):
    lap: int = 0  # below 0, the worker's own shards were empty, and it goes round all of the source's
    number: int = 0
    # For each lane, the shards that it has finished and its Position in the next.
    lanes: tuple[tuple[int, ...], ...] = ()


class ScanOrder(NamedTuple):
    shards: list[int]  # this worker's
    seed: tuple[object, ...]
    window_bytes: int | None
    cycle: bool  # go round again at the end

    def lanes(self, source: Source, lap: int) -> list[list[int]]:
        """The shards of each lane."""
        shards = self.shards if lap >= 0 else list(range(len(source.files)))
        if lap and self.window_bytes:
            shards = [shards[at] for at in stable.permutation(len(shards), *self.seed, lap)]
        lanes = min(_LANES if self.window_bytes else 1, len(shards))
        return [shards[at::lanes] for at in range(lanes)]

    def check(self, source: Source, cursor: Any) -> None:
        """Raises one of the errors that `damage_named` knows, unless a feed can have stood there."""
        (lap, number, places), consumed = cursor
        expect(self.cycle or not lap)
        in_range(abs(lap))
        lanes, begun = self.lanes(source, lap), in_range(number) + in_range(consumed)
        expect(len(places) == len(lanes) or not (places or begun))
        for shards, (finished, offset, mark, compressed) in zip(lanes, places, strict=False):
            at_end = in_range(finished, most=len(shards)) == len(shards)
            size = 0 if at_end else source.files[shards[finished]].size
            expect(in_range(offset) <= (size or 0) or compressed is True or size is None)
            in_range(mark)

    def share_read(self, source: Source, start: WindowStart) -> float:
        """About how much of the worker's shards lies before a window."""
        read = total = 0
        for shards, (finished, offset, _, compressed) in zip(
            self.lanes(source, 0), start.lanes, strict=False
        ):
            sizes = [source.files[shard].size or 1 for shard in shards]
            read += sum(sizes[:finished]) + min(offset // (4 if compressed else 1), sum(sizes[finished:][:1]))
            total += sum(sizes)
        return 1.0 if start.lap else read / max(total, 1)


def scan_feed(source: Source, order: ScanOrder, memory: Memory, cursor: Any = None) -> Feed:
    """`cursor` is an earlier feed's `[window_start, consumed]`, perhaps back from JSON."""
    _warn_of_tiny_shards(source, order.window_bytes)
    start, consumed = (WindowStart(*cursor[0]), cursor[1]) if cursor else (WindowStart(), 0)
    return Feed(_windows(source, order, start, consumed, memory), memory, source.name, start, consumed)


def _warn_of_tiny_shards(source: Source, window_bytes: int | None) -> None:
    sizes = [file.size for file in source.files[:_MANY_SHARDS] if file.size is not None]
    if window_bytes and len(sizes) == _MANY_SHARDS and sum(sizes) < window_bytes:
        events.note_once(
            "warning",
            "The shards are so small that a shuffle opens thousands before its first batch. Join them into "
            "shards of 100 MB or more, by writing their samples with ShardWriter. Until then, a smaller "
            "shuffle_bytes= starts sooner.",
            dataset=source.name,
            shards=len(source.files),
            mean_bytes=sum(sizes) // len(sizes),
        )


def probe_record_bytes(source: Source) -> int:
    """The mean size of the source's first records."""
    shards, memory = list(range(len(source.files))), Memory(0, 0, 1)
    with contextlib.closing(
        _Lane(source, shards, (0,), ReadAhead(1, RUN_BYTES, 2), memory, RUN_BYTES)
    ) as lane:
        records, size = lane.read()
    return size // max(len(records), 1)


def _windows(
    source: Source, order: ScanOrder, start: WindowStart, skip: int, memory: Memory
) -> Generator[OpenWindow, None, None]:
    while shards := order.lanes(source, start.lap):
        run_bytes = min(RUN_BYTES, max((order.window_bytes or RUN_BYTES) // len(shards), 1))
        settings = _read_ahead(source.client.read_ahead, memory, len(shards))
        with contextlib.ExitStack() as stack:
            lanes = [
                stack.enter_context(
                    contextlib.closing(_Lane(source, own, place, settings, memory, run_bytes))
                )
                for own, place in zip(shards, start.lanes or itertools.repeat((0,)), strict=False)
            ]
            for number in itertools.count(start.number):
                window_start = WindowStart(start.lap, number, tuple(lane.place for lane in lanes))
                seed = (*order.seed, start.lap, number) if order.window_bytes else None
                parts = _parts(lanes, order.window_bytes or 1, pause=bool(seed) and memory.closes_shards)
                yield OpenWindow(parts, seed, skip, window_start)
                skip = 0
                if all(lane.ended for lane in lanes):
                    break
        empty = not (start.lanes or any(lane.gave_records for lane in lanes))
        if not order.cycle or (empty and start.lap < 0):
            return
        start = WindowStart(-1 if empty else start.lap + (1 if start.lap >= 0 else -1))


def _read_ahead(whole: ReadAhead, memory: Memory, lanes: int) -> ReadAhead:
    budget, readers = memory.read_ahead(whole, lanes), lanes * memory.feeds
    size = (
        whole.range_bytes if readers == 1 else min(whole.range_bytes, max(budget, 2 * _SMALLEST_RANGE)) // 2
    )
    # The range that is being parsed takes its part of the budget too.
    ahead = budget if readers == 1 else budget - size
    return ReadAhead(
        max(ahead, 1), max(size, 1), max(whole.connections // readers, min(whole.connections, 2))
    )


def _parts(lanes: list["_Lane"], window_bytes: int, pause: bool) -> Iterator[list[Any]]:
    for lane in lanes:
        lane.open()
    held = 0
    while held < window_bytes and not all(lane.ended for lane in lanes):
        for lane in lanes:
            records, size = lane.read()
            held += size + RECORD_OVERHEAD * len(records)
            yield records
    for lane in lanes if pause else ():
        lane.pause()


class _Lane:
    def __init__(
        self,
        source: Source,
        shards: list[int],
        place: tuple[int, ...],
        settings: ReadAhead,
        memory: Memory,
        run_bytes: int,
    ) -> None:
        self.ended = self.gave_records = False
        self._source, self._shards, self._run_bytes = source, shards, run_bytes
        self._finished, self._position = place[0], Position(*place[1:])  # type: ignore[arg-type]
        crowded = memory.is_crowded(
            settings.budget_bytes + settings.range_bytes, source.range_bytes(settings)
        )
        self._settings, self._parking = settings, memory.parking if crowded else None
        least, most = _PIECE_BYTES
        self._piece_bytes = min(max(memory.read_ahead(source.client.read_ahead, _LANES) // 3, least), most)
        self._runs: Generator[Run, None, None] | None = None
        self._objects: ChunkedObjects | None = None

    @property
    def place(self) -> tuple[int, ...]:
        return (self._finished, *self._position)

    def open(self) -> ChunkedObjects:
        """Begins to fetch from where it stands, unless it is doing so."""
        if self._objects is None:
            offsets = itertools.chain(
                [0 if self._position.compressed else self._position.offset], itertools.repeat(0)
            )
            starts = zip(self._shards[self._finished :], offsets, strict=False)
            self._objects = self._source.chunks(starts, self._settings, self._parking)
            self._objects.start()
        return self._objects

    def pause(self) -> None:
        if not self._position.compressed:  # which would have to be unpacked from its start again
            self.close()

    def read(self) -> tuple[list[Any], int]:
        """The next run's records, and about how many bytes they take."""
        while self._finished < len(self._shards):
            shard = self._shards[self._finished]
            url = stages.clock().url = public_url(self._source.files[shard].url)
            self._runs = self._runs or self._source.scan(
                shard, self._chunks(), self._position, self._run_bytes, self._settings
            )
            run = next(self._runs, None)
            if run is None:
                self._next_shard()
                continue
            size, self._position = run.end.offset - self._position.offset, run.end
            if run.records:
                self.gave_records = True
                if Damaged in map(type, run.records):
                    self._source.doubt(url)
                if getattr(run.records[-1], "ends_shard", False):
                    self._next_shard()
                return run.records, int(size * self._source.weight)
        self.ended = True
        return [], 0

    def close(self) -> None:
        if self._runs:
            self._runs.close()
        if self._objects:
            self._objects.close()
        self._runs = self._objects = None

    def _chunks(self) -> Iterator[memoryview]:
        chunks: Iterator[Any] = self.open().next_object()
        for chunk in chunks:
            if isinstance(chunk, memoryview):
                yield chunk
            else:
                yield from chunk.pieces(self._piece_bytes)

    def _next_shard(self) -> None:
        if self._runs:
            self._runs.close()
        self._finished, self._position, self._runs = self._finished + 1, Position(), None
