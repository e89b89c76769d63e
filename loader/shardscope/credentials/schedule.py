"""When to ask for keys and when to give up. No clock, thread or I/O: callers say what time it is."""

import math
from collections.abc import Callable
from typing import NamedTuple

from shardscope.credentials.failures import Failure
from shardscope.credentials.settings import Refresh

_HOUR = 3600.0
_MIN_SPACING = 0.2
_MAX_REFUSALS = 3  # sets of keys in a row that the store never took
_SAME_KEYS_SECONDS = 30.0  # longer than any pause between two tries of one read
_VERDICT_SECONDS = 1.0  # threads that ask this soon after a final failure get it without a new attempt


class Term(NamedTuple):
    """The life of one set of keys, the same in every process that holds them. Times are Unix times."""

    received: float
    lifetime: float
    refresh_by: float
    usable_until: float
    expires: float


FOREVER = Term(0.0, math.inf, math.inf, math.inf, math.inf)


def term_of(settings: Refresh, now: float, expires: float | None, earlier: Term | None = None) -> Term:
    """The term of keys received `now`. `earlier` is their term so far, if the issuer repeated itself."""
    if expires is None:
        lifetime = settings.assumed_lifetime_seconds
        refresh_by = now + settings.fraction * lifetime
        usable_until = refresh_by + settings.grace_seconds
        return Term(now, lifetime, refresh_by, usable_until, max(now + lifetime, usable_until))
    lifetime = max(expires - now, earlier.lifetime if earlier else 0)
    usable_until = expires - min(1.0, lifetime / 40)  # a request needs time to arrive
    wait = settings.fraction * (expires - now)
    # The same keys again: without a floor, the waits would shrink to nothing and flood the issuer.
    if earlier:
        wait = max(wait, _spacing(settings, lifetime))
    return Term(now, lifetime, min(now + wait, usable_until), usable_until, expires)


def _spacing(settings: Refresh, lifetime: float) -> float:
    return max(_MIN_SPACING, settings.retry_seconds * min(1.0, lifetime / _HOUR))


class Schedule:
    """One process's plan. `draw` gives random numbers from 0 to 1."""

    def __init__(self, settings: Refresh, draw: Callable[[], float], term: Term | None = None) -> None:
        self._settings = settings
        self._draw = draw
        self.term: Term | None = None
        self.usable_until = -math.inf
        self.due = math.inf
        self.attempt_at = math.inf  # infinite until someone wants keys
        self.failure: Failure | None = None
        self.failing_since = math.inf
        self.refused_at: float | None = None
        self._verdict_until = -math.inf
        self._refusals = 0
        self._pointless_until = -math.inf
        if term:
            self._adopt(term)

    def timeout(self) -> float:
        """How long an attempt may take. One hung call must not use up the life of short-lived keys."""
        lifetime = self.term.lifetime if self.term else math.inf
        share = self._settings.timeout_seconds * lifetime / 300
        return min(self._settings.timeout_seconds, max(share, self._settings.timeout_seconds / 6))

    def want_keys(self, since: float, now: float) -> Failure | None:
        """A reader has had no keys `since` then. Returns the failure to raise, or None if it should wait."""
        if since <= self._verdict_until:
            return self.failure
        if self.failure is None or self._is_final(self.failure, now):
            self.attempt_at = min(self.attempt_at, now)
        return None

    def succeeded(self, started: float, now: float, term: Term, same_keys: bool) -> None:
        refused_at = self.refused_at if same_keys else None
        if refused_at is not None and started < refused_at:
            self.attempt_at = now  # asked before the refusal, so this says nothing about it
            return
        if refused_at is not None:
            self._pointless_until = now + _SAME_KEYS_SECONDS
        elif not same_keys and self._refusals < _MAX_REFUSALS:
            self._pointless_until = -math.inf
        self._adopt(term)

    def failed(self, started: float, now: float, failure: Failure) -> None:
        if self.term is None and self._verdict_until > -math.inf:  # a new start after giving up
            self.failing_since, self._verdict_until = started, -math.inf
        self.failure = failure
        self.failing_since = min(self.failing_since, started)
        if failure.kind == "mistake" and self.term:
            self.attempt_at = self._verdict_until = math.inf
        elif now < self.usable_until:
            assert self.term
            pause = _spacing(self._settings, self.term.lifetime) * (1 + 0.2 * self._draw())
            self.attempt_at = min(now + pause, self.usable_until)
        elif self._is_final(failure, now):
            self._verdict_until = now + _VERDICT_SECONDS
            # An idle process goes on asking, ever more rarely, so that its gauges recover with the issuer.
            pause = max(self._settings.retry_seconds, min((now - self.usable_until) / 4, _HOUR))
            self.attempt_at = now + pause if self.term else math.inf
        else:
            # Readers are blocked, so start quickly, and spread out widely since all workers began together.
            longest = min(self._settings.retry_seconds, self._patience() / 5)
            pause = min(max(0.5, (now - self.failing_since) / 2), longest) * (1 - 0.6 * self._draw())
            self.attempt_at = min(now + max(pause, _MIN_SPACING), self.give_up_at())

    def allow_overtime(self, allowed: bool) -> None:
        """Whether the keys in hand may be used past their expiry, until the store refuses them."""
        if self.term and self.refused_at is None:
            self.usable_until = math.inf if allowed else self.term.usable_until

    def refused(self, now: float) -> bool:
        """The store refused the keys in hand. Returns whether asking for others is worth it."""
        if self.refused_at is not None:
            return True
        if self._refusals >= _MAX_REFUSALS and self._pointless_until == -math.inf:
            self._pointless_until = math.inf
        if now < self._pointless_until:
            # A later read may ask again: by then someone may have put the keys right.
            self._pointless_until = min(self._pointless_until, now + _VERDICT_SECONDS)
            return False
        self._refusals = 1 if self._pointless_until > -math.inf else self._refusals + 1
        self._pointless_until = -math.inf
        self.refused_at = now
        self.usable_until = min(self.usable_until, now)
        if self._verdict_until < math.inf:
            self.attempt_at = now
        return True

    def accepted(self) -> None:
        """The store took the keys in hand, so a later refusal is news."""
        self._refusals, self._pointless_until = 0, -math.inf

    def give_up_at(self) -> float:
        return max(self.failing_since, self.usable_until) + self._patience()

    def _is_final(self, failure: Failure, now: float) -> bool:
        return failure.kind != "unavailable" or now >= self.give_up_at()

    def _patience(self) -> float:
        if self.term is None:
            return self._settings.startup_seconds
        if self._settings.expired_seconds is not None:
            return self._settings.expired_seconds
        return min(max(15.0, self.term.lifetime / 12), 300.0)

    def _adopt(self, term: Term) -> None:
        self.term, self.usable_until = term, term.usable_until
        self.due = term.refresh_by
        # No jitter for a refresh that is due as the keys run out: an early one gets the same keys back,
        # and schedules yet another.
        wait = term.refresh_by - term.received
        if term.refresh_by < term.usable_until or wait > term.lifetime / 2:
            self.due -= wait * self._settings.jitter * self._draw()
        self.attempt_at = self.due
        self.failure, self.failing_since, self.refused_at = None, math.inf, None
        self._verdict_until = -math.inf
