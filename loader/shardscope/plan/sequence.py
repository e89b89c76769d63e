"""One source's samples in the order that they are fetched, and the windows in which they are shuffled."""

import bisect
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from shardscope.plan import stable
from shardscope.plan.manifest import Manifest
from shardscope.plan.stable import Indices

RECORD_OVERHEAD = 200  # bytes of Python objects around a record, which count for small ones


@dataclass(frozen=True)
class Ordering:
    """What a source's order depends on, besides the epoch and the layout."""

    manifest: Manifest
    seed: tuple[object, ...]
    window_bytes: int | None  # None leaves the samples in order
    selection: Mapping[int, range | Indices] | None = None  # a lease's samples by microshard; None for all
    is_loose: bool = False  # each sample is a microshard, so their permutation is a full shuffle already

    @property
    def samples(self) -> int:
        return self.manifest.samples if self.selection is None else sum(map(len, self.selection.values()))


class Piece(NamedTuple):
    microshard: int
    indices: range | Indices  # of samples in the microshard, ascending
    repeat: bool = False  # the source has run out, and is on another lap


class Window(NamedTuple):
    pieces: list[Piece]
    seed: tuple[object, ...] | None  # of the permutation of their samples; None for none
    skip: int  # of the permuted samples, which were consumed before

    @property
    def size(self) -> int:
        return sum(len(piece.indices) for piece in self.pieces)


class Sequence(Protocol):
    def pieces(self, start: int, end: int) -> Iterator[Piece]: ...


class EndlessOrder:
    """A source's microshards, permuted anew each time round, for ever."""

    def __init__(self, ordering: Ordering, epoch: int, offset: int = 0) -> None:
        self._ordering = ordering
        self._seed = (*ordering.seed, epoch)
        self._offset = offset
        self._total = ordering.samples
        self._lap: tuple[int, Indices, Indices] | None = None

    def pieces(self, start: int, end: int) -> Iterator[Piece]:
        while start < end:
            lap, position = divmod(start + self._offset, self._total)
            order, ends = self._order(lap)
            at = bisect.bisect_right(ends.data, position)  # NumPy's search would let go of the GIL
            first = int(ends[at - 1]) if at else 0
            size, low = int(ends[at]) - first, position - first
            high = min(size, low + end - start)
            number, selection = int(order[at]), self._ordering.selection
            among = range(size) if selection is None else selection[number]
            indices = among[low:high]
            if self._ordering.window_bytes and high - low < size:
                # Readers that share a microshard each get a fair sample of it, not a sorted run.
                chosen = np.sort(stable.permutation(size, *self._seed, lap, "within", at)[low:high])
                indices = chosen if selection is None else np.asarray(among)[chosen]
            yield Piece(number, indices, start >= self._total)
            start += high - low

    def _order(self, lap: int) -> tuple[Indices, Indices]:
        if self._lap is None or self._lap[0] != lap:
            chosen, table = self._ordering.selection, self._ordering.manifest.table
            count = len(table if chosen is None else chosen)
            order = (
                stable.permutation(count, *self._seed, lap)
                if self._ordering.window_bytes
                else np.arange(count)
            )
            if chosen is None:
                sizes = table["samples"][order]
            else:
                order, sizes = np.array([(number, len(among)) for number, among in chosen.items()])[order].T
            self._lap = (lap, order, np.cumsum(sizes))
        return self._lap[1:]


@dataclass(frozen=True)
class Stretch:
    """The part of a sequence that one worker reads."""

    ordering: Ordering
    sequence: Sequence
    start: int
    end: int
    seed: tuple[object, ...] | None  # None reads it in order

    @property
    def size(self) -> int:
        return self.end - self.start

    def windows(self, consumed: int) -> Iterator[Window]:
        """From the window that holds the first sample not yet consumed."""
        if self.seed is None or self.ordering.window_bytes is None or self.ordering.is_loose:
            for piece in self.sequence.pieces(self.start + consumed, self.end):
                yield Window([piece], None, 0)
            return
        pieces = self.sequence.pieces(self.start, self.end)
        for number, group in enumerate(_grouped(pieces, self.ordering.manifest, self.ordering.window_bytes)):
            window = Window(group, (*self.ordering.seed, *self.seed, self.start, number), consumed)
            if consumed < window.size:
                yield window
            consumed = max(consumed - window.size, 0)

    def unread(self, consumed: int) -> Iterator[Piece]:
        for window in self.windows(consumed):
            yield from _part_of(window, slice(window.skip, None)) if window.skip else window.pieces

    def read(self, consumed: int) -> Iterator[Piece]:
        for window in self.windows(0):
            if consumed <= 0:
                return
            yield from _part_of(window, slice(consumed)) if consumed < window.size else window.pieces
            consumed -= window.size


def _part_of(window: Window, positions: slice) -> Iterator[Piece]:
    """The samples that come at these positions when the window is given out."""
    wanted = np.zeros(window.size, bool)
    wanted[stable.permutation(window.size, *window.seed)[positions] if window.seed else positions] = True
    for piece in window.pieces:
        mask, wanted = wanted[: len(piece.indices)], wanted[len(piece.indices) :]
        if mask.any():
            yield piece._replace(indices=np.asarray(piece.indices)[mask])


def _grouped(pieces: Iterable[Piece], manifest: Manifest, window_bytes: int) -> Iterator[list[Piece]]:
    group: list[Piece] = []
    held = 0
    for piece in pieces:
        microshard = manifest.microshard(piece.microshard)
        each = max(microshard.length, microshard.plain) // microshard.samples + RECORD_OVERHEAD
        most = max(window_bytes // each, 1)  # a compressed shard can be larger than a whole window
        for at in range(0, len(piece.indices), most):
            group.append(piece._replace(indices=piece.indices[at : at + most]))
            held += each * len(group[-1].indices)
            if held + each > window_bytes:
                yield group
                group, held = [], 0
    if group:
        yield group


class Remainder:
    """What the workers of an earlier layout left, joined into one sequence."""

    def __init__(self, stretches: list[Stretch], consumed: list[int]) -> None:
        self._stretches = stretches
        self._consumed = consumed
        self._ends = np.cumsum([s.size - taken for s, taken in zip(stretches, consumed, strict=True)])
        self.total = int(self._ends[-1])
        # Without this, each further change of layout would double the work.
        self._unread: dict[int, list[Piece]] = {}

    def pieces(self, start: int, end: int) -> Iterator[Piece]:
        while start < end:
            slot = int(np.searchsorted(self._ends, start, side="right"))
            if slot not in self._unread:
                self._unread[slot] = list(self._stretches[slot].unread(self._consumed[slot]))
            position = int(self._ends[slot - 1]) if slot else 0
            for piece in self._unread[slot]:
                wanted = piece.indices[max(start - position, 0) : max(end - position, 0)]
                if len(wanted):
                    yield piece._replace(indices=wanted)
                position += len(piece.indices)
            start = position
