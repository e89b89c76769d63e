"""`diagnose()`: the verdict on this rank, live."""

import dataclasses
import time
from typing import NamedTuple

from shardscope_telemetry.emit.runtime import runtime
from shardscope_telemetry.explain.facts import Facts
from shardscope_telemetry.explain.verdict import Diagnosis, judge
from shardscope_telemetry.findings import Finding, gained
from shardscope_telemetry.ledger import Ledger
from shardscope_telemetry.loaders import loaders
from shardscope_telemetry.steps import JobLoss
from shardscope_telemetry.wire.status import live

__all__ = ["Diagnosis", "diagnose"]


class _Mark(NamedTuple):
    time: float
    totals: Ledger
    job: JobLoss | None
    findings: list[Finding]
    passes: dict[str, int]


def diagnose(dataset: str | None = None, *, since: Diagnosis | None = None) -> Diagnosis:
    """A `Diagnosis` of how much time went to waiting for batches, why, and what to try. Print it.

    Call it at any step, in a rank's main process. It needs our `DataLoader`, or `watch` around another.

    Args:
        dataset: The name of one dataset, which covers those that it mixes or wraps. By default, all of them.
        since: An earlier result, to cover only the time since. By default, the whole run.
    """
    if since is not None and not isinstance(since, Diagnosis):
        raise TypeError(f"since must be the result of an earlier diagnose(), not {since!r}.")
    rank = runtime.get().as_rank()
    if rank is None:
        return Diagnosis(
            "none", "No verdict: telemetry is off, or this is a worker and not the main process."
        )
    rank.settle()
    # All findings, since the greatest of an interval need not be among the greatest of the run.
    place, findings, totals = rank.placement, rank.findings(most=None), rank.totals()
    setups = loaders.get().setups.copy()
    passes = {name: each.passes for name, each in setups.items()}
    now = _Mark(time.time(), totals, rank.job() if place.world_size > 1 else None, findings, passes)
    then: _Mark = (since and since.mark) or _Mark(0.0, Ledger(), None, [], {})
    names = None if dataset is None else loaders.get().family(dataset)

    def is_covered(name: str) -> bool:
        return names is None or name in names

    failure, present = live.get().failure, rank.present()
    new = (each for each in gained(findings, then.findings) if each.is_since(then.time))
    facts = Facts(
        findings=[each for each in new if is_covered(each.dataset)],
        setups=setups,
        ending=failure if failure and is_covered(failure.dataset) and failure.time >= then.time else None,
        job=now.job.since(then.job) if now.job and then.job else now.job,
        rank=place.rank,
        world_size=place.world_size,
        time=now.time,
        present=None if since else present.of_dataset(dataset, totals),
        is_running=bool(live.get().passes),
        earlier_passes=then.passes,
    )
    return dataclasses.replace(judge((totals - then.totals).of_dataset(dataset), facts), mark=now)
