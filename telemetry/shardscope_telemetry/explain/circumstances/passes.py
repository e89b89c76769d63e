"""Waiting that comes at the start of a pass, before anything has been read ahead."""

from shardscope_telemetry import catalogue as metrics
from shardscope_telemetry.explain.circumstances.case import Case, Circumstance, Found
from shardscope_telemetry.vitals import sized

_LEAST_PASSES = 3
_FEW_BATCHES, _MANY_BATCHES = 2, 50


def first_batches(case: Case) -> Found:
    facts, waited = case.facts, case.whole.total(metrics.TRAINER_WAIT)
    first, batches = sum(each.value for each in facts.all("first_batch")), case.whole.total(metrics.BATCHES)
    passes = case.setup.passes - facts.earlier_passes.get(facts.loader(case.whole), 0)
    if not 0 < 0.6 * waited < first:
        return
    if passes >= _LEAST_PASSES:
        yield _of_many(case, min(first / waited, 1), passes, batches / passes)
    elif case.cause in ("bandwidth", "slow_stage") and batches >= _MANY_BATCHES:
        yield _of_one(case)


def _of_many(case: Case, share: float, passes: int, batches: float) -> Circumstance:
    fact = (
        f"{share:.0%} of the waiting was for the first batch of a pass. "
        f"There were {passes:,} passes, with a mean of {batches:,.1f} batches."
    )
    if batches <= _FEW_BATCHES:
        return Circumstance(
            fact, "one iterator for the whole loop: each iter(loader) starts reading anew", True
        )
    if case.cause in ("connecting", "startup"):  # which have better cures
        return Circumstance(fact)
    change = "one long pass, as over dataset.repeat(), since nothing is read ahead between passes"
    if window := case.setup.window_bytes:
        fact += f" Each first fills a shuffle window of up to {sized(window)}."
        change += "; or a lower shuffle_bytes="
    return Circumstance(fact, change)


def _of_one(case: Case) -> Circumstance:
    if steps := case.setup.steps_before:
        return Circumstance(
            f"That was for the first batch of a resume at step {steps:,}, which reads again the open shuffle "
            "window, a compressed shard from its start, and the span of pack or flat_map.",
            "for quicker resumes: plain or smaller shards, or a lower shuffle_bytes= or block_bytes=",
            True,
        )
    if (window := case.setup.window_bytes) and case.cause == "bandwidth":
        return Circumstance(
            f"That was for the first batch, which waits for a shuffle window of up to {sized(window)}.",
            "a lower shuffle_bytes=, if a quick start matters more than mixing: this comes once a pass",
            True,
        )
    return Circumstance("Most of the waiting was for the first batch.")
