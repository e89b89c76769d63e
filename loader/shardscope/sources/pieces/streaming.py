"""Reads a shard from front to back, a range at a time, without a manifest."""

import contextlib
from collections.abc import Generator, Iterable, Iterator
from typing import TYPE_CHECKING, Any

from shardscope.formats.base import Damaged, ScannedFormat, ShardPosition
from shardscope.sources.pieces.base import Spill, SpilledBytes
from shardscope.storage.base import ObjectInfo
from shardscope.stream import ranges
from shardscope.stream.operation import Cancellation
from shardscope.stream.settings import ReadAhead
from shardscope.stream.tasks import Task
from shardscope_telemetry.redact import public_url

if TYPE_CHECKING:
    from shardscope.sources.source import Source

# Fixed, because damage can take the other records of its run with it, and no budget may change what is read.
RUN_BYTES = 256 << 10
_SMALLEST_RANGE = 256 << 10  # smaller requests would be mostly latency
_READ_BACK_BYTES = 32 << 10  # taken from a spilled range at a time


Held = list[memoryview | SpilledBytes]  # bytes in a row, which are taken out of the list as they are read


class ShardStream:
    """A shard's bytes in order, within a budget."""

    def __init__(self, source: "Source", budget: int, spill: Spill | None, crowded: bool) -> None:
        self._source, most = source, source.client.read_ahead
        # Half is fetched ahead. The rest is for the range that is being parsed, and for its records.
        self.settings = ReadAhead(
            max(budget // 2, 1), min(max(budget // 4, _SMALLEST_RANGE), most.range_bytes)
        )
        self.range_bytes = source.range_bytes(self.settings)
        self._spill = spill if crowded or 2 * self.range_bytes > budget else None

    def may_race(self, file: ObjectInfo) -> bool:
        """Whether a first range that is late may be fetched twice at once."""
        return not (self._spill or self._source.fetcher.has_cache) and self._source.client.may_race(file.url)

    def first_range(self, file: ObjectInfo, start: int, within: Cancellation) -> tuple[Held, int]:
        """The bytes from `start`, if ranges of the file can be had, and where they end."""
        if file.size is None or not file.ranged or start >= file.size:
            return [], start
        split = ranges.aligned if self._source.fetcher.has_cache else ranges.split
        first, end = next(split(start, file.size, self.range_bytes))

        def read(within: Cancellation) -> memoryview:
            return self._source.read_range(file, first, end, within)[start - first :]

        return [self._spilling(Task(file.url, end - first, read)).run(within)], end

    def chunks(
        self, file: ObjectInfo, held: Held, start: int, end: int | None
    ) -> Generator[memoryview, None, None]:
        """What is `held`, and then the file from `start` up to `end`."""
        if start == end:
            yield from _taken(held)
            return
        rest = self._source.ranges_of([(file, start)], self.settings, self._spilling, end)
        with contextlib.closing(rest):
            rest.start()
            yield from _taken(held)
            for each in rest.next_object():
                yield from _taken([each])

    def _spilling(self, task: Task[Any]) -> Task[Any]:
        return self._spill(task) if self._spill else task


def _taken(held: Held) -> Iterator[memoryview]:
    while held:
        if isinstance(first := held.pop(0), memoryview):
            yield first
        else:
            for span in ranges.split(0, first.size, _READ_BACK_BYTES):
                yield first.read(*span)


def evicting_if_damaged(
    source: "Source", file: ObjectInfo, lists: Iterable[list[Any]]
) -> Iterator[list[Any]]:
    """The lists that are not empty. Damage in one has the shard fetched anew for the next epoch."""
    for records in lists:
        if Damaged in map(type, records):
            source.evict(public_url(file.url))
        if records:
            yield records


class ShardReader:
    is_whole = False
    first = 0

    def __init__(
        self,
        source: "Source",
        shard: int,
        position: ShardPosition,
        budget: int,
        spill: Spill | None,
        crowded: bool,
    ) -> None:
        self._source, self._shard, self._position = source, shard, position
        self._budget, self._stream = budget, ShardStream(source, budget, spill, crowded)

    def task(self) -> Task[Any]:
        # It is charged as the whole stream, so that read-ahead opens only a few large shards.
        file = self._source.files[self._shard]
        size = self._stream.range_bytes if file.size is None else file.size
        return Task(file.url, min(size, self._budget), self._open, repeatable=self._stream.may_race(file))

    def records(self, fetched: Any) -> Generator[list[Any], None, None]:
        source, stream, (file, held, reached) = self._source, self._stream, fetched
        assert isinstance(source.format, ScannedFormat)
        with contextlib.closing(stream.chunks(file, held, reached, file.size)) as chunks:
            runs = source.format.scan(chunks, file.url, self._position, RUN_BYTES)
            yield from evicting_if_damaged(source, file, (run.records for run in runs))

    def _open(self, within: Cancellation) -> tuple[ObjectInfo, Held, int]:
        file = self._source.files[self._shard]
        if file.size is None and file.ranged:
            file = self._source.client.stat(file.url, within)
            self._source.rereader.learn(file)
        start = 0 if self._position.compressed else self._position.offset
        return file, *self._stream.first_range(file, start, within)
