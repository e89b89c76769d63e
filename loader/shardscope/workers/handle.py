"""One worker, from the trainer's side: its process, and the thread that receives during the step."""

import contextlib
import os
import pickle
import signal
import socket
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from shardscope.pipeline.run.deliveries import Assignment, Delivery
from shardscope.pipeline.stages.in_hand import SharedInHand
from shardscope.workers import process
from shardscope.workers.handover import Packed, Room, SharedMemory
from shardscope_telemetry.catalogue import BATCH_BYTES
from shardscope_telemetry.emit import events, stages
from shardscope_telemetry.emit.monitor import Monitor

_HOW_TO_PICKLE = (
    "Workers that are not forked, as on macOS and from Python 3.14, get the dataset and collate_fn by "
    "pickling. Use functions and classes from the top level of a module, or functools.partial, in place of "
    'lambdas and nested ones. On Linux you can also pass multiprocessing_context="fork".'
)


class WorkerTracebackError(Exception):
    """Stands as the cause of an error that came from a worker."""


@dataclass
class Inbox:
    """What has arrived in one pass, each with whether taking it earns the worker a credit."""

    serial: int = -1  # of no pass
    on_arrival: Callable[[Delivery], Delivery] = lambda delivery: delivery
    room: Room | None = None
    items: deque[tuple[Delivery | BaseException, bool]] = field(default_factory=deque)


class Worker:
    def __init__(self, context: Any, setup: process.Setup, number: int, arrived: threading.Condition) -> None:
        self.number, self.in_hand = number, SharedInHand()
        self.monitor = Monitor(self.in_hand)
        self.inbox, self._dataset = Inbox(), setup.tree.pipeline.name
        self.gone = False  # it has closed its end, and all that it sent is in the inbox
        self._code: int | None = None
        self._arrived, self._memory = arrived, SharedMemory()
        self._connection, theirs = context.Pipe()
        their_lifeline, self._lifeline = context.Pipe(duplex=False)
        process.held_open.get().update((self._connection, self._lifeline))
        arguments = (setup, number, theirs, their_lifeline, self._memory, self.in_hand, self.monitor)
        self._process = context.Process(
            target=process.work, args=arguments, name=f"shardscope-worker-{number}", daemon=True
        )
        self._thread = threading.Thread(target=self._receive, name="shardscope-inbox", daemon=True)
        try:
            with theirs, their_lifeline:
                self._process.start()
        except BaseException as error:
            self._close()
            if isinstance(error, pickle.PickleError | AttributeError | TypeError):
                error.add_note(_HOW_TO_PICKLE)
            raise
        self.pid: int = self._process.pid
        self.monitor.started(self._dataset, number, self.pid, lambda: len(self.inbox.items))

    def listen(self) -> None:
        """Call it once all workers have started, so that none is forked while this thread runs."""
        self._thread.start()

    def start_pass(self, inbox: Inbox, assignment: Assignment | None) -> None:
        self.inbox = inbox
        self.tell(process.Start(inbox.serial, assignment))

    def end_pass(self) -> None:
        """Lets go of the pass's batches and pinned memory, without waiting for the collector."""
        inbox, self.inbox = self.inbox, Inbox()
        inbox.items.clear()

    def tell(self, message: Any) -> None:
        with contextlib.suppress(OSError):  # it has died, which the inbox will show
            self._connection.send_bytes(pickle.dumps(message))

    def reap(self, deadline: float) -> int:
        """Waits for it to end, kills it at the deadline, and gives its exit code."""
        if self._code is not None:
            return self._code
        if self._thread.ident and self._thread is not threading.current_thread():
            self._thread.join(max(deadline - time.monotonic(), 0))
        if not self.gone:  # by pid, since `Process.kill` does nothing once the fork server has died
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)
        self._process.join(max(deadline - time.monotonic(), 0.2))
        self._process.kill()
        self._process.join()
        code = self._code = int(self._process.exitcode)
        self._close()
        self._process.close()
        return code

    def _close(self) -> None:
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            with (
                contextlib.suppress(OSError),
                socket.socket(fileno=os.dup(self._connection.fileno())) as copy,
            ):
                copy.shutdown(socket.SHUT_RDWR)
            self._thread.join()
        self.end_pass()
        process.held_open.get().difference_update((self._connection, self._lifeline))
        for each in (self._connection, self._lifeline, self._memory, self.monitor):
            each.close()

    def _receive(self) -> None:
        self._arrays, self._objects = (
            events.tally(BATCH_BYTES, dataset=self._dataset, kind=each) for each in ("arrays", "objects")
        )
        with contextlib.suppress(EOFError, OSError):
            while True:
                message = self._connection.recv_bytes()
                with stages.timed("receive", self._dataset):
                    (items, paid), inbox = pickle.loads(message), self.inbox
                    opened = [
                        self._opened(inbox, item)
                        for serial, item in items
                        if self._is_wanted(inbox, serial, item)
                    ]
                with self._arrived:
                    inbox.items.extend((item, paid and not at) for at, item in enumerate(opened))
                    self._arrived.notify_all()
                del opened, inbox, message  # or the last batches would live until the next arrive
        with self._arrived:
            self.gone = True
            self._arrived.notify_all()

    def _is_wanted(self, inbox: Inbox, serial: int, item: Packed | process.Failure) -> bool:
        if serial != inbox.serial and isinstance(item, Packed):
            self._memory.discard(item)
        return serial == inbox.serial

    def _opened(self, inbox: Inbox, item: Packed | process.Failure) -> Delivery | BaseException:
        try:
            if isinstance(item, Packed):
                self._objects.add(item.sizes[0])
                self._arrays.add(sum(item.sizes) - item.sizes[0])
                return inbox.on_arrival(Delivery(*self._memory.unpack(item, inbox.room)))
            error: BaseException = pickle.loads(item.error)
            error.__cause__ = WorkerTracebackError(f"in worker {self.number}:\n{item.traceback}")
            return error
        except Exception as failure:
            return failure
