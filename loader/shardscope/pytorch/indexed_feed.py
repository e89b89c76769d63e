"""Records of a source with a manifest, as its plan orders them."""

import itertools
from collections.abc import Generator, Iterator
from typing import Any

import numpy as np

from shardscope.errors import CorruptDataError
from shardscope.formats.base import Damaged
from shardscope.plan.sequence import Piece, Window
from shardscope.pytorch.windows import Feed, OpenWindow
from shardscope.sources.source import Source
from shardscope.stream.prefetch import Prefetcher
from shardscope_telemetry import catalogue
from shardscope_telemetry.emit import events, stages
from shardscope_telemetry.redact import public_url


def indexed_feed(source: Source, windows: Iterator[Window], budget: int, count_laps: bool = False) -> Feed:
    """`budget` is the bytes that it may fetch ahead."""
    return Feed(_opened(source, windows, budget, count_laps))


def _opened(
    source: Source, windows: Iterator[Window], budget: int, count_laps: bool
) -> Generator[OpenWindow, None, None]:
    windows, ahead = itertools.tee(windows)
    pieces = itertools.chain([None], (piece for window in ahead for piece in window.pieces))
    tasks = (
        source.fetching(piece.microshard)
        for before, piece in itertools.pairwise(pieces)
        if piece and not _continues(before, piece)
    )
    with Prefetcher(tasks, budget, source.client.read_ahead.connections, source.name) as fetched:
        previous: Piece | None = None
        current: _OpenMicroshard | None = None

        def parts(window: Window) -> Iterator[list[Any]]:
            nonlocal previous, current
            for piece in window.pieces:
                if current is None or not _continues(previous, piece):
                    current = None  # let go of its bytes before waiting for the next
                    current = _OpenMicroshard(source, piece.microshard, fetched)
                previous = piece
                if piece.repeat and count_laps:
                    events.add(
                        catalogue.SAMPLES_REPEATED, len(piece.indices), dataset=source.name, reason="mix"
                    )
                yield from current.pick(piece)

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

    def __init__(self, source: Source, number: int, fetched: Iterator[list[memoryview]]) -> None:
        self._url = public_url(source.locate(number)[0].url)
        self._parts = _padded(source, number, fetched)
        self._part: list[Any] = []
        self._first = 0

    def pick(self, piece: Piece) -> Iterator[list[Any]]:
        wanted = piece.indices
        while len(wanted):
            while wanted[0] >= self._first + len(self._part):
                stages.clock().url = self._url
                self._first += len(self._part)
                self._part = next(self._parts)
            if isinstance(wanted, range):
                picked = self._part[wanted.start - self._first : wanted.stop - self._first]
            else:
                here = wanted[: np.searchsorted(wanted, self._first + len(self._part))] - self._first
                picked = [self._part[index] for index in here.tolist()]
            wanted = wanted[len(picked) :]
            yield picked


def _padded(source: Source, number: int, fetched: Iterator[list[memoryview]]) -> Iterator[list[Any]]:
    lack = Damaged(f"{source.describe(number)} holds fewer samples than its index says.")
    try:
        for part in source.records(number, next(fetched)):
            if part and isinstance(part[-1], Damaged) and part[-1].ends_shard:
                lack = part[-1]
            yield part
    except CorruptDataError as error:
        lack = Damaged(str(error), error=type(error))
    yield from itertools.repeat([lack] * 1024)
