"""Runs tasks ahead of their consumer, in threads, within a byte budget, and hands results back in order."""

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Generic, NoReturn, Self, TypeVar

from shardscope.stream import rules
from shardscope.stream.buffers import release_spares
from shardscope.stream.operation import Cancellation
from shardscope.stream.watchdog import patrol
from shardscope_telemetry import stages

T = TypeVar("T")

_JOIN_SECONDS = 2.0
_DEEPEN_SECONDS = 0.02
_LINGER_SECONDS = 0.1


@dataclass(frozen=True)
class Task(Generic[T]):
    url: str
    size: int  # its share of the budget: usually the memory that its result takes
    run: Callable[[Cancellation], T]
    instant: bool = False  # needs no thread

    @staticmethod
    def ready(result: T, size: int = 0) -> "Task[T]":
        return Task("", size, lambda _: result, instant=True)

    @staticmethod
    def failed(error: Exception) -> "Task[Any]":
        def fail(_: Cancellation) -> NoReturn:
            raise error

        return Task("", 0, fail, instant=True)


@dataclass
class _Slot(Generic[T]):
    task: Task[T]
    done: threading.Event = field(default_factory=threading.Event)
    result: T | None = None
    error: BaseException | None = None


class Prefetcher(Generic[T]):
    """An iterator of results. A task's error is raised in its turn, and the ones after it can still be had.

    The tasks are drawn in the consumer's thread. Threads live only while there is work, so a consumer
    that pauses holds memory but no thread or busy connection.
    """

    def __init__(
        self,
        tasks: Iterable[Task[T]],
        budget: int,
        threads: int,
        dataset: str | None = "",  # None when the consumer is itself a fetching thread
        cancellation: Cancellation | None = None,
    ) -> None:
        self._tasks = iter(tasks)
        self._budget = budget
        self._depth = rules.depth(0, 0)  # how much of the budget is in use
        self._consumed = 0
        self._began = time.monotonic()
        self._max_threads = threads
        self._dataset = dataset
        self._cancellation = Cancellation(cancellation)
        self._next_task: Task[T] | None = None
        self._slots: deque[_Slot[T]] = deque()
        self._unstarted: deque[_Slot[T]] = deque()
        self._held = 0
        self._threads: set[threading.Thread] = set()
        self._idle_threads = 0
        self._lock = threading.Condition()
        self._closed = False
        self._pid = os.getpid()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        self.fill()
        if not self._slots:
            raise StopIteration
        slot = self._slots[0]
        if self._dataset is None:
            self._wait_for(slot)
        elif not slot.done.is_set():
            with stages.waiting_for_storage(slot.task.url, self._dataset):
                self._wait_for(slot)
        self._consumed += slot.task.size
        self._depth = max(self._depth, rules.depth(self._consumed, time.monotonic() - self._began))
        self._slots.popleft()
        self._held -= slot.task.size
        self.fill()
        if slot.error:
            raise slot.error
        return slot.result  # type: ignore[return-value]

    def fill(self) -> None:
        """Start as many tasks as the budget allows, and always at least one."""
        while len(self._slots) < 16 * self._max_threads:
            task = self._next_task = self._next_task or next(self._tasks, None)
            if task is None or (self._slots and self._held + task.size > min(self._depth, self._budget)):
                return
            self._next_task = None
            self._held += task.size
            slot = _Slot(task)
            self._slots.append(slot)
            if task.instant:
                self._run(slot)
                continue
            with self._lock:
                self._unstarted.append(slot)
                if len(self._unstarted) <= self._idle_threads:
                    self._lock.notify()
                elif len(self._threads) < self._max_threads:
                    thread = threading.Thread(target=self._work, name="shardscope-fetch", daemon=True)
                    self._threads.add(thread)
                    thread.start()

    def deepen(self) -> None:
        """Take up the whole budget now, for a consumer that is known to want that much at once."""
        self._depth = self._budget

    def close(self) -> None:
        if self._pid != os.getpid():
            return  # a forked copy: the connections are the parent's
        with self._lock:
            self._closed = True
            self._tasks, self._next_task = iter(()), None
            self._unstarted.clear()
            self._slots.clear()
            self._lock.notify_all()
            threads = self._threads - {threading.current_thread()}
        self._cancellation.cancel()
        deadline = time.monotonic() + _JOIN_SECONDS
        for thread in threads:
            thread.join(max(deadline - time.monotonic(), 0))
        if self._dataset is not None:
            patrol.get().rest()
            release_spares()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _wait_for(self, slot: _Slot[T]) -> None:
        while not slot.done.wait(_DEEPEN_SECONDS if self._depth < self._budget else None):
            self._depth += max(slot.task.size, 2 << 20)
            self.fill()

    def _work(self) -> None:
        while True:
            with self._lock:
                if not (self._unstarted or self._closed):  # starting a thread costs more than waking one
                    self._idle_threads += 1
                    self._lock.wait(_LINGER_SECONDS)
                    self._idle_threads -= 1
                if not self._unstarted:
                    self._threads.discard(threading.current_thread())
                    return
                slot = self._unstarted.popleft()
            self._run(slot)
            del slot  # or an idle thread would hold on to its buffer

    def _run(self, slot: _Slot[T]) -> None:
        try:
            slot.result = slot.task.run(self._cancellation)
        except BaseException as error:
            slot.error = error
        slot.done.set()
