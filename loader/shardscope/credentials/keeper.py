"""One process's share of a refresher: the thread that follows the schedule, and what it reports."""

import contextlib
import math
import multiprocessing.util
import os
import queue
import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from shardscope.chance import chance
from shardscope.credentials.failures import Failure
from shardscope.credentials.providers import Files, Issued, Provider, attempt
from shardscope.credentials.schedule import FOREVER, Schedule, Term, term_of
from shardscope.credentials.settings import Refresh
from shardscope.credentials.tokens import Keys
from shardscope.errors import ConfigurationError, CredentialsError, ShardscopeError
from shardscope_telemetry import catalogue
from shardscope_telemetry.emit import events, stages

_POLL_SECONDS = 0.1
_NOT_RENEWED = (
    "Asked ahead of their expiry, the provider gave the same keys again.",
    "a provider that gives new keys when it is called, and keeps none until they expire",
)
_NAP_SECONDS = 1.0  # how soon a rotated file, or a clock that jumped, is noticed
_EXIT_SECONDS = 0.5  # how long a process that is ending waits for an attempt under way
_GAUGES = (catalogue.CREDENTIAL_EXPIRY, catalogue.CREDENTIAL_REFRESH_DUE, catalogue.CREDENTIAL_FAILING)


class Held(NamedTuple):
    issued: Issued
    term: Term


@dataclass
class InheritedState:
    """What a child process inherits. `held` is replaced whole, so a fork never sees half a change."""

    provider: Provider
    settings: Refresh
    held: Held | None = None

    @property
    def issuer(self) -> str:
        """The name of what gave the keys in hand, or else of what will be asked."""
        held = self.held
        return held.issued.provider if held else self.provider.name


class Keeper:
    def __init__(self, state: InheritedState) -> None:
        self._state = state
        held = state.held
        self._schedule = Schedule(state.settings, chance, held.term if held else None)
        self._files = held.issued.files if held else Files()
        self._changed = threading.Condition()
        self._alarm: queue.SimpleQueue[None] = queue.SimpleQueue()  # safe to use from a finalizer
        self._running = False
        self._serving: tuple[Keys, float] | None = None
        self._owner = object()  # the gauges must not keep this object alive
        weakref.finalize(self, _retire, os.getpid(), self._alarm, self._owner).atexit = False
        # Taken for good at exit, before the last export: so every attempt that reaches the issuer is counted.
        self._attempting = threading.Lock()
        multiprocessing.util.Finalize(self, self._attempting.acquire, (True, _EXIT_SECONDS), exitpriority=-50)
        if held:
            held.issued.keys.hide()
            with self._changed:
                self._publish()

    def current(self, cancelled: Callable[[], bool]) -> Keys:
        if keys := self._usable():
            return keys
        since = time.time()
        with stages.timed("credentials"):
            while True:
                with self._changed:
                    if keys := self._usable():
                        return keys
                    now = time.time()
                    if failure := self._schedule.want_keys(since, now):
                        raise self._error(failure, now)
                    if self._schedule.attempt_at <= now:
                        self._wake()
                    self._changed.wait(_POLL_SECONDS)
                if cancelled():
                    raise CredentialsError("The read was cancelled while it waited for credentials.")

    def outage(self, seconds: float) -> str | None:
        def has_lasted() -> bool:
            return bool(self._unavailability()) and time.time() - self._schedule.failing_since >= seconds

        try:
            self.current(has_lasted)
        except CredentialsError:
            if not (failure := self._unavailability()):
                raise
            return str(self._error(failure, time.time()))
        return None

    def is_stranded(self) -> bool:
        return self._schedule.failure is not None and self._usable() is None

    def rejected(self, keys: Keys, expired: bool) -> bool:
        with self._changed:
            if not self._holds(keys):
                return True
            is_news = self._schedule.refused_at is None
            if not self._schedule.refused(time.time()):
                return False
            if is_news:
                reason = "expired" if expired else "unknown"
                events.note("info", "The store refused the keys; asking for new ones", reason=reason)
                self._publish()
            return True

    def accepted(self, keys: Keys) -> None:
        with self._changed:
            if self._holds(keys):
                self._schedule.accepted()

    def step(self) -> float | None:
        """Make an attempt if one is due. Returns how long the thread may sleep, or None if it may end."""
        files = self._files.now()
        rotated, self._files = files != self._files, files
        if rotated or time.time() >= self._schedule.attempt_at:
            # A process that is slow to end, as one saving a last checkpoint is, still gets its keys.
            locked = self._attempting.acquire(timeout=2 * _EXIT_SECONDS)
            try:
                self._refresh()
            finally:
                if locked:
                    self._attempting.release()
        with self._changed:
            self._running = self._has_work()
            return min(self._schedule.attempt_at - time.time(), _NAP_SECONDS) if self._running else None

    def _refresh(self) -> None:
        state, schedule = self._state, self._schedule
        span = events.Span(catalogue.CREDENTIALS_REFRESH)
        started = time.time()
        answer = attempt(state.provider, schedule.timeout(), state.held.issued if state.held else None)
        with self._changed:
            now = time.time()
            failure = answer if isinstance(answer, Failure) else self._take(answer, started, now)
            if failure:
                may_outlive = state.held is not None and state.held.issued.may_outlive_expiry
                schedule.allow_overtime(may_outlive and failure.kind == "unavailable")
                schedule.failed(started, now, failure)
            left = schedule.term.expires - now if schedule.term else math.inf
            span.end(
                failure.reason if failure else None,
                provider=answer.provider if isinstance(answer, Issued) else self._state.issuer,
                outcome="ok" if not failure else failure.kind.replace("mistake", "rejected"),
                seconds_left=round(left, 3) if left < math.inf else None,
            )
            if failure:
                self._explain_wait(failure, now)
            else:
                lasting = f", and had {left:,.0f} s left" if left < math.inf else ""
                fact = f"Keys took {now - started:,.1f} s to get from {self._state.issuer}{lasting}."
                events.circumstance("", "credentials", fact)
            self._publish()

    def _take(self, issued: Issued, started: float, now: float) -> Failure | None:
        """Make these the keys in hand, unless they are no good."""
        held, keys = self._state.held, issued.keys
        keys.hide()
        expires = keys.expires_at.timestamp() if keys.expires_at else None
        same_keys = self._holds(keys)
        if same_keys and expires:
            events.circumstance("", "credentials", *_NOT_RENEWED)
        if expires is None and issued.lasting:
            term = FOREVER
        else:
            earlier = held.term if held and same_keys and held.issued.keys.expires_at else None
            term = term_of(self._state.settings, now, expires, earlier)
        if term.usable_until <= now:
            if issued.may_outlive_expiry and not same_keys:
                term = term._replace(lifetime=self._state.settings.assumed_lifetime_seconds)
                held = self._state.held = Held(issued, term)
                self._schedule.succeeded(started, now, term, same_keys)
            # Expired keys from an issuer that has worked before count as an outage, and are waited out.
            return Failure(
                "unavailable" if held else "rejected",
                f"it gave keys that expired {max(0, now - term.expires):.0f} s ago by this machine's clock",
            )
        self._state.held, self._files = Held(issued, term), issued.files
        self._schedule.succeeded(started, now, term, same_keys)
        return None

    def _publish(self) -> None:
        """Let readers, the thread and the gauges know where things stand. Needs the lock."""
        schedule, held = self._schedule, self._state.held
        usable = held and schedule.refused_at is None
        self._serving = (held.issued.keys, schedule.usable_until) if held and usable else None
        readings = (held.term.expires if held else math.inf, schedule.due, float(bool(schedule.failure)))
        for gauge, reading in zip(_GAUGES, readings, strict=True):
            events.set_gauge(gauge, reading if reading < math.inf else None, self._owner)
        self._changed.notify_all()
        if self._has_work():
            self._wake()

    def _wake(self) -> None:
        if not self._running:
            arguments = (weakref.ref(self), self._alarm)
            threading.Thread(target=_run, args=arguments, name="shardscope-credentials", daemon=True).start()
            self._running = True
        elif self._alarm.empty():
            self._alarm.put(None)

    def _has_work(self) -> bool:
        return self._schedule.attempt_at < math.inf or bool(self._files.paths)

    def _usable(self) -> Keys | None:
        serving = self._serving
        return serving[0] if serving and time.time() < serving[1] else None

    def _unavailability(self) -> Failure | None:
        failure = self._schedule.failure
        return failure if failure and failure.kind == "unavailable" else None

    def _holds(self, keys: Keys) -> bool:
        held = self._state.held
        return held is not None and held.issued.keys.signs_like(keys)

    def _explain_wait(self, failure: Failure, now: float) -> None:
        schedule = self._schedule
        if failure.kind == "unavailable" and schedule.usable_until <= now < schedule.give_up_at():
            events.note(
                "warning",
                "Waiting for credentials: their issuer is unavailable, so nothing can be read",
                provider=self._state.issuer,
                cause=failure.reason,
                waited_seconds=round(now - schedule.failing_since),
                giving_up_in_seconds=round(schedule.give_up_at() - now),
            )

    def _error(self, failure: Failure, now: float) -> ShardscopeError:
        schedule, issuer = self._schedule, self._state.issuer
        if failure.kind == "mistake":
            return ConfigurationError(f"Could not get credentials ({issuer}): {failure.reason}.")
        condition = "unavailable" if failure.kind == "unavailable" else "refusing"
        story = f"the issuer ({issuer}) has been {condition} for {now - schedule.failing_since:.0f} s"
        if schedule.term:
            what = "The keys ran out" if schedule.refused_at is None else "The store refused the keys"
            story = f"{what} {now - schedule.usable_until:.0f} s ago, and {story}"
        elif failure.kind == "unavailable":
            story = f"Could not get credentials: {story}"
        else:
            story = f"Could not get credentials ({issuer})"
        return CredentialsError(f"{story}: {failure.reason}.")


def _run(reference: "weakref.ref[Keeper]", alarm: "queue.SimpleQueue[None]") -> None:
    while keeper := reference():
        pause = keeper.step()
        del keeper  # asleep, the thread must not keep it alive
        if pause is None:
            return
        with contextlib.suppress(queue.Empty):
            alarm.get(timeout=max(pause, 0))


def _retire(pid: int, alarm: "queue.SimpleQueue[None]", owner: object) -> None:
    if pid == os.getpid():  # a forked copy has neither thread nor gauges
        alarm.put(None)
        for gauge in _GAUGES:
            events.set_gauge(gauge, None, owner)
