"""What one process has recorded since its last export."""

import contextlib
import math
import operator
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

from shardscope_telemetry import identity, stacks
from shardscope_telemetry.catalogue import TELEMETRY_DROPPED, Metric
from shardscope_telemetry.findings import Finding, Findings
from shardscope_telemetry.ledger import Ledger, Series, Tally, series_of
from shardscope_telemetry.process import PerProcess
from shardscope_telemetry.wire.messages import Activity, Note, Report, SpanRecord, make_note

MAX_QUEUED = 20_000
_MAX_DEFERRED = 2048

GaugeValue = float | Callable[[], float | None]


def _read(gauge: GaugeValue) -> float | None:
    try:
        return gauge() if callable(gauge) else gauge
    except Exception:
        return None  # one bad reading must not cost the whole export


class _Followed(NamedTuple):
    tally: "weakref.ref[Tally]"
    series: Series
    row: list[float]  # the tally's own, which outlives it
    exported: list[float]


class Recorder:
    def __init__(self) -> None:
        # Re-entrant, because the garbage collector may close a stream, and so record, while this is held.
        self._lock = threading.RLock()
        self._deferred: deque[tuple[Callable[..., None], tuple[Any, ...]]] = deque()
        self._added: deque[tuple[Metric, float, Mapping[str, Any]]] = deque()
        self._ledger = Ledger()
        self._followed: list[_Followed] = []
        self._gauges: dict[tuple[Series, Hashable], GaugeValue] = {}
        self._spans: list[SpanRecord] = []
        self._notes: list[Note] = []
        self.activity_sources: list[Callable[[], list[Activity]]] = []
        self.samplers: list[Callable[[], None]] = []
        self._findings = Findings()

    def defer(self, record: Callable[..., None], *arguments: Any) -> None:
        """Call `record` before the next export.

        This takes the work off the reading threads. It is several times cheaper in bulk, since a thread
        that has just copied megabytes has pushed this code out of the CPU's caches.
        """
        self._deferred.append((record, arguments))
        if len(self._deferred) > _MAX_DEFERRED:
            self._catch_up()

    def add(self, metric: Metric, value: float, labels: Mapping[str, Any]) -> None:
        """Deferred too, so `labels` must not change afterwards."""
        self._added.append((metric, value, labels))
        if len(self._added) > _MAX_DEFERRED:
            self._add_up()

    def follow(self, tally: Tally, series: Series) -> None:
        """Export what is added to the tally, for as long as it lives."""
        with self._lock:
            self._followed.append(_Followed(weakref.ref(tally), series, tally.row, tally.row.copy()))

    def set_gauge(
        self, metric: Metric, value: GaugeValue | None, owner: Hashable, labels: Mapping[str, Any]
    ) -> None:
        key = (series_of(metric, labels), owner)
        if value is None:
            self._gauges.pop(key, None)
        else:
            self._gauges[key] = value

    def add_span(self, span: SpanRecord) -> None:
        with self._lock:
            self._enqueue(self._spans, span, "spans")

    def add_note(self, note: Note) -> None:
        with self._lock:
            self._enqueue(self._notes, note, "logs")

    def add_finding(self, finding: Finding) -> None:
        with self._lock:
            self._findings.add(finding)

    def sample(self) -> None:
        """Called at each look, by the exporter or the rank."""
        for sampler in self.samplers:
            with contextlib.suppress(Exception):  # what it looks at changes under it
                sampler()

    def drain(self) -> Report:
        activities = [activity for source in self.activity_sources for activity in source()]
        worker, main = identity.worker(), threading.main_thread().ident or 0
        with self._lock:
            self._catch_up()
            ledger, self._ledger = self._ledger, Ledger()
            self._read_tallies(ledger)
            spans, self._spans = self._spans, []
            notes, self._notes = self._notes, []
            findings, self._findings = self._findings, Findings()
        readings = [(key[0], _read(value)) for key, value in self._gauges.copy().items()]
        return Report(
            pid=os.getpid(),
            worker=worker,
            rows=list(ledger.rows.items()),
            gauges=[
                (series, value) for series, value in readings if value is not None and math.isfinite(value)
            ],
            spans=spans,
            notes=notes,
            activities=activities,
            findings=findings.greatest(),
            stack=[] if worker is None else stacks.of_thread(main),
        )

    def _catch_up(self) -> None:
        with self._lock:
            while self._deferred:
                try:
                    record, arguments = self._deferred.popleft()
                    record(*arguments)
                except Exception:
                    self._ledger.add(TELEMETRY_DROPPED, 1, {"signal": "spans"})
            self._add_up()

    def _add_up(self) -> None:
        with self._lock:
            while self._added:
                try:
                    self._ledger.add(*self._added.popleft())
                except Exception:
                    self._ledger.add(TELEMETRY_DROPPED, 1, {"signal": "metrics"})

    def _read_tallies(self, ledger: Ledger) -> None:
        followed, self._followed = self._followed, []
        for each in followed:
            if each.tally() is not None:  # checked before the copy, so that no last addition is missed
                self._followed.append(each)
            if (row := each.row.copy()) != each.exported:
                ledger.merge([(each.series, list(map(operator.sub, row, each.exported)))])
                each.exported[:] = row

    def _enqueue(self, queue: list[Any], item: object, signal: str) -> None:
        if len(queue) < MAX_QUEUED:
            queue.append(item)
        else:
            self._ledger.add(TELEMETRY_DROPPED, 1, {"signal": signal})


process_recorder = PerProcess(Recorder)


def warn(message: str, once: bool = False, **attributes: Any) -> None:
    """Log a fault of telemetry itself. Unlike `events.note`, this never starts a rank or an exporter."""
    process_recorder.get().add_note(make_note("warning", message, attributes, once))
