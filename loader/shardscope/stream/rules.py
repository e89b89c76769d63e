"""When to retry, reconnect or duplicate, and how far to read ahead, as pure functions of numbers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

from shardscope.stream.settings import Retry, Watchdog

# One S3 connection gives about 90 MB/s. Anything far above is a burst, and no standard to hold others to.
_FASTEST_STANDARD = 100e6
_SHORTEST_STALL = 0.3  # longer than TCP takes to resend a lost packet
_SHORTEST_WINDOW = 0.25
ENOUGH_SIBLINGS = 3
_LATE_FACTOR = 1.25
_SHORTEST_LATENESS = 0.1
_SMALLEST_DUPLICATE = 4 << 20  # a smaller range is mostly latency, whose spread says little of its health
_FIRST_DEPTH = 32 << 20
_RESERVE_SECONDS = 1.0  # outlasts a stall and its reconnect
_SETTLING_SECONDS = 0.15  # the first batch is taken in a burst, which says little of the pace


def depth(consumed: int, seconds: float) -> int:
    """Bytes to read ahead of a consumer that has taken this many in this time, as far as the budget allows.

    Memory is slow to touch for the first time, so a second's worth is taken at once, and the rest slowly.
    """
    return _FIRST_DEPTH + int(consumed * max(_RESERVE_SECONDS / (seconds + _SETTLING_SECONDS), 1 / 4))


def tasks_ahead(level: int, taken: float) -> float:
    """The most tasks to keep ahead of a consumer that has taken this many, however small they are.

    Few at first, since the first batch would have to share the CPU with all their requests.
    """
    return min(2 * (level + taken), 16 * level, 512 + 4 * level)


def share(level: int, others: int, taken: int) -> int:
    """The threads of a reader beside `others`, which have `taken` of `level`. None ever waits for another."""
    return max(level // (others + 1), level - taken, 1)


def is_late(size: int, seconds: float, done: Sequence[tuple[int, float]]) -> bool:
    """Whether a range has been under way too long, given the size and seconds of neighbours that are done."""
    if size < _SMALLEST_DUPLICATE or len(done) < ENOUGH_SIBLINGS:
        return False
    usual = median(took * max(size / other, 1) for other, took in done)
    return seconds > max(_LATE_FACTOR * usual, _SHORTEST_LATENESS)


def may_duplicate(size: int, racing: int, duplicated: int, consumed: int, budget: int) -> bool:
    """Duplicates may add a sixth of the budget to memory, and about a tenth to the bytes fetched."""
    return racing + size <= budget / 6 and duplicated + size <= budget / 6 + consumed / 10


def backoff(retry: Retry, failures: int, chance: float) -> float:
    """Seconds to wait after `failures` attempts in a row without progress; `chance` is in [0, 1)."""
    ceiling = min(retry.max_backoff_seconds, retry.backoff_seconds * 2.0 ** min(max(failures - 1, 0), 64))
    return ceiling * (1 + chance) / 2


def exhausted(retry: Retry, failures: int, seconds: float, ever_reached: bool) -> bool:
    """Whether to give up, after `failures` attempts and `seconds` without progress."""
    budget = retry.outage_seconds if ever_reached else min(retry.outage_seconds, retry.first_contact_seconds)
    return seconds >= budget or (retry.attempts is not None and failures >= retry.attempts)


@dataclass(frozen=True)
class Standard:
    """What other connections to the same store achieve."""

    recent_rates: Sequence[float] = ()
    sibling_rates: Sequence[float] = ()
    latencies: Sequence[float] = ()
    unanswered_siblings: int = 0  # that have been waiting for their first byte about as long
    futile_reconnects: int = 0  # in a row, after which the new connection was no faster
    quiet_seconds: float = math.inf  # since any connection last received something

    @property
    def rate(self) -> float | None:
        # With enough other live connections, ignore past rates: if all are slow now, the line is slow.
        crowd = len(self.sibling_rates) >= ENOUGH_SIBLINGS
        rates = self.sibling_rates if crowd else [*self.recent_rates, *self.sibling_rates]
        return min(median(rates), _FASTEST_STANDARD) if rates else None


@dataclass(frozen=True)
class Sighting:
    """One connection, over the time that its reader was really waiting for the network."""

    ticks: Sequence[tuple[float, int]]  # (seconds, bytes) since its first byte, oldest first
    silence: float
    bytes_left: int | None = None
    stalls: int = 0  # of the connections before it, in a row without progress

    def rate(self, window: float) -> tuple[float, float]:
        """Bytes a second over the last `window` seconds, and how many of those seconds were seen."""
        seconds, count = 0.0, 0
        for tick_seconds, tick_bytes in reversed(self.ticks):
            if seconds >= window:
                break
            seconds, count = seconds + tick_seconds, count + tick_bytes
        return (count / seconds if seconds else 0.0), seconds


def is_suspect(watchdog: Watchdog, seen: Sighting) -> bool:
    """False where no standard could lead to a verdict, as for nearly every connection."""
    if seen.silence >= min(watchdog.stall_seconds, _SHORTEST_STALL):
        return True
    shortest = min(watchdog.window_seconds, _SHORTEST_WINDOW)
    return seen.rate(shortest)[1] >= shortest


def verdict(watchdog: Watchdog, seen: Sighting, standard: Standard) -> tuple[str, float] | None:
    """Why the connection should be replaced, and the rate seen; None to leave it alone."""
    usual = standard.rate
    latency = median(standard.latencies) if standard.latencies else 0.0
    # At a busy store, a request that is made again only goes to the back of the queue.
    allowed = max(watchdog.stall_seconds, 0 if seen.ticks else 3 * latency)
    is_store_slow = standard.unanswered_siblings >= ENOUGH_SIBLINGS - 1
    if usual and not is_store_slow:
        # A reply that stops while the store serves others is surer to be dead than one that is late.
        sure = seen.ticks and standard.quiet_seconds < seen.silence - _SHORTEST_STALL / 3
        shortest = max(_SHORTEST_STALL, 5 * latency) * (1 if sure else 2)
        allowed = min(allowed, max(shortest, (256 << 10) / usual))
    if seen.silence >= allowed * 2 ** min(seen.stalls, 6):
        return "stalled", 0.0

    # A window of many round trips lets a new connection finish its slow start.
    limits = [(usual * watchdog.slow_fraction, max(_SHORTEST_WINDOW, 8 * latency))] if usual else []
    if watchdog.min_mbps:
        limits.append((watchdog.min_mbps * 1e6, watchdog.window_seconds))
    for floor, shortest in limits:
        window = shortest * 2 ** min(standard.futile_reconnects, 6)
        rate, seconds = seen.rate(window)
        trickling = seconds >= window and seen.silence < shortest / 2
        nearly_done = seen.bytes_left is not None and seen.bytes_left < rate * max(0.2, 4 * latency)
        if trickling and rate < floor and not nearly_done:
            return "slow", rate
    return None
