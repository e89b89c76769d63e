"""From what a wait was seen to be for, and what was timed meanwhile, to the parts of the breakdown."""

import functools
import os
import statistics
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from shardscope_telemetry import catalogue as metrics
from shardscope_telemetry.breakdown import Part
from shardscope_telemetry.collect import causes
from shardscope_telemetry.collect.recent import Doing, Recent
from shardscope_telemetry.collect.stretches import Stretch
from shardscope_telemetry.findings import Finding, Findings
from shardscope_telemetry.ledger import Ledger
from shardscope_telemetry.loaders import loaders
from shardscope_telemetry.totals import strictest_filter
from shardscope_telemetry.wire.messages import ProcessState
from shardscope_telemetry.wire.status import Producer, live

_READING = ("first_byte", "body", "storage")
_FOR_EVERY_RECORD = (*_READING, "hash", "decompress", "parse")
_MOSTLY_DROPPED = 0.5
_MANY_FAILURES, _SILENT_SECONDS = 2, 2.5
_PLAIN = ("startup", "bandwidth", "slow_stage", "unknown")  # causes that a more telling one replaces


class Sight(NamedTuple):
    """What a wait was seen to be for."""

    activity: str = ""  # where that is known without asking a worker
    producer: Producer | None = None
    stretch: Stretch | None = None
    after_death: bool = False


class Booking:
    """For one loader, at one moment."""

    def __init__(
        self, dataset: str, recent: Recent, totals: Ledger, processes: Sequence[ProcessState], kept: Findings
    ) -> None:
        self._dataset, self._recent, self._totals = dataset, recent, totals
        self._processes, self._kept, self._family = processes, kept, loaders.get().family(dataset)
        self._reads = reads = functools.cache(lambda source: recent.reads(source, processes))
        self._is_slow = functools.cache(lambda url, source: causes.is_slow_object(url, reads(source)))
        filters = totals.by_dataset(metrics.SAMPLES_FILTERED, metrics.PIPELINE_ITEMS)
        self._filter = functools.cache(lambda name: strictest_filter(filters[name]))
        self._total = functools.cache(self._summed)
        # Under `watch()` a loader's name need not be its dataset's, so only other loaders' work is left out.
        self._foreign = set[str]().union(*map(loaders.get().family, live.get().batches.copy())) - self._family
        self._foreign.discard("")  # what `open()` reads may be for any loader

    def parts(self, sight: Sight, waited: float) -> dict[Part, float]:
        parts = defaultdict[Part, float](float)
        for (source, activity, name), seconds in self._divided(sight, waited).items():
            cause = self._cause(source, activity, sight, seconds)
            if sight.activity == "open" and cause in _PLAIN:
                cause, activity = "startup", "open"
            if cause in _PLAIN and activity in _FOR_EVERY_RECORD:
                strictest, dropped = max(map(self._filter, (source, self._dataset)), key=lambda each: each[1])
                if dropped >= _MOSTLY_DROPPED:
                    parts[Part("filter", activity, strictest, source)] = seconds * dropped
                    seconds *= 1 - dropped
            parts[Part(cause, activity, name, source)] += seconds
        return {part: seconds for part, seconds in parts.items() if seconds > 0}

    def sample_seconds(self, without: float) -> float | None:
        """The mean of late, without the seconds of the call that is to be held against it."""
        work = sum(self._total(metrics.STAGE_SECONDS, stage=stage) for stage in ("parse", "transform"))
        samples = self._total(metrics.SAMPLES) + self._total(metrics.SAMPLES_FILTERED)
        return max(work - without, 0.0) / samples if samples else None

    @functools.cached_property
    def _lost(self) -> defaultdict[str, float]:
        """Of late, by activity."""
        lost = defaultdict[str, float](float)
        for labels, (seconds,) in self._totals.select(metrics.LOST_PARTS, dataset=self._dataset):
            lost[labels["activity"]] += seconds
        return lost

    def _divided(self, sight: Sight, waited: float) -> dict[Doing, float]:
        dataset, producer, recent = self._dataset, sight.producer, self._recent
        if sight.activity not in ("", "open"):
            return {(dataset, sight.activity, ""): waited}
        if producer and producer.number is not None:
            paused = waited * statistics.fmean(recent.paused.get(producer.pid) or [0])
            shares = self._for_worker(producer, waited - paused, sight.stretch)
            return shares | {(dataset, "paused", ""): paused}
        setup = loaders.get().setups.get(dataset)
        if (
            setup and setup.workers and not sight.activity
        ):  # no worker was awaited, so the batch was in this process already
            return {(dataset, "receive", ""): waited}
        pids = recent.work.keys() - {
            each.pid for each in live.get().producers.copy() if each.number is not None
        }

        def counts(doing: Doing) -> bool:
            # A mix's sources are opened one after another, and none waits for what the others did.
            is_own = doing[0] in (dataset, "") if sight.activity else doing[0] not in self._foreign
            return is_own and doing[1] != "receive"

        shares = recent.divide(waited, pids, counts)
        rest = waited - sum(shares.values())
        # A read and the wait that holds it may come at different ticks, so the last minute counts too.
        timed = waited - rest + sum(self._lost[each] for each in _READING)
        has_timed_reads = timed > 0.01 * (waited + sum(self._lost.values()))
        for activity, share in recent.watched(dataset).items():
            own = dataset, "computing" if activity == "blocked" and has_timed_reads else activity, ""
            shares[own] = shares.get(own, 0.0) + rest * share
        return shares

    def _for_worker(self, worker: Producer, waited: float, seen: Stretch | None) -> dict[Doing, float]:
        # A worker that stands idle while it is awaited has sent its batch, and this process is receiving it.
        work, own = self._recent.work.get(worker.pid), self._recent.work.get(os.getpid())
        arrival = [(self._dataset, each, "") for each in metrics.ON_ARRIVAL]
        timed = {each: own.seconds.get(each, 0.0) for each in arrival} if own else {}
        receiving = min(waited, work.idle, sum(timed.values())) if work else 0.0
        # Once it has been seen past its start, that has been booked.
        shares = self._recent.divide(
            waited - receiving, [worker.pid], lambda doing: not seen or doing[1] != "startup"
        )
        # One that holds the GIL cannot report, but its stage is in shared memory.
        rest = self._dataset, (seen and seen.stage) or "unknown", ""
        shares[rest] = shares.get(rest, 0.0) + waited - receiving - sum(shares.values())
        return shares | {each: receiving * part / sum(timed.values()) for each, part in timed.items() if part}

    def _cause(self, source: str, activity: str, sight: Sight, waited: float) -> str:
        cause = metrics.ACTIVITIES[activity].cause
        url = self._long_awaited(source, sight) if activity in (*_READING, "retry", "backoff") else ""
        # A few failures are chance, however long the pauses after them, and so are many among many more.
        own, retries = self._recent.retried.count(url), len(self._recent.retried)
        is_chance = cause == "retries" and own < retries / 4
        is_chance |= activity == "backoff" and own <= _MANY_FAILURES
        if url and not is_chance and self._is_slow(url, source):
            self._kept.add(Finding("slow_object", self._dataset, waited, time.time(), url=url))
            return "slow_object"
        if activity == "body" and url and self._has_gone_silent(source):
            return "outage"
        if cause == "retries":
            outages, now = self._recent.outages[source], time.monotonic()
            # During a pause no one asks, so the store's silence says nothing.
            is_silent = activity == "retry" and causes.is_outage(now - outages.bytes_at, self._reads(source))
            return "outage" if is_silent or outages.explains_pauses(now) else cause
        if sight.after_death and cause in _PLAIN:
            return "worker_died"
        # Such a batch is in a pipe, and on neither process's clock, for part of its way.
        if activity in ("handover", "receive", "unknown") and self._total(metrics.SHARED_MEMORY_MISSES):
            return "shared_memory"
        return cause

    def _has_gone_silent(self, source: str) -> bool:
        """Whether several objects have long been read with no byte from any. A slow link brings some."""
        stuck = {
            each.url for each in self._reads(source) if not each.is_done and each.seconds > _SILENT_SECONDS
        }
        return len(stuck) > 1 and time.monotonic() - self._recent.outages[source].bytes_at > _SILENT_SECONDS

    def _long_awaited(self, source: str, sight: Sight) -> str:
        """The object that a worker has been blocked on for long, if any."""
        if stretch := sight.stretch:
            blocked = [(stretch.seconds, stretch.url)] if stretch.stage == "storage" else []
        else:
            blocked = [
                (time.perf_counter() - each["began"], each["url"])
                for state in self._processes
                for each in state.activities
                if (each["stage"], each["dataset"]) == ("storage", source)
            ]
        seconds, url = max(blocked, default=(0.0, ""))
        return url if seconds >= causes.LEAST_OUTLIER_SECONDS / 2 else ""

    def _summed(self, metric: metrics.Metric, **labels: str) -> float:
        rows = self._totals.select(metric, **labels)
        return sum(row[-1] for own, row in rows if own["dataset"] and own["dataset"] not in self._foreign)
