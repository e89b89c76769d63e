"""The few values of a histogram that lie far above the rest. Only a live rank has the buckets for it."""

import itertools
from bisect import bisect_left
from typing import NamedTuple

from shardscope_telemetry.catalogue import Metric
from shardscope_telemetry.ledger import Ledger

_TIMES, _LEAST_COUNT, _LEAST_SHARE = 4, 3, 0.03


class Tail(NamedTuple):
    many: float
    over: float  # the seconds that each of them exceeds
    usual: float  # and those that most others stay under
    share: float  # of the total, at least
    mean: float

    def __str__(self) -> str:
        return f"over {self.over:g} s, where most take under {self.usual:g} s"


def tail_of(ledger: Ledger, histogram: Metric, least_seconds: float) -> Tail | None:
    """Of the dataset whose total is greatest."""
    bounds, rows = histogram.buckets, [row for _, row in ledger.select(histogram)]
    *counts, seconds = max(rows, key=lambda row: row[-1], default=[0])
    median = min(bisect_left(list(itertools.accumulate(counts)), sum(counts) / 2), len(bounds) - 1)
    at = bisect_left(bounds, max(_TIMES * bounds[median], least_seconds))
    many = sum(counts[at + 1 :])
    if many < _LEAST_COUNT:
        return None
    below = sum(count * bound for count, bound in zip(counts[: at + 1], bounds, strict=False))  # at most
    above = max(
        sum(count * bound for count, bound in zip(counts[at + 1 :], bounds[at:], strict=True)),
        seconds - below,
    )
    tail = Tail(many, bounds[at], bounds[median], above / seconds, above / many)
    return tail if tail.share >= _LEAST_SHARE else None
