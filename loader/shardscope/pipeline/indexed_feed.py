"""Records of a source with a manifest, as its plan orders them."""

import contextlib
import itertools
from collections.abc import Generator, Iterator
from typing import Any

import numpy as np

from shardscope.errors import CorruptDataError
from shardscope.formats.base import Damaged
from shardscope.pipeline.memory import Memory, Pile
from shardscope.pipeline.windows import Feed, OpenWindow
from shardscope.plan.sequence import Piece, Window
from shardscope.sources.source import Source
from shardscope.stream.prefetch import Prefetcher
from shardscope_telemetry import catalogue
from shardscope_telemetry.emit import events, stages
from shardscope_telemetry.redact import public_url

_CROWDED_PART_BYTES = 32 << 10


def indexed_feed(source: Source, windows: Iterator[Window], memory: Memory, count_laps: bool = False) -> Feed:
    return Feed(_opened(source, windows, memory, count_laps), memory, source.name)


def _opened(
    source: Source, windows: Iterator[Window], memory: Memory, count_laps: bool
) -> Generator[OpenWindow, None, None]:
    settings, largest = source.client.read_ahead, int(source.indexed.table["length"].max(initial=0))
    budget = memory.read_ahead(settings)
    crowded = memory.is_crowded(budget, largest)
    windows, ahead = itertools.tee(windows)
    pieces = itertools.chain([None], (piece for window in ahead for piece in window.pieces))
    tasks = (
        source.fetching(piece.microshard)
        for before, piece in itertools.pairwise(pieces)
        if piece and not _continues(before, piece)
    )
    # The microshard that is being parsed takes its part of the budget too.
    fetched = Prefetcher(
        map(memory.parking, tasks) if crowded else tasks, budget - largest, settings.connections, source.name
    )
    previous: Piece | None = None
    current: _OpenMicroshard | None = None

    def parts(window: Window) -> Iterator[list[Any]]:
        nonlocal previous, current
        for piece in window.pieces:
            if current is None or not _continues(previous, piece):
                current = None  # let go of its bytes before waiting for the next
                current = _OpenMicroshard(source, piece.microshard, fetched, memory if crowded else None)
            previous = piece
            if piece.repeat and count_laps:
                events.add(catalogue.SAMPLES_REPEATED, len(piece.indices), dataset=source.name, reason="mix")
            yield from current.pick(piece)

    with fetched:
        for window in windows:
            if window.seed is not None:  # nothing comes out until the window is full
                fetched.deepen()
            yield OpenWindow(parts(window), window.seed, window.skip)


def _continues(before: Piece | None, piece: Piece) -> bool:
    return (
        before is not None and before.microshard == piece.microshard and before.indices[-1] < piece.indices[0]
    )


class _OpenMicroshard:
    """Gives exactly as many records as the manifest promised, damaged ones in place of any it lacks."""

    def __init__(self, source: Source, number: int, fetched: Iterator[Any], crowded: Memory | None) -> None:
        file, _, microshard = source.locate(number)
        self._url = public_url(file.url)
        self._parts = _padded(source, number, fetched, crowded)
        self._part: list[Any] = []
        self._first, self._samples = 0, microshard.samples

    def pick(self, piece: Piece) -> Iterator[list[Any]]:
        wanted = piece.indices
        while len(wanted):
            while wanted[0] >= self._first + len(self._part):
                stages.clock().url = self._url
                self._first, self._part = self._first + len(self._part), []
                self._part = next(self._parts)
            end = self._first + len(self._part)
            if isinstance(wanted, range):
                picked = self._part[wanted.start - self._first : wanted.stop - self._first]
            else:
                here = wanted[: np.searchsorted(wanted, end)] - self._first
                picked = [self._part[index] for index in here.tolist()]
            if wanted[len(picked) - 1] == end - 1:  # so that a large sample is not held twice
                self._part.clear()
                self._first = end
                if end >= self._samples:
                    self._parts.close()
            wanted = wanted[len(picked) :]
            yield picked


def _padded(
    source: Source, number: int, fetched: Iterator[Any], crowded: Memory | None
) -> Generator[list[Any], None, None]:
    lack = Damaged(f"{source.describe(number)} holds fewer samples than its index says.")
    try:
        parts = (
            _through_disk(source, number, fetched, crowded)
            if crowded
            else source.records(number, next(fetched))
        )
        for part in parts:
            if part and isinstance(part[-1], Damaged) and part[-1].ends_shard:
                lack = part[-1]
            yield part
    except CorruptDataError as error:
        lack = Damaged(str(error), error=type(error))
    while True:
        yield [lack] * 1024


def _through_disk(source: Source, number: int, fetched: Iterator[Any], memory: Memory) -> Iterator[list[Any]]:
    """Parses a microshard at one go, so that of many open ones only the records in use are in memory."""
    microshard, damage = source.locate(number)[2], None
    with contextlib.closing(Pile(memory)) as pile:
        try:
            for part in source.records(number, [each.whole() for each in next(fetched)]):
                pile.extend(part, spill=True)
        except CorruptDataError as error:
            damage = type(error)(str(error))  # without the traceback, which holds the bytes
        step = _CROWDED_PART_BYTES * microshard.samples // max(microshard.length, microshard.plain, 1) + 1
        for start in range(0, len(pile), step):
            yield pile.take(range(start, min(start + step, len(pile))))
    if damage:
        raise damage
