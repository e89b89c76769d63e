"""How many requests to keep in flight at a store, as pure functions of what its answers have shown.

A request first waits for its answer, and then receives it. Sixteen that are receiving fill a worker, so as
many more are kept waiting as it takes to replace those. On a slow link receiving takes long, so few wait.
"""

import math
from typing import NamedTuple

FEWEST = 16  # unless the store throttles
_SHORTEST_BODY = 0.004  # so a worker aims at 4,000 requests a second at most, about all that Python can make
_SMOOTHING = 1 / 8
_REGAINED = 1 / 8  # with each answer, and a refusal costs 1: so up to one in nine may be refused by chance
_QUEUED_TIMES, _QUEUED_SECONDS = 4, 0.5
_LIFE_SECONDS, _LIFE_ROUND_TRIPS = 10.0, 100


class Seen(NamedTuple):
    """The best latency and rate `since` a moment. Worse ones may come of queues of our own making."""

    since: float = -math.inf
    latency: float = 0.0
    rate: float = math.inf  # of one body, in bytes a second
    size: float = 0.0  # of recent bodies
    ceiling: float = math.inf


def in_flight(seen: Seen, now: float, most: int) -> int:
    # What is old is measured anew with few requests, or a queue would pass for distance.
    wanted = FEWEST if _is_old(seen, now) else _wanted(seen)
    return int(min(wanted, seen.ceiling, most))


def after_answer(seen: Seen, sent_at: float, latency: float, size: int, body_seconds: float) -> Seen:
    rate, ceiling = max(size, 1) / max(body_seconds, _SHORTEST_BODY), seen.ceiling + _REGAINED
    if _is_old(seen, sent_at):
        return Seen(sent_at, latency, rate, size, ceiling)
    if latency > _QUEUED_TIMES * seen.latency + _QUEUED_SECONDS:
        # Some stores queue what others refuse. More requests would only wait there until they time out.
        ceiling = min(ceiling, max(min(_wanted(seen), ceiling) - 1, FEWEST))
    usual_size = seen.size + (size - seen.size) * _SMOOTHING
    return Seen(seen.since, min(latency, seen.latency), max(rate, seen.rate), usual_size, ceiling)


def after_refusal(seen: Seen, most: int) -> Seen:
    return seen._replace(ceiling=max(min(_wanted(seen), seen.ceiling, most) - 1, 1))


def _wanted(seen: Seen) -> float:
    return FEWEST * (1 + seen.latency / max(seen.size / seen.rate, _SHORTEST_BODY))


def _is_old(seen: Seen, now: float) -> bool:
    # `since` may lie far ahead if it was pickled on another machine.
    return abs(now - seen.since) > max(_LIFE_SECONDS, _LIFE_ROUND_TRIPS * seen.latency)
