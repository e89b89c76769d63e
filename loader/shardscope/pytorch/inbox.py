"""Takes the workers' next message while the trainer is busy with its step.

Left alone, torch reads the pipe, unpickles and maps each tensor only when a batch is asked for, and all of
that is waiting.
"""

import contextlib
import fcntl
import multiprocessing.connection
import queue
import socket
import threading
from collections.abc import Iterator
from typing import Any, Self

_JOIN_SECONDS = 1.0  # a worker that was killed halfway through a message leaves the thread stuck


class _Closed(BaseException):
    """Not an Exception, which torch would take for the failure of a worker."""


class Inbox:
    """`items`, which draws on one pass of torch's `iterator`, taken one ahead by a thread."""

    def __init__(self, iterator: Any, items: Iterator[Any]) -> None:
        self._iterator = iterator
        self._results = iterator._data_queue
        self._arrived: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._wanted: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._stop, self._stopped = socket.socketpair()
        iterator._data_queue = self
        self._thread = threading.Thread(
            target=self._receive, args=(items,), name="shardscope-inbox", daemon=True
        )
        self._thread.start()

    @classmethod
    def around(cls, iterator: Any, items: Iterator[Any]) -> Self | None:
        """None without workers; with `pin_memory`, which has such a thread; and with a `timeout`, which
        would start to run before the trainer had asked."""
        results = getattr(iterator, "_worker_result_queue", None)
        if results is None:
            return None
        with contextlib.suppress(AttributeError, OSError):  # only Linux has it
            # A batch of raw bytes would otherwise cross 64 KiB at a time.
            fcntl.fcntl(results._reader.fileno(), fcntl.F_SETPIPE_SZ, 1 << 20)
        return cls(iterator, items) if iterator._data_queue is results and not iterator._timeout else None

    @property
    def still_receiving(self) -> bool:
        """After `close`: whether the thread is in the middle of a message that takes long."""
        return self._thread.is_alive()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        message = StopIteration() if self._iterator is None else self._arrived.get()
        if isinstance(message, BaseException):
            self.close()
            try:
                raise message
            finally:
                del message  # or a cycle through this frame would keep persistent workers alive
        self._wanted.put(True)
        return message

    def close(self) -> None:
        iterator, self._iterator = self._iterator, None
        if iterator is None:
            return
        with self._stop, self._stopped:
            if self._thread.is_alive():  # a forked copy has none
                self._stop.send(b"!")
                self._wanted.put(False)
                if self._thread is not threading.current_thread():  # where the garbage collector may strike
                    self._thread.join(_JOIN_SECONDS)
        iterator._data_queue = self._results
        self._results, self._arrived = None, queue.SimpleQueue()  # they hold descriptors and a batch

    def get(self, timeout: float) -> Any:
        """What torch calls in place of its queue's `get`, so that `close` can interrupt it."""
        ready = multiprocessing.connection.wait([self._results._reader, self._stopped], timeout)
        if self._stopped in ready:
            raise _Closed
        if not ready:
            raise queue.Empty
        return self._results.get()

    def _receive(self, items: Iterator[Any]) -> None:
        arrived = self._arrived
        try:
            arrived.put(next(items))
            while self._wanted.get():
                arrived.put(next(items))
        except _Closed:
            pass
        except BaseException as error:  # StopIteration too
            arrived.put(error)
