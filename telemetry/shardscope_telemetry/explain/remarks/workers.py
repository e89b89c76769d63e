"""How many workers and cores the work needs, and whether it is well shared among them."""

import math

from shardscope_telemetry import catalogue as metrics
from shardscope_telemetry.explain import words
from shardscope_telemetry.explain.remarks.case import Case, Remark, Remarks, advise, explains, names
from shardscope_telemetry.explain.tails import stops, tail_of
from shardscope_telemetry.explain.words import counted
from shardscope_telemetry.findings import KEPT

_LEAST_STEP_SECONDS = 0.025
_UNEVEN_TIMES, _LEAST_BUSY_SECONDS = 2, 2.0
_MOST_TIMES = 8  # the workers or cores that there are; further than that, a forecast is a guess
_MOST_PREFETCHED, _PREFETCHED_BYTES = 64, 4 << 30  # of a worker, and of a rank
_IDLE_LOOP = "though a loop that does no work will always wait"


def more(case: Case, *cheaper: Remark) -> Remarks:
    """What costs nothing comes first, then the ways to do less work, and last a larger machine."""
    forecast, setup, cores, is_cpu = case.forecast, case.setup, case.forecast.cores, case.cause == "cpu"
    known_cores = counted(cores, "core") if math.isfinite(cores) else ""
    if not forecast.is_known:
        if is_cpu:
            yield advise("more cores for this rank", case.if_cured())
        elif known_cores:
            yield advise(f"a worker for each core, if the loader has fewer; this rank has {known_cores}")
        yield from cheaper
        return
    have = f"you have {setup.workers}" + (known_cores and f", and {known_cores}")
    most = min(forecast.most_useful_workers, _MOST_TIMES * max(setup.workers, 1))
    count = min(forecast.workers_needed or most, most)
    if not is_cpu:
        yield from deeper_queues(case)
    if not is_cpu and count > setup.workers:
        left = forecast.waiting(workers=count)
        effect = "end the waiting" if count == forecast.workers_needed and left < 0.05 else "cut the waiting"
        effect = f"be faster, {_IDLE_LOOP}" if forecast.is_idle_loop else effect
        yield advise(f"{counted(count, 'worker')} would {effect}; {have}", left)
    if is_cpu and setup.workers > 2 * most:
        yield Remark(f"{counted(most, 'worker')} would do as much, and the rest only queue.")
    part = min(_MOST_TIMES * cores / max(forecast.cores_needed, 1e-9), 1.0)
    wanted = max(math.ceil(part * forecast.load), setup.workers)
    wanted_cores = math.ceil(round(part * forecast.cores_needed, 2))
    if is_cpu and wanted_cores <= cores and not forecast.is_idle_loop:
        change = f"cores for the workers alone: something else keeps this rank's {known_cores} busy"
        yield advise(change, forecast.waiting(cores=cores))
    if not is_cpu and wanted_cores <= cores and setup.partitions and wanted > setup.partitions:
        change = f"a larger partitions=: this rank has {setup.partitions}, and work for {wanted} workers"
        yield advise(change, forecast.waiting(workers=wanted))
    yield from cheaper
    if forecast.is_idle_loop:
        yield advise(f"more cores, {_IDLE_LOOP}; {have}")
    elif wanted_cores > cores:
        needs = f"{counted(wanted_cores, 'core')} for this rank, with {counted(wanted, 'worker')}; {have}"
        needs += ", counting affinity, cgroup quota and the other ranks on the host"
        if is_cpu:
            yield advise(needs, forecast.waiting(workers=wanted, cores=wanted_cores))
        else:
            yield Remark(f"As it is, this work needs {needs}.")


def queueing(case: Case) -> Remarks:
    total = case.view.ledger.total
    if cores := total(metrics.CORES):
        workers = counted(case.setup.workers, "worker") if case.is_ours else "its workers"
        yield names(f"This rank has {counted(cores, 'core')} for {workers}.")
    if queued := total(metrics.WORKER_QUEUED):
        ran = words.lasting(total(metrics.WORKER_CPU))
        yield Remark(f"The workers ran for {ran} and queued for a core for {words.lasting(queued)}.")


def deeper_queues(case: Case) -> Remarks:
    setup, few = case.setup, stops(case.basis)
    if few and setup.gathering and case.forecast.load < 1.2 * setup.workers:
        yield gathering(case)
    elif case.forecast.load < (1.2 if few else 0.9) * setup.workers:
        ahead = few.mean / case.forecast.step_seconds / setup.workers if few else 0
        room = _PREFETCHED_BYTES / setup.workers / max(case.readings.get("batch", 0), 1)
        depth = max(4 * setup.prefetch, 8, min(math.ceil(2 * ahead), _MOST_PREFETCHED))
        depth = max(min(depth, int(room)), setup.prefetch + 1)
        yield advise(
            f"prefetch_factor={depth}: on average the workers about keep up, but batches come unevenly"
        )


def gathering(case: Case) -> Remark:
    stage, argument = case.setup.gathering
    return explains(
        f"Batches come in bursts, since {stage} takes in the samples of many before it gives any.",
        f"a lower {argument}, so that {stage} works on less at a time",
    )


def bursts(case: Case) -> Remarks:
    """Workers rest once their few batches are ready, so their speed counts only if they have room."""
    setup, batches = case.setup, case.basis.total(metrics.BATCHES)
    long = tail_of(case.basis, metrics.TRAINER_STEP, _LEAST_STEP_SECONDS)
    if not long or long.share < 0.8 or (taken := batches / long.many) < 2 * setup.workers * setup.prefetch:
        return
    if case.forecast.load < setup.workers:
        yield explains(
            f"The loop takes about {taken:,.0f} batches at once, and only {setup.workers * setup.prefetch} "
            "are made ahead, so the workers rest during its long steps.",
            f"prefetch_factor={math.ceil(taken / setup.workers)}, or one larger batch for each step",
        )


def shares(case: Case) -> Remarks:
    setup, loader = case.setup, case.facts.loader(case.whole)
    if setup.ranks and not (setup.workers or setup.writes) and case.cause == "slow_stage":
        yield Remark("With num_workers=0, this runs in the trainer's process, between its steps.")
    if setup.unused_workers:
        yield explains(
            f"It uses only {setup.workers} of its {setup.workers + setup.unused_workers} workers, since "
            "partitions= leaves this rank no more partitions than that.",
            "partitions= of at least the ranks times their workers, or no partitions=",
        )
    busy = [each for each in case.facts.all("busy") if each.dataset == loader][:KEPT]
    # Workers share the store's queue, so the one that happens to be awaited takes up all of that waiting.
    if setup.workers < 2 or not busy or case.cause == "bandwidth":
        return
    least = busy[-1].value if len(busy) >= min(setup.workers, KEPT) else 0.0
    if busy[0].value >= max(_UNEVEN_TIMES * least, _LEAST_BUSY_SECONDS):
        loads = words.listed((words.who(each), each.value) for each in busy)
        at = f", which was last reading {busy[0].url}" if busy[0].url else ""
        yield explains(
            f"The work of the {setup.workers} workers is uneven: {loads}. Batches come from each in turn, so "
            f"the pace is that of {words.who(busy[0])}{at}.",
            "an even load: shuffle=True if some shards cost more than others; or else look at what differs "
            "in that worker",
        )
