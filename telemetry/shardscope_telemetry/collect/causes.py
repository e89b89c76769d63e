"""Shares out the trainer's waiting among the stages that caused it.

Totals alone would mislead: a costly transform that the workers hide behind the training step outweighs the
outage that really stopped the trainer. So waiting is matched with stage time a second or so at a time.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from shardscope_telemetry.catalogue import STAGE_SECONDS, TRAINER_WAIT, TRAINER_WAITING, WAIT_CAUSES
from shardscope_telemetry.ledger import Ledger
from shardscope_telemetry.loaders import loaders
from shardscope_telemetry.wire.messages import Report, Snapshot

WINDOW_SECONDS = 1.0


def share_out(waited: float, workers: Iterable[Mapping[str, float]]) -> dict[str, float]:
    """Seconds of waiting for each stage, given the seconds that each worker spent in each."""
    startups, busiest, work = [], 0.0, defaultdict[str, float](float)
    for stages in workers:
        busy = 0.0
        for stage, seconds in stages.items():
            if stage == "startup":
                startups.append(seconds)
            elif seconds > 0:
                work[stage] += seconds
                busy += seconds
        busiest = max(busiest, busy)
    # No batch is ready during start-up, so the trainer waited for all of it.
    startup = min(waited, sum(startups) / len(startups)) if startups else 0.0
    explained = min(waited - startup, busiest)
    shares = {stage: explained * seconds / sum(work.values()) for stage, seconds in work.items()}
    return {**shares, "startup": startup, "other": max(0.0, waited - startup - explained)}


def with_unfinished_wait(snapshot: Snapshot) -> Ledger:
    """The totals as if a long wait ended now, so that a job that hangs has a verdict too."""
    ledger = snapshot.ledger.copy()
    doing = [{each["stage"]: each["seconds"] for each in state.activities} for state in snapshot.processes]
    for labels, (waited,) in snapshot.ledger.select(TRAINER_WAITING):
        if waited >= WINDOW_SECONDS:
            ledger.add(TRAINER_WAIT, waited, labels)
            for stage, seconds in share_out(waited, doing).items():
                ledger.add(WAIT_CAUSES, seconds, {**labels, "stage": stage})
    return ledger


class Window:
    """The waits and the stage time since the last settlement."""

    def __init__(self) -> None:
        self.waits = defaultdict[str, float](float)
        self._stages = defaultdict[tuple[str, int | None, str], float](float)  # by dataset, worker and stage

    def take(self, report: Report) -> None:
        for series, row in report["rows"]:
            if series[0] == TRAINER_WAIT.name:
                self.waits[series[1]] += row[-1]
            elif series[0] == WAIT_CAUSES.name:  # already booked to a cause by the trainer's timer
                self.waits[series[1]] -= row[-1]
            elif series[0] == STAGE_SECONDS.name:
                self._stages[series[1], report["worker"], series[2]] += row[-1]

    def settle(self, totals: Ledger) -> None:
        families = {dataset: loaders.get().family(dataset) for dataset in self.waits}
        at_work = {dataset for dataset, _, _ in self._stages}
        unclaimed = at_work.difference(*families.values())
        for dataset, waited in self.waits.items():
            if waited <= 0:
                continue
            # Reads by `open()` have no dataset name, so they count for every loader. A watched loader
            # that matches no dataset takes the work that no other loader claims.
            own = families[dataset] | ({""} if families[dataset] & at_work else unclaimed)
            workers: dict[int | None, dict[str, float]] = defaultdict(lambda: defaultdict(float))
            for (name, worker, stage), seconds in self._stages.items():
                if name in own:
                    workers[worker][stage] += seconds
            for stage, seconds in share_out(waited, workers.values()).items():
                totals.add(WAIT_CAUSES, seconds, {"dataset": dataset, "stage": stage})
