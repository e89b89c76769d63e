"""What can be said of the training loop's own time, which no loader can shorten."""

from collections.abc import Iterator
from typing import NamedTuple

from shardscope_telemetry import catalogue as metrics
from shardscope_telemetry.explain import words
from shardscope_telemetry.explain.blame import ONCE_SECONDS, ORDINARY
from shardscope_telemetry.explain.facts import Facts
from shardscope_telemetry.explain.remarks.case import Case, Remark, names
from shardscope_telemetry.explain.tails import bound_of, tail_of
from shardscope_telemetry.findings import COLLECTIVE, GARBAGE, NO_CORE
from shardscope_telemetry.ledger import Ledger
from shardscope_telemetry.lines import by_line, shares
from shardscope_telemetry.present import RECENT_SECONDS
from shardscope_telemetry.vitals import brief

_LONG_STEP_SECONDS = 0.25
_LEAST_SAMPLED_SECONDS = 2.0
_PAUSES_SHARE, _NEEDLESS_SHARE = 0.1, 0.15
_UNEVEN_TIMES = 4
_MINOR_SHARE = 0.2  # of the time; with less waiting, what slows a job is as likely in its steps
# What a loop need not spend its steps on, by a part of its line.
_NEEDLESS = {
    ", calling shardscope's ": "on its own calls to shardscope",
    GARBAGE: "in Python's garbage collection, which gc.freeze() before the loop makes cheaper",
    NO_CORE: "waiting for a core, which the workers, its own threads or other programs take",
}


class LoopCost(NamedTuple):
    share: float  # of the time
    sentence: str


def placed_among(told: list[Remark], case: Case, found: list[LoopCost]) -> list[Remark]:
    """The verdict is the largest item, whether the loader or the loop itself holds it."""
    own, job, blame = [*(each.sentence for each in found), *_lines(case.facts)], case.view.job, case.found
    waiting, is_ordinary = max(case.view.lost.share, job.share if job else 0), case.cause in ORDINARY
    if is_ordinary and blame.share and found and found[0].share > waiting:
        change = "the loop's own time, at the lines that are named: no setting of the loader shortens it"
        return [*map(names, own), Remark("Waiting for data costs less.", change, "names"), *told]
    if blame.is_over or (is_ordinary and waiting < _MINOR_SHARE and not case.facts.ending):
        return [*told, *map(names, own)]
    return [*told, *map(Remark, own if found or (is_ordinary and waiting < 0.5) else ())]


def troubles(ledger: Ledger, facts: Facts) -> list[LoopCost]:
    """The costliest first."""
    stepped = ledger.total(metrics.TRAINER_STEP)
    timed = stepped + ledger.total(metrics.TRAINER_WAIT)
    found = [LoopCost(share * stepped / (timed or 1), text) for share, text in _in_steps(ledger, facts)]
    between = facts.all("between_line")
    seconds = sum(each.value for each in between)
    least = 1.0 if any(each.passes > 1 for each in facts.setups.values()) else ONCE_SECONDS
    if seconds >= max(_PAUSES_SHARE * (timed + seconds), least):
        share = seconds / (timed + seconds)
        text = (
            f"Another {words.lasting(seconds)}, or {share:.0%} of all the time, passed in your own code "
            f"before or between passes, at {shares(between)}."
        )
        found.append(LoopCost(share, text))
    return sorted(found, reverse=True)


def _in_steps(ledger: Ledger, facts: Facts) -> Iterator[tuple[float, str]]:
    """Each with its share of the steps' time."""
    if slowdown := facts.present and facts.present.slowdown:
        since, (_, before, after) = words.moment(slowdown.since, facts.time, facts.is_running), slowdown
        yield 1 - before / after, f"Steps have slowed from {brief(before)} to {brief(after)}, since {since}."
    long = tail_of(ledger, metrics.TRAINER_STEP, _LONG_STEP_SECONDS)
    # Where most steps take no time, the loop gathers a few batches and then works on them all.
    if long and long.usual > metrics.TRAINER_STEP.buckets[0]:
        yield (
            long.share,
            f"{long.many:,.0f} steps took {long}. That is at least {long.share:.0%} of the steps' time.",
        )
    if (rival := facts.first("rival")) and rival.is_since(facts.time - RECENT_SECONDS):
        text = f"The thread {rival.detail} keeps {rival.value:.1f} of a core busy in the trainer's process"
        yield 0.0, f"{text}, at {rival.line}. While it runs Python, the loop must wait for the GIL."
    steps = facts.all("step_line")
    if (seen := sum(each.value for each in steps)) < _LEAST_SAMPLED_SECONDS:
        return
    for sign, what in _NEEDLESS.items():
        if (share := sum(each.value for each in steps if sign in each.line) / seen) >= _NEEDLESS_SHARE:
            yield share, f"The loop spends {share:.0%} of its steps {what}."
    if (job := facts.job) and job.ranks > 1 and not (job.straggler or job.deadlock):
        held = sum(each.value for each in steps if each.detail == COLLECTIVE and "backward" not in each.line)
        # The ranks also wait there for whichever has its batch last.
        held -= max(job.lost - ledger.total(metrics.TRAINER_WAIT), 0.0)
        if (share := held / seen) >= _NEEDLESS_SHARE:
            text = f"Collectives take {share:.0%} of the steps, and no one rank holds them up"
            yield share, f"{text}. {_spread(ledger) or 'They are many or large.'}"


def _spread(ledger: Ledger) -> str:
    short, long = (bound_of(ledger, metrics.TRAINER_STEP, share) for share in (0.1, 0.9))
    return (long >= _UNEVEN_TIMES * short) * (
        f"Steps range from under {brief(short)} to about {brief(long)}, so the ranks wait for each other in "
        "turn: their batches differ in size, or they do occasional work at different steps."
    )


def _lines(facts: Facts) -> Iterator[str]:
    found = by_line(facts.all("step_line"))
    if sum(each.value for each in found) >= _LEAST_SAMPLED_SECONDS and (listed := shares(found)):
        yield f"The steps' time went to {listed}."
        if facts.world_size > 1 and "torch's backward" in found[0].line:
            yield "Under DDP, each backward pass exchanges all gradients, unless it is within no_sync()."


def longest(facts: Facts) -> Iterator[str]:
    if (found := facts.first("long_step")) and not facts.first("stepping"):
        yield f"A step took {words.lasting(found.value)} or more, far longer than most, at {found.line}."
