"""What runs in a worker.

The main thread makes batches. A second thread listens to the trainer, so that a stop is heard and a finished
batch is sent even while the next one is stuck.

Each message of batches costs the worker one *credit*, which it gets back when the trainer takes the first of
them. That is what bounds prefetching. A message that the listening thread sends early is not *paid* for.
"""

import contextlib
import fcntl
import functools
import gc
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Generator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from shardscope.pipeline.items import described
from shardscope.pipeline.nodes.tree import Tree
from shardscope.pipeline.position.patches import patch_between
from shardscope.pipeline.run.collating import Collation
from shardscope.pipeline.run.deliveries import Assignment, Delivery, deliveries
from shardscope.pipeline.stages.in_hand import SharedInHand
from shardscope.workers import handover, torch_internals
from shardscope_telemetry.emit import stages
from shardscope_telemetry.emit.monitor import Monitor
from shardscope_telemetry.process import PerProcess

# Schedulers send these to every process of a job, and the trainer may catch them to save a checkpoint.
_FOR_THE_TRAINER = (
    signal.SIGINT,
    signal.SIGTERM,
    signal.SIGHUP,
    signal.SIGUSR1,
    signal.SIGUSR2,
    signal.SIGXCPU,
)
# Batches that are quick to make travel several to a message, since a message can cost more than they do.
# So the burst after one call of a tokenizer takes one credit, and workers need not wait for each other.
_QUICK_SECONDS, _MOST_AT_ONCE, _MOST_BYTES = 0.005, 32, 8 << 20
_LOOK_SECONDS = 0.05  # between the listening thread's looks for batches that wait to be sent
_STOP_SECONDS = 3.0
# One of them may be all that holds some of the trainer's tensors, which a forked worker must never free.
_trainers_handlers: list[Any] = []


def _close_all(connections: set[Connection]) -> None:
    for each in connections:
        each.close()


# Connections that a forked child must not keep open, or the other end would never see them close.
held_open = PerProcess(set[Connection], _close_all)

Make = Callable[..., Generator[Delivery, None, None]]  # with the arguments of `deliveries`


@dataclass(frozen=True)
class Setup:
    """What all workers of a loader are started with."""

    dataset: Any  # the user's, for `get_worker_info()`
    tree: Tree
    collation: Collation
    worker_init_fn: Callable[[int], None] | None
    base_seed: int
    workers: int
    prefetch: int  # messages that may wait for the trainer
    persistent: bool  # it waits for another assignment
    deliveries: Make = deliveries  # what it makes of one


class Start(NamedTuple):
    serial: int  # of the pass
    assignment: Assignment | None  # None only stops the pass before


class Failure(NamedTuple):
    error: bytes
    traceback: str


# The trainer sends a `Start`, a pass's serial to give one credit back, or this.
EXIT = None


class _Exit(BaseException):
    pass


def _unless_exit(report: Callable[[Any], Any], unraisable: Any) -> None:
    """A stop that interrupts a finalizer is lost, which is no fault: the worker ends after its batch."""
    if unraisable.exc_type is not _Exit:
        report(unraisable)


def work(
    setup: Setup,
    number: int,
    trainer: Connection,
    lifeline: Connection,
    memory: handover.SharedMemory,
    in_hand: SharedInHand,
    monitor: Monitor,
) -> None:
    with contextlib.suppress(_Exit):
        _Worker(setup, trainer, lifeline, memory, in_hand).serve(number, monitor)


class _Worker:
    def __init__(
        self,
        setup: Setup,
        trainer: Connection,
        lifeline: Connection,
        memory: handover.SharedMemory,
        in_hand: SharedInHand,
    ) -> None:
        self._setup, self._trainer, self._memory, self._in_hand = setup, trainer, memory, in_hand
        self._start, self._credit = Start(-1, None), 0
        self._exiting = self._interruptible = False
        self._changed = threading.Condition()
        self._outbox: list[tuple[int, handover.Packed | Failure]] = []
        self._sending = threading.Lock()
        signal.set_wakeup_fd(-1)
        for each in _FOR_THE_TRAINER:  # not to SIG_IGN, which programs that it starts would inherit
            _trainers_handlers.append(signal.signal(each, self._on_signal))
        sys.unraisablehook = functools.partial(_unless_exit, sys.unraisablehook)
        held_open.get().add(trainer)
        os.set_inheritable(trainer.fileno(), False)
        # When the trainer dies, Linux then kills this process, even if it is stuck in native code.
        signal.signal(signal.SIGIO, signal.SIG_DFL)
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)

    def serve(self, number: int, monitor: Monitor) -> None:
        setup, failure = self._setup, None
        torch_internals.become_worker(number, setup.workers, setup.base_seed, setup.dataset)
        threading.Thread(target=self._listen, name="shardscope-worker", daemon=True).start()
        monitor.enter()
        if setup.worker_init_fn:
            try:
                with stages.starting_up(setup.tree.pipeline.name):
                    setup.worker_init_fn(number)
            except Exception as error:
                failure = _failure(error)
        gc.freeze()  # or each full collection would walk all that the imports and worker_init_fn have left
        handover.keep_freed_batches()
        served = -1
        while start := self._next_start(served):
            served = start.serial
            if start.assignment:
                outcome = failure or self._run(start, start.assignment)
                if outcome:
                    self._outbox.append((served, outcome))
                self._flush()
                if not setup.persistent:
                    return

    def _next_start(self, served: int) -> Start | None:
        with self._changed:
            self._changed.wait_for(lambda: self._exiting or self._start.serial != served)
            return None if self._exiting else self._start

    def _run(self, start: Start, assignment: Assignment) -> Failure | None:
        made = self._setup.deliveries(self._setup.tree, assignment, self._setup.collation, self._in_hand)
        places = dict(assignment.places)
        try:
            with contextlib.closing(made):
                while self._take_credit(start):
                    room = _MOST_BYTES
                    for _ in range(_MOST_AT_ONCE):
                        until = time.perf_counter() + _QUICK_SECONDS
                        if (packed := self._packed_next(made, places)) is None:
                            return None
                        self._outbox.append((start.serial, packed))
                        room -= sum(packed.sizes) + packed.decoded_bytes
                        if room <= 0 or time.perf_counter() > until or self._start is not start:
                            break
                    self._flush()
        except Exception as error:
            return _failure(error)
        return None

    def _packed_next(self, made: Any, places: dict[int, Any]) -> handover.Packed | None:
        """Its place travels as a patch to the one before, which `places` keeps."""
        self._interruptible = True
        try:
            delivery: Delivery | None = next(made, None)
        finally:
            self._interruptible = False
        if delivery is None:
            return None
        try:
            with stages.timed("handover"):
                partition, place, *rest, ids = delivery
                patch, places[partition] = patch_between(places[partition], place), place
                packed = self._memory.pack((partition, patch, *rest, self._in_hand.pickled(ids)))
        except Exception as cause:
            error = handover.unpicklable(delivery.batch, cause)
            error.add_note(f"The batch starts with the sample {described(delivery.ids[0])}.")
            raise error from None
        if isinstance(delivery.batch, handover.Encoded):
            return packed._replace(decoded_bytes=delivery.batch.decoded_bytes)
        return packed

    def _take_credit(self, start: Start) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._credit > 0 or self._exiting or self._start is not start)
            if self._exiting or self._start is not start:
                return False
            self._credit -= 1
            return True

    def _flush(self, paid: bool = True) -> None:
        with self._sending, contextlib.suppress(OSError):  # the trainer has gone, which `_listen` hears
            if count := len(self._outbox):
                message = pickle.dumps((self._outbox[:count], paid))
                del self._outbox[:count]
                with stages.timed("handover"):
                    self._trainer.send_bytes(message)
            elif paid:  # the listening thread has sent the batches unpaid, so the credit is unused
                with self._changed:
                    self._credit += 1

    def _listen(self) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                if not self._trainer.poll(_LOOK_SECONDS):
                    self._flush(paid=False)
                elif (message := self._trainer.recv()) is EXIT:
                    break
                else:
                    self._hear(message)
        with self._changed:
            self._exiting = True
            self._changed.notify()
        # Interrupt the batch under way. If the main thread is stuck in native code, end without it.
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
        time.sleep(_STOP_SECONDS)
        os._exit(0)

    def _hear(self, message: Start | int) -> None:
        with self._changed:
            if isinstance(message, Start):
                self._start, self._credit = message, self._setup.prefetch
            elif message == self._start.serial:
                self._credit += 1
            self._changed.notify()

    def _on_signal(self, *_: Any) -> None:
        if self._exiting and self._interruptible:
            self._interruptible = False
            raise _Exit


def _failure(error: Exception) -> Failure:
    try:
        pickled = pickle.dumps(error)
        pickle.loads(pickled)
    except Exception:  # such as one whose constructor takes other arguments than it keeps
        pickled = pickle.dumps(RuntimeError(f"{type(error).__name__}: {error}"))
    return Failure(pickled, "".join(traceback.format_exception(error)))
