"""Work for a prefetcher, and the place where its result waits."""

import contextlib
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, NoReturn, TypeVar

from shardscope.stream.operation import Cancellation
from shardscope_telemetry import catalogue
from shardscope_telemetry.emit import events

T = TypeVar("T")


@dataclass(frozen=True)
class Task(Generic[T]):
    url: str
    size: int  # its share of the budget: usually the memory that its result takes
    run: Callable[[Cancellation], T]
    instant: bool = False  # needs no thread
    repeatable: bool = False  # a download of `size` bytes into new memory, which may run twice at once

    @staticmethod
    def ready(result: T, size: int = 0) -> "Task[T]":
        return Task("", size, lambda _: result, instant=True)

    @staticmethod
    def failed(error: Exception) -> "Task[Any]":
        def fail(_: Cancellation) -> NoReturn:
            raise error

        return Task("", 0, fail, instant=True)


class Slot(Generic[T]):
    """Takes the first outcome of a task and its duplicate, and stops the other."""

    def __init__(self, task: Task[T], within: Cancellation) -> None:
        self.task = task
        self.done = False
        self.result: T | None = None
        self.error: BaseException | None = None
        self.began: float | None = None
        self.seconds = 0.0
        self.duplicated = False
        self._within = Cancellation(within) if task.repeatable else within
        self._settling = threading.Lock()
        # Held until it is done. An Event is a dozen objects, which the garbage collector would walk.
        self._pending = threading.Lock()
        self._pending.acquire()

    def wait(self, seconds: float = -1) -> bool:
        """Whether it is done. Only one thread may wait."""
        return self.done or self._pending.acquire(timeout=seconds)

    def run(self) -> None:
        self.began = time.monotonic()
        try:
            self._settle(self.task.run(self._within), None)
        except BaseException as error:
            self._settle(None, error)

    def run_duplicate(self, dataset: str) -> None:
        span = events.Span(catalogue.DUPLICATE, dataset=dataset, url=self.task.url, bytes=self.task.size)
        won = False
        with contextlib.suppress(Exception):  # the original is still under way, or has an outcome of its own
            won = self._settle(self.task.run(self._within), None)
        span.end(outcome="won" if won else "lost")

    def _settle(self, result: T | None, error: BaseException | None) -> bool:
        with self._settling:
            if self.done:
                return False
            self.result, self.error = result, error
            self.seconds = time.monotonic() - (self.began or 0)
            self.done = True
            self._pending.release()
        if self.task.repeatable:
            self._within.cancel()
        return True
