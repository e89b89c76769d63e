"""What can be said of the training loop's own time, which no loader can shorten."""

import itertools
from bisect import bisect_left
from collections.abc import Iterator

from shardscope_telemetry import catalogue as metrics
from shardscope_telemetry.breakdown import NOTICEABLE_SHARE
from shardscope_telemetry.explain import words
from shardscope_telemetry.explain.facts import Facts
from shardscope_telemetry.findings import KEPT, shares
from shardscope_telemetry.ledger import Ledger
from shardscope_telemetry.vitals import brief

_LONG_STEP_TIMES, _LONG_STEP_SECONDS, _REPEATED_STEPS = 4, 0.25, 3
_LEAST_SAMPLED_SECONDS = 2.0
_PAUSES_SHARE = 0.1


def troubles(ledger: Ledger, facts: Facts) -> Iterator[str]:
    if slowdown := facts.present and facts.present.slowdown:
        since = words.moment(slowdown.since, facts.time, facts.is_running)
        yield f"Steps have slowed from {brief(slowdown.before)} to {brief(slowdown.after)}, since {since}."
    yield from _long_steps(ledger)
    between = facts.all("between_line")[:KEPT]
    seconds = sum(each.value for each in between)
    timed = ledger.total(metrics.TRAINER_WAIT) + ledger.total(metrics.TRAINER_STEP)
    if seconds >= max(_PAUSES_SHARE * (timed + seconds), 1.0):
        yield (
            f"Another {words.lasting(seconds)}, or {seconds / (timed + seconds):.0%} of all the time, passed "
            f"in the loop's own code between passes, at {shares(between)}."
        )


def lines(facts: Facts) -> Iterator[str]:
    found = facts.all("step_line")[:KEPT]
    if sum(each.value for each in found) >= _LEAST_SAMPLED_SECONDS and (listed := shares(found)):
        yield f"The steps' time went to {listed}."


def longest(facts: Facts) -> Iterator[str]:
    if (found := facts.first("long_step")) and not facts.first("stepping"):
        yield f"A step took {words.lasting(found.value)} or more, far longer than most, at {found.line}."


def _long_steps(ledger: Ledger) -> Iterator[str]:
    bounds = metrics.TRAINER_STEP.buckets
    for _, (*counts, seconds) in ledger.select(metrics.TRAINER_STEP):
        median = bisect_left(list(itertools.accumulate(counts)), sum(counts) / 2)
        # The bound that lies well above most steps, and the least that those beyond it can have taken.
        at = bisect_left(
            bounds, max(_LONG_STEP_TIMES * bounds[min(median, len(bounds) - 1)], _LONG_STEP_SECONDS)
        )
        least = sum(count * bound for count, bound in zip(counts[at + 1 :], bounds[at:], strict=True))
        if (many := sum(counts[at + 1 :])) >= _REPEATED_STEPS and least >= NOTICEABLE_SHARE * seconds:
            yield (
                f"{many:,.0f} steps took over {bounds[at]:g} s, where most take under {bounds[median]:g} s. "
                f"That is at least {least / seconds:.0%} of the steps' time."
            )
