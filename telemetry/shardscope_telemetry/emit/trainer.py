"""Times the training loop from outside: waiting for a batch, and working on one.

Loaders may be zipped, wrapped, or read inside another's step. Each moment of a thread still counts once:
for the innermost pass that is being waited for, or else as the step of those whose batches are in use.
"""

import contextlib
import math
import threading
from collections.abc import Callable, Iterable, Iterator
from time import perf_counter
from typing import TypeVar

from shardscope_telemetry.catalogue import (
    BATCHES,
    EPOCH,
    TRAINER_STEP,
    TRAINER_WAIT,
    TRAINER_WAITING,
    WAIT_CAUSES,
)
from shardscope_telemetry.emit import events
from shardscope_telemetry.loaders import loaders

T = TypeVar("T")


class _Timeline:
    def __init__(self) -> None:
        self.charged_until = perf_counter()
        self.waiting: list[_Timer] = []  # outermost first
        self.stepping: list[_Timer] = []  # in the order that their batches came


_of_thread = threading.local()


class _Timer:
    """One pass's part of its thread's time."""

    def __init__(self, dataset: str) -> None:
        self._dataset = dataset
        self._line: _Timeline = vars(_of_thread).setdefault("timeline", _Timeline())
        self._waits, self._steps, self._batches = (
            events.tally(each, dataset=dataset) for each in (TRAINER_WAIT, TRAINER_STEP, BATCHES)
        )
        self._wrapping = events.tally(WAIT_CAUSES, dataset=dataset, stage="transform")
        self._seconds = 0.0  # of the wait or step under way
        self._asked = self._received = math.inf
        self._drew_on_another = False

    def current_wait(self) -> float:
        line = self._line
        return self._seconds + perf_counter() - line.charged_until if line.waiting[-1:] == [self] else 0.0

    def ask(self) -> None:
        self._asked = self._end_step()
        if waiting := self._line.waiting:
            loaders.get().parts[waiting[-1]._dataset].add(self._dataset)
        waiting.append(self)

    def receive(self) -> None:
        line = self._line
        self._received = self._charge()
        line.waiting.remove(self)
        if self._drew_on_another:
            # The inner loader has counted this batch, so book only the wrapper's own time, as a transform.
            self._waits.row[-1] += self._seconds
            self._wrapping.add(self._seconds)
        else:
            self._waits.add(self._seconds)
            self._batches.add()
            line.stepping.append(self)
        self._seconds, self._drew_on_another = 0.0, False
        if line.waiting:
            line.waiting[-1]._drew_on_another = True

    def close(self) -> None:
        self._end_step()
        with contextlib.suppress(ValueError):
            self._line.waiting.remove(self)

    def _end_step(self) -> float:
        now = self._charge()
        if self in self._line.stepping:
            self._line.stepping.remove(self)
            self._steps.add(self._seconds)
            self._seconds = 0.0
        return now

    def _charge(self) -> float:
        line, now = self._line, perf_counter()
        seconds, line.charged_until = now - line.charged_until, now
        # Zipped loaders share a step: those whose batches arrived since this pass was last asked.
        owners = line.waiting[-1:] or line.stepping
        if len(owners) > 1:
            owners = [each for each in owners if each._received >= self._asked] or owners[-1:]
        for each in owners:
            each._seconds += seconds / len(owners)
        return now


def timed_pass(
    batches: Iterable[T],
    dataset: str,
    epoch: int,
    is_complete: Callable[[], bool] = lambda: False,
    workers: int = 0,
) -> Iterator[T]:
    """One pass over `batches`. Starting the iterator, and so the workers, counts as waiting.

    `is_complete` tells a trainer that stops asking after the last batch from one that leaves early.
    """
    events.announce(dataset)
    loaders.get().workers[dataset] = workers
    span = events.Span(EPOCH, events.application_span(), dataset=dataset, epoch=epoch)
    events.set_epoch(dataset, span.context)
    timer = _Timer(dataset)
    events.set_gauge(TRAINER_WAITING, timer.current_wait, span, dataset=dataset)
    count, outcome, error = 0, "cancelled", None
    try:
        timer.ask()
        for batch in batches:
            timer.receive()
            count += 1
            yield batch
            timer.ask()
        outcome = "ok"
    except GeneratorExit:
        outcome = "ok" if is_complete() else outcome
        raise
    except Exception as failure:
        outcome, error = "failed", type(failure).__name__
        raise
    finally:
        timer.close()
        events.set_gauge(TRAINER_WAITING, 0.0, dataset=dataset)
        events.set_gauge(TRAINER_WAITING, None, span, dataset=dataset)
        events.end_epoch(dataset, span.context)
        span.end(error, batches=count, outcome=outcome)
