"""How the loader records things. Nothing here waits on I/O."""

import os
import sys
import time
from collections.abc import Hashable
from typing import Any

from shardscope_telemetry import findings, identity
from shardscope_telemetry.catalogue import Metric, SpanKind
from shardscope_telemetry.emit.runtime import runtime
from shardscope_telemetry.findings import Topic
from shardscope_telemetry.ledger import Tally, series_of
from shardscope_telemetry.outputs.log import write_without_rank
from shardscope_telemetry.redact import redact
from shardscope_telemetry.wire.messages import Level, Note, SpanContext, SpanRecord, clean, make_note
from shardscope_telemetry.wire.recorder import GaugeValue, Recorder


def add(metric: Metric, value: float = 1, **labels: str) -> None:
    """Add to a counter, or put a value in a histogram."""
    current = runtime.get()
    if current.enabled:
        current.ensure_started().add(metric, value, labels)


def tally(metric: Metric, **labels: str) -> Tally:
    """For hot loops: its `add` takes no lock and looks nothing up. It counts in this process only."""
    made, current = Tally(metric), runtime.get()
    if current.enabled:
        current.ensure_started().follow(made, series_of(metric, labels))
    return made


def set_gauge(metric: Metric, value: GaugeValue | None, owner: Hashable = None, **labels: str) -> None:
    """Set `owner`'s reading of a gauge, or withdraw it with None. A function is called at each export."""
    current = runtime.get()
    if current.enabled:
        current.ensure_started().set_gauge(metric, value, owner, labels)


def note(level: Level, message: str, **attributes: Any) -> None:
    """Log a line. Repeats of one `message` are rate-limited, so keep what varies in the attributes."""
    _log(make_note(level, message, attributes))


def note_once(level: Level, message: str, **attributes: Any) -> None:
    """Log a line once for each rank, however many workers and epochs give the same one."""
    _log(make_note(level, message, attributes, once=True))


def _log(line: Note) -> None:
    current = runtime.get()
    current.notice_application()
    if current.enabled:
        current.ensure_started().add_note(line)
    elif line["level"] in ("warning", "error"):
        # Warnings about the data, such as skipped samples, must show even with telemetry off.
        write_without_rank(line)


def circumstance(dataset: str, topic: Topic, fact: str, change: str = "", explains: bool = False) -> None:
    """See `findings.circumstance`."""
    current = runtime.get()
    if current.enabled:
        current.ensure_started().add_finding(findings.circumstance(dataset, topic, fact, change, explains))


def announce(dataset: str) -> None:
    """Start this rank's receiver, and the dataset's counters at zero."""
    if rank := runtime.get().as_rank():
        rank.receiver.start_at_zero(dataset)


def set_epoch(dataset: str, epoch: SpanContext) -> None:
    """Name the pass that this process's reads of `dataset` belong to."""
    current = runtime.get()
    if current.rank and current.epochs.get(dataset) != epoch:
        current.rank.links.begin(dataset, epoch)
    current.epochs[dataset] = epoch


def end_epoch(dataset: str, epoch: SpanContext) -> None:
    if epoch_of(dataset) == epoch:
        runtime.get().epochs.pop(dataset, None)


def epoch_of(dataset: str) -> SpanContext | None:
    return runtime.get().epochs.get(dataset)


def application_span() -> SpanContext | None:
    """The span that the application has open in this thread, if it uses OpenTelemetry."""
    current_span = getattr(sys.modules.get("opentelemetry.trace"), "get_current_span", None)
    context = current_span().get_span_context() if current_span else None
    if context is None or not context.is_valid:
        return None
    return SpanContext(f"{context.trace_id:032x}", f"{context.span_id:016x}", context.trace_flags.sampled)


class Span:
    """An event under way. Ending it yields its span, its count and its log line."""

    def __init__(
        self,
        kind: SpanKind,
        parent: "Span | SpanContext | None" = None,
        link: SpanContext | None = None,
        **attributes: Any,
    ) -> None:
        self._kind = kind
        self._troubled = kind.level == "warning"
        if isinstance(parent, Span):
            parent._troubled |= self._troubled
            parent = parent.context
        ids = runtime.get().ids.randbytes(24).hex()
        trace_id, _, sampled = parent or (ids[:32], "", None)
        self.context: SpanContext = SpanContext(trace_id, ids[32:], sampled)
        self._parent_id = parent.span_id if parent else None
        self._link = link
        self._attributes = attributes
        self._start = time.time_ns()
        self._owner: int | None = os.getpid()

    def end(self, error: BaseException | str | None = None, **attributes: Any) -> None:
        """Record the event, once, and not from a forked copy of it."""
        owner, self._owner = self._owner, None
        current = runtime.get()
        if owner != os.getpid() or not current.enabled:
            return
        if isinstance(error, BaseException):
            error = f"{type(error).__name__}: {error}"
        recorder = current.ensure_started()
        current.notice_application()
        recorder.defer(self._record, recorder, time.time_ns(), error and redact(error), attributes, owner)

    def _record(
        self, recorder: Recorder, end: int, error: str | None, attributes: dict[str, Any], pid: int
    ) -> None:
        cleaned = clean({**self._attributes, **attributes, "worker": identity.worker(), "pid": pid})
        end += int(float(cleaned.get("backoff", 0)) * 1e9)  # a retry is told before its pause, and covers it
        if self._kind.counts:
            recorder.add(self._kind.counts, 1, cleaned)
        recorder.add_span(
            SpanRecord(
                name=self._kind.name,
                trace_id=self.context.trace_id,
                span_id=self.context.span_id,
                parent_id=self._parent_id,
                link=self._link,
                start=self._start,
                end=end,
                attributes=cleaned,
                error=error,
                sampled=self.context.sampled,
                troubled=self._troubled or error is not None,
            )
        )
