"""Lets a rank see into one of its workers: its stage and sample, and its stack even in native code."""

import multiprocessing
import os
from collections.abc import Callable
from time import perf_counter

from shardscope_telemetry.emit import stages
from shardscope_telemetry.wire import dumps
from shardscope_telemetry.wire.status import CODES, ENTERED, PAGE_BYTES, STAGE, InHand, Producer, Status, live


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
        dumps.write_on_signal(self._workers_end.fileno())  # before the exporter starts, which would too
        stages.clock().status = Status(self._page, self._in_hand)

    def started(self, dataset: str, number: int, pid: int, ready: Callable[[], int]) -> None:
        self._workers_end.close()
        status = Status(self._page, self._in_hand)
        self.producer = Producer(dataset, status, pid, number, ready=ready)
        self.producer.dump_stack = lambda: dumps.fetch(self._dumps.fileno(), pid)
        live.get().producers.add(self.producer)

    def close(self) -> None:
        if producer := self.producer:
            live.get().producers.discard(producer)
            producer.ready, producer.dump_stack, producer.ended = int, list, True
        self._dumps.close()
        self._workers_end.close()


def last_memory(dataset: str, worker: int) -> int | None:
    return live.get().memory.pop((dataset, worker), None)
