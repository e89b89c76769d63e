"""The numbers that the rules in `causes` need, for one loader in one window of time."""

import functools
import time
from collections.abc import Iterable, Iterator, Sequence

from shardscope_telemetry import catalogue as metrics
from shardscope_telemetry.collect import causes
from shardscope_telemetry.collect.recent import StoreHistory, Window
from shardscope_telemetry.collect.stretches import Stretch
from shardscope_telemetry.ledger import Ledger
from shardscope_telemetry.loaders import loaders
from shardscope_telemetry.wire.messages import ProcessState


class Circumstances:
    """Each is worked out only if a wait calls for it."""

    def __init__(
        self,
        stretches: Iterable[Stretch],
        cores: float,
        window: Window,
        history: StoreHistory,
        dataset: str,
        names: set[str],
        totals: Ledger,
        processes: Sequence[ProcessState],
    ) -> None:
        self.dataset, self._names, self._totals, self._processes = dataset, names, totals, processes
        self._window, self._history, self._cores = window, history, cores
        self._stretches = [each for each in stretches if each.producer.dataset == dataset]

    def stages(self, seen: str, waited: float) -> Iterator[tuple[str, float]]:
        shares = {seen: waited} if seen else causes.share_out(waited, self._workers)
        return ((stage, seconds) for stage, seconds in shares.items() if seconds > 0)

    @functools.cached_property
    def store(self) -> causes.Store:
        return self._history.store(self._names, self._blocked)

    @property
    def longest_blocked(self) -> tuple[str, float]:
        return max(self._blocked.items(), key=lambda each: each[1], default=("", 0.0))

    @functools.cached_property
    def inferred_stage(self) -> str:
        states = {
            state: self._totals.total(metrics.WATCHED_WAIT, dataset=self.dataset, state=state)
            for state in ("computing", "blocked")
        }
        if not any(states.values()) or self._total(metrics.STAGE_SECONDS):
            return "other"
        return causes.STAGES_OF_WATCHED[max(states, key=states.__getitem__)]

    @functools.cached_property
    def sample_seconds(self) -> float | None:
        work = sum(self._total(metrics.STAGE_SECONDS, stage=stage) for stage in ("parse", "transform"))
        samples = self._total(metrics.SAMPLES) + self._total(metrics.SAMPLES_FILTERED)
        return work / samples if samples else None

    @functools.cached_property
    def lacks_shared_memory(self) -> bool:
        return self._total(metrics.SHARED_MEMORY_MISSES) > 0

    @functools.cached_property
    def lacks_cores(self) -> bool:
        length = max(time.monotonic() - self._window.began, 1e-3)
        cpu, queued = (
            self._window.total(metric, self._names) / length
            for metric in (metrics.WORKER_CPU, metrics.WORKER_QUEUED)
        )
        workers = loaders.get().workers.get(self.dataset, 0)
        busy = sum(min(sum(each.values()) / length, 1) for each in self._workers)
        return causes.lacks_cores(workers, self._cores, cpu, queued, max(busy, cpu + queued))

    @functools.cached_property
    def _workers(self) -> list[dict[str, float]]:
        return self._window.stages(self._names, self._processes)

    @functools.cached_property
    def _blocked(self) -> dict[str, float]:
        activities = (each for state in self._processes for each in state.activities)
        return {
            each["url"]: each["seconds"]
            for each in activities
            if each["stage"] == "storage" and each["dataset"] in self._names
        } | {each.url: each.seconds for each in self._stretches if each.stage == "storage"}

    def _total(self, metric: metrics.Metric, **labels: str) -> float:
        return sum(
            row[-1]
            for own, row in self._totals.select(metric, **labels)
            if own["dataset"] and own["dataset"] in self._names
        )
