"""The sentence that a verdict opens with: on a failure, a halt, the whole job, or this rank's own waiting."""

from collections.abc import Iterator
from typing import NamedTuple

from shardscope_telemetry import catalogue as metrics
from shardscope_telemetry.breakdown import NOTICEABLE_SHARE, breakdown_of
from shardscope_telemetry.explain.blame import ORDINARY, Blame, View, blame, is_noticeable, largest
from shardscope_telemetry.explain.facts import Facts
from shardscope_telemetry.explain.words import CAUSE_NAMES, STAGE_NAMES, ending, lasting, moment
from shardscope_telemetry.ledger import Ledger
from shardscope_telemetry.present import RECENT_SECONDS, Spell

LEAST_SECONDS = 0.01
_STOPPED_SECONDS = 2.0  # a wait under way that is this long leads the verdict, however well the run has gone
_WORSE = 1.25  # times


class Lead(NamedTuple):
    """What the verdict opens with."""

    blame: Blame
    sentence: str
    rank: int | None = None  # another, where that one knows the cause


def opening(view: View, own: Lead, facts: Facts) -> Lead:
    """The most pressing of what there is to say."""
    lead = _deadlocked(facts) or _failure(view, facts) or _stopped(view, facts) or _halted(view, facts)
    return lead or _straggling(view, facts) or _job(view, facts) or own


def is_on_device(ledger: Ledger) -> bool:
    return ledger.total(metrics.DEVICE_IDLE) > 0


def own_waiting(view: View, facts: Facts) -> Lead:
    lost, found, on_device = view.lost, largest(view, facts), is_on_device(view.ledger)
    of_time = "of the last minute" if view.is_recent else "of the time"
    if found.cause == "none":
        who, now = "the GPU waited for it" if on_device else "the trainer waited", " now" * view.is_recent
        most = ""
        if lost.share >= NOTICEABLE_SHARE:
            is_first = facts.first_wait(view.ledger) > lost.lost / 2
            most = f", most of it on {'its first batch' if is_first else CAUSE_NAMES[lost.cause]}"
        calm = f"Data is not the bottleneck{now}: {who} {lost.share:.0%} {of_time}{most}."
        return Lead(found, "" if ending(facts.ending) else calm)
    if lost.lost < LEAST_SECONDS:
        return Lead(Blame(), "No verdict yet: there has been too little waiting to tell its cause.")
    start = "The GPU is idle, waiting on" if on_device else "Waiting on"
    rest = f" ({lost.share:.0%} waiting in all)" if lost.share - found.share >= 0.01 else ""
    sentence = f"{'Waited on' if found.is_over else start} {found.name} {found.share:.0%} {of_time}{rest}."
    spell = found.spell
    if spell and (
        spell.until or (spell.calm and facts.is_running) or view.is_recent or _has_set_in(found, view)
    ):
        sentence += f" {_when(spell, facts)}"
    return Lead(found, sentence)


def worsening(basis: Ledger, view: View, found: Blame) -> str:
    share = breakdown_of(basis, in_detail=False).share
    is_worse = _has_set_in(found, view) and not found.has_let_up and share > _WORSE * view.lost.share
    return f"The waiting is now {share:.0%}." if is_worse else ""


def _has_set_in(found: Blame, view: View) -> bool:
    """Whether a good part of the time came before the loss did."""
    return bool(found.spell and not found.is_over and _WORSE * found.spell.seconds < view.lost.seconds)


def _when(spell: Spell, facts: Facts) -> str:
    has_let_up = bool(spell.calm) and facts.is_running
    since = moment(spell.since, facts.time, facts.is_running and not spell.until)
    if spell.until:
        until = moment(spell.until, facts.time, facts.is_running)
        return f"That is over: it cost {lasting(spell.lost)}, from {since} until {until}."
    lull = f" It has let up in the last {lasting(spell.calm)}, and may be over." * has_let_up
    return f"It began at {since}, and has cost {lasting(spell.lost)} since.{lull}"


def earlier(whole: View, now: Blame, facts: Facts) -> Iterator[str]:
    lost = whole.lost
    if lost.share < 0.005:
        yield "Over the whole run the waiting is under 1%."
    elif now.cause != "none" or is_noticeable(lost.lost, lost.share):
        found = blame(lost.cause, whole, facts)
        when = f" {_when(found.spell, facts)}" if found.spell and found.is_over else ""
        yield f"Over the whole run the waiting is {lost.share:.0%}, most of it on {found.name}.{when}"


def _deadlocked(facts: Facts) -> Lead | None:
    found = facts.job and facts.job.deadlock
    if not found or found.until < facts.time - RECENT_SECONDS:
        return None
    sentence = (
        f"For {found.seconds:.0f} s the ranks waited for each other in different collectives: "
        f"{found.places}. One has left out a call that the others made, as by skipping a batch."
    )
    return Lead(Blame("trainer"), sentence)


def _failure(view: View, facts: Facts) -> Lead | None:
    if facts.ending is None or facts.ending.outcome != "failed":
        return None
    if (cause := facts.ending.cause) == "none":
        return Lead(Blame(), "")
    found = blame(cause, view, facts)._replace(share=0.0, spell=None)
    if cause == "hang" and not facts.long_call(cause):
        return Lead(
            found, "A batch took longer than the loader's timeout=, and no worker was seen to be stuck."
        )
    if facts.ending.error.startswith("Denied"):  # which need not be the keys' fault
        return Lead(found, "The store has denied access.")
    has_stage = cause not in ("memory", "shared_memory", "worker_died")
    return Lead(found if has_stage else found._replace(stage="none"), f"The cause is {CAUSE_NAMES[cause]}.")


def _stopped(view: View, facts: Facts) -> Lead | None:
    wait = facts.first("waiting")
    if wait is None or wait.value < _STOPPED_SECONDS or wait.detail in (*ORDINARY, "other_rank"):
        return None
    found = blame(wait.detail, view, facts)._replace(spell=None)
    return Lead(found, f"No batch for {wait.value:.0f} s, because of {found.name}.")


def _halted(view: View, facts: Facts) -> Lead | None:
    """The trainer, here or on another rank, has stopped asking for batches, or another rank gets none."""
    step, job = facts.first("stepping"), facts.job
    if job and job.ranks > 1 and job.halt and facts.is_running:
        rank, host, cause, seconds = job.halt
        if rank not in (None, facts.rank):
            what = "has asked for no batch" if cause == "trainer" else f"waits on {CAUSE_NAMES[cause]}"
            sentence = f"The job has stood still for {seconds:.0f} s: rank {rank} on {host} {what}."
            return Lead(Blame("other_rank"), sentence, rank)
    if step is None:
        return None
    sentence = f"The trainer has asked for no batch for {step.value:.0f} s, far longer than its steps take."
    return Lead(
        Blame("trainer"),
        sentence + " Nor has any other rank." * bool(job and job.halt and job.halt[0] is None),
    )


def _job(view: View, facts: Facts) -> Lead | None:
    """Ranks wait for each other inside their steps, so the job may lose far more than this rank sees."""
    if (job := view.job) is None or job.ranks < 2 or not job.laggards or not job.lost:
        return None
    cause, worst = max(job.causes, key=job.causes.__getitem__), job.laggards[0]
    found = blame(cause, view, facts)
    is_first = facts.first_wait(view.ledger) > job.lost / 2
    if not is_noticeable(job.lost, job.share, not (cause == "startup" or found.is_over or is_first)):
        return None
    # Ranks that agree on an epoch's end wait for each other in the loader too.
    waited = view.lost.lost - view.lost.causes.get("other_rank", 0.0)
    start = f"The job loses {job.share:.0%} of {'the last minute' if view.is_recent else 'its time'}"
    stands_out = worst.seconds >= (0.5 if worst.unlike else 0.7) * job.lost
    unlike = (
        f" Rank {worst.rank} differs from the rest: {worst.unlike}." if stands_out and worst.unlike else ""
    )
    if stands_out and worst.rank != facts.rank and waited < job.lost / 2:
        why = (
            STAGE_NAMES.get(worst.stage, worst.stage)
            if worst.cause == "slow_stage"
            else CAUSE_NAMES[worst.cause]
        )
        sentence = f"{start} to rank {worst.rank} on {worst.host}, which waits on {why}."
        if worst.alike:
            most = f"most of all rank {worst.rank} on {worst.host}"
            sentence = f"{start} as {worst.alike + 1} ranks wait on {why}, {most}."
        return Lead(Blame("other_rank"), sentence + unlike, worst.rank)
    turns = ", as its ranks wait at different times" if waited < 0.7 * job.lost else ""
    when = (
        f" {_when(found.spell, facts)}"
        if found.spell and not turns and (view.is_recent or found.is_over)
        else ""
    )
    to = " to" if job.causes[cause] > job.lost / 2 else " waiting for data, the largest part of it to"
    if is_first:
        to, when = " waiting for the first batch, the largest part of it to", ""
    return Lead(
        found._replace(spell=None) if turns else found, f"{start}{to} {found.name}{turns}.{when}{unlike}"
    )


def _straggling(view: View, facts: Facts) -> Lead | None:
    """The others also wait in collectives for a rank that lacks data, so it must far exceed that."""
    if not (job := view.job) or not (slow := job.straggler) or slow.share < 2 * job.share:
        return None
    sentence = (
        f"Data is not the bottleneck, but the steps of rank {slow.rank} on {slow.host} are: the other ranks "
        f"wait for it in collectives for {slow.share:.0%} of their steps. Its time goes to {slow.lines}."
    )
    if slow.extra:
        sentence += f" It alone runs another loader, as for validation: {slow.extra:,} batches so far."
    return Lead(Blame("trainer" if slow.rank == facts.rank else "other_rank"), sentence)
