"""Settings for reaching a store. The defaults need no tuning."""

import os
from dataclasses import dataclass

from shardscope import checks
from shardscope.errors import ConfigurationError
from shardscope.storage.base import StoreOptions

MIB = 1 << 20


@dataclass(frozen=True)
class Retry:
    """How long to keep trying, as `retry=`. Any progress renews the whole budget.

    A reset, a short body, a timeout, a TLS error, and HTTP 5xx, 429 and 408 are retried from the byte where
    the read stopped. When the budget runs out, the read raises `UnavailableError`.

    Args:
        attempts: The most attempts in a row without progress. None sets no limit but the time.
        outage_seconds: How long to go on without progress. Keep your collectives' timeout above it.
        first_contact_seconds: The same while the store has never answered, so that a wrong address fails
            soon. Each attempt then gets two thirds of it.
        backoff_seconds: The wait after the first failure. It doubles with each further one, and each wait is
            shortened by up to half at random.
        max_backoff_seconds: The longest such wait.
        timeout_seconds: The longest silence on a socket. Connecting gets 5 s. The watchdog acts long before.
    """

    attempts: int | None = None
    outage_seconds: float = 330.0
    first_contact_seconds: float = 12.0
    backoff_seconds: float = 0.05
    max_backoff_seconds: float = 10.0
    timeout_seconds: float = 60.0

    def __post_init__(self) -> None:
        if self.attempts is not None:
            checks.whole_number("Retry.attempts", self.attempts, 1)
        for name, value in vars(self).items():
            if name.endswith("_seconds"):
                checks.positive(f"Retry.{name}", value)


@dataclass(frozen=True)
class Watchdog:
    """When to replace a connection that is silent or crawling, as `watchdog=`.

    A connection is judged against the others, so a line that is slow for all is left alone. A `Watchdog` that
    you pass wins over both variables.

    Args:
        enabled: False leaves every connection alone until `Retry.timeout_seconds`.
        slow_fraction: A connection is slow under this share of the rate of the other and recent ones. It must
            be above 0 and below 1.
        min_mbps: A connection is also slow under this many megabytes a second. None sets no such floor.
        window_seconds: The time over which `min_mbps` is judged.
        stall_seconds: The silence that is allowed on a slow line, and while nothing is known of the store.
            Otherwise it is 0.6 s, or ten times the usual time to the first byte if that is longer. A first
            byte is always given three times the usual time.

    Variables:
        RETRYING_STREAM_WATCHDOG: `0` switches the watchdog off.
        RETRYING_STREAM_WATCHDOG_MIN_MBPS: Sets `min_mbps`. `0`, the default, sets no floor.
    """

    enabled: bool = True
    slow_fraction: float = 0.125
    min_mbps: float | None = None
    window_seconds: float = 5.0
    stall_seconds: float = 5.0

    def __post_init__(self) -> None:
        for name in ("slow_fraction", "window_seconds", "stall_seconds"):
            checks.positive(f"Watchdog.{name}", getattr(self, name))
        if self.slow_fraction >= 1:
            raise ConfigurationError(f"Watchdog.slow_fraction must be below 1, not {self.slow_fraction!r}.")
        if self.min_mbps is not None:
            checks.positive("Watchdog.min_mbps", self.min_mbps)


def watchdog_from(choice: Watchdog | bool | None) -> Watchdog:
    """The user's choice, or else the variables that users of NVIDIA Cosmos already set."""
    if isinstance(choice, Watchdog):
        return choice
    if choice is None:
        choice = os.environ.get("RETRYING_STREAM_WATCHDOG", "1").strip() != "0"
    if not isinstance(choice, bool):
        raise ConfigurationError(f"watchdog must be True, False or a shardscope.Watchdog, not {choice!r}.")
    floor = os.environ.get("RETRYING_STREAM_WATCHDOG_MIN_MBPS", "").strip() or "0"
    try:
        return Watchdog(enabled=choice, min_mbps=float(floor) or None)
    except (ValueError, ConfigurationError):
        raise ConfigurationError(
            f"RETRYING_STREAM_WATCHDOG_MIN_MBPS must be a number of MB/s, or 0 for no floor, not {floor!r}."
        ) from None


@dataclass(frozen=True)
class ReadAhead:
    """How much each worker holds and fetches ahead, as `read_ahead=`. It never changes the order of samples.

    Args:
        budget_bytes: A worker's memory for reading ahead and for its shuffle windows and buckets, as a whole
            number of bytes. A window takes its size out of this, but leaves at least a third; what does not
            fit waits on disk. In a mix, the smallest budget counts. Raise it for a distant store.
        range_bytes: The bytes in one request when reading in order, as a whole number.
        connections: A worker's requests in flight, which its sources and partitions share. With None it finds
            the number from the store's latency and rate, up to 512 or a quarter of `ulimit -n`.
    """

    budget_bytes: int = 224 * MIB
    range_bytes: int = 8 * MIB
    connections: int | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if (name, value) != ("connections", None):
                checks.whole_number(f"ReadAhead.{name}", value, 1)


def budget_of_one(settings: ReadAhead, window_bytes: int | None, readers: int) -> int:
    """The budget of one of several readers, where a shuffle holds `window_bytes` in all."""
    return max(max(settings.budget_bytes - (window_bytes or 0), settings.budget_bytes // 3) // readers, 1)


class Options(StoreOptions, total=False):
    """The keyword arguments of everything that reaches a store. The defaults need no tuning.

    Args:
        retry: A `Retry`, to change how long failed requests are made again.
        watchdog: A `Watchdog`, to change when a connection is replaced, or False to switch that off.
        read_ahead: A `ReadAhead`, to change a worker's memory and connections.
    """

    retry: Retry | None
    watchdog: Watchdog | bool | None
    read_ahead: ReadAhead | None
