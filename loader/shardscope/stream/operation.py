"""The one retry loop: each attempt is counted, watched, and followed by a retry or a final error."""

import os
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NoReturn, TypeVar

from shardscope.chance import chance
from shardscope.errors import CorruptDataError, ShardscopeError, UnavailableError
from shardscope.storage import failures, urls
from shardscope.storage.base import Address, Attempt, DamagedReplyError, ThrottledError, TransientError
from shardscope.storage.network import addresses
from shardscope.storage.network.connections import CONNECT_SECONDS, most_connections
from shardscope.stream import encodings, rules, tuning
from shardscope.stream.settings import Retry, Watchdog
from shardscope.stream.watchdog import Pace, Watch, patrol
from shardscope_telemetry import catalogue, identity
from shardscope_telemetry.emit import events, stages
from shardscope_telemetry.process import PerProcess
from shardscope_telemetry.redact import public_url

T = TypeVar("T")

_MAX_DAMAGED_REPLIES = 3
_ACTIVITIES = {
    "throttled": "throttled",
    "auth": "credentials",
    "pending": "first_byte",
}  # by a retry's reason

# Until when each store has asked this process to send nothing, by namespace and origin.
_paused_until: PerProcess[dict[tuple[str | None, str], float]] = PerProcess(dict)


@dataclass(frozen=True)
class Policy:
    retry: Retry
    watchdog: Watchdog
    dataset: str = ""
    accepted_encodings: encodings.Accepted = "gzip or zstd"
    # The stores that have ever answered. Workers inherit it, and so ride out an outage at their start.
    reached: set[str] = field(default_factory=set)
    paces: defaultdict[str, Pace] = field(default_factory=lambda: defaultdict(Pace))
    # For the few objects that a store may unpack on the way: whether their known size is the packed one.
    sized_packed: dict[str, bool] = field(default_factory=dict)


class CancelledError(ShardscopeError):
    """The reader went away, so nobody is waiting for this."""


class Cancellation:
    """Stops a group of operations from another thread, wherever they are blocked."""

    def __init__(self, parent: "Cancellation | None" = None) -> None:
        self._is_set = False
        self._parent = parent
        self.listeners: set[Callable[[], None]] = set()
        if parent:
            parent.listeners.add(self.cancel)
            if parent.is_set():
                self.cancel()

    def cancel(self) -> None:
        self._is_set = True
        if self._parent:
            self._parent.listeners.discard(self.cancel)
        for listener in self.listeners.copy():
            listener()

    def is_set(self) -> bool:
        return self._is_set

    def sleep(self, seconds: float) -> None:
        """Raises CancelledError as soon as the group is cancelled."""
        woken = threading.Event()
        self.listeners.add(woken.set)
        try:
            woken.wait(0 if self._is_set else seconds)
        finally:
            self.listeners.discard(woken.set)
        self.raise_if_set()

    def raise_if_set(self) -> None:
        if self._is_set:
            raise CancelledError("The read was cancelled.")


class Operation:
    """One thing asked of a store, over however many attempts."""

    def __init__(
        self,
        policy: Policy,
        name: str,
        url: str,
        cancellation: Cancellation | None,
        offset: int = 0,
        namespace: str | None = None,
    ) -> None:
        self.url = url
        self.offset = offset
        self.expected_errors: tuple[type[Exception], ...] = ()  # answers to a probe, which alert no one
        self.attempt: Attempt | None = None
        self.replaced_at_rate: float | None = None  # set while on a connection that replaced a slow one
        self.policy = policy
        self._name = name
        self._origin = urls.origin(url)
        self._server = (namespace, self._origin)
        self._failed_address: Address | None = None
        self.pace = policy.paces[self._origin]
        self._cancellation = cancellation or Cancellation()
        self._cancellation.listeners.add(self._abort)
        self._watch: Watch | None = None
        self._attempts = self._failures = self._stalls = self._damaged_replies = 0
        self._failing_since: float | None = None
        self._offset_at_attempt = offset
        self._reply: dict[str, str | int | None] = {}
        self.finished = False
        self.asking = "first_byte"  # what the wait for the next answer is timed as
        self._pid = os.getpid()
        if name == "get":
            link = events.epoch_of(policy.dataset)
            self._span = events.Span(
                catalogue.STREAM, link=link, dataset=policy.dataset, url=url, offset=offset
            )
        else:
            self._span = events.Span(catalogue.OPERATION, dataset=policy.dataset, url=url, operation=name)

    def run(self, call: Callable[[Attempt], T]) -> T:
        """The whole life of an operation whose attempts each stand alone."""
        try:
            while True:
                try:
                    with stages.timed(self.asking, self.policy.dataset):
                        result = call(self.begin())
                except Exception as error:
                    self.recover(error)
                else:
                    self.finish("ok")
                    return result
        finally:
            self.finish("cancelled")

    def begin(self) -> Attempt:
        self._cancellation.raise_if_set()
        self._wait_out_pause()
        timeout = self.policy.retry.timeout_seconds
        if self._origin not in self.policy.reached:
            timeout = min(timeout, max(self.policy.retry.first_contact_seconds * 2 / 3, CONNECT_SECONDS))
        attempt = self.attempt = Attempt(timeout, self._cancellation.is_set)
        self._cancellation.raise_if_set()  # cancelled just now, before there was an attempt to abort
        attempt.is_retry, attempt.avoid = self._attempts > 0, self._failed_address
        self._attempts += 1
        self._offset_at_attempt = self.offset
        events.add(catalogue.ATTEMPTS, dataset=self.policy.dataset, operation=self._name)
        # A listing or an upload may rightly be silent for long, so those are left to the timeout.
        if self.policy.watchdog.enabled and self._origin and self._name in ("get", "head"):
            self._watch = Watch(attempt, self.policy.watchdog, self.pace, self._stalls)
            patrol.get().add(self._watch)
        return attempt

    def recover(self, error: Exception) -> None:
        """Record a failed attempt and wait until the next may begin, or raise the final error."""
        attempt, watch = self.attempt, self._watch
        rate = watch.rate_seen if watch else 0.0
        self.end_attempt()
        if attempt is None and not self._cancellation.is_set():
            self._fail(error)  # `begin` refused to wait
        if self._cancellation.is_set() or attempt is None:
            self.finish("cancelled")
            raise CancelledError("The read was cancelled.") from None
        failure = failures.translate(error, self.url)
        if attempt.aborted and not isinstance(failure, ShardscopeError):
            failure = TransientError("timeout", f"the connection was {attempt.aborted}")
        if not isinstance(failure, TransientError):
            self._fail(failure)
        if isinstance(failure, DamagedReplyError):
            self._count_damage(failure)
        if failure.reason == "throttled":
            self.pace.seen = tuning.after_refusal(self.pace.seen, most_connections())
        pause = self._start_pause(failure) if isinstance(failure, ThrottledError) else 0.0
        if attempt.address and not pause and failure.reason != "auth":
            self._failed_address = attempt.address
            addresses.report_failure(attempt.address)

        now = time.monotonic()
        if self.offset > self._offset_at_attempt:
            self._failures, self._stalls, self._failing_since = 0, 0, now
        else:
            self._failures += 1
            self._failing_since = self._failing_since or now
        retry, reached = self.policy.retry, self._origin in self.policy.reached
        if rules.exhausted(retry, self._failures, now - self._failing_since, reached):
            advice = "" if reached else " The store never answered: check the endpoint and the network."
            self._fail(UnavailableError(f"Gave up on {public_url(self.url)}. Last cause: {failure}.{advice}"))

        where = {"dataset": self.policy.dataset, "url": self.url, "offset": self.offset, **self._reply}
        timed_as = "body" if attempt.received else self.asking
        self.asking = "first_byte" if attempt.aborted == "slow" else _ACTIVITIES.get(failure.reason, "retry")
        if failure.reason == "timeout" and self.asking == "retry":  # its silence was no slow transfer
            silence = watch.silence if watch and attempt.aborted else attempt.timeout
            stages.clock().rebook(min(silence, now - attempt.sent_at), timed_as, "retry")
        if attempt.aborted:
            self._stalls += attempt.aborted == "stalled" and not attempt.received
            self.replaced_at_rate = rate if attempt.aborted == "slow" else None
            events.Span(catalogue.RECONNECT, self._span, None, **where).end(
                reason=attempt.aborted, rate=round(rate)
            )
            return
        seconds = max(rules.backoff(retry, self._failures, chance()), pause)
        events.Span(catalogue.RETRY, self._span, None, **where).end(
            reason=failure.reason, attempt=self._attempts, backoff=round(seconds, 3), cause=str(failure)
        )
        with stages.timed("backoff" if self.asking == "retry" else self.asking):
            self._cancellation.sleep(seconds)

    def finish(self, outcome: str, error: Exception | None = None) -> None:
        if self.finished or self._pid != os.getpid():  # a forked copy must leave the parent's read alone
            return
        self.finished = True
        self.end_attempt()
        self._cancellation.listeners.discard(self._abort)
        self._span.end(error, outcome=outcome, attempts=self._attempts, **self._reply, **self.summary())
        outcome = "retried" if outcome == "ok" and self._attempts > 1 else outcome
        events.add(catalogue.OPERATIONS, dataset=self.policy.dataset, operation=self._name, outcome=outcome)

    def summary(self) -> dict[str, int]:
        """What a subclass adds to the span."""
        return {}

    def end_attempt(self) -> None:
        if self._watch:
            patrol.get().remove(self._watch)
        if self.attempt and self.attempt.answered:
            self.policy.reached.add(self._origin)
        self._reply = self.attempt.reply if self.attempt else self._reply
        self.attempt = self._watch = None

    def _count_damage(self, failure: DamagedReplyError) -> None:
        self._damaged_replies += 1
        if self._damaged_replies >= _MAX_DAMAGED_REPLIES:
            self._fail(
                CorruptDataError(
                    f"The store's reply for {public_url(self.url)} is damaged: {failure}. "
                    "Check the endpoint, and any proxy on the way."
                )
            )

    def _start_pause(self, failure: ThrottledError) -> float:
        """Hold back all of this process's requests to the store. Returns for how long."""
        if failure.seconds > self.policy.retry.outage_seconds:
            if not failure.estimate:
                self._fail(self._pause_too_long(failure.seconds))
            return 0.0
        pauses = _paused_until.get()
        pauses[self._server] = max(pauses.get(self._server, 0.0), time.monotonic() + failure.seconds)
        return failure.seconds

    def _wait_out_pause(self) -> None:
        pauses = _paused_until.get()
        while pauses and (left := pauses.get(self._server, 0.0) - time.monotonic()) > 0:
            if left > self.policy.retry.outage_seconds:
                raise self._pause_too_long(left)
            with stages.timed("throttled"):
                self._cancellation.sleep(left)

    def _pause_too_long(self, seconds: float) -> UnavailableError:
        return UnavailableError(
            f"The store is throttling requests for {public_url(self.url)}, and asks for a wait of "
            f"{seconds:.0f} s. That is more than Retry.outage_seconds={self.policy.retry.outage_seconds:g}: "
            "raise it, or try later."
        )

    def _abort(self) -> None:
        if attempt := self.attempt:
            attempt.abort("cancelled")

    def _fail(self, error: Exception) -> NoReturn:
        if not isinstance(error, ShardscopeError):
            self.finish("failed", error)
            raise error
        attempts = f"{self._attempts} attempt{'s' * (self._attempts != 1)}"
        final = type(error)(
            f"{error} ({self._name} at offset {self.offset}, {identity.describe()}, {attempts})"
        )
        if isinstance(error, self.expected_errors):
            self.finish("ok")
        self.finish("failed", final)
        try:
            raise final from None  # not chained: a library's own message may hold a presigned URL
        finally:
            del final  # or a cycle through this frame keeps every caller's variables alive
