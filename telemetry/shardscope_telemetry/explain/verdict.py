"""From a rank's totals and facts to a verdict. Pure."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from shardscope_telemetry import catalogue as metrics
from shardscope_telemetry.breakdown import Breakdown, breakdown_of
from shardscope_telemetry.explain import words
from shardscope_telemetry.explain.blame import ORDINARY, Blame, View, leading
from shardscope_telemetry.explain.facts import Facts
from shardscope_telemetry.explain.leads import earlier, is_on_device, opening, own_waiting, worsening
from shardscope_telemetry.explain.remarks import best_changes, loop, remarks_on
from shardscope_telemetry.explain.remarks.case import Case, Remark, names
from shardscope_telemetry.explain.words import lasting
from shardscope_telemetry.ledger import Ledger, by_label
from shardscope_telemetry.mixing import poorly_mixed
from shardscope_telemetry.present import RECENT_SECONDS, Spell
from shardscope_telemetry.redact import printable
from shardscope_telemetry.totals import Stats, stats_of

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
    if not (stats.batches or stats.wait_seconds >= 1 or facts.first("waiting") or words.ending(facts.ending)):
        return _untimed(ledger)
    whole = View(ledger, breakdown_of(ledger), facts.job)
    view = leading(whole, facts)
    if view.is_recent:
        recent = [each for each in facts.findings if each.is_since(facts.time - RECENT_SECONDS)]
        facts = replace(facts, findings=recent)
    own = own_waiting(view, facts)
    lead = opening(view, own, facts)
    found, case = lead.blame, _case(lead.blame, view, ledger, facts)
    told = [
        names(lead.sentence),
        names(worsening(case.basis, view, found) * (lead is own)),
        *remarks_on(case),
    ]
    cause, has_failed = found.cause, bool(facts.ending and facts.ending.outcome == "failed")
    if not has_failed:
        told = loop.placed_among(told, case, loop.troubles(ledger, facts))
    advice = best_changes(told)
    for alarm in (each for each in _alarms(ledger, facts) if each != found.cause):
        its = remarks_on(Case(Blame(alarm), whole, ledger, ledger, facts))
        its = [each for each in its if each.role == "names" or not each.fact]
        if cause in ORDINARY:
            told, advice, cause = its + told, best_changes(its) + advice, alarm
        else:
            told += (each._replace(role="backs") for each in its)
            advice += best_changes(its)
    for poor in poorly_mixed(ledger):
        told.append(Remark(poor.sentence))
        advice.append(poor.advice)
    if has_failed and found.cause == "none":
        advice = []  # the error says what to mend, and speed can wait
    elif lead.rank is not None:
        advice.insert(0, f"diagnose() on rank {lead.rank}, or shardscope report, for its cause")

    is_other_than_whole = view.is_recent or own.blame.cause not in ("none", whole.lost.cause)
    evidence = [
        f"{lasting(stats.wait_seconds)} of waiting and {lasting(stats.step_seconds)} of training steps, "
        f"over {stats.batches:,} batches.",
        _MEASURED_ON_DEVICE if is_on_device(ledger) else "",
        own.sentence if lead is not own and own.blame.cause != "none" else "",
        *(earlier(whole, own.blame, facts) if is_other_than_whole else ()),
        *(each.fact for each in told if each.role == "backs"),
        *loop.longest(facts),
        _faults(stats),
    ]
    share = stats.wait_seconds and stats.wait_seconds / (stats.wait_seconds + stats.step_seconds)
    may_scale = found.cause in ORDINARY and not any(each.rules_out_workers for each in told)
    said = [words.ending(facts.ending), *(each.fact for each in told if each.role != "backs")]
    return Diagnosis(
        bottleneck=found.stage,
        verdict=printable(" ".join(filter(None, said))),
        wait_seconds=stats.wait_seconds,
        step_seconds=stats.step_seconds,
        causes=by_label(ledger, metrics.WAIT_CAUSES, "stage"),
        evidence=tuple(printable(line) for line in evidence if line),
        advice=tuple(map(printable, dict.fromkeys(advice))),
        cause=cause,
        job_waiting_share=facts.job.share if facts.job else share if facts.world_size == 1 else None,
        workers_needed=case.forecast.workers_needed if may_scale else None,
        whole=whole.lost,
        recent=breakdown_of(facts.present.ledger) if facts.present else None,
        leading=view.lost,
        spells=facts.present.spells if facts.present else (),
    )


def _case(found: Blame, view: View, whole: Ledger, facts: Facts) -> Case:
    """A change that came within the last minute is judged by the time since, which the rest would dilute."""
    present = facts.present
    onset = present and present.onset
    basis = onset if onset and found.cause == breakdown_of(onset).cause else view.ledger
    if present and (basis is not whole or (present.slowdown and found.cause == "none")):
        kept = [each for each in facts.findings if each.kind not in _OF_THE_PRESENT]
        facts = replace(facts, findings=kept + [e for e in present.findings if e.kind in _OF_THE_PRESENT])
    return Case(found, view, basis, whole, facts)


def _untimed(ledger: Ledger) -> Diagnosis:
    spent = by_label(ledger, metrics.STAGE_SECONDS, "stage").items()
    stages = words.listed((words.STAGE_NAMES.get(stage, stage), seconds) for stage, seconds in spent)
    return Diagnosis(
        "none",
        "No verdict: no batch has been timed.",
        evidence=(f"The loading processes spent their time on {stages}.",) * bool(stages),
        advice=("shardscope.DataLoader, or shardscope.watch(loader) around any other loader",),
    )


def _faults(stats: Stats) -> str:
    counts = {
        "retries": stats.retries,
        "watchdog reconnects": stats.watchdog_reconnects,
        "failed key refreshes": stats.credential_refresh_failures,
        "skipped samples": stats.samples_skipped,
        "worker restarts": stats.worker_restarts,
    }
    return words.sentence(f"{name}: {count:,}" for name, count in counts.items() if count).capitalize()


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
