"""Work that is wasted, or badly shared among the workers."""

import math

from shardscope_telemetry import catalogue as metrics
from shardscope_telemetry.explain import words
from shardscope_telemetry.explain.circumstances.case import MUCH, Case, Circumstance, Found
from shardscope_telemetry.explain.forecast import Forecast
from shardscope_telemetry.explain.tails import tail_of
from shardscope_telemetry.findings import KEPT

_MANY_BAD, _LEAST_STEP_SECONDS = 0.05, 0.025
_UNEVEN_TIMES, _LEAST_BUSY_SECONDS = 2, 2.0


def bad_samples(case: Case) -> Found:
    """Whether or not it costs time, since it is data that is not trained on."""
    if (share := case.readings.get("skipped", 0)) >= _MANY_BAD:
        found = case.facts.first("bad_sample")
        example = f" One error: {found.detail.rstrip('.')}." if found else ""
        yield Circumstance(
            f"{share:.0%} of the samples fail and are skipped.{example}",
            "mending what makes those samples fail: on_error='skip' hides it, and they are not trained on",
            share >= MUCH and case.cause in ("none", "bandwidth", "slow_stage", "cpu"),
        )


def bursts(case: Case) -> Found:
    """Workers rest once their few batches are ready, so their speed counts only if they have room."""
    setup, batches = case.setup, case.basis.total(metrics.BATCHES)
    long = tail_of(case.basis, metrics.TRAINER_STEP, _LEAST_STEP_SECONDS)
    if not long or long.share < 0.8 or (taken := batches / long.many) < 2 * setup.workers * setup.prefetch:
        return
    if Forecast(case.basis, setup).load < setup.workers:
        yield Circumstance(
            f"The loop takes about {taken:,.0f} batches at once, and only {setup.workers * setup.prefetch} "
            "are made ahead, so the workers rest during its long steps.",
            f"prefetch_factor={math.ceil(taken / setup.workers)}, or one larger batch for each step",
            True,
        )


def late_filter(case: Case) -> Found:
    if (share := case.readings.get("filtered", 0)) >= MUCH:
        change = "that filter before decoding and other costly stages, if it is after them"
        yield Circumstance(f"A filter drops {share:.0%} of the samples.", change)


def workers(case: Case) -> Found:
    setup, loader = case.setup, case.facts.loader(case.whole)
    if setup.ranks and not (setup.workers or setup.writes) and case.cause == "slow_stage":
        yield Circumstance("With num_workers=0, this runs in the trainer's process, between its steps.")
    if setup.unused_workers:
        yield Circumstance(
            f"It uses only {setup.workers} of its {setup.workers + setup.unused_workers} workers, since "
            "partitions= leaves this rank no more partitions than that.",
            "partitions= of at least the ranks times their workers, or no partitions=",
            True,
        )
    busy = [each for each in case.facts.all("busy") if each.dataset == loader][:KEPT]
    if setup.workers < 2 or not busy:
        return
    least = busy[-1].value if len(busy) >= min(setup.workers, KEPT) else 0.0
    if busy[0].value >= max(_UNEVEN_TIMES * least, _LEAST_BUSY_SECONDS):
        loads = words.listed((words.who(each), each.value) for each in busy)
        at = f", which was last reading {busy[0].url}" if busy[0].url else ""
        yield Circumstance(
            f"The work of the {setup.workers} workers is uneven: {loads}. Batches come from each in turn, so "
            f"the pace is that of {words.who(busy[0])}{at}.",
            "an even load: shuffle=True if some shards cost more than others; or else look at what differs "
            "in that worker",
            True,
        )
