"""Where the threads that make batches spend their time."""

import contextlib
import threading
import weakref
from collections.abc import Iterator
from time import perf_counter, process_time
from typing import Any

from shardscope_telemetry import identity, machine
from shardscope_telemetry.catalogue import SHARED_MEMORY_MISSES, STAGE_SECONDS, WORKER_CPU, WORKER_QUEUED
from shardscope_telemetry.emit import events, profiler
from shardscope_telemetry.emit.runtime import runtime
from shardscope_telemetry.emit.sampling import Sampler
from shardscope_telemetry.ledger import Tally
from shardscope_telemetry.process import PerProcess
from shardscope_telemetry.redact import public_url
from shardscope_telemetry.wire.messages import Activity
from shardscope_telemetry.wire.status import CODES, ENTERED, KEY_WAITERS, STAGE, Status


class StageClock:
    """One thread's stopwatch. It is in one stage at a time, or in none (`""`)."""

    def __init__(self, clocks: "_Clocks") -> None:
        self.stage = ""
        self.url = ""  # the object being worked on; set it freely
        self.entered = perf_counter()
        self._clocks = clocks
        self.dataset = ""
        self.status, self.thread = Status(), threading.get_ident()
        self.profiled = False  # whether its stages show in torch.profiler
        self._range: Any = None
        self._keys_wait_at_entry = 0.0
        self._tallies: dict[tuple[str, str], Tally] = {}

    def switch(self, stage: str, dataset: str | None = None) -> str:
        """Charge the time so far to the current stage, enter another, and return the one that was left."""
        now = perf_counter()
        left, seconds = self.stage, now - self.entered
        if left == "storage":
            # Other threads do the fetching. Time that they waited for credentials is not storage time.
            for_keys = min(seconds, self._clocks.keys_wait() - self._keys_wait_at_entry)
            if for_keys > 0:
                events.add(STAGE_SECONDS, for_keys, dataset=self.dataset, stage="credentials")
                seconds -= for_keys
        if left:
            key = self.dataset, left
            if (tally := self._tallies.get(key)) is None:
                tally = self._tallies[key] = events.tally(STAGE_SECONDS, dataset=self.dataset, stage=left)
            tally.add(seconds)
        if stage == "storage":
            self._keys_wait_at_entry = self._clocks.keys_wait()
        if dataset is not None:
            self.dataset = dataset
        self.stage, self.entered = stage, now
        numbers = self.status.numbers
        numbers[STAGE], numbers[ENTERED] = CODES[stage], now
        if self._range is not None:
            profiler.end(self._range)
        self._range = profiler.begin(stage) if self.profiled and stage else None
        return left


class _Clocks:
    def __init__(self) -> None:
        self.of_thread = threading.local()
        self.all: weakref.WeakValueDictionary[int, StageClock] = weakref.WeakValueDictionary()
        self._lock = threading.RLock()
        self._key_waiters = 0
        self._keys_wait = 0.0  # seconds so far, less the start time of a wait that is under way
        self._used = process_time(), machine.queued_seconds("self")
        self._recorder = recorder = runtime.get().ensure_started()
        self._sampler = sampler = Sampler(recorder)
        recorder.samplers.append(
            lambda: sampler.look((each.thread, each.dataset, each.status) for each in self._living())
        )
        recorder.activity_sources.append(self._activities)

    def keys_wait(self) -> float:
        """For how long, in all, at least one thread has been blocked on keys."""
        with self._lock:
            return self._keys_wait + (perf_counter() if self._key_waiters else 0)

    def count_key_waiter(self, change: int) -> None:
        with self._lock:
            so_far = self.keys_wait()
            self._key_waiters += change
            self._keys_wait = so_far - (perf_counter() if self._key_waiters else 0)
            for each in self._living():
                each.status.numbers[KEY_WAITERS] = self._key_waiters

    def _living(self) -> list[StageClock]:
        return [each for reference in self.all.valuerefs() if (each := reference())]

    def _count_usage(self) -> None:
        dataset = next((each.dataset for each in self._living() if each.dataset), None)
        before, self._used = self._used, (process_time(), machine.queued_seconds("self"))
        if dataset is not None:
            for metric, now, earlier in zip((WORKER_CPU, WORKER_QUEUED), self._used, before, strict=True):
                self._recorder.add(metric, max(now - earlier, 0), {"dataset": dataset})

    def _activities(self) -> list[Activity]:
        if identity.worker() is not None:
            self._count_usage()
        return [
            Activity(
                dataset=each.dataset,
                stage="credentials" if each.stage == "storage" and self._key_waiters else each.stage,
                url=call.url or public_url(each.url),
                seconds=perf_counter() - each.entered,
                sample=call.sample,
                sample_seconds=perf_counter() - call.began if call.sample else 0.0,
                together=call.together,
            )
            for each in self._living()
            if each.stage and (call := self._sampler.long_call(each.thread, each.status))
        ]


_clocks = PerProcess(_Clocks)


def clock() -> StageClock:
    """The calling thread's clock."""
    clocks = _clocks.get()
    found: StageClock | None = getattr(clocks.of_thread, "clock", None)
    if found is None:
        found = clocks.of_thread.clock = clocks.all[threading.get_ident()] = StageClock(clocks)
    return found


def count_shared_memory_miss() -> None:
    events.add(SHARED_MEMORY_MISSES, dataset=clock().dataset)


@contextlib.contextmanager
def waiting_for_storage(url: str, dataset: str) -> Iterator[None]:
    """Around any wait for the store by the thread that consumes the data."""
    own = clock()
    own.url = own.status.awaited_url = url
    interrupted = own.switch("storage", dataset)
    try:
        yield
    finally:
        own.switch(interrupted)


@contextlib.contextmanager
def waiting_for_keys() -> Iterator[None]:
    """Around any wait for credentials, in any thread: it turns storage time into credentials time."""
    clocks = _clocks.get()
    clocks.count_key_waiter(+1)
    try:
        yield
    finally:
        clocks.count_key_waiter(-1)
