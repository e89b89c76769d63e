"""Times Python's garbage collections, which stop every thread and would pass for the code that they meet."""

import functools
import gc
from collections import deque
from time import perf_counter

from shardscope_telemetry.process import PerProcess

_MOST_UNREAD = 1 << 14


def _noting_the_time(times: deque[float]) -> property:
    return property(functools.partial(next, map(times.append, iter(perf_counter, None))))


class _Collections:
    def __init__(self) -> None:
        self._starts, self._stops = deque[float](maxlen=_MOST_UNREAD), deque[float](maxlen=_MOST_UNREAD)
        # The collector calls `callback(phase, info)`, which reads the property of that name. No Python code
        # may run in it: a pending signal's handler would run there too, and what that raises would be lost.
        phases = {"start": _noting_the_time(self._starts), "stop": _noting_the_time(self._stops)}
        self._callback = functools.partial(getattr, type("Phases", (), phases)())
        self._seconds = 0.0
        gc.callbacks.append(self._callback)

    def seconds(self) -> float:
        """In all. Only one thread may ask at a time."""
        while self._starts and self._stops:
            stop = self._stops.popleft()
            if self._starts[0] <= stop:  # or it was under way when the callback was added
                self._seconds += stop - self._starts.popleft()
        return self._seconds

    def abandon(self) -> None:
        gc.callbacks[:] = [each for each in gc.callbacks if each is not self._callback]


collections = PerProcess(_Collections, _Collections.abandon)
