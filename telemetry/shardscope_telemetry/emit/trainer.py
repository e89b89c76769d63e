"""Times the training loop from outside: waiting for a batch, and working on one.

Loaders may be zipped, wrapped, or read inside another's step. Each moment of a thread still counts once:
for the innermost pass that is being waited for, or else as the step of those whose batches are in use.
On a GPU, the part of a wait that it worked through counts as the step too.
"""

import contextlib
import functools
import itertools
import math
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from time import perf_counter
from typing import Any, Literal, TypeVar

from shardscope_telemetry import log_context
from shardscope_telemetry.catalogue import (
    BATCHES,
    DEVICE_IDLE,
    EPOCH,
    TRAINER_STEP,
    TRAINER_STEPPING,
    TRAINER_WAIT,
    TRAINER_WAITING,
)
from shardscope_telemetry.emit import events, profiler, stages
from shardscope_telemetry.emit.idle import FindDevice, Gaps, no_device
from shardscope_telemetry.emit.runtime import runtime
from shardscope_telemetry.findings import LEAST_LONG_STEP, ending_of
from shardscope_telemetry.loaders import LoaderSettings, loaders
from shardscope_telemetry.process import PerProcess
from shardscope_telemetry.wire.status import TRIFLE_SECONDS, Producer, Wait, live

T = TypeVar("T")


class _Timeline:
    def __init__(self) -> None:
        self.charged_until = perf_counter()
        self.waiting: list[_Timer] = []  # outermost first
        self.stepping: list[_Timer] = []  # in the order that their batches came
        self.gaps = Gaps()
        # Another thread reads this one's CPU time by it. macOS has none.
        self.cpu_clock = (
            time.pthread_getcpuclockid(threading.get_ident()) if sys.platform == "linux" else None
        )


_of_thread = PerProcess(threading.local)  # a forked child must not touch the device's marks in its parent's
_serials = itertools.count()
_latest = PerProcess(dict[str, "_Timer"])  # each loader's pass
_LONG_STEP_TIMES = 10
_MANY_BUILDS = 3
_IDLE_STEP, _MANY_SKIPPED, _STEPS_IN_A_ROW = 0.001, 32, 3
_WORTH_TIMING_BYTES = 16 << 10  # of a pickle
_LONG_FIRST_STEP = 60.0  # it may compile the model


class _Timer:
    """One pass's part of its thread's time."""

    def __init__(self, dataset: str, device: FindDevice) -> None:
        self._dataset, self._device = dataset, device
        self._line: _Timeline = vars(_of_thread.get()).setdefault("timeline", _Timeline())
        self._waits, self._steps, self._batches, self._idle = (
            events.tally(each, dataset=dataset) for each in (TRAINER_WAIT, TRAINER_STEP, BATCHES, DEVICE_IDLE)
        )
        self._live, self._clock = live.get(), stages.clock()
        self._own_thread = Producer(dataset, self._clock.status, os.getpid(), thread=threading.get_ident())
        self._own_thread.stepping, self._own_thread.long_step = self._stepping, self._long_step
        self._serial, self._number = next(_serials), 0  # of this pass, and of its wait
        self._range: Any = None
        self.awaited: Producer | None = None
        self.known_activity = ""  # of the wait under way
        self.is_preparing = False  # and so keeps that activity, whomever it waits for
        self._live.producers.add(self._own_thread)
        self._live.loop = threading.get_ident(), dataset
        self._live.passes.add(self._wait)
        self._seconds = 0.0  # of the wait or step under way
        self._unbooked = 0.0  # of waits too short for the observer to take one by one
        self._hidden = 0.0  # waiting that the device worked through, and that no step has taken yet
        self._taken: deque[float] = deque()  # from its steps, by threads that held the GIL to receive batches
        self._asked = self._received = math.inf
        self._received_step = 0  # the optimizer step of the batch in hand
        self._drew_on_another = False
        self._in_a_row = 0  # steps that did some work, until the loop has got going
        before = _latest.get().get(dataset)
        self._idle_before = before._steps.row[0] if before and before._in_a_row < _STEPS_IN_A_ROW else 0
        events.set_gauge(TRAINER_WAITING, self.current_wait, self, dataset=dataset)
        events.set_gauge(TRAINER_STEPPING, self.current_step, self, dataset=dataset)

    def current_wait(self) -> float:
        line = self._line
        return self._seconds + perf_counter() - line.charged_until if line.waiting[-1:] == [self] else 0.0

    def current_step(self) -> float:
        line = self._line
        if self not in line.stepping:
            return 0.0
        is_running = line.stepping[-1:] == [self] and not line.waiting
        return self._seconds + (perf_counter() - line.charged_until) * is_running

    @contextlib.contextmanager
    def holding_the_gil(self) -> Iterator[None]:
        """For another thread. A step that sleeps, or runs in native code, loses nothing meanwhile.

        A thread that wants the GIL wakes now and then to ask for it, so its CPU time moves, but hardly.
        """
        line = self._line
        if line.cpu_clock is None or line.waiting or line.gaps.is_device_behind:
            yield
            return
        began, own, trainers = perf_counter(), time.thread_time(), _cpu_seconds(line.cpu_clock)
        yield
        if (ran := _cpu_seconds(line.cpu_clock) - trainers) > 0:
            self._taken.append(max(min(time.thread_time() - own, perf_counter() - began - ran), 0.0))

    def ask(self, waited: float = 0.0) -> None:
        if not self._line.waiting:
            self._line.gaps.begin(self._device)
        self._asked = self._end_step()
        self._seconds += waited
        if waiting := self._line.waiting:
            loaders.get().parts[waiting[-1]._dataset].add(self._dataset)
        waiting.append(self)
        self._clock.profiled = profiler.is_running()
        if self._clock.profiled:
            self._range = profiler.begin("wait")

    def receive(self) -> None:
        line = self._line
        self._received = self._charge()
        line.waiting.remove(self)
        # If an inner loader has counted this batch, only the wrapper's own time is booked.
        self._end_wait(counts=not self._drew_on_another)
        if line.gaps.open and not line.waiting:
            line.gaps.end(self._device, is_last=False)
        if not self._drew_on_another:
            self._batches.add()
            self._live.batches[self._dataset] += 1
            line.stepping.append(self)
        self._seconds, self._drew_on_another = 0.0, False
        if line.waiting:
            line.waiting[-1]._drew_on_another, line.waiting[-1].known_activity = True, "computing"

    def close(self, failed: bool) -> None:
        self._end_step()
        if self in self._line.waiting:  # for an error, or for the news that the pass is over
            self._line.waiting.remove(self)
            self._end_wait(counts=failed)
        if not self._line.waiting:
            self._line.gaps.end(self._device, is_last=True)
        self._steps.row[-1] += max(self._hidden, 0.0)
        self._live.passes.discard(self._wait)
        self._live.producers.discard(self._own_thread)
        self._own_thread.ended = True
        for gauge in (TRAINER_WAITING, TRAINER_STEPPING):
            if self._dataset in self._live.batches:  # and not one of the sources that a mix only builds
                events.set_gauge(gauge, 0.0, dataset=self._dataset)
            events.set_gauge(gauge, None, self, dataset=self._dataset)
        self._live.on_pass_end()

    def _wait(self) -> Wait | None:
        """The wait under way, for another thread."""
        number, producer, activity, step = self._number, self.awaited, self.known_activity, self._step()
        seconds, gaps = self.current_wait(), self._line.gaps
        unsure = gaps.unsure_seconds if gaps.open else 0.0
        if seconds < TRIFLE_SECONDS or number != self._number:
            return None
        key = self._serial, number
        return Wait(key, self._dataset, step, seconds, activity, producer or self._own_thread, unsure)

    def _stepping(self) -> float:
        line = self._line
        return perf_counter() - line.charged_until if line.stepping[-1:] == [self] and not line.waiting else 0

    def _long_step(self) -> float:
        seconds, steps = self._stepping(), sum(self._steps.row[:-1])
        usual = _LONG_STEP_TIMES * self._steps.row[-1] / steps if steps else _LONG_FIRST_STEP
        return seconds if seconds >= max(usual, LEAST_LONG_STEP) else 0.0

    def _step(self) -> int:
        return self._live.step(self._dataset)

    def _end_wait(self, counts: bool) -> None:
        step = self._received_step = self._step()
        wait = (
            (self._serial, self._number),
            self._dataset,
            step,
            self._seconds,
            self.known_activity,
            self.awaited,
        )
        if gap := self._line.gaps.open:
            gap.waits.append((self._seconds, functools.partial(self._book_idle, wait, counts)))
        else:
            self._book(wait, counts, self._seconds)
        self._number += 1
        self.awaited, self.known_activity = None, ""
        if self._range is not None:
            profiler.end(self._range)
            self._range, self._clock.profiled = None, bool(self._line.waiting)

    def _book(self, wait: tuple[Any, ...], counts: bool, lost: float) -> None:
        self._unbooked += lost
        if self._unbooked >= TRIFLE_SECONDS or wait[3] >= TRIFLE_SECONDS:
            self._live.finished_waits.append((wait, self._unbooked))
            self._unbooked = 0.0
        if counts:
            self._waits.add(lost)
        else:
            self._waits.row[-1] += lost

    def _book_idle(self, wait: tuple[Any, ...], counts: bool, idle: float) -> None:
        self._book(wait, counts, idle)
        self._idle.add(idle)
        hidden = Wait(*wait).seconds - idle  # below 0 if the device also waited for the batch to be copied
        if counts and not self._own_thread.ended:
            self._hidden += hidden
        else:
            self._steps.row[-1] += max(hidden, 0.0)

    def _end_step(self) -> float:
        now = self._charge()
        if self in self._line.stepping:
            self._line.stepping.remove(self)
            seconds, self._seconds, self._hidden = self._seconds + self._hidden, 0.0, 0.0
            if seconds < 0:
                seconds, self._hidden = 0.0, seconds
            if self._taken:
                taken = min(sum(self._taken.popleft() for _ in range(len(self._taken))), seconds)
                self._book(
                    ((self._serial, -1), self._dataset, self._step(), taken, "receive", None), False, taken
                )
                seconds -= taken
            self._steps.add(seconds)
            if self._in_a_row < _STEPS_IN_A_ROW:
                self._watch_for_skipping(seconds)
            number = self._live.batches[self._dataset] - 1
            self._live.turns.append(
                (self._dataset, number, self._asked, self._received, now, self._received_step)
            )
        return now

    def _watch_for_skipping(self, seconds: float) -> None:
        self._in_a_row = self._in_a_row + 1 if seconds >= _IDLE_STEP else 0
        if self._in_a_row == _STEPS_IN_A_ROW and (skipped := self._steps.row[0]) >= _MANY_SKIPPED:
            fact = f"The loop took the first {skipped:,.0f} batches of a pass without working on them."
            change = "if it skips them to resume, load_state_dict(), which need not read what came before"
            events.circumstance(self._dataset, "loop", fact, change)
        elif self._in_a_row == _STEPS_IN_A_ROW and self._idle_before >= _MANY_SKIPPED:
            fact = f"The loop took a pass of {self._idle_before:,.0f} batches without working on them."
            change = "if it counts them, len(loader), which shardscope index makes known"
            events.circumstance(self._dataset, "loop", fact, change)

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


def _cpu_seconds(clock: int) -> float:
    with contextlib.suppress(OSError):  # the thread has ended
        return time.clock_gettime(clock)
    return 0.0


def unpickling(size: int) -> contextlib.AbstractContextManager[None]:
    """Around that of a batch, within `timed("receive")`: what it takes from the step counts as waiting."""
    timer = _latest.get().get(stages.clock().dataset) if size >= _WORTH_TIMING_BYTES else None
    return timer.holding_the_gil() if timer else contextlib.nullcontext()


@contextlib.contextmanager
def preparing(dataset: str, activity: Literal["open", "sampler", "seek"]) -> Iterator[None]:
    """Around what comes before a pass, for which the trainer waits as it does for a batch."""
    if runtime.get().rank is None:
        yield
        return
    timer = _Timer(dataset, no_device)
    timer.ask()
    timer.known_activity, timer.is_preparing = activity, True
    try:
        yield
    finally:
        timer.close(failed=False)


def count_build(dataset: str, source: int) -> None:
    """`source` tells apart datasets of one name."""
    builds = loaders.get().builds
    builds[source] += 1
    if builds[source] >= _MANY_BUILDS:
        fact = f"The dataset has been built {builds[source]:,} times, and finds its files anew each time."
        events.circumstance(dataset, "start", fact, "building it once, before the loop")


def _waiting_timer() -> _Timer | None:
    line: _Timeline | None = getattr(_of_thread.get(), "timeline", None)
    return line.waiting[-1] if line and line.waiting else None


def awaited_dataset() -> str:
    """That of the pass which this thread is waiting for, if any."""
    return timer._dataset if (timer := _waiting_timer()) else ""


def awaits(worker: Producer | None, replaces_dead: bool) -> None:
    """The wait under way is for this worker's batch."""
    if worker and (timer := _waiting_timer()) and not timer.is_preparing:
        timer.awaited, timer.known_activity, worker.replaces_dead = worker, "", replaces_dead


def waits_for(what: Literal["startup", "other_rank"]) -> None:
    """The wait under way is for no worker in particular."""
    if (timer := _waiting_timer()) and not timer.is_preparing:
        timer.awaited, timer.known_activity = None, what


def describe(dataset: str, setup: LoaderSettings) -> None:
    """The settings in force for the pass that is starting."""
    known = loaders.get()
    passes = known.setups[dataset].passes if dataset in known.setups else 0
    known.setups[dataset], known.workers[dataset] = setup._replace(passes=passes + 1), setup.workers


def delivered(dataset: str, rows: int) -> None:
    live.get().rows[dataset] += rows


def timed_pass(
    batches: Iterable[T],
    dataset: str,
    epoch: int,
    is_complete: Callable[[], bool] = lambda: False,
    workers: int = 0,
    device: FindDevice = no_device,
    batches_per_step: int | None = None,
    start_seconds: float = 0.0,
) -> Iterator[T]:
    """One pass over `batches`. Starting the iterator, and so the workers, counts as waiting.

    `is_complete` tells a trainer that stops asking after the last batch from one that leaves early.
    `start_seconds` is the waiting so far, if the iterator was started beforehand.
    """
    events.announce(dataset)
    loaders.get().workers[dataset] = workers
    span = events.Span(EPOCH, events.application_span(), dataset=dataset, epoch=epoch)
    events.set_epoch(dataset, span.context)
    if rank := runtime.get().rank:
        rank.begin_pass(dataset, epoch, span.context.span_id)
    live.get().batches.setdefault(dataset, 0)
    timer = _Timer(dataset, device if runtime.get().enabled else no_device)
    _latest.get()[dataset] = timer
    if batches_per_step:
        live.get().start_a_step(dataset, batches_per_step)
    live.get().failure = None
    is_finalizing = sys.is_finalizing  # a pass left open is closed after this module's names have gone
    count, outcome, error = 0, "cancelled", None
    try:
        timer.ask(start_seconds)
        for batch in batches:
            timer.receive()
            count += 1
            yield batch
            log_context.remember()
            timer.ask()
        outcome = "ok"
    except GeneratorExit:
        outcome = "ok" if is_complete() else outcome
        raise
    except Exception as failure:
        outcome, error = "failed", type(failure).__name__
        live.get().failure = live.get().last_failure = ending_of(failure, time.time(), dataset)
        raise
    finally:
        if not is_finalizing():
            timer.close(outcome == "failed")
            events.end_epoch(dataset, span.context)
            span.end(error, batches=count, outcome=outcome)
