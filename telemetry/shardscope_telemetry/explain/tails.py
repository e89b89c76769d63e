"""The few values of a histogram that lie far above the rest. Only a live rank has the buckets for it."""

import itertools
from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

from shardscope_telemetry.catalogue import BATCHES, FIRST_BYTE, TRAINER_WAIT, Metric
from shardscope_telemetry.ledger import Ledger

_TIMES, _LEAST_COUNT, _LEAST_SHARE = 4, 3, 0.03
_STOP_SECONDS = 0.1


class Tail(NamedTuple):
    many: float
    over: float  # the seconds that each of them exceeds
    usual: float  # and those that most others stay under
    share: float  # of the total, at least
    mean: float

    def __str__(self) -> str:
        return f"over {self.over:g} s, where most take under {self.usual:g} s"


def _row(ledger: Ledger, histogram: Metric) -> Sequence[float]:
    """Of the dataset whose total is greatest: each bucket's count, and then that total."""
    return max((row for _, row in ledger.select(histogram)), key=lambda row: row[-1], default=[0])


def bound_of(ledger: Ledger, histogram: Metric, share: float) -> float:
    """What that share of the values stay under, and at least a few of them."""
    reached = list(itertools.accumulate(_row(ledger, histogram)[:-1], initial=0.0))
    at = bisect_left(reached, max(share * reached[-1], _LEAST_COUNT), 1) - 1
    return histogram.buckets[min(at, len(histogram.buckets) - 1)]


def tail_of(ledger: Ledger, histogram: Metric, least_seconds: float) -> Tail | None:
    bounds, usual = histogram.buckets, bound_of(ledger, histogram, 0.5)
    *counts, seconds = _row(ledger, histogram)
    at = bisect_left(bounds, max(_TIMES * usual, least_seconds))
    many = sum(counts[at + 1 :])
    if many < _LEAST_COUNT:
        return None
    below = sum(count * bound for count, bound in zip(counts[: at + 1], bounds, strict=False))  # at most
    above = max(
        sum(count * bound for count, bound in zip(counts[at + 1 :], bounds[at:], strict=True)),
        seconds - below,
    )
    tail = Tail(many, bounds[at], usual, above / seconds, above / many)
    return tail if tail.share >= _LEAST_SHARE else None


def stops(ledger: Ledger) -> Tail | None:
    """The long waits, if they are few and yet hold most of the waiting."""
    tail = tail_of(ledger, TRAINER_WAIT, _STOP_SECONDS)
    return tail if tail and tail.share > 2 / 3 and tail.many <= ledger.total(BATCHES) / 8 else None


def late_answers(ledger: Ledger) -> Tail | None:
    """Those of the store, if they hold much of the time to the first byte."""
    tail = tail_of(ledger, FIRST_BYTE, 2 * _STOP_SECONDS)
    return tail if tail and tail.share > 1 / 3 else None
