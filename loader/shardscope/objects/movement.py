"""What a push and a pull share: their threads, their progress and their span."""

import contextlib
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, Self, TypeVar

from shardscope import checks
from shardscope.errors import ConfigurationError
from shardscope.objects.stores import Store
from shardscope.stream.operation import Cancellation
from shardscope_telemetry import catalogue
from shardscope_telemetry.emit import events

T = TypeVar("T")
R = TypeVar("R")
Progress = Callable[[int, int], object]

CONCURRENCY = 16
_JOIN_SECONDS = 1.0


class Movement:
    """One push or pull. Leaving the block, for whatever reason, stops all that is still under way."""

    def __init__(self, direction: str, store: Store, concurrency: int, progress: Progress | None) -> None:
        if progress is not None and not callable(progress):
            raise ConfigurationError(f"progress must be a function of (done, total), not {progress!r}.")
        self.store = store
        self.cancellation = Cancellation()
        self.object_id: str | None = None
        self._concurrency = checks.whole_number("concurrency", concurrency, 1)
        self._progress = progress
        self._threads: list[threading.Thread] = []
        self._objects = self._done = self._total = 0
        kind = catalogue.PUSH if direction == "push" else catalogue.PULL
        self.span = events.Span(kind, events.application_span(), None, url=store.where(), direction=direction)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.cancellation.cancel()
        failure = error if isinstance(error, Exception) else None
        outcome = "failed" if failure else "cancelled" if error else "ok"
        self.span.end(
            failure, object_id=self.object_id, objects=self._objects, bytes=self._done, outcome=outcome
        )
        # Wait only briefly for the threads, which are daemons: a Transport's function may never return.
        deadline = time.monotonic() + _JOIN_SECONDS
        for thread in filter(threading.Thread.is_alive, self._threads):
            thread.join(max(deadline - time.monotonic(), 0))

    def expect(self, size: int) -> None:
        self._total += size

    def count(self, transfer: str, size: int) -> None:
        self._objects += 1
        self._done += size
        events.add(catalogue.OBJECT_BYTES, size, transfer=transfer)
        if self._progress:
            self._progress(self._done, self._total)

    def each(self, work: Callable[[T], R], items: Iterable[T], then: Callable[[T, R], object]) -> None:
        """Do the work in threads, and `then` in this one as each item ends.

        Unlike a Prefetcher's, a failure does not wait for its turn behind an item that is blocked.
        """
        waiting = deque(items)
        ended: queue.SimpleQueue[tuple[T, Any, BaseException | None]] = queue.SimpleQueue()

        def serve() -> None:
            with contextlib.suppress(IndexError):
                while not self.cancellation.is_set():
                    item = waiting.popleft()
                    try:
                        ended.put((item, work(item), None))
                    except BaseException as error:
                        # Report before cancelling, so that the caller sees this error and not a cancellation.
                        ended.put((item, None, error))
                        self.cancellation.cancel()

        left = len(waiting)
        for _ in range(min(left, self._concurrency)):
            self._threads.append(threading.Thread(target=serve, name="shardscope-objects", daemon=True))
            self._threads[-1].start()
        while left:
            try:
                # The timeout lets Ctrl-C through: a signal that lands on another thread wakes no wait here.
                item, result, error = ended.get(timeout=0.2)
            except queue.Empty:
                continue
            if error is not None:
                raise error
            then(item, result)
            left -= 1
