"""The gauges of a rank's workers and machine, and the watch for leaks."""

import time
from collections import defaultdict

from shardscope_telemetry import catalogue as metrics
from shardscope_telemetry import machine
from shardscope_telemetry.collect.growth import MemoryHistory, Reading
from shardscope_telemetry.findings import Finding
from shardscope_telemetry.ledger import Ledger
from shardscope_telemetry.loaders import LoaderSettings, loaders
from shardscope_telemetry.wire.recorder import Recorder
from shardscope_telemetry.wire.status import Producer, live

_MACHINE_SECONDS = 5.0


class Usage:
    def __init__(self, recorder: Recorder) -> None:
        self.cores = 1.0
        self.leaks: dict[str, Finding] = {}  # each dataset's, as its workers were last seen
        self._recorder = recorder
        self._histories: dict[Producer, MemoryHistory] = {}
        self._datasets: set[str] = set()
        self._known: set[str] = set()
        self._machine_read_at = -_MACHINE_SECONDS

    def read(self, totals: Ledger) -> None:
        now, producers = time.monotonic(), defaultdict[str, list[Producer]](list)
        for producer in live.get().producers.copy():
            producers[producer.dataset].append(producer)
        for dataset in live.get().batches.copy().keys() - self._known:  # even if its pass is over already
            self._known.add(dataset)
            self._set(metrics.MEMORY_GROWTH, 0, dataset=dataset)
            producers.setdefault(dataset, [])
        if producers and now - self._machine_read_at >= _MACHINE_SECONDS:
            self._machine_read_at, self.cores = now, machine.cores()
            self._set(metrics.CORES, self.cores)
            self._set(metrics.MEMORY_AVAILABLE, machine.available_memory())
        self._histories = {producer: each for producer, each in self._histories.items() if not producer.ended}
        for dataset in self._datasets | producers.keys():
            self._read_loader(dataset, producers[dataset], totals, now)
        self._datasets = {dataset for dataset, own in producers.items() if own}

    def _read_loader(self, dataset: str, producers: list[Producer], totals: Ledger, now: float) -> None:
        workers = [producer for producer in producers if producer.number is not None]
        self._set(metrics.WORKERS, len(workers), dataset=dataset)
        self._set(metrics.BATCHES_READY, sum(producer.ready() for producer in workers), dataset=dataset)
        setup, family = loaders.get().setups.get(dataset, LoaderSettings()), loaders.get().family(dataset)
        reads = totals.select(metrics.READ_BYTES) if producers else ()
        read = sum(count for labels, (count,) in reads if labels["dataset"] in family)
        resident, leaks = 0, []
        for producer in workers or producers:
            if (used := machine.memory_of(producer.pid)) is None:
                continue
            resident += used[0] * bool(workers)
            live.get().memory[dataset, producer.number] = used[0]
            if live.get().batches.get(dataset) and producer.status.stage != "startup":
                history = self._histories.setdefault(producer, MemoryHistory())
                history.add(Reading(now, used[1], read / max(len(workers), 1)))
                if leak := history.leak(2 * setup.budget_bytes + setup.window_bytes):
                    leaks.append((leak, producer.number))
        self._set(metrics.WORKER_MEMORY, resident, dataset=dataset)
        if resident or (producers and not workers):
            self._set(metrics.MEMORY_GROWTH, sum(leak.per_second for leak, _ in leaks), dataset=dataset)
            self.leaks.pop(dataset, None)
        if leaks:
            worst, number = max(leaks, key=lambda each: each[0])
            self.leaks[dataset] = Finding("leak", dataset, worst.bytes, time.time(), number)

    def _set(self, metric: metrics.Metric, value: float, **labels: str) -> None:
        self._recorder.set_gauge(metric, value, None, labels)
