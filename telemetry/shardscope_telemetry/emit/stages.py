"""Where the threads that make batches, and those that fetch for them, spend their time."""

import contextlib
import sys
import threading
from collections import defaultdict
from collections.abc import Iterator
from time import perf_counter, process_time
from typing import Any

from shardscope_telemetry import catalogue as metrics
from shardscope_telemetry import identity, machine
from shardscope_telemetry.emit import events, profiler
from shardscope_telemetry.emit.running import CodeClock
from shardscope_telemetry.emit.runtime import runtime
from shardscope_telemetry.emit.sampling import Sampler
from shardscope_telemetry.emit.spent import Doing, Spent, behind_storage, set_apart
from shardscope_telemetry.garbage import collections
from shardscope_telemetry.process import PerProcess
from shardscope_telemetry.redact import public_url
from shardscope_telemetry.wire.messages import Activity
from shardscope_telemetry.wire.status import CODES, ENTERED, FOR_KEYS, STAGE, Status

_PHASES = metrics.REQUEST_SECONDS.labels["phase"]
_MOST_CLOCKS = 1024  # of threads that have ended, in a process that never reports
_USERS_STAGES = metrics.CODE_SECONDS.labels["activity"] if sys.platform == "linux" else ()


class StageClock:
    """One thread's stopwatch. It is in one stage or in none (`""`), and within that in one activity or none.

    A thread that is in an activity but in no stage works for another, as those that read ahead do.
    """

    def __init__(self) -> None:
        self.dataset = self.stage = self.name = self.activity = self.work = ""
        self.url = ""  # the object being worked on; set it freely
        self.entered = perf_counter()  # its stage or, in none, its outermost activity
        self.status, self.thread = Status(), threading.current_thread()
        self.profiled = False  # whether its stages show in torch.profiler
        self.code = CodeClock()
        self._range: Any = None
        self._since = self.entered
        self._spent, self._told = defaultdict[Doing, float](float), defaultdict[Doing, float](float)

    def switch(self, stage: str, dataset: str | None = None, name: str = "") -> str:
        """Enter a stage, which the user calls `name`, and return the one that was left."""
        left, now = self.stage, self._charge()
        if dataset is not None:
            self.dataset = dataset
        self.stage, self.name, self.entered, self.work = stage, name, now, ""
        self.code.switch((self.dataset, stage, name) if stage in _USERS_STAGES else None)
        numbers = self.status.numbers
        numbers[STAGE], numbers[ENTERED] = CODES[stage], now
        if self._range is not None:
            profiler.end(self._range)
        self._range = profiler.begin(stage) if self.profiled and stage else None
        return left

    def do(self, activity: str) -> str:
        """Begin an activity, and return the one that was left."""
        left, now = self.activity, self._charge()
        if not (left or self.stage):
            self.entered = now
        elif self.stage != "storage":  # the rank takes a long stay at one thing for a hang
            self.status.numbers[ENTERED] = now
        self.activity = activity
        return left

    def rebook(self, seconds: float, timed_as: str, activity: str) -> None:
        """For time that turns out to have been another activity. The first is that much less from now on."""
        self._charge()
        for each, more in ((timed_as, -seconds), (activity, seconds)):
            self._spent[self.dataset, self.stage, each, self.name] += more

    def news(self) -> Iterator[tuple[Doing, float]]:
        """For another thread: the seconds since it last asked, with those of what is under way."""
        spent = self._spent.copy()  # first, so that a race counts too little, which the next call makes up
        if any((doing := (self.dataset, self.stage, self.activity, self.name))[1:3]):
            spent[doing] += perf_counter() - self._since
        for doing, seconds in spent.items():
            if (more := seconds - self._told[doing]) > 0:
                self._told[doing] = seconds
                yield doing, more

    def _charge(self) -> float:
        now = perf_counter()
        since, self._since = self._since, now
        if self.stage or self.activity:
            self._spent[self.dataset, self.stage, self.activity, self.name] += now - since
        return now


class timed:
    """Around one of the catalogue's `ACTIVITIES`, in any thread. An inner one interrupts it."""

    def __init__(self, activity: str, dataset: str | None = None, url: str | None = None) -> None:
        self._activity, self._dataset, self._url = activity, dataset, url

    def __enter__(self) -> None:
        own = self._clock = clock()
        self._left = own.do(self._activity)
        if self._dataset is not None and not own.stage:
            own.dataset, own.url = self._dataset, self._url or ""

    def __exit__(self, *_: object) -> None:
        self._clock.do(self._left)


def clock_in_a_stage() -> StageClock | None:
    """For code that users also call outside any loader, where it must start no telemetry."""
    own: StageClock | None = getattr(_of_thread.get(), "clock", None)
    return own if own and own.stage else None


def timed_in_a_stage(activity: str) -> contextlib.AbstractContextManager[None]:
    return timed(activity) if clock_in_a_stage() else contextlib.nullcontext()


def name_the_work(words: str) -> None:
    """What stands for the line among the hottest, where no code of the user's runs, until the stage ends."""
    if own := clock_in_a_stage():
        own.work = words


@contextlib.contextmanager
def starting_up(dataset: str) -> Iterator[None]:
    """Around the user's code that runs before a pass, so that its lines are sampled too."""
    starting = _clocks.get().sampler.starting
    starting[threading.get_ident()] = dataset
    try:
        yield
    finally:
        del starting[threading.get_ident()]


class _Clocks:
    def __init__(self) -> None:
        self._all: set[StageClock] = set()
        self._used = process_time(), machine.queued_seconds("self"), 0.0
        self._recorder = recorder = runtime.get().recorder
        if runtime.get().enabled:
            collections.get()  # which times them from now on
        self.sampler = sampler = Sampler(recorder)
        recorder.samplers.append(
            lambda: sampler.look(
                (each.thread.ident or 0, each.dataset, each.status, each.code.is_first, each.work)
                for each in self._all.copy()
                if each.stage
            )
        )
        recorder.activity_sources.append(self._report)

    def add(self) -> StageClock:
        if len(self._all) >= _MOST_CLOCKS:
            self._all -= {each for each in self._all.copy() if not each.thread.is_alive()}
        self._all.add(made := StageClock())
        return made

    def _report(self) -> list[Activity]:
        clocks, spent = self._all.copy(), defaultdict[Doing, float](float)
        self._all -= {each for each in clocks if not each.thread.is_alive()}
        for each in clocks:
            for doing, seconds in each.news():
                spent[doing] += seconds
            for (dataset, stage, name), state, seconds in each.code.news():
                labels = {"dataset": dataset, "activity": stage, "name": name, "state": state}
                self._recorder.add(metrics.CODE_SECONDS, seconds, labels)
        for (dataset, _, phase, _), seconds in spent.items():
            if phase in _PHASES:
                self._recorder.add(metrics.REQUEST_SECONDS, seconds, {"dataset": dataset, "phase": phase})
        self._count(work := behind_storage(spent))
        of_store = {each: seconds for each, seconds in work.items() if _stage_of(each[1]) in _STORE_STAGES}
        for_keys = bool(of_store) and max(of_store, key=of_store.__getitem__)[1] == "credentials"
        return [
            self._activity(each, for_keys) for each in clocks if each.stage or (each.activity and each.url)
        ]

    def _count(self, work: Spent) -> None:
        add = self._recorder.add
        for (dataset, activity, _), seconds in work.items():
            if activity != "receive":  # which is in the trainer's process
                add(metrics.STAGE_SECONDS, seconds, {"dataset": dataset, "stage": _stage_of(activity)})
        if identity.worker() is not None and work:
            used = process_time(), machine.queued_seconds("self"), collections.get().seconds()
            cpu, queued, garbage = (max(now - then, 0) for now, then in zip(used, self._used, strict=True))
            self._used = used
            labels = {"dataset": max(work, key=work.__getitem__)[0]}
            add(metrics.WORKER_CPU, cpu, labels)
            add(metrics.WORKER_QUEUED, queued, labels)
            work = set_apart(set_apart(work, garbage, "gc"), queued, "run_queue")
        for (dataset, activity, name), seconds in work.items():
            add(metrics.WORK_SECONDS, seconds, {"dataset": dataset, "activity": activity, "name": name})

    def _activity(self, own: StageClock, for_keys: bool) -> Activity:
        own.status.numbers[FOR_KEYS] = for_keys
        call, now = self.sampler.long_call(own.thread.ident or 0, own.status), perf_counter()
        return Activity(
            dataset=own.dataset,
            stage=own.stage and own.status.stage,
            url=call.url or public_url(own.url),
            began=own.entered,
            sample=call.sample,
            sample_seconds=now - call.began if call.sample else 0.0,
            together=call.together,
        )


_STORE_STAGES = ("storage", "credentials")
_clocks, _of_thread = PerProcess(_Clocks), PerProcess(threading.local)


def _stage_of(activity: str) -> str:
    return metrics.ACTIVITIES[activity].stage


def clock() -> StageClock:
    """The calling thread's clock."""
    found: StageClock | None = getattr(_of_thread.get(), "clock", None)
    if found is None:
        clocks = _clocks.get()
        runtime.get().ensure_started()
        found = _of_thread.get().clock = clocks.add()
    return found


def count_shared_memory_miss() -> None:
    events.add(metrics.SHARED_MEMORY_MISSES, dataset=clock().dataset)


@contextlib.contextmanager
def waiting_for_storage(url: str, dataset: str) -> Iterator[None]:
    """Around any wait for the store by the thread that consumes the data."""
    own = clock()
    own.url = own.status.awaited_url = url
    outer = own.stage, own.dataset if own.stage else None, own.name
    own.switch("storage", dataset)
    try:
        yield
    finally:
        own.switch(*outer)
