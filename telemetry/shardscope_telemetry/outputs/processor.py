"""Spans for the application's own OpenTelemetry pipeline."""

import queue
import threading

from opentelemetry import trace
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.util.instrumentation import InstrumentationScope

from shardscope_telemetry import identity
from shardscope_telemetry.outputs import conventions
from shardscope_telemetry.outputs.base import Output, RankView
from shardscope_telemetry.wire.messages import Report, SpanRecord

_MAX_QUEUED = 8192
_EXIT_SECONDS = 0.7


class ProcessorOutput(Output):
    """Calls the processor from a thread of its own, since a simple one sends each span as it gets it."""

    def __init__(self, rank: RankView) -> None:
        super().__init__(rank)
        self._queue = queue.SimpleQueue[SpanRecord | None]()
        self._scope = InstrumentationScope("shardscope", identity.version())
        self._resource = getattr(trace.get_tracer_provider(), "resource", None) or Resource.create()
        self._thread = threading.Thread(target=self._run, name="shardscope-spans", daemon=True)
        self._thread.start()

    def receive(self, report: Report) -> None:
        for span in report["spans"]:
            if self._queue.qsize() >= _MAX_QUEUED * (2 if span["troubled"] else 1):
                self.rank.count_dropped("spans")
            elif span["troubled"] or span["sampled"] is not False:
                self._queue.put(span)

    def close(self) -> None:
        self._queue.put(None)
        self._thread.join(_EXIT_SECONDS)
        self.rank.count_dropped("spans", max(self._queue.qsize() - 1, 0))

    def _run(self) -> None:
        while span := self._queue.get():
            try:
                self.rank.settings.span_processor.on_end(self._readable(span))
            except Exception:
                self.rank.count_dropped("spans")

    def _readable(self, span: SpanRecord) -> ReadableSpan:
        parent, link, error = span["parent_id"], span["link"], span["error"]
        return ReadableSpan(
            name=span["name"],
            context=_context(span["trace_id"], span["span_id"]),
            parent=_context(span["trace_id"], parent) if parent else None,
            resource=self._resource,
            attributes=conventions.attributes_of(span)
            | {"run": self.rank.run, "rank": self.rank.placement.rank},
            links=[trace.Link(_context(link[0], link[1]))] if link else [],
            kind=trace.SpanKind.CLIENT
            if span["name"] in conventions.CLIENT_SPANS
            else trace.SpanKind.INTERNAL,
            status=trace.Status(trace.StatusCode.ERROR, error) if error else trace.Status(),
            start_time=span["start"],
            end_time=span["end"],
            instrumentation_scope=self._scope,
        )


def _context(trace_id: str, span_id: str) -> trace.SpanContext:
    return trace.SpanContext(
        int(trace_id, 16), int(span_id, 16), False, trace.TraceFlags(trace.TraceFlags.SAMPLED)
    )
