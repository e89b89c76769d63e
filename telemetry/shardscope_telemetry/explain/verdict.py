"""From a rank's totals and facts to a verdict. Pure."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from shardscope_telemetry import catalogue as metrics
from shardscope_telemetry.breakdown import Breakdown, breakdown_of
from shardscope_telemetry.explain import evidence, loop
from shardscope_telemetry.explain.advice import advice_for
from shardscope_telemetry.explain.blame import ORDINARY, Blame, View, leading
from shardscope_telemetry.explain.circumstances import circumstances
from shardscope_telemetry.explain.code import delay_of
from shardscope_telemetry.explain.facts import Facts
from shardscope_telemetry.explain.forecast import Forecast
from shardscope_telemetry.explain.leads import WORSE, earlier, has_set_in, is_on_device, opening, own_waiting
from shardscope_telemetry.explain.words import lasting
from shardscope_telemetry.ledger import Ledger, by_label
from shardscope_telemetry.mixing import poorly_mixed
from shardscope_telemetry.present import RECENT_SECONDS, Spell
from shardscope_telemetry.redact import printable
from shardscope_telemetry.totals import stats_of
from shardscope_telemetry.vitals import readings_of

_FIND_THE_CHANGE = (
    "first, finding why a sample costs more than it did: other data, a slower service, or something that the "
    "code keeps and that grows, which more workers would only put off"
)
_DEATH_SECONDS = 300.0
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
    own = own_waiting(view, facts)
    lead = opening(view, own, facts)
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
    is_worse = has_set_in(found, view) and not found.has_let_up and share_now > WORSE * view.lost.share
    if lead is own and is_worse:
        sentences.insert(sentences.index(lead.sentence) + 1, f"The waiting is now {share_now:.0%}.")
    noted = circumstances(found, basis, ledger, facts)
    is_explained = any(each.explains for each in noted)
    if is_explained and found.cause == "slow_object":  # and the objects were just those that it met
        sentences.remove(named[0])
    changed = evidence.changes(found.cause, basis, ledger) if found.share and not found.is_paused else ""
    sentences += [changed, evidence.delayed(delay)]
    sentences += [each.fact for each in noted if each.explains]
    # Once the waiting is over, what is left to explain is the loop's own time.
    is_loops_turn = (is_calm and bool(of_loop)) or found.is_over
    step_lines = [*loop.lines(facts)] if of_loop or is_calm or is_loops_turn else []
    if is_loops_turn:
        sentences, of_loop, step_lines = sentences + of_loop + step_lines, [], []
    lines = [
        f"{lasting(stats.wait_seconds)} of waiting and {lasting(stats.step_seconds)} of training steps, "
        f"over {stats.batches:,} batches.",
        _MEASURED_ON_DEVICE if is_on_device(ledger) else "",
        *([own.sentence] if lead is not own and own.blame.cause != "none" else []),
        *(
            earlier(whole, own.blame, facts)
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
    is_past = found.is_over and facts.is_running and found.cause in (*metrics.STORE_CAUSES, *ORDINARY)
    advice = [each.change for each in noted if each.change and not is_past]
    if changed and found.cause == "slow_stage" and not (is_past or is_explained):
        advice.append(_FIND_THE_CHANGE)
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
