"""Threads that start as jobs come, and end when there are none."""

import contextlib
import queue
import threading
import time
from collections.abc import Callable

Job = Callable[[], None]

_JOIN_SECONDS = 2.0
_LINGER_SECONDS = 0.1  # starting a thread costs more than waking one


class FetchThreads:
    """Unlike an executor's, they do not outlast their work, and never hold up the interpreter's exit."""

    def __init__(self, most: int) -> None:
        self.most = most
        # Not a Condition: a thread that it wakes holds its lock while waiting for the GIL, and all queue up.
        self._jobs: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._lock = threading.RLock()  # the garbage collector may close a reader on any thread
        self._threads: set[threading.Thread] = set()
        self._unfinished = 0

    @property
    def has_room(self) -> bool:
        """Whether another job would begin at once."""
        return self._unfinished < self.most

    def start(self, job: Job) -> None:
        with self._lock:
            self._unfinished += 1
            self._jobs.put(job)
            if len(self._threads) >= min(self._unfinished, self.most):
                return
            thread = threading.Thread(target=self._work, name="shardscope-fetch", daemon=True)
            self._threads.add(thread)
        thread.start()

    def close(self, cancel_started: Callable[[], None]) -> None:
        with contextlib.suppress(queue.Empty):
            while True:
                self._jobs.get_nowait()
        cancel_started()
        with self._lock:
            threads = self._threads - {threading.current_thread()}
        for _ in threads:
            self._jobs.put(None)
        deadline = time.monotonic() + _JOIN_SECONDS
        for thread in filter(threading.Thread.is_alive, threads):
            thread.join(max(deadline - time.monotonic(), 0))

    def _work(self) -> None:
        while job := self._next_job():
            job()
            del job  # or an idle thread would hold on to its buffer
            with self._lock:
                self._unfinished -= 1

    def _next_job(self) -> Job | None:
        while True:
            try:
                return self._jobs.get(timeout=_LINGER_SECONDS)
            except queue.Empty:
                with self._lock:
                    if self._jobs.empty():
                        self._threads.discard(threading.current_thread())
                        return None
