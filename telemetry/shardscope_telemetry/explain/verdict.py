"""From a rank's totals and facts to a verdict. Pure."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from shardscope_telemetry import catalogue as metrics
from shardscope_telemetry.breakdown import Breakdown, breakdown_of
from shardscope_telemetry.explain import evidence, loop
from shardscope_telemetry.explain.advice import advice_for
from shardscope_telemetry.explain.blame import ORDINARY, Blame, View, blame, is_noticeable, largest, leading
from shardscope_telemetry.explain.circumstances import circumstances
from shardscope_telemetry.explain.code import delay_of
from shardscope_telemetry.explain.facts import Facts
from shardscope_telemetry.explain.forecast import Forecast
from shardscope_telemetry.explain.words import CAUSE_NAMES, STAGE_NAMES, lasting, moment
from shardscope_telemetry.ledger import Ledger
from shardscope_telemetry.mixing import poorly_mixed
from shardscope_telemetry.present import RECENT_SECONDS, Spell
from shardscope_telemetry.redact import printable
from shardscope_telemetry.totals import by_label, stats_of
from shardscope_telemetry.vitals import readings_of

LEAST_SECONDS = 0.01
_STOPPED_SECONDS = 2.0  # a wait under way that is this long leads the verdict, however well the run has gone
_DEATH_SECONDS = 300.0
_WORSE = 1.25  # times
_OF_THE_PRESENT = ("hot_line", "first_call", "step_line", "busy")
_MEASURED_ON_DEVICE = "Waiting is measured on the GPU: only the time that it stood idle for a batch counts."


@dataclass(frozen=True)
class Diagnosis:
    """What `diagnose()` returns. `str()` gives the verdict, its evidence and what to try.

    Attributes:
        verdict: The finding, in a sentence or a few.
        evidence: The lines that support it.
        advice: What to try, a line each.
        cause: One word for where the time went, such as "bandwidth", "throttled" or "slow_stage", or "none"
            if nothing is wrong. docs/troubleshooting.md has each with its remedy.
        bottleneck: The stage of that cause: "storage", "credentials", "parse", "transform", "collate",
            "device_decode", "startup", "other" or "none".
        wait_seconds: The time that this rank's trainer waited for batches.
        step_seconds: The rest of its training loop's time.
        causes: The seconds of waiting by stage, as `bottleneck` names them, the largest first.
        job_waiting_share: The share of the whole job's time that is lost, from 0 to 1. At each step, a job
            loses the longest wait of any rank. None with several ranks and no process group.
        workers_needed: How many workers would keep up with the steps. None if more are not expected to help.
        whole: The `Breakdown` of all the time covered.
        recent: That of its last minute, or None if that is not known, as with `since=`.
        leading: Whichever of the two the verdict is about.
        spells: A `Spell` for each time in which a cause cost time, the worst first.
    """

    bottleneck: str
    verdict: str
    wait_seconds: float = 0.0
    step_seconds: float = 0.0
    causes: Mapping[str, float] = field(default_factory=dict)
    evidence: tuple[str, ...] = ()
    advice: tuple[str, ...] = ()
    cause: str = "none"
    job_waiting_share: float | None = None
    workers_needed: int | None = None
    whole: Breakdown = field(default_factory=Breakdown)
    recent: Breakdown | None = None
    leading: Breakdown = field(default_factory=Breakdown)
    spells: Sequence[Spell] = ()
    mark: Any = field(default=None, repr=False, compare=False)  # what `diagnose(since=)` subtracts

    @property
    def waiting_share(self) -> float:
        """The part of the trainer's time that went to waiting, from 0 to 1."""
        return self.wait_seconds / (self.wait_seconds + self.step_seconds) if self.wait_seconds else 0.0

    def __str__(self) -> str:
        advice = ["Try:", *(f"  - {line}" for line in self.advice)] if self.advice else []
        return "\n".join([self.verdict, *(f"  {line}" for line in self.evidence), *advice])


class _Lead(NamedTuple):
    """What the verdict opens with."""

    blame: Blame
    sentence: str
    rank: int | None = None  # another, where that one knows the cause


def judge(ledger: Ledger, facts: Facts | None = None) -> Diagnosis:
    facts, stats = facts or Facts(), stats_of(ledger, 0)
    if not (
        stats.batches or stats.wait_seconds >= 1 or facts.first("waiting") or evidence.ending(facts.ending)
    ):
        return Diagnosis(
            "none",
            "No verdict: no batch has been timed.",
            evidence=tuple(evidence.stage_totals(ledger)),
            advice=("shardscope.DataLoader, or shardscope.watch(loader) around any other loader",),
        )
    share = stats.wait_seconds and stats.wait_seconds / (stats.wait_seconds + stats.step_seconds)
    whole = View(ledger, breakdown_of(ledger), facts.job)
    view, alarms = leading(whole, facts), _alarms(ledger, facts)
    if view.is_recent:
        facts = replace(
            facts, findings=[e for e in facts.findings if e.is_since(facts.time - RECENT_SECONDS)]
        )
    own = _own(view, facts)
    lead = _failure(view, facts) or _stopped(view, facts) or _halted(view, facts) or _job(view, facts)
    lead = lead or _straggling(view, own, facts) or own
    found, present = lead.blame, facts.present
    # A change that came within the last minute is judged by the time since, which the rest would dilute.
    onset = present and present.onset
    basis = onset if onset and found.cause == breakdown_of(onset).cause else view.ledger
    of_loop = [*loop.troubles(ledger, facts)]
    if present and (basis is not ledger or (present.slowdown and found.cause == "none")):
        kept = [each for each in facts.findings if each.kind not in _OF_THE_PRESENT]
        facts = replace(facts, findings=kept + [e for e in present.findings if e.kind in _OF_THE_PRESENT])
    causes = [found, *(Blame(each) for each in alarms if each != found.cause)]
    if causes[1:] and found.cause in ORDINARY:
        causes.insert(0, causes.pop(1))

    named = [evidence.culprit(each.cause, view.ledger if each is found else ledger, facts) for each in causes]
    sentences = [lead.sentence, named[0]] if causes[0] is found else [named[0], lead.sentence]
    forecast, is_calm = Forecast(basis, facts.setup(ledger)), causes == [Blame()] and not facts.ending
    delay, share_now = delay_of(found, basis, facts), breakdown_of(basis).share
    if lead is own and _has_set_in(found, view) and share_now > _WORSE * view.lost.share:
        sentences.insert(sentences.index(lead.sentence) + 1, f"The waiting is now {share_now:.0%}.")
    noted = circumstances(found, basis, ledger, facts)
    is_explained = any(each.explains for each in noted)
    sentences += [
        evidence.changes(found.cause, basis, ledger) if found.share else "",
        evidence.delayed(delay),
    ]
    sentences += [each.fact for each in noted if each.explains]
    step_lines = [*loop.lines(facts)] if of_loop or is_calm else []
    if is_calm and of_loop:
        sentences, of_loop, step_lines = sentences + of_loop + step_lines, [], []
    lines = [
        f"{lasting(stats.wait_seconds)} of waiting and {lasting(stats.step_seconds)} of training steps, "
        f"over {stats.batches:,} batches.",
        _MEASURED_ON_DEVICE if _is_on_device(ledger) else "",
        *([own.sentence] if lead is not own and own.blame.cause != "none" else []),
        *(
            _earlier(whole, own.blame, facts)
            if view.is_recent or own.blame.cause not in ("none", whole.lost.cause)
            else ()
        ),
        *named[1:],
        *(each.fact for each in noted if not each.explains),
        *evidence.details(found, view, readings_of(basis), facts),
        *(evidence.headroom(forecast) if is_calm else ()),
        *of_loop,
        *step_lines,
        *loop.longest(facts),
        *evidence.faults(stats),
        *(each.sentence for each in poorly_mixed(ledger)),
    ]
    is_past = found.is_over and facts.is_running and found.cause in (*evidence.STORE_CAUSES, *ORDINARY)
    advice = [each.change for each in noted if each.change and not is_past]
    advice += [
        line
        for each in causes
        if not (each is found and (is_past or is_explained))
        for line in advice_for(each, basis, ledger, facts, view.lost.share)
    ]
    advice += [each.advice for each in poorly_mixed(ledger)]
    if facts.ending and facts.ending.outcome == "failed" and facts.ending.cause == "none":
        advice = []  # the error says what to mend, and speed can wait
    elif lead.rank is not None:
        advice.insert(0, f"diagnose() on rank {lead.rank}, or shardscope report, for its cause")
    return Diagnosis(
        bottleneck=found.stage,
        verdict=printable(" ".join(filter(None, [evidence.ending(facts.ending), *sentences]))),
        wait_seconds=stats.wait_seconds,
        step_seconds=stats.step_seconds,
        causes=by_label(ledger, metrics.WAIT_CAUSES, "stage"),
        evidence=tuple(printable(line) for line in lines if line),
        advice=tuple(map(printable, dict.fromkeys(advice))),
        cause=causes[0].cause,
        job_waiting_share=facts.job.share if facts.job else share if facts.world_size == 1 else None,
        workers_needed=forecast.workers_needed
        if found.cause in ORDINARY and not is_explained and (not delay or delay.may_scale)
        else None,
        whole=whole.lost,
        recent=breakdown_of(facts.present.ledger) if facts.present else None,
        leading=view.lost,
        spells=facts.present.spells if facts.present else (),
    )


def _is_on_device(ledger: Ledger) -> bool:
    return ledger.total(metrics.DEVICE_IDLE) > 0


def _own(view: View, facts: Facts) -> _Lead:
    lost, found, on_device = view.lost, largest(view, facts), _is_on_device(view.ledger)
    of_time = "of the last minute" if view.is_recent else "of the time"
    if found.cause == "none":
        who, now = "the GPU waited for it" if on_device else "the trainer waited", " now" * view.is_recent
        calm = f"Data is not the bottleneck{now}: {who} {lost.share:.0%} {of_time}."
        return _Lead(found, "" if evidence.ending(facts.ending) else calm)
    if lost.lost < LEAST_SECONDS:
        return _Lead(Blame(), "No verdict yet: there has been too little waiting to tell its cause.")
    opening = "The GPU is idle, waiting on" if on_device else "Waiting on"
    rest = f" ({lost.share:.0%} waiting in all)" if lost.share - found.share >= 0.01 else ""
    sentence = f"{'Waited on' if found.is_over else opening} {found.name} {found.share:.0%} {of_time}{rest}."
    spell = found.spell
    if spell and (spell.until or view.is_recent or _has_set_in(found, view)):
        sentence += f" {_when(spell, facts)}"
    return _Lead(found, sentence)


def _has_set_in(found: Blame, view: View) -> bool:
    """Whether a good part of the time came before the loss did."""
    return bool(found.spell and not found.is_over and _WORSE * found.spell.seconds < view.lost.seconds)


def _when(spell: Spell, facts: Facts) -> str:
    since = moment(spell.since, facts.time, facts.is_running and not spell.until)
    if spell.until:
        until = moment(spell.until, facts.time, facts.is_running)
        return f"That is over: it cost {lasting(spell.lost)}, from {since} until {until}."
    return f"It began at {since}, and has cost {lasting(spell.lost)} since."


def _earlier(whole: View, now: Blame, facts: Facts) -> Iterator[str]:
    lost = whole.lost
    if lost.share < 0.005:
        yield "Over the whole run the waiting is under 1%."
    elif now.cause != "none" or is_noticeable(lost.lost, lost.share):
        found = blame(lost.cause, whole, facts)
        when = f" {_when(found.spell, facts)}" if found.spell and found.is_over else ""
        yield f"Over the whole run the waiting is {lost.share:.0%}, most of it on {found.name}.{when}"


def _failure(view: View, facts: Facts) -> _Lead | None:
    if facts.ending is None or facts.ending.outcome != "failed":
        return None
    if (cause := facts.ending.cause) == "none":
        return _Lead(Blame(), "")
    found = blame(cause, view, facts)._replace(share=0.0, spell=None)
    has_stage = cause not in ("memory", "shared_memory", "worker_died")
    return _Lead(found if has_stage else found._replace(stage="none"), f"The cause is {CAUSE_NAMES[cause]}.")


def _stopped(view: View, facts: Facts) -> _Lead | None:
    wait = facts.first("waiting")
    if wait is None or wait.value < _STOPPED_SECONDS or wait.detail in (*ORDINARY, "other_rank"):
        return None
    found = blame(wait.detail, view, facts)._replace(spell=None)
    return _Lead(found, f"No batch for {wait.value:.0f} s, because of {found.name}.")


def _halted(view: View, facts: Facts) -> _Lead | None:
    """The trainer, here or on another rank, has stopped asking for batches, or another rank gets none."""
    step, job = facts.first("stepping"), facts.job
    if job and job.ranks > 1 and job.halt and facts.is_running:
        rank, host, cause, seconds = job.halt
        if rank not in (None, facts.rank):
            what = "has asked for no batch" if cause == "trainer" else f"waits on {CAUSE_NAMES[cause]}"
            sentence = f"The job has stood still for {seconds:.0f} s: rank {rank} on {host} {what}."
            return _Lead(Blame("other_rank"), sentence, rank)
    if step is None:
        return None
    sentence = f"The trainer has asked for no batch for {step.value:.0f} s, far longer than its steps take."
    return _Lead(
        Blame("trainer"),
        sentence + " Nor has any other rank." * bool(job and job.halt and job.halt[0] is None),
    )


def _job(view: View, facts: Facts) -> _Lead | None:
    """Ranks wait for each other inside their steps, so the job may lose far more than this rank sees."""
    if (job := view.job) is None or job.ranks < 2 or not job.laggards or not job.lost:
        return None
    cause, worst = max(job.causes, key=job.causes.__getitem__), job.laggards[0]
    if not is_noticeable(job.lost, job.share, is_steady=cause != "startup"):
        return None
    # Ranks that agree on an epoch's end wait for each other in the loader too.
    waited = view.lost.lost - view.lost.causes.get("other_rank", 0.0)
    opening = f"The job loses {job.share:.0%} of {'the last minute' if view.is_recent else 'its time'}"
    stands_out = worst.seconds >= 0.7 * job.lost
    unlike = (
        f" Rank {worst.rank} differs from the rest: {worst.unlike}." if stands_out and worst.unlike else ""
    )
    if stands_out and worst.rank != facts.rank and waited < job.lost / 2:
        why = (
            STAGE_NAMES.get(worst.stage, worst.stage)
            if worst.cause == "slow_stage"
            else CAUSE_NAMES[worst.cause]
        )
        sentence = f"{opening} to rank {worst.rank} on {worst.host}, which waits on {why}."
        return _Lead(Blame("other_rank"), sentence + unlike, worst.rank)
    found = blame(cause, view, facts)
    turns = ", as its ranks wait at different times" if waited < 0.7 * job.lost else ""
    when = (
        f" {_when(found.spell, facts)}"
        if found.spell and not turns and (view.is_recent or found.is_over)
        else ""
    )
    return _Lead(
        found._replace(spell=None) if turns else found, f"{opening} to {found.name}{turns}.{when}{unlike}"
    )


def _straggling(view: View, own: _Lead, facts: Facts) -> _Lead | None:
    if own.blame.cause != "none" or not (slow := view.job and view.job.straggler):
        return None
    sentence = (
        f"Data is not the bottleneck, but the steps of rank {slow.rank} on {slow.host} are: the other ranks "
        f"wait for it in collectives for {slow.share:.0%} of their steps. Its time goes to {slow.lines}."
    )
    return _Lead(Blame("trainer" if slow.rank == facts.rank else "other_rank"), sentence)


def _alarms(ledger: Ledger, facts: Facts) -> list[str]:
    """Causes that call for action even while they cost no time."""
    death = facts.first("death")
    signs = {
        "memory": ledger.total(metrics.MEMORY_GROWTH),
        "worker_died": ledger.total(metrics.WORKER_RESTARTS)
        and (death is None or facts.time - death.time < _DEATH_SECONDS),
        "shared_memory": ledger.total(metrics.SHARED_MEMORY_MISSES),
    }
    return [cause for cause, sign in signs.items() if sign]
