"""What is told of any waiting: how it divides, what has changed with it, and the job's vital signs."""

from collections import defaultdict

from shardscope_telemetry import catalogue as metrics
from shardscope_telemetry import vitals
from shardscope_telemetry.explain import words
from shardscope_telemetry.explain.remarks.case import Case, Remark, Remarks, advise, names
from shardscope_telemetry.explain.tails import late_answers, stops
from shardscope_telemetry.explain.words import CAUSE_NAMES, counted

_LEAST_BATCHES, _MOST_WARNINGS = 10, 2
_OF_WORK = ("slow_stage", "cpu", "receiving", "shared_memory", "filter", "bandwidth")
_SINCE = {
    "bandwidth": "finding what changed then: the objects being read, the store's load or health, or the link",
    "slow_stage": "finding why a sample costs more than it did: other data, a slower service, or something "
    "that the code keeps and that grows, which more workers would only put off",
}
_UNLIKE = {
    "bandwidth": "finding what differs on this rank: its link, its way to the store, its cache or its data",
    "slow_stage": "finding what differs on this rank: its data, its libraries or its host",
}


def shares(case: Case) -> Remarks:
    cause, lost = case.cause, case.view.lost
    if lost.causes:
        named = ((CAUSE_NAMES[each], seconds) for each, seconds in lost.causes.items())
        yield Remark(f"The waiting went to {words.listed(named)}.")
    if cause != "startup" and (few := stops(case.view.ledger)):
        yield Remark(
            f"It came in {few.many:,.0f} stops of about {few.mean:.1f} s; most batches were there at once."
        )
    parts, sources = defaultdict[str, float](float), defaultdict[str, float](float)
    for part, seconds in lost.parts.items():
        if part.cause == cause:
            parts[metrics.ACTIVITIES[part.activity].words if cause == "filter" else part.words] += seconds
            sources[part.source or "open()"] += seconds
    is_telling = parts and cause in ("bandwidth", "filter", "slow_sample", "hang")
    if is_telling or sum(each >= 0.05 for each in parts.values()) > 1:
        yield Remark(f"Within {CAUSE_NAMES[cause]}: {words.listed(parts.items())}.")
    if sum(each >= 0.05 for each in sources.values()) > 1:
        yield Remark(f"By source: {words.listed(sources.items())}.")
    if case.activity in ("computing", "blocked"):
        yield Remark(
            "This loader's stages are not timed, so this is an inference from whether it used the CPU."
        )
    for each in case.facts.all("warning")[:_MOST_WARNINGS]:
        yield Remark(f"The log has warned: {each.detail}")


def differences(case: Case) -> Remarks:
    """The same settings did well earlier, or do on the other ranks, so they are not what to change first."""
    if not case.found.share or case.found.is_paused:
        return
    before, job, side = case.whole - case.basis, case.view.job, vitals.side_of(case.cause)
    worse = vitals.worse(case.readings, vitals.readings_of(before), side, "was")
    if worse and before.total(metrics.BATCHES) >= _LEAST_BATCHES:
        yield names(f"What has changed: {worse}.")
        yield advise(_SINCE.get(case.cause, ""))
    elif job and any(
        e.rank == case.facts.rank and e.unlike and e.seconds >= job.lost / 2 for e in job.laggards
    ):
        yield advise(_UNLIKE.get(case.cause, ""))


def vital_signs(case: Case) -> Remarks:
    cause, ledger, is_opening = case.cause, case.view.ledger, case.activity == "open"
    if case.found.is_paused:
        return  # what was timed in the workers has the pauses in it
    if cause in (*metrics.STORE_CAUSES, "cache_disk", "filter") or is_opening:
        fetched = ledger.total(metrics.READ_BYTES, source="store")
        listings = ledger.total(metrics.ATTEMPTS, operation="list") * is_opening
        signs = [f"{fetched / 1e6:,.1f} MB read from the store"] * bool(fetched)
        signs += [f"{listings:,.0f} listing requests"] * bool(listings)
        yield Remark(words.sentence([*signs, *vitals.told(case.readings, "storage")]))
        if cause != "connecting" and (late := late_answers(ledger)):
            yield Remark(f"The store answers unevenly: {late.many:,.0f} requests took {late}.")
    if cause in _OF_WORK:
        yield Remark(words.sentence(vitals.told(case.readings, "work")))


def headroom(case: Case) -> Remarks:
    forecast = case.forecast
    times = min(forecast.workers, forecast.most_useful_workers) / max(forecast.load, 1e-3)
    if forecast.is_known and times >= 1.1 and not case.facts.ending:
        faster = "over 100" if times > 100 else f"{times:.1f}"
        yield Remark(
            f"Headroom: the loader could feed steps {faster} times as fast. "
            f"It needs {forecast.workers_needed} of its {counted(forecast.workers, 'worker')}."
        )
