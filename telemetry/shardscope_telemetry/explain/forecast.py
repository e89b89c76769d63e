"""What waiting a change should leave, from what the workers were timed at. Pure."""

import math
from collections import defaultdict
from collections.abc import Callable

from shardscope_telemetry import catalogue as metrics
from shardscope_telemetry.breakdown import Part, breakdown_of
from shardscope_telemetry.ledger import Ledger
from shardscope_telemetry.loaders import LoaderSettings

# The causes that are the workers' steady work, which a step can hide. The others stop the trainer outright.
_STEADY = (
    "slow_stage",
    "bandwidth",
    "cpu",
    "filter",
    "connecting",
    "cache_disk",
    "spill_disk",
    "shared_memory",
)
_NO_WORK = ("receive", "run_queue", "paused", "startup")
_CROWDED = 0.15  # of the time in which workers are busy, they queue for a core as well
_IDLE_LOOP_WORKERS = 100  # a loop that needs more to keep it fed does next to no work

Scale = Callable[[Part], float]  # what each part would cost, as a share of what it costs now


class Forecast:
    def __init__(self, ledger: Ledger, setup: LoaderSettings | None) -> None:
        self.workers, self._partitions = (setup.workers, setup.partitions) if setup else (0, None)
        self.cores = ledger.total(metrics.CORES) or math.inf
        self._lost = breakdown_of(ledger)
        self._steps = max(self._lost.seconds - self._lost.lost, 1e-9)
        batches = ledger.total(metrics.BATCHES)
        self.step_seconds = self._steps / max(batches, 1)
        used = batches / (batches + ledger.total(metrics.BATCHES_READY)) if batches else 0.0
        self._work = defaultdict[Part, float](float)
        for labels, (seconds,) in ledger.select(metrics.WORK_SECONDS):
            timed = metrics.ACTIVITIES.get(activity := labels["activity"])
            if timed and timed.cause in _STEADY and activity not in _NO_WORK:
                self._work[Part(timed.cause, activity, labels["name"])] += seconds * used
        self._timed = sum(self._work.values())
        # Beyond the steps and the steady waiting, the workers' time went to incidents, such as a slow sample.
        steady = sum(self._lost.causes.get(cause, 0.0) for cause in _STEADY)
        self._busy = min(self._timed, self.workers * (steady + self._steps) if self.workers else steady)
        computing = sum(seconds for part, seconds in self._work.items() if part.stage != "storage")
        self._cpu = (
            min(ledger.total(metrics.WORKER_CPU) * used, self._busy)
            if self.workers
            else min(computing, self._busy)
        )
        self._queued = ledger.total(metrics.WORKER_QUEUED) * used
        self._receiving = ledger.total(metrics.WORK_SECONDS, activity="receive") / max(self.workers, 1)
        self.is_known = setup is not None and self._busy > 0

    @property
    def load(self) -> float:
        """How many workers it takes, busy all the time, to make batches as fast as the trainer uses them."""
        return self._busy / self._steps

    @property
    def cores_needed(self) -> float:
        return self._cpu / self._steps

    @property
    def is_idle_loop(self) -> bool:
        return self.load >= _IDLE_LOOP_WORKERS

    @property
    def workers_needed(self) -> int | None:
        """None if no number will do. Workers take whole partitions, so the busiest sets the pace."""
        needed, partitions = max(math.ceil(self.load - 0.02), 1), self._partitions
        if not self.is_known or self.is_idle_loop or (partitions and needed > partitions):
            return None
        return math.ceil(partitions / (partitions // needed)) if partitions else needed

    @property
    def most_useful_workers(self) -> int:
        """Beyond this, more only wait for a core, for the trainer to receive their batches, or for work."""
        by_cores = self.cores * self._busy / self._cpu + 0.25 if self._cpu else math.inf
        if self._queued > _CROWDED * self._busy:  # other processes, such as one that they call, use the rest
            by_cores = min(by_cores, self.workers)
        by_receiving = self._busy / self._receiving if self._receiving else math.inf
        return max(math.floor(min(by_cores, by_receiving, self._partitions or _IDLE_LOOP_WORKERS)), 1)

    def waiting(
        self, scale: Scale = lambda _: 1.0, workers: int | None = None, cores: float | None = None
    ) -> float:
        """The share of the trainer's time."""
        lost = self._lost
        parts = lost.parts or {Part(cause, "unknown"): seconds for cause, seconds in lost.causes.items()}
        left = sum(seconds * scale(part) for part, seconds in parts.items())
        steady = {part: seconds for part, seconds in parts.items() if part.cause in _STEADY}
        if self.is_known and steady and (workers := workers or self.workers):
            now = sum(steady.values())
            scaled = sum(seconds * scale(part) for part, seconds in steady.items())
            cheaper = sum(seconds * scale(part) for part, seconds in self._work.items()) / self._timed
            # What the mean rate does not explain comes from uneven batches, or from queueing for a core.
            explained = self._shortfall(1.0, self.workers, self.cores)
            if cores is not None:  # which ends the queueing
                with_queueing = (self._busy + self._queued) / max(self.workers, 1) - self._steps
                explained = max(explained + lost.causes.get("cpu", 0.0), with_queueing)
            uneven = max(now - explained, 0) * scaled / now * max(self.workers, 1) / workers
            # Workers that have more time to spare than now catch up after a slow batch.
            uneven *= min(self.load * cheaper / workers, 1) / min(self.load / max(self.workers, 1), 1)
            left += self._shortfall(cheaper, workers, cores or self.cores) + uneven - scaled
        return left / (left + self._steps)

    def _shortfall(self, cheaper: float, workers: int, cores: float) -> float:
        if not workers:
            return self._busy
        cpu = min(self._cpu, self._busy * cheaper)
        return max(max(self._busy * cheaper / workers, cpu / cores) - self._steps, 0.0)
