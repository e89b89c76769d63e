"""Lets a rank see into one of its workers: its stage and sample, and its stack even in native code."""

import contextlib
import faulthandler
import multiprocessing
import os
import signal
from collections.abc import Callable
from time import perf_counter

from shardscope_telemetry.emit import stages
from shardscope_telemetry.wire.status import CODES, ENTERED, PAGE_BYTES, STAGE, InHand, Producer, Status, live

# No scheduler sends it, and it does nothing to a process that has yet to set its handler.
_DUMP_SIGNAL = signal.SIGURG


class Monitor:
    """Made in the rank, and passed to the worker as it starts."""

    def __init__(self, in_hand: InHand) -> None:
        self._page, self._in_hand = multiprocessing.RawArray("B", PAGE_BYTES), in_hand
        self._dumps, self._workers_end = multiprocessing.Pipe(duplex=False)
        for end in (self._dumps, self._workers_end):
            os.set_blocking(end.fileno(), False)
        numbers = Status(self._page).numbers
        numbers[STAGE], numbers[ENTERED] = CODES["startup"], perf_counter()
        self.producer: Producer | None = None

    def enter(self) -> None:
        """Call in the worker's main thread, once a second thread is running to take the signal."""
        stages.clock().status = Status(self._page, self._in_hand)
        faulthandler.register(_DUMP_SIGNAL, self._workers_end.fileno(), all_threads=True)
        # Another thread takes the signal, so that it interrupts no system call of the user's.
        signal.pthread_sigmask(signal.SIG_BLOCK, [_DUMP_SIGNAL])

    def started(self, dataset: str, number: int, pid: int, ready: Callable[[], int]) -> None:
        self._workers_end.close()
        status = Status(self._page, self._in_hand)
        self.producer = Producer(dataset, status, pid, number, ready=ready, dump_stacks=self._dump_stacks)
        live.get().producers.add(self.producer)

    def close(self) -> None:
        if producer := self.producer:
            live.get().producers.discard(producer)
            producer.ready, producer.dump_stacks, producer.ended = int, str, True
        self._dumps.close()
        self._workers_end.close()

    def _dump_stacks(self) -> str:
        with contextlib.suppress(OSError):
            with contextlib.suppress(BlockingIOError):
                return os.read(self._dumps.fileno(), 1 << 16).decode(errors="replace")
            if self.producer:  # the pipe is empty and still open, so the pid is still the worker's
                os.kill(self.producer.pid, _DUMP_SIGNAL)
        return ""


def last_memory(dataset: str, worker: int) -> int | None:
    return live.get().memory.pop((dataset, worker), None)
