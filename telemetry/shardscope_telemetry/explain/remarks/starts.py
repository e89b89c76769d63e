"""Waiting that comes at the start of a pass, before anything has been read ahead."""

import math

from shardscope_telemetry import catalogue as metrics
from shardscope_telemetry.explain.remarks import code, workers
from shardscope_telemetry.explain.remarks.case import Case, Remark, Remarks, advise, explains, names
from shardscope_telemetry.explain.remarks.reads import FAR_SECONDS
from shardscope_telemetry.explain.words import counted
from shardscope_telemetry.vitals import brief, sized

_LEAST_PASSES, _MANY_PAGES = 3, 20
_FEW_BATCHES, _MANY_BATCHES = 2, 8
_CURES = {
    "open": "shardscope index, so that a manifest stands in for the listing, if there is none",
    "seek": "resuming with state_dict() and load_state_dict(), which need not read what came before",
    "sampler": "a cheaper sampler: draw all of an epoch's indices at once, with NumPy or torch",
    "decoder_start": "a TRITON_CACHE_DIR that outlasts the job, so that the resizing kernel is compiled once",
}


def start(case: Case) -> Remarks:
    setup, activity = case.setup, case.activity
    if activity == "open" and (pages := case.basis.total(metrics.ATTEMPTS, operation="list")) >= _MANY_PAGES:
        change = (
            "shardscope index, explicit names or a narrower prefix: all that lies under a pattern's folder "
            "is listed, and so are the markers of deleted versions"
        )
        yield Remark(f"The listing took {pages:,.0f} requests.", change, "names")
    if activity == "open" and (latency := case.readings.get("latency", 0.0)) > 2 * FAR_SECONDS:
        fact = f"The store is slow to answer, with a mean of {brief(latency)} to the first byte."
        yield Remark(
            fact, "a store that answers sooner: look at its distance and load, and at any mirror", "names"
        )
    lines = [each for each in case.facts.all("hot_line") if each.detail == "startup"]
    if is_users := activity != "open" and sum(each.value for each in lines) > case.view.lost.lost / 3:
        yield names(code.hottest(lines))
    if activity in _CURES:
        yield advise(_CURES[activity], case.if_costing(0, activity) if activity == "sampler" else None)
        return
    enough = max(case.forecast.workers_needed or 0, math.ceil(min(case.forecast.cores, setup.workers)))
    if setup.workers > 2 * enough:
        fact = f"It starts {setup.workers} workers on {counted(case.forecast.cores, 'core')}."
        yield Remark(fact, f"num_workers={enough}: the others only add to each start", "names")
    change = "persistent_workers=True, so that only the first epoch waits for workers to start"
    if not case.is_ours:
        yield advise(change)
    elif setup.workers and not setup.persistent and setup.passes > 1:
        yield advise(change, case.if_costing(1 / setup.passes, "startup"))
    if setup.workers <= 2 * enough:
        change = "fewer imports and less for each worker to unpickle under spawn, or less memory to fork"
        change = "a cheaper worker_init_fn" if is_users or not case.is_ours else change
        yield advise(change, case.if_costing(0, "startup"))


def first_batches(case: Case) -> Remarks:
    facts, waited = case.facts, case.whole.total(metrics.TRAINER_WAIT)
    first, batches = facts.first_waits, case.whole.total(metrics.BATCHES)
    passes = case.setup.passes - facts.earlier_passes.get(facts.loader(case.whole), 0)
    if not 0 < 0.6 * waited < first:
        return
    if passes >= _LEAST_PASSES:
        yield _of_many(case, min(first / waited, 1), passes, batches / passes)
    elif case.cause in ("bandwidth", "slow_stage", "cpu") and batches >= _MANY_BATCHES:
        yield _of_one(case)


def _of_many(case: Case, share: float, passes: int, batches: float) -> Remark:
    fact = (
        f"{share:.0%} of the waiting was for the first batch of a pass. "
        f"There were {passes:,} passes, with a mean of {batches:,.1f} batches."
    )
    if batches <= _FEW_BATCHES:
        return explains(fact, "one iterator for the whole loop: each iter(loader) starts reading anew")
    if case.cause in ("connecting", "startup") or code.first_calls(case):  # which have better cures
        return Remark(fact)
    change = "one long pass, as over dataset.repeat(), since nothing is read ahead between passes"
    if ended_by := case.setup.pass_ended_by:
        fact += f" They are cut short by {ended_by}."
        change = f"another setting than {ended_by}, for long passes: nothing is read ahead between them"
    if window := case.setup.window_bytes:
        fact += f" Each first fills a shuffle window of up to {sized(window)}."
    return explains(fact, change)


def _of_one(case: Case) -> Remark:
    if steps := case.setup.steps_before:
        return explains(
            f"That was for the first batch of a resume at step {steps:,}, which reads again the open shuffle "
            "window, a compressed shard from its start, and the span of pack or flat_map.",
            "for quicker resumes: plain or smaller shards, or a lower shuffle_bytes= or block_bytes=",
        )
    if case.setup.gathering and case.cause != "bandwidth":
        return workers.gathering(case)
    is_store_slow = case.readings.get("latency", 0.0) > FAR_SECONDS
    if (window := case.setup.window_bytes) and case.cause == "bandwidth" and not is_store_slow:
        return explains(
            f"That was for the first batch, which waits for a shuffle window of up to {sized(window)}.",
            "a lower shuffle_bytes=, if a quick start matters more than mixing: this comes once a pass",
        )
    fact = "Most of the waiting was for the first batch, and so comes once a pass."
    return names(fact) if case.cause == "bandwidth" or code.first_calls(case) else explains(fact, "")
