"""The rank's past in bounded memory, from which the run record and the live page are both made."""

import socket
import time
from collections import deque
from typing import Any, cast

from shardscope_telemetry import catalogue, identity, periods, record
from shardscope_telemetry.ledger import Ledger, by_label
from shardscope_telemetry.loaders import loaders
from shardscope_telemetry.outputs.base import Output, RankView
from shardscope_telemetry.outputs.epochs import Epochs
from shardscope_telemetry.troubles import Troubles
from shardscope_telemetry.wire.messages import Report, SpanRecord
from shardscope_telemetry.wire.status import live

MAX_POINTS = 480
_RECENT_SPANS = 1024
_BLOCKED_SECONDS = 1.0  # a worker's wait for one object, after which the object counts as unfinished
_MAX_UNFINISHED = 16


def history_of(rank: RankView) -> "HistoryOutput":
    return cast(HistoryOutput, rank.outputs["history"])


def _series(ledger: Ledger) -> list[dict[str, Any]]:
    return [
        {"name": metric.name, "labels": labels, "value": row[-1]}
        | ({"count": sum(row[:-1])} if metric.buckets else {})
        for metric in catalogue.METRICS.values()
        for labels, row in ledger.select(metric)
        if any(row)
    ]


def _with_whole_error(span: SpanRecord) -> SpanRecord:
    """A pass's span, which may leave the machine, has only the type of its error."""
    if span["error"] and span["name"] == catalogue.EPOCH.name:
        failure = live.get().last_failure
        if failure and failure.error.startswith(span["error"]):
            return {**span, "error": failure.error}
    return span


def _finishes(span: SpanRecord, seen: record.Sighting) -> bool:
    """A read that the end of the job cancels stays unfinished."""
    get = span["attributes"].get
    return (
        get("url") == seen.url and get("outcome") in ("ok", "failed") and span["end"] / 1e9 > seen.time - 0.5
    )


class HistoryOutput(Output):
    def __init__(self, rank: RankView) -> None:
        super().__init__(rank)
        self.recent_spans: deque[SpanRecord] = deque(maxlen=_RECENT_SPANS)
        self.epochs = Epochs()
        self._troubles = Troubles()
        self._unfinished: dict[str, record.Sighting] = {}  # by URL
        self._points = [self._point(rank.totals())]
        self._point_seconds = 0.8 * periods.TICK  # at first, at every tick

    def receive(self, report: Report) -> None:
        self.recent_spans.extend(report["spans"])
        self.epochs.take(report)
        for span in report["spans"]:
            self._troubles.take(_with_whole_error(span))
            seen = self._unfinished and self._unfinished.get(str(span["attributes"].get("url")))
            if seen and _finishes(span, seen):
                del self._unfinished[seen.url]

    def tick(self) -> None:
        for seen in self.rank.workers():
            if seen.awaited and seen.seconds >= _BLOCKED_SECONDS:
                self._troubles.prolong_stall(seen.worker, seen.time - seen.seconds, seen.time)
            if seen.stage == "storage" and seen.url and seen.seconds >= _BLOCKED_SECONDS:
                self._unfinished.pop(seen.url, None)
                # The worker was last looked at a moment ago, and may have reported the read's end since.
                if not any(_finishes(span, seen) for span in self.recent_spans):
                    self._unfinished[seen.url] = seen
        for url in list(self._unfinished)[:-_MAX_UNFINISHED]:
            del self._unfinished[url]
        if time.time() - self._points[-1].time >= self._point_seconds:
            if len(self._points) >= MAX_POINTS - 1:  # the last place is for the present
                self._points, self._point_seconds = self._points[::2], self._point_seconds * 2
            self._points.append(self._point(self.rank.totals()))

    def document(self, finished: bool = False) -> dict[str, Any]:
        """The content of `totals.json`."""
        rank = self.rank
        # A process may hang or be killed between a pass's error and its exit. An open pass means it goes on.
        ledger, ending = rank.totals(), rank.ending or (None if live.get().passes else live.get().failure)
        present, points = rank.present(), [*self._points, self._point(ledger)]
        return {
            "format": record.FORMAT,
            "version": record.VERSION,
            "run": rank.run,
            "rank": rank.placement.rank,
            "host": socket.gethostname(),
            "started": rank.started,
            "updated": time.time(),
            "finished": finished,
            "ending": ending and ending._asdict(),
            "world_size": rank.placement.world_size,
            "gpu_hour_cost": rank.settings.gpu_hour_cost,
            "batches_per_step": live.get().batches_per_step,
            "setups": {name: each._asdict() for name, each in loaders.get().setups.copy().items()},
            "options": loaders.get().options.copy(),
            "versions": identity.versions(),
            "findings": [each._asdict() for each in rank.findings()],
            "steps": [each._asdict() for each in rank.steps()],
            "troubles": [each._asdict() for each in self._troubles.all()],
            "epochs": [each._asdict() for each in self.epochs.all(ledger)],
            "workers": [each._asdict() for each in rank.workers()],
            "unfinished": [each._asdict() for each in self._unfinished.values()],
            "series": _series(ledger),
            "present": {
                "series": _series(present.ledger),
                "onset": present.onset and _series(present.onset),
                "job": present.job,
                "spells": [each._asdict() for each in present.spells],
                "findings": [each._asdict() for each in present.findings],
                "slowdown": present.slowdown,
            },
            "points": [point._asdict() for point in points],
        }

    def _point(self, totals: Ledger) -> record.Point:
        total, lost = totals.total, by_label(totals, catalogue.TRAINER_LOST, "cause")
        return record.Point(
            time=round(time.time(), 3),
            store_bytes=total(catalogue.READ_BYTES, source="store"),
            cache_bytes=total(catalogue.READ_BYTES, source="cache"),
            samples=total(catalogue.SAMPLES),
            waited=round(total(catalogue.TRAINER_WAIT), 3),
            batches=total(catalogue.BATCHES),
            lost={cause: round(seconds, 3) for cause, seconds in lost.items()},
            worker_memory=total(catalogue.WORKER_MEMORY),
        )
