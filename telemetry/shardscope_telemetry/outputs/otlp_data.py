"""Our plain records as the OpenTelemetry SDK's objects."""

import socket
from collections.abc import Mapping

from opentelemetry import trace
from opentelemetry.sdk.metrics import export as points
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.sampling import DEFAULT_ON, Decision, Sampler
from opentelemetry.sdk.util.instrumentation import InstrumentationScope

from shardscope_telemetry.catalogue import METRICS
from shardscope_telemetry.emit.recorder import Attributes, SpanRecord
from shardscope_telemetry.ledger import Ledger
from shardscope_telemetry.redact import printable

_SCOPE = InstrumentationScope("shardscope")
_CUMULATIVE = points.AggregationTemporality.CUMULATIVE


def resource_of(labels: Mapping[str, str]) -> Resource:
    """The standard settings, over defaults that tell the ranks apart."""
    chosen = dict(Resource.create().attributes)
    if str(chosen["service.name"]).startswith("unknown_service"):
        chosen["service.name"] = "shardscope"
    instance = encodable(f"{labels['run']}/{labels['rank']}")
    # Newer SDKs make up an instance id, which would start new series with each restart.
    chosen["service.instance.id"] = (
        OTELResourceDetector().detect().attributes.get("service.instance.id", instance)
    )
    return Resource({"host.name": socket.gethostname(), **chosen})


def encodable(text: str) -> str:
    """A file name that is not UTF-8 would make protobuf refuse the whole batch."""
    return text.encode(errors="backslashreplace").decode()


def _context(trace_id: str, span_id: str, sampled: bool = True) -> trace.SpanContext:
    return trace.SpanContext(int(trace_id, 16), int(span_id, 16), False, trace.TraceFlags(sampled))


def is_kept(span: SpanRecord, sampler: Sampler) -> bool:
    if span["troubled"] or (sampler is DEFAULT_ON and span["sampled"] is None):
        return True
    parent = trace.INVALID_SPAN_CONTEXT
    if span["parent_id"] and span["sampled"] is not None:
        parent = _context(span["trace_id"], span["parent_id"], span["sampled"])
    context = trace.set_span_in_context(trace.NonRecordingSpan(parent))
    decision = sampler.should_sample(context, int(span["trace_id"], 16), span["name"]).decision
    return decision is Decision.RECORD_AND_SAMPLE


def attributes_of(span: SpanRecord, labels: Mapping[str, str]) -> Attributes:
    return {**span["attributes"], "run": labels["run"], "rank": int(labels["rank"])}


def readable_span(span: SpanRecord, resource: Resource, labels: Mapping[str, str]) -> ReadableSpan:
    attributes = attributes_of(span, labels)
    error, link = span["error"], span["link"]
    return ReadableSpan(
        name=span["name"],
        context=_context(span["trace_id"], span["span_id"]),
        parent=_context(span["trace_id"], span["parent_id"]) if span["parent_id"] else None,
        resource=resource,
        attributes={key: encodable(v) if isinstance(v, str) else v for key, v in attributes.items()},
        links=[trace.Link(_context(link[0], link[1]))] if link else [],
        status=trace.Status(trace.StatusCode.ERROR, encodable(error)) if error else trace.Status(),
        start_time=span["start"],
        end_time=span["end"],
        instrumentation_scope=_SCOPE,
    )


def metrics_data(
    ledger: Ledger, resource: Resource, labels: Mapping[str, str], start: int, now: int
) -> points.MetricsData:
    """Under the catalogue's full names and with no unit, to which Prometheus adds no suffix of its own."""
    metrics = []
    for metric in METRICS.values():
        rows = [
            ({name: printable(value) for name, value in {**own, **labels}.items() if value}, row)
            for own, row in ledger.select(metric)
        ]
        if not rows:
            continue
        data: points.Histogram | points.Sum | points.Gauge
        if metric.buckets:
            histograms = [
                points.HistogramDataPoint(
                    attributes=attributes,
                    start_time_unix_nano=start,
                    time_unix_nano=now,
                    count=int(sum(row[:-1])),
                    sum=row[-1],
                    bucket_counts=[int(count) for count in row[:-1]],
                    explicit_bounds=metric.buckets,
                    min=None,
                    max=None,
                )
                for attributes, row in rows
            ]
            data = points.Histogram(histograms, _CUMULATIVE)
        else:
            numbers = [
                points.NumberDataPoint(attributes, start, now, float(row[0])) for attributes, row in rows
            ]
            data = (
                points.Sum(numbers, _CUMULATIVE, True) if metric.kind == "counter" else points.Gauge(numbers)
            )
        metrics.append(points.Metric(metric.name, metric.help, "", data))
    return points.MetricsData(
        [points.ResourceMetrics(resource, [points.ScopeMetrics(_SCOPE, metrics, "")], "")]
    )
