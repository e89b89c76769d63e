"""Turns a stream of shuffle windows into a stream of records."""

from collections.abc import Generator, Iterator, Sequence
from typing import Any, NamedTuple

from shardscope.pipeline.memory import Memory, Pile
from shardscope.plan import stable
from shardscope_telemetry.emit import events

_STEPS = 32  # in which a window is given out while the next is read in
_FEWEST_TO_SHUFFLE = 16


class OpenWindow(NamedTuple):
    parts: Iterator[list[Any]]  # its records, in the order that they are fetched
    seed: tuple[object, ...] | None  # None leaves them in that order
    skip: int  # consumed before a resume
    window_start: Any = None  # without a manifest, the `WindowStart` at which to find it again


class _Step(NamedTuple):
    records: list[Any] | Pile
    order: Sequence[int]  # which of them to give out; a range for a list
    window_start: Any
    position: int  # in the window


class Feed:
    """Records on demand. `window_start` and `consumed` say where it stands, whatever it has read ahead."""

    def __init__(
        self,
        windows: Generator[OpenWindow, None, None],
        memory: Memory,
        dataset: str,
        window_start: Any = None,
        consumed: int = 0,
    ) -> None:
        self.window_start, self.consumed = window_start, consumed
        self._windows = windows
        self._steps = _steps(windows, memory, dataset)
        self._records: list[Any] | Pile = []
        self._order: Sequence[int] = ()

    @property
    def lap(self) -> int:
        return int(self.window_start[0]) if self.window_start else 0

    def take(self, count: int) -> list[Any]:
        """Fewer than `count` only at the end."""
        taken: list[Any] = []
        while wanted := count - len(taken):
            if not self._order:
                self._records = []  # let go of them before waiting for more
                if (step := next(self._steps, None)) is None:
                    break
                self._records, self._order, self.window_start, self.consumed = step
            order, self._order = self._order[:wanted], self._order[wanted:]
            self.consumed += len(order)
            if isinstance(self._records, Pile):
                taken += self._records.take(order)
            else:
                taken += self._records[order[0] : order[-1] + 1]
        return taken

    def close(self) -> None:
        self._steps.close()
        self._windows.close()


def _steps(windows: Iterator[OpenWindow], memory: Memory, dataset: str) -> Generator[_Step, None, None]:
    window, giving, loading = next(windows, None), Pile(memory), Pile(memory)
    try:
        while window:
            if window.seed is None:
                yield from _in_order(window, memory)
                window = next(windows, None)
                continue
            for part in window.parts:
                loading.extend(part)
            giving.close()
            giving, loading = loading, Pile(memory)
            order = stable.permutation(len(giving), *window.seed)
            window_start, first, size = window.window_start, window.skip, len(order) // _STEPS + 1
            window = next(windows, None)
            if window and 0 < len(order) < _FEWEST_TO_SHUFFLE:
                events.note_once(
                    "warning",
                    f"A shuffle window holds fewer than {_FEWEST_TO_SHUFFLE} samples, so the order is "
                    "close to the stored one. Raise shuffle_bytes=; what memory cannot hold waits on disk.",
                    dataset=dataset,
                )
            coming = window.parts if window and not memory.closes_shards else iter(())
            for position in range(first, len(order), size):
                yield _Step(giving, order[position : position + size].tolist(), window_start, position)
                # The next window grows as this one shrinks: memory stays level, with no pause between.
                while len(loading) < position and (more := next(coming, None)) is not None:
                    loading.extend(more)
    finally:
        giving.close()
        loading.close()


def _in_order(window: OpenWindow, memory: Memory) -> Iterator[_Step]:
    position = 0
    for part in window.parts:
        order = range(max(window.skip - position, 0), len(part))
        start, position = position + order.start, position + len(part)
        if order and memory.feeds == 1:
            yield _Step(part, order, window.window_start, start)
            part.clear()
        elif order:  # a part for each of many sources adds up
            pile = Pile(memory)
            try:
                pile.extend(part)
                yield _Step(pile, order, window.window_start, start)
            finally:
                pile.close()
