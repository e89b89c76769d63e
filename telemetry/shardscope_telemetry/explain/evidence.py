"""The sentences that back a verdict, and name the object, sample, line or worker behind it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from shardscope_telemetry import catalogue as metrics
from shardscope_telemetry import vitals
from shardscope_telemetry.explain import words
from shardscope_telemetry.explain.blame import Blame, View
from shardscope_telemetry.explain.code import Delay
from shardscope_telemetry.explain.facts import Facts
from shardscope_telemetry.explain.forecast import Forecast
from shardscope_telemetry.explain.tails import Tail, bound_of, tail_of
from shardscope_telemetry.explain.words import CAUSE_NAMES, STAGE_NAMES, counted, megabytes
from shardscope_telemetry.findings import Ending, Finding, shares
from shardscope_telemetry.ledger import Ledger, by_label
from shardscope_telemetry.totals import Stats, stats_of, strictest_filter

_LEAST_BATCHES = 10
_BULKY_BYTES, _TRIFLING_BYTES = 8 << 20, 4 << 10
_STOP_SECONDS = 0.1
_MOST_WARNINGS = 2
_QUEUED_TIMES = 10


def ending(how: Ending | None) -> str:
    """Nothing for a job that has not been seen to end badly."""
    if how and how.outcome == "failed":
        return f"The job failed with {how.error.rstrip('.')}."
    if how and how.outcome == "killed":
        return "The job was killed, or froze."
    return f"The job was ended by {how.signal}." if how and how.outcome == "signal" else ""


def culprit(cause: str, ledger: Ledger, facts: Facts) -> str:
    """One sentence on the thing behind the cause, if there is one to name."""
    total = ledger.total
    if cause == "slow_object" and (worst := facts.culprits("slow_object", ledger)):
        return f"The time went to {words.listed((each.url, each.value) for each in worst)}."
    if cause == "hang" and (found := facts.long_call(cause)):
        on = f" on {words.sample(found)}" if found.sample else ""
        on = " in its first call" if facts.is_first_call(found) else on
        state = "has been stuck" if found.kind == "stuck" else "was stuck"
        at = f", at {found.line}" if found.line else ""
        who = "the loader" if found.worker is None and not found.line else words.who(found)
        return f"{who.capitalize()} {state} for {found.value:.0f} s{on}{at}."
    if cause == "slow_sample" and (found := facts.first("slow_sample")):
        large = facts.all("large_sample")
        sizes = [each.value for each in large if (each.url, each.sample) == (found.url, found.sample)]
        size = f" ({megabytes(sizes[0])})" if sizes and sizes[0] >= 1e5 else ""
        at = f", at {found.line}" if found.line else ""
        others = [
            each
            for each in facts.all("slow_sample")[1:3]
            if each.sample != found.sample or each.url != found.url
        ]
        more = f" Others were {words.listed((words.sample(e), e.value) for e in others)}." if others else ""
        took = words.lasting(found.value)
        return f"The slowest was {words.sample(found)}{size}, which took {took}{at}.{more}"
    if cause == "worker_died" and (found := facts.first("death")):
        memory = f" with {megabytes(found.value)} of memory" if found.value else ""
        on, count = f", on {words.sample(found)}" if found.sample else "", total(metrics.WORKER_RESTARTS)
        more = f", the latest of {count:,.0f} deaths" if count > 1 else ""
        return f"Worker {found.worker} {found.detail}{memory}{on}{more}."
    if cause == "memory" and (rate := total(metrics.MEMORY_GROWTH)):
        left, found = total(metrics.MEMORY_AVAILABLE), facts.first("leak")
        grown = f": {words.who(found)} has gained {megabytes(found.value)}" if found else ""
        return (
            f"Memory is growing by {megabytes(rate * 60)} a minute{grown}. "
            f"The {megabytes(left)} left would run out in {words.time_span(left / rate)}."
        )
    if cause == "shared_memory" and (misses := total(metrics.SHARED_MEMORY_MISSES)):
        return (
            f"There is no room in shared memory (/dev/shm): {misses:,.0f} of the batches took a slower way."
        )
    if (
        cause == "cpu"
        and total(metrics.LOST_PARTS, activity="paused") > total(metrics.TRAINER_LOST, cause=cause) / 2
    ):
        return ""
    if cause == "cpu" and (cores := total(metrics.CORES)):
        setup = facts.setup(ledger)
        workers = counted(setup.workers, "worker") if setup else "its workers"
        return f"This rank has {counted(cores, 'core')} for {workers}."
    if cause == "bandwidth" and (lines := reading_lines(ledger, facts)):
        return (
            f"Your code makes these reads itself, one at a time and with no read-ahead, at {shares(lines)}."
        )
    if cause == "bandwidth" and (quickest := unqueued(ledger)):
        return f"The store or its line is busy, not far: the quickest answers took under {quickest:g} s."
    if cause == "filter" and (strictest := strictest_filter(ledger))[0]:
        return f"The filter {strictest[0]} drops {strictest[1]:.0%} of what reaches it."
    if cause == "credentials" and (refused := early_refusals(ledger)) and not facts.ending:
        return f"The store refused the keys of {counted(refused, 'request')} before any stated expiry."
    if cause in ("receiving", "slow_stage") and is_bulky(ledger):
        size = vitals.sized(vitals.readings_of(ledger)["batch"])
        return f"A batch is {size} of arrays, which take time to copy."
    if cause == "receiving" and is_trifling(ledger):
        return "The batches are tiny, and each has a fixed cost."
    if cause == "receiving":
        return "Unpickling them, and the garbage collection that it sets off, hold the trainer's GIL."
    if cause == "trainer" and (found := facts.first("stepping")):
        return f"It is at {found.line}."
    if cause in ("retries", "outage") and (reasons := _failures(ledger)):
        counts = ", ".join(f"{reason}: {count:,.0f}" for reason, count in reasons.items())
        return f"Of {total(metrics.ATTEMPTS):,.0f} requests, these were made again: {counts}."
    if cause == "throttled" and (refused := total(metrics.RETRIES, reason="throttled")):
        return f"The store throttled {refused:,.0f} of {total(metrics.ATTEMPTS):,.0f} requests."
    return ""


def is_bulky(ledger: Ledger) -> bool:
    """Whether moving batches takes much of the waiting, for the size of their arrays."""
    arrays, objects = (ledger.total(metrics.BATCH_BYTES, kind=each) for each in ("arrays", "objects"))
    moving = sum(
        ledger.total(metrics.LOST_PARTS, activity=each) for each in ("collate", "handover", "receive")
    )
    is_large = arrays > max(10 * objects, _BULKY_BYTES * ledger.total(metrics.BATCHES))
    return is_large and moving > ledger.total(metrics.LOST_PARTS) / 2 and ledger.total(metrics.BATCHES) > 0


def is_trifling(ledger: Ledger) -> bool:
    """Whether batches are too small for their content to take long to receive."""
    return 0 < ledger.total(metrics.BATCH_BYTES) < _TRIFLING_BYTES * ledger.total(metrics.BATCHES)


def stops(ledger: Ledger) -> Tail | None:
    """The long waits, if they are few and yet hold most of the waiting."""
    tail = tail_of(ledger, metrics.TRAINER_WAIT, _STOP_SECONDS)
    return tail if tail and tail.share > 2 / 3 and tail.many <= ledger.total(metrics.BATCHES) / 8 else None


def unqueued(ledger: Ledger) -> float:
    """What the store's quickest answers stay under, if the loss is the wait for far slower ones."""
    quickest, usual = (bound_of(ledger, metrics.FIRST_BYTE, share) for share in (0.01, 0.5))
    is_lost = ledger.total(metrics.LOST_PARTS, activity="first_byte") > ledger.total(metrics.LOST_PARTS) / 3
    return quickest if is_lost and usual >= max(_QUEUED_TIMES * quickest, _STOP_SECONDS) else 0.0


def reading_lines(ledger: Ledger, facts: Facts) -> list[Finding]:
    """Those of the user's code that read from a store, if that is much of the time spent on stores."""
    lines = [each for each in facts.hot_lines() if each.detail == "storage"]
    is_much = sum(each.value for each in lines) > ledger.total(metrics.STAGE_SECONDS, stage="storage") / 2
    return lines if is_much else []


def _failures(ledger: Ledger) -> dict[str, float]:
    stalled = ledger.total(metrics.RECONNECTS, reason="stalled")
    silent = {"the connection went silent": stalled} if stalled else {}
    return silent | by_label(ledger, metrics.RETRIES, "reason")


def delayed(delay: Delay | None) -> str:
    if delay is None:
        return ""
    return {
        "first_call": f"{delay.share:.0%} of its time comes once, in each worker's first call{delay.at}.",
        "blocked": f"It is blocked, not running, for {delay.share:.0%} of its time{delay.at}.",
        "gil": f"For {delay.share:.0%} of its time, another thread of its process holds the GIL.",
    }[delay.kind]


def failed_refreshes(ledger: Ledger) -> float:
    return sum(
        ledger.total(metrics.CREDENTIAL_REFRESHES, outcome=each) for each in ("unavailable", "rejected")
    )


def early_refusals(ledger: Ledger) -> float:
    """Keys are replaced ahead of their expiry, so unless that has failed, a refusal comes before it."""
    return 0 if failed_refreshes(ledger) else ledger.total(metrics.RETRIES, reason="auth")


def details(found: Blame, view: View, readings: vitals.Readings, facts: Facts) -> Iterator[str]:
    cause, ledger, lost, stats = found.cause, view.ledger, view.lost, stats_of(view.ledger, 0)
    if cause != "none" and lost.causes:
        named = ((CAUSE_NAMES[each], seconds) for each, seconds in lost.causes.items())
        yield f"The waiting went to {words.listed(named)}."
    if cause not in ("none", "startup") and (few := stops(ledger)):
        yield f"It came in {few.many:,.0f} stops of about {few.mean:.1f} s; most batches were there at once."
    parts, sources = defaultdict[str, float](float), defaultdict[str, float](float)
    for part, seconds in lost.parts.items():
        if part.cause == cause:
            parts[metrics.ACTIVITIES[part.activity].words if cause == "filter" else part.words] += seconds
            sources[part.source] += seconds
    if sum(each >= 0.05 for each in parts.values()) > 1 or (
        parts and cause in ("bandwidth", "filter", "slow_sample", "hang")
    ):
        yield f"Within {CAUSE_NAMES[cause]}: {words.listed(parts.items())}."
    if sum(each >= 0.05 for each in sources.values()) > 1:
        yield f"By source: {words.listed((name or 'open()', seconds) for name, seconds in sources.items())}."
    is_foreign = any(part.activity in ("computing", "blocked") for part in list(lost.parts)[:1])
    if is_foreign and cause != "none":
        yield "This loader's stages are not timed, so this is an inference from whether it used the CPU."
    if cause != "none":
        yield from (f"The log has warned: {each.detail}" for each in facts.all("warning")[:_MOST_WARNINGS])
    if found.is_paused:
        return  # what was timed in the workers has the pauses in it
    is_opening = any(part.activity == "open" for part in list(lost.parts)[:1])
    if cause in (*metrics.STORE_CAUSES, "cache_disk", "filter") or (cause == "startup" and is_opening):
        fetched = [f"{stats.bytes_read / 1e6:,.1f} MB read from the store"] * bool(stats.bytes_read)
        count = ledger.total(metrics.ATTEMPTS, operation="list") * is_opening
        listings = [f"{count:,.0f} listing requests"] * bool(count)
        yield _sentence([*fetched, *listings, *vitals.told(readings, "storage")])
        late = tail_of(ledger, metrics.FIRST_BYTE, 2 * _STOP_SECONDS)
        if late and late.share > 1 / 3 and cause != "connecting":
            yield f"The store answers unevenly: {late.many:,.0f} requests took {late}."
    is_failing = cause in ("throttled", "outage", "retries", "credentials")
    if is_failing and (
        failure := (cause == "credentials" and facts.first("key_failure")) or facts.first("failure")
    ):
        yield f"The latest failure: {failure.detail.rstrip('.')}."
    if cause == "credentials":
        yield f"Keys were asked for {ledger.total(metrics.CREDENTIAL_REFRESHES):,.0f} times."
    if cause in ("slow_stage", "cpu", "receiving", "shared_memory", "filter", "bandwidth"):
        yield _sentence(vitals.told(readings, "work"))
    if cause in ("slow_stage", "cpu", "unknown") or (is_foreign and cause != "none"):
        # A look comes when the GIL is let go, so stages such as collation are seen too often.
        lines = facts.hot_lines(found.stage if cause == "slow_stage" else None)
        if sum(each.value for each in lines) >= 0.25:
            yield f"The hottest lines: {shares(lines)}."
    if cause == "cpu" and (queued := ledger.total(metrics.WORKER_QUEUED)):
        ran = ledger.total(metrics.WORKER_CPU)
        yield f"The workers ran for {words.lasting(ran)} and queued for a core for {words.lasting(queued)}."


def _sentence(items: Iterable[str]) -> str:
    return f"{listed}." if (listed := ", ".join(items)) else ""


def changes(cause: str, basis: Ledger, ledger: Ledger) -> str:
    """`basis` is of the last part of `ledger`'s time."""
    before = ledger - basis
    if before.total(metrics.BATCHES) < _LEAST_BATCHES:
        return ""
    worse = vitals.worse(vitals.readings_of(basis), vitals.readings_of(before), vitals.side_of(cause), "was")
    return worse and f"What has changed: {worse}."


def headroom(forecast: Forecast) -> Iterator[str]:
    times = min(forecast.workers, forecast.most_useful_workers) / max(forecast.load, 1e-3)
    if forecast.is_known and times >= 1.1:
        faster = "over 100" if times > 100 else f"{times:.1f}"
        yield (
            f"Headroom: the loader could feed steps {faster} times as fast. "
            f"It needs {forecast.workers_needed} of its {counted(forecast.workers, 'worker')}."
        )


def stage_totals(ledger: Ledger) -> Iterator[str]:
    if spent := by_label(ledger, metrics.STAGE_SECONDS, "stage"):
        named = ((STAGE_NAMES.get(stage, stage), seconds) for stage, seconds in spent.items())
        yield f"The loading processes spent their time on {words.listed(named)}."


def faults(stats: Stats) -> Iterator[str]:
    counts = {
        "retries": stats.retries,
        "watchdog reconnects": stats.watchdog_reconnects,
        "failed key refreshes": stats.credential_refresh_failures,
        "skipped samples": stats.samples_skipped,
        "worker restarts": stats.worker_restarts,
    }
    if listed := ", ".join(f"{name}: {count:,}" for name, count in counts.items() if count):
        yield listed.capitalize() + "."
