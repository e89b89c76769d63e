"""What a rank's processes have reported lately, as the rules in `causes` want it."""

import time
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence

from shardscope_telemetry import catalogue as metrics
from shardscope_telemetry.collect.causes import Read, Store
from shardscope_telemetry.wire.messages import ProcessState, Report, SpanRecord

_RECENT_SECONDS = 3.0
_READS_KEPT = 128


class StoreHistory:
    def __init__(self) -> None:
        self._reads: deque[SpanRecord] = deque(maxlen=_READS_KEPT)
        self._troubles: deque[SpanRecord] = deque(maxlen=4 * _READS_KEPT)

    def take(self, span: SpanRecord) -> None:
        attributes = span["attributes"]
        if span["name"] == metrics.STREAM.name and attributes.get("outcome") == "ok":
            self._reads.append(span)
        elif (
            span["name"] in (metrics.RETRY.name, metrics.RECONNECT.name)
            and attributes.get("reason") != "pending"
        ):
            self._troubles.append(span)

    def store(self, datasets: set[str], blocked: Mapping[str, float]) -> Store:
        """`blocked` has the seconds for which workers have waited for each URL."""
        now = time.time_ns()
        reads = [
            Read(
                str(span["attributes"].get("url")),
                (span["end"] - span["start"]) / 1e9,
                int(span["attributes"].get("bytes", 0)),
                now - span["end"] < _RECENT_SECONDS * 1e9,
            )
            for span in self._reads
            if span["attributes"].get("dataset", "") in datasets
        ]
        # An attempt may be silent for long, so a trouble holds for as long as some worker stays blocked.
        since = now - (_RECENT_SECONDS + max(blocked.values(), default=0)) * 1e9
        troubles = [
            (str(span["attributes"].get("url")), str(span["attributes"].get("reason")))
            for span in self._troubles
            if span["end"] > since and span["attributes"].get("dataset", "") in datasets
        ]
        return Store(reads, troubles, blocked)


class Window:
    """The workers' time since the waiting was last booked."""

    def __init__(self) -> None:
        self.began = time.monotonic()
        self._stages = defaultdict[tuple[str, int | None, str], float](float)  # by dataset, worker and stage
        self._totals = defaultdict[tuple[str, str], float](float)  # by metric and dataset

    def take(self, report: Report) -> None:
        for series, row in report["rows"]:
            if series[0] == metrics.STAGE_SECONDS.name:
                self._stages[series[1], report["worker"], series[2]] += row[-1]
            elif series[0] in (metrics.WORKER_CPU.name, metrics.WORKER_QUEUED.name):
                self._totals[series[0], series[1]] += row[-1]

    def total(self, metric: metrics.Metric, datasets: set[str]) -> float:
        return sum(self._totals.get((metric.name, name), 0.0) for name in datasets)

    def datasets(self, processes: Sequence[ProcessState]) -> set[str]:
        under_way = {each["dataset"] for state in processes for each in state.activities}
        return {dataset for dataset, _, _ in self._stages} | under_way

    def stages(self, datasets: set[str], processes: Sequence[ProcessState]) -> list[dict[str, float]]:
        """Each worker's seconds in each stage, with the stay that is under way."""
        length = time.monotonic() - self.began
        workers: dict[int | None, dict[str, float]] = defaultdict(lambda: defaultdict(float))
        for (name, worker, stage), seconds in self._stages.items():
            if name in datasets:
                workers[worker][stage] += min(seconds, length)
        for state in processes:
            for each in state.activities:
                if each["dataset"] in datasets:
                    workers[state.worker][each["stage"]] += min(each["seconds"], length)
        return list(workers.values())
