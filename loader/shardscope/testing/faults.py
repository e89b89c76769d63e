"""How a fault store misbehaves."""

import math
from dataclasses import dataclass
from typing import Literal

from shardscope import checks
from shardscope.errors import ConfigurationError

RANDOM_BODY_FAULTS = ("reset", "truncate", "stall", "slow")
BODY_FAULTS = (*RANDOM_BODY_FAULTS, "corrupt")
SCRIPTED_FAULTS = (*BODY_FAULTS, "hang", "throttle", "ok")


@dataclass(frozen=True, kw_only=True)
class Faults:
    """The default is a healthy store with no limit on speed. Times are seconds, rates bytes a second."""

    latency: float = 0.0
    rate: float | None = None  # for each connection

    # The chance of each fault in every `per_bytes` that the store sends, however requests divide those bytes.
    reset: float = 0.0
    truncate: float = 0.0
    stall: float = 0.0
    slow: float = 0.0
    per_bytes: int = 32 * 2**20
    slow_rate: float = 1e6

    throttle: float = 0.0  # the chance that a request is told to slow down, as by S3's 503 SlowDown

    ignore_range: bool = False
    page_size: int = 1000
    unsorted_listing: bool = False
    requester_pays: bool = False
    private: bool = False

    key_lifetime: float | None = None  # when set, only unexpired keys from the issuer are accepted
    issuer: Literal["up", "down", "hang", "reject"] = "up"
    issuer_latency: float = 0.0
    issuer_max_concurrent: int | None = None

    # Of the hub. A limit is the most requests in a window, after which it answers 429 until the window ends.
    signed_url_lifetime: float = 3600.0
    resolve_limit: int | None = None
    api_limit: int | None = None
    limit_window: float = 300.0

    def __post_init__(self) -> None:
        for name in (*RANDOM_BODY_FAULTS, "throttle"):
            _between(name, getattr(self, name), 1, "a chance from 0 to 1")
        for name in ("latency", "issuer_latency"):
            _between(name, getattr(self, name), math.inf, "a number of seconds, 0 or more")
        for name in ("rate", "key_lifetime"):
            if getattr(self, name) is not None:
                checks.positive(name, getattr(self, name))
        for name in ("ignore_range", "unsorted_listing", "requester_pays", "private"):
            checks.one_of(name, getattr(self, name), (True, False))
        for name in ("slow_rate", "signed_url_lifetime", "limit_window"):
            checks.positive(name, getattr(self, name))
        checks.whole_number("per_bytes", self.per_bytes, 1)
        checks.whole_number("page_size", self.page_size, 1)
        checks.one_of("issuer", self.issuer, ("up", "down", "hang", "reject"))
        for name in ("issuer_max_concurrent", "resolve_limit", "api_limit"):
            if getattr(self, name) is not None:
                checks.whole_number(name, getattr(self, name), 1)


def _between(name: str, value: object, most: float, wanted: str) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value <= most:
        raise ConfigurationError(f"{name} must be {wanted}, not {value!r}.")


STORM = Faults(latency=0.03, rate=90e6, reset=0.2, truncate=0.2, stall=0.1, slow=0.1, throttle=0.05)
