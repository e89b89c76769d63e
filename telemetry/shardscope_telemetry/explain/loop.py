"""What can be said of the training loop's own time, which no loader can shorten."""

from collections.abc import Iterator

from shardscope_telemetry import catalogue as metrics
from shardscope_telemetry.explain import words
from shardscope_telemetry.explain.facts import Facts
from shardscope_telemetry.explain.tails import tail_of
from shardscope_telemetry.findings import KEPT, shares
from shardscope_telemetry.ledger import Ledger
from shardscope_telemetry.present import RECENT_SECONDS
from shardscope_telemetry.vitals import brief

_LONG_STEP_SECONDS = 0.25
_LEAST_SAMPLED_SECONDS = 2.0
_PAUSES_SHARE = 0.1
_OUR_CALL = ", calling shardscope's "


def troubles(ledger: Ledger, facts: Facts) -> Iterator[str]:
    if slowdown := facts.present and facts.present.slowdown:
        since = words.moment(slowdown.since, facts.time, facts.is_running)
        yield f"Steps have slowed from {brief(slowdown.before)} to {brief(slowdown.after)}, since {since}."
    long = tail_of(ledger, metrics.TRAINER_STEP, _LONG_STEP_SECONDS)
    # Where most steps take no time, the loop gathers a few batches and then works on them all.
    if long and long.usual > metrics.TRAINER_STEP.buckets[0]:
        yield f"{long.many:,.0f} steps took {long}. That is at least {long.share:.0%} of the steps' time."
    steps = facts.all("step_line")[:KEPT]
    ours = sum(each.value for each in steps if _OUR_CALL in each.line)
    if ours >= max(_PAUSES_SHARE * sum(each.value for each in steps), 1.0):
        share = ours / sum(each.value for each in steps)
        yield f"The loop spends {share:.0%} of its steps on its own calls to shardscope, such as reads."
    if (rival := facts.first("rival")) and rival.is_since(facts.time - RECENT_SECONDS):
        yield (
            f"The thread {rival.detail} keeps {rival.value:.1f} of a core busy in the trainer's process, at "
            f"{rival.line}. While it runs Python, the loop must wait for the GIL."
        )
    between = facts.all("between_line")[:KEPT]
    seconds = sum(each.value for each in between)
    timed = ledger.total(metrics.TRAINER_WAIT) + ledger.total(metrics.TRAINER_STEP)
    if seconds >= max(_PAUSES_SHARE * (timed + seconds), 1.0):
        yield (
            f"Another {words.lasting(seconds)}, or {seconds / (timed + seconds):.0%} of all the time, passed "
            f"in your own code before or between passes, at {shares(between)}."
        )


def lines(facts: Facts) -> Iterator[str]:
    found = facts.all("step_line")[:KEPT]
    if sum(each.value for each in found) >= _LEAST_SAMPLED_SECONDS and (listed := shares(found)):
        yield f"The steps' time went to {listed}."


def longest(facts: Facts) -> Iterator[str]:
    if (found := facts.first("long_step")) and not facts.first("stepping"):
        yield f"A step took {words.lasting(found.value)} or more, far longer than most, at {found.line}."
