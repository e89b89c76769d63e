"""Records of whole shards, without a manifest.

A shuffled feed reads several shards at once, each in a *lane*, and fills a window from the lanes in turn.
Where a window starts is all that a resume needs: a position in each lane.
"""

import contextlib
import itertools
from collections.abc import Generator, Iterator
from typing import Any, NamedTuple

from shardscope.formats.base import RUN_BYTES, Damaged, Position, Run, ScannedFormat
from shardscope.plan import stable
from shardscope.plan.sequence import RECORD_OVERHEAD
from shardscope.pytorch.windows import Feed, OpenWindow
from shardscope.sources.source import Source
from shardscope.stream.settings import ReadAhead
from shardscope_telemetry.emit import stages
from shardscope_telemetry.redact import public_url

_LANES = 8


class WindowStart(NamedTuple):
    lap: int = 0
    number: int = 0
    # For each lane, the shards that it has finished and its Position in the next.
    lanes: tuple[tuple[int, ...], ...] = ()


class ScanOrder(NamedTuple):
    shards: list[int]  # this worker's
    seed: tuple[object, ...]
    window_bytes: int | None
    cycle: bool  # go round again at the end


def scan_feed(source: Source, order: ScanOrder, cursor: Any = None, readers: int = 1) -> Feed:
    """`cursor` is an earlier feed's `[label, consumed]`, perhaps back from JSON."""
    start, consumed = (WindowStart(*cursor[0]), cursor[1]) if cursor else (WindowStart(), 0)
    return Feed(_windows(source, order, start, consumed, readers), start, consumed)


def _windows(
    source: Source, order: ScanOrder, start: WindowStart, skip: int, readers: int
) -> Generator[OpenWindow, None, None]:
    while order.shards:
        shards, count = order.shards, min(_LANES, len(order.shards)) if order.window_bytes else 1
        if start.lap and order.window_bytes:
            shards = [shards[at] for at in stable.permutation(len(shards), *order.seed, start.lap)]
        run_bytes = min(RUN_BYTES, max((order.window_bytes or RUN_BYTES) // count, 1))
        held = order.window_bytes and order.window_bytes * readers
        with contextlib.ExitStack() as stack:
            lanes = [
                stack.enter_context(
                    contextlib.closing(
                        _Lane(source, shards[at::count], place, held, count * readers, run_bytes)
                    )
                )
                for at, place in enumerate(start.lanes or [(0,)] * count)
            ]
            for number in itertools.count(start.number):
                label = WindowStart(start.lap, number, tuple(lane.place for lane in lanes))
                seed = (*order.seed, start.lap, number) if order.window_bytes else None
                yield OpenWindow(_parts(lanes, order.window_bytes or 1), seed, skip, label)
                skip = 0
                if all(lane.ended for lane in lanes):
                    break
        if not order.cycle or not (start.lanes or any(lane.gave_records for lane in lanes)):
            return
        start = WindowStart(start.lap + 1)


def _parts(lanes: list["_Lane"], window_bytes: int) -> Iterator[list[Any]]:
    held = 0
    while held < window_bytes and not all(lane.ended for lane in lanes):
        for lane in lanes:
            records, size = lane.read()
            held += size + RECORD_OVERHEAD * len(records)
            yield records


class _Lane:
    def __init__(
        self,
        source: Source,
        shards: list[int],
        place: tuple[int, ...],
        window_bytes: int | None,
        readers: int,
        run_bytes: int,
    ) -> None:
        self.ended = self.gave_records = False
        self._source, self._shards, self._run_bytes = source, shards, run_bytes
        self._finished, self._position = place[0], Position(*place[1:])  # type: ignore[arg-type]
        offset = 0 if self._position.compressed else self._position.offset
        starts = zip(shards[self._finished :], itertools.chain([offset], itertools.repeat(0)), strict=False)
        whole = source.client.read_ahead
        settings = ReadAhead(
            whole.share(window_bytes, readers),
            max(whole.range_bytes // 2, 1) if readers > 1 else whole.range_bytes,
            max(whole.connections // readers, min(whole.connections, 2)),
        )
        self._objects = source.chunks(starts, settings)
        self._objects.start()
        self._runs: Iterator[Run] | None = None

    @property
    def place(self) -> tuple[int, ...]:
        return (self._finished, *self._position)

    def read(self) -> tuple[list[Any], int]:
        """The next run's records, and about how many bytes they take."""
        format = self._source.format
        assert isinstance(format, ScannedFormat)
        while self._finished < len(self._shards):
            url = stages.clock().url = public_url(self._source.files[self._shards[self._finished]].url)
            self._runs = self._runs or format.scan(
                self._objects.next_object(), url, self._position, self._run_bytes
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
                return run.records, size
        self.ended = True
        return [], 0

    def close(self) -> None:
        self._objects.close()

    def _next_shard(self) -> None:
        self._finished, self._position, self._runs = self._finished + 1, Position(), None
