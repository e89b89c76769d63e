"""Where the threads that make batches spend their time."""

import contextlib
import threading
import weakref
from collections.abc import Iterator
from time import perf_counter

from shardscope_telemetry.catalogue import STAGE_SECONDS
from shardscope_telemetry.emit import events
from shardscope_telemetry.emit.runtime import runtime
from shardscope_telemetry.ledger import Tally
from shardscope_telemetry.process import PerProcess
from shardscope_telemetry.redact import public_url
from shardscope_telemetry.wire.messages import Activity


class StageClock:
    """One thread's stopwatch. It is in one stage at a time, or in none (`""`)."""

    def __init__(self, clocks: "_Clocks") -> None:
        self.stage = ""
        self.url = ""  # the object being worked on; set it freely
        self.entered = perf_counter()
        self._clocks = clocks
        self._dataset = ""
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
                events.add(STAGE_SECONDS, for_keys, dataset=self._dataset, stage="credentials")
                seconds -= for_keys
        if left:
            key = self._dataset, left
            if (tally := self._tallies.get(key)) is None:
                tally = self._tallies[key] = events.tally(STAGE_SECONDS, dataset=self._dataset, stage=left)
            tally.add(seconds)
        if stage == "storage":
            self._keys_wait_at_entry = self._clocks.keys_wait()
        if dataset is not None:
            self._dataset = dataset
        self.stage, self.entered = stage, now
        return left


class _Clocks:
    def __init__(self) -> None:
        self.of_thread = threading.local()
        self.all: weakref.WeakValueDictionary[int, StageClock] = weakref.WeakValueDictionary()
        self._lock = threading.RLock()
        self._key_waiters = 0
        self._keys_wait = 0.0  # seconds so far, less the start time of a wait that is under way
        runtime.get().ensure_started().activity_sources.append(self._activities)

    def keys_wait(self) -> float:
        """For how long, in all, at least one thread has been blocked on keys."""
        with self._lock:
            return self._keys_wait + (perf_counter() if self._key_waiters else 0)

    def count_key_waiter(self, change: int) -> None:
        with self._lock:
            so_far = self.keys_wait()
            self._key_waiters += change
            self._keys_wait = so_far - (perf_counter() if self._key_waiters else 0)

    def _activities(self) -> list[Activity]:
        return [
            Activity(
                stage="credentials" if each.stage == "storage" and self._key_waiters else each.stage,
                url=public_url(each.url),
                seconds=perf_counter() - each.entered,
            )
            for reference in self.all.valuerefs()
            if (each := reference()) and each.stage
        ]


_clocks = PerProcess(_Clocks)


def clock() -> StageClock:
    """The calling thread's clock."""
    clocks = _clocks.get()
    found: StageClock | None = getattr(clocks.of_thread, "clock", None)
    if found is None:
        found = clocks.of_thread.clock = clocks.all[threading.get_ident()] = StageClock(clocks)
    return found


@contextlib.contextmanager
def waiting_for_storage(url: str, dataset: str) -> Iterator[None]:
    """Around any wait for the store by the thread that consumes the data."""
    own = clock()
    own.url = url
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
