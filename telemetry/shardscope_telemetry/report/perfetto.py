"""The record in the Trace Event format, which Perfetto and chrome://tracing open."""

import heapq
import itertools
import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from shardscope_telemetry.record import RankRecord, RecordedSpan, Timings, by_worker

MOST_RANKS = 64  # each may add 30 MB, and Perfetto runs in a browser's tab

Event = dict[str, Any]


def trace(records: Sequence[RankRecord]) -> Iterator[str]:
    """The file's text, in pieces. Each rank is a "process", and so is each of its workers."""
    origin, ids = min(record.started for record in records), itertools.count(1)
    yield '{"displayTimeUnit": "ms", "traceEvents": ['
    for at, record in enumerate(records):
        yield "," * bool(at) + json.dumps(list(_Rank(record, origin, ids).events()))[1:-1]
    yield "]}"


class _Rank:
    def __init__(self, record: RankRecord, origin: float, ids: Iterator[int]) -> None:
        self._record, self._origin, self._ids = record, origin, ids
        self._timings = record.timings()

    def events(self) -> Iterator[Event]:
        record = self._record
        yield (rank := self._named("process", f"rank {record.rank}"))
        yield from self._counters(rank["pid"])
        for track, own in self._trainer().items():
            yield from self._tracks(rank["pid"], track, own)
        spans, stays = by_worker(record.spans()), by_worker(self._stays())
        for worker in {**stays, **spans}:
            yield (owner := self._named("process", f"rank {record.rank} {worker}"))
            yield from self._tracks(owner["pid"], "stages (sampled)", stays.get(worker, []))
            yield from self._tracks(owner["pid"], "spans", spans.get(worker, []))

    def _microseconds(self, time: float) -> int:
        return max(0, round((time - self._origin) * 1e6))

    def _named(self, what: str, name: str, pid: int = 0) -> Event:
        place = {"pid": pid, "tid": next(self._ids)} if pid else {"pid": next(self._ids)}
        return {"ph": "M", "name": f"{what}_name", **place, "args": {"name": name}}

    def _tracks(self, pid: int, name: str, spans: list[RecordedSpan]) -> Iterator[Event]:
        """As many "threads" as there were spans under way at once."""
        busy: list[tuple[float, int]] = []  # a heap of each thread's end and id
        free: list[int] = []
        for span in spans:  # in order of their start
            while busy and busy[0][0] <= span.start:
                heapq.heappush(free, heapq.heappop(busy)[1])
            if not free:
                yield (named := self._named("thread", name, pid))
                free.append(named["tid"])
            thread = heapq.heappop(free)
            heapq.heappush(busy, (span.end, thread))
            start, more = self._microseconds(span.start), {"trace_id": span.trace_id, "error": span.error}
            yield {
                "ph": "X",
                "name": span.name,
                "cat": "shardscope",
                "pid": pid,
                "tid": thread,
                "ts": start,
                "dur": max(0, self._microseconds(span.end) - start),
                "args": span.attributes | {name: value for name, value in more.items() if value},
            }

    def _counters(self, pid: int) -> Iterator[Event]:
        def counter(time: float, name: str, unit: str, value: float) -> Event:
            return {
                "ph": "C",
                "pid": pid,
                "ts": self._microseconds(time),
                "name": name,
                "args": {unit: value},
            }

        for before, after in itertools.pairwise(self._record.points):
            if (seconds := after.time - before.time) > 0:
                yield counter(
                    before.time, "store", "MB/s", (after.store_bytes - before.store_bytes) / 1e6 / seconds
                )
                yield counter(
                    before.time,
                    "waiting",
                    "%",
                    min(100, max(0, 100 * (after.waited - before.waited) / seconds)),
                )
        for earlier, later in itertools.pairwise(self._timings):
            if (seconds := later.time - earlier.time) > 0:
                so_far = _stage_totals(earlier)
                for name, total in _stage_totals(later).items():
                    yield counter(earlier.time, name, "workers", (total - so_far.get(name, 0)) / seconds)

    def _trainer(self) -> dict[str, list[RecordedSpan]]:
        """For each loader, the wait for each batch and the work on it; and the optimizer steps."""
        tracks, each_step = defaultdict[str, list[RecordedSpan]](list), self._record.batches_per_step
        steps: dict[tuple[str, int], tuple[float, float]] = {}
        for line in self._timings:
            shift = self._shift(line)
            for at, (dataset, number, asked, received, done) in enumerate(line.batches):
                step = dataset, line.steps[at] if line.steps else number // each_step
                steps[step] = steps.get(step, (asked + shift,))[0], done + shift
                for name, start, end in (("wait", asked, received), ("batch", received, done)):
                    span = _slice(name, start + shift, end + shift, batch=number, step=step[1])
                    tracks[f"batches of {dataset}"].append(span)
        for (dataset, number), (start, end) in steps.items():
            tracks[f"steps of {dataset}"].append(_slice("step", start, end, step=number))
        return tracks

    def _shift(self, line: Timings) -> float:
        """From its clock to the time of day. Lines that nearly agree share one, so no slices overlap."""
        own, first = line.time - line.clock, self._timings[0].time - self._timings[0].clock
        return first if abs(own - first) < 0.05 else own

    def _stays(self) -> list[RecordedSpan]:
        """Those in one stage that follow each other are one, unless they are long enough to name a sample."""
        stays: list[RecordedSpan] = []
        latest: dict[tuple[str, int], int] = {}
        for line in self._timings:
            shift = self._shift(line)
            for dataset, worker, stage, start, end, url, sample in line.stays:
                stay = _slice(
                    stage, start + shift, end + shift, worker=worker, dataset=dataset, url=url, sample=sample
                )
                last = stays[latest[dataset, worker]] if (dataset, worker) in latest else None
                if last and (last.name, last.end, last.attributes) == (stage, stay.start, stay.attributes):
                    stays[latest[dataset, worker]] = _slice(stage, last.start, stay.end, **stay.attributes)
                else:
                    latest[dataset, worker] = len(stays)
                    stays.append(stay)
        for seen in (each for each in self._record.workers if each.stage):  # as the record ends
            where = {"worker": seen.worker, "dataset": seen.dataset, "url": seen.url, "sample": seen.sample}
            stays.append(_slice(seen.stage, seen.time - seen.seconds, seen.time, unfinished=True, **where))
        return sorted(stays, key=lambda each: each.start)


def _slice(name: str, start: float, end: float, /, **attributes: Any) -> RecordedSpan:
    return RecordedSpan(
        name, start, end, {key: each for key, each in attributes.items() if each != ""}, None, ""
    )


def _stage_totals(line: Timings) -> dict[str, float]:
    named = {f"stage {name}": seconds for name, seconds in line.named_stages.items()}
    return {f"in {stage}": seconds for stage, seconds in line.stages.items()} | named
