"""What one process has recorded since its last export."""

import math
import operator
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Hashable, Mapping
from typing import Any, Literal, NamedTuple, NotRequired, TypedDict

from shardscope_telemetry import identity
from shardscope_telemetry.catalogue import TELEMETRY_DROPPED, Metric
from shardscope_telemetry.ledger import Ledger, Series, Tally, series_of

MAX_QUEUED = 20_000
_MAX_DEFERRED = 2048

Level = Literal["debug", "info", "warning", "error"]
Attributes = dict[str, str | int | float | bool]
GaugeValue = float | Callable[[], float | None]


class SpanContext(NamedTuple):
    trace_id: str
    span_id: str
    sampled: bool | None = None  # the application's choice, if the trace is the application's


class SpanRecord(TypedDict):
    name: str
    trace_id: str
    span_id: str
    parent_id: str | None
    link: SpanContext | None
    start: int  # nanoseconds since 1970
    end: int
    attributes: Attributes
    error: str | None
    sampled: bool | None
    troubled: bool  # it or a child had a retry, a reconnect or an error: never sampled away


class Note(TypedDict):
    """A log line that has no span."""

    level: Level
    message: str
    attributes: Attributes
    once: NotRequired[bool]


class Activity(TypedDict):
    stage: str
    url: str
    seconds: float


class Report(TypedDict):
    """One export, as JSON. `rows` are increments; gauges and activities replace the process's last."""

    pid: int
    worker: int | None
    rows: list[tuple[Series, list[float]]]
    gauges: list[tuple[Series, float]]
    spans: list[SpanRecord]
    notes: list[Note]
    activities: list[Activity]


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
        # Re-entrant, because a stream that the garbage collector closes records from wherever it strikes.
        self._lock = threading.RLock()
        self._deferred: deque[tuple[Callable[..., None], tuple[Any, ...]]] = deque()
        self._ledger = Ledger()
        self._followed: list[_Followed] = []
        self._gauges: dict[tuple[Series, Hashable], GaugeValue] = {}
        self._spans: list[SpanRecord] = []
        self._notes: list[Note] = []
        self.activity_sources: list[Callable[[], list[Activity]]] = []

    def defer(self, record: Callable[..., None], *arguments: Any) -> None:
        """Call `record` before the next export.

        A thread that has just copied megabytes finds the processor's caches cold, and takes several times
        as long over one event as the exporter does over each of many.
        """
        self._deferred.append((record, arguments))
        if len(self._deferred) > _MAX_DEFERRED:
            self._catch_up()

    def add(self, metric: Metric, value: float, labels: Mapping[str, Any]) -> None:
        with self._lock:
            self._ledger.add(metric, value, labels)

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

    def drain(self) -> Report:
        with self._lock:
            self._catch_up()
            ledger, self._ledger = self._ledger, Ledger()
            self._read_tallies(ledger)
            spans, self._spans = self._spans, []
            notes, self._notes = self._notes, []
        readings = [(key[0], _read(value)) for key, value in self._gauges.copy().items()]
        return Report(
            pid=os.getpid(),
            worker=identity.worker(),
            rows=list(ledger.rows.items()),
            gauges=[
                (series, value) for series, value in readings if value is not None and math.isfinite(value)
            ],
            spans=spans,
            notes=notes,
            activities=[activity for source in self.activity_sources for activity in source()],
        )

    def _catch_up(self) -> None:
        with self._lock:
            while self._deferred:
                try:
                    record, arguments = self._deferred.popleft()
                    record(*arguments)
                except Exception:
                    self._ledger.add(TELEMETRY_DROPPED, 1, {"signal": "spans"})

    def _read_tallies(self, ledger: Ledger) -> None:
        followed, self._followed = self._followed, []
        for each in followed:
            if each.tally() is not None:  # asked first: once it is gone, its row is final
                self._followed.append(each)
            if (row := each.row.copy()) != each.exported:
                ledger.merge([(each.series, list(map(operator.sub, row, each.exported)))])
                each.exported[:] = row

    def _enqueue(self, queue: list[Any], item: object, signal: str) -> None:
        if len(queue) < MAX_QUEUED:
            queue.append(item)
        else:
            self._ledger.add(TELEMETRY_DROPPED, 1, {"signal": signal})
