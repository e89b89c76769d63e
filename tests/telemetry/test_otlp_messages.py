from hypothesis import given
from hypothesis import strategies as st
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.common import trace_encoder
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.metrics.v1.metrics_pb2 import AGGREGATION_TEMPORALITY_CUMULATIVE
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.util.instrumentation import InstrumentationScope

import shardscope
from shardscope_telemetry import catalogue
from shardscope_telemetry.ledger import Ledger
from shardscope_telemetry.outputs import otlp_messages

LABELS = {"run": "r1", "rank": "3"}
RESOURCE = otlp_messages.resource_of(LABELS)


def ids(size):
    """Few enough that spans share parents and links."""
    return st.sampled_from([digit * 2 * size for digit in "1af"])


texts = st.text(st.characters(exclude_categories=()), max_size=6)  # lone surrogates too
# 1, 1.0 and True are equal in Python, and three different values in OTLP.
values = st.sampled_from([1, 1.0, True, "1"]) | st.integers(-(2**63), 2**63 - 1) | st.floats(1e-9) | texts
times = st.integers(1, 2**63)
records = st.fixed_dictionaries(
    {
        "name": st.sampled_from(["shardscope.stream", "shardscope.retry"]),
        "trace_id": ids(16),
        "span_id": ids(8),
        "parent_id": st.none() | ids(8),
        "link": st.none() | st.tuples(ids(16), ids(8), st.none()).map(list),
        "start": times,
        "end": times,
        "attributes": st.dictionaries(st.sampled_from(["url", "offset", "rank", "bytes"]), values),
        "error": st.none() | texts.map("OSError: {}".format),
    }
)


def as_sdk_span(record):
    def context(trace_id, span_id, *_):
        return trace.SpanContext(int(trace_id, 16), int(span_id, 16), False, trace.TraceFlags(1))

    def valid(value):
        return value.encode(errors="backslashreplace").decode() if isinstance(value, str) else value

    attributes, error = dict(record["attributes"]), record["error"]
    attributes |= {"url.full": attributes["url"]} if "url" in attributes else {}
    attributes |= {"error.type": "OSError"} if error else {}
    attributes |= {"run": "r1", "rank": 3}
    return ReadableSpan(
        kind=trace.SpanKind.CLIENT if record["name"] == "shardscope.stream" else trace.SpanKind.INTERNAL,
        name=record["name"],
        context=context(record["trace_id"], record["span_id"]),
        parent=record["parent_id"] and context(record["trace_id"], record["parent_id"]),
        resource=Resource({each.key: each.value.string_value for each in RESOURCE.attributes}),
        attributes={key: valid(value) for key, value in attributes.items()},
        links=[trace.Link(context(*record["link"]))] if record["link"] else [],
        status=trace.Status(trace.StatusCode.ERROR, valid(error)) if error else trace.Status(),
        start_time=record["start"],
        end_time=record["end"],
        instrumentation_scope=InstrumentationScope("shardscope", shardscope.__version__),
    )


@given(st.lists(records, min_size=1, max_size=12))
def test_our_message_is_the_one_that_the_official_encoder_makes(spans):
    ours = ExportTraceServiceRequest.FromString(otlp_messages.spans_request(spans, RESOURCE, LABELS))
    assert ours == trace_encoder.encode_spans(list(map(as_sdk_span, spans)))


def test_each_kind_of_metric_has_the_shape_that_otlp_gives_it():
    ledger = Ledger()
    for metric, value in {
        catalogue.FIRST_BYTE: 0.002,
        catalogue.SAMPLES: 7,
        catalogue.CACHE_BYTES: 9,
    }.items():
        ledger.add(metric, value, {"dataset": "train"})
    request = ExportMetricsServiceRequest.FromString(
        otlp_messages.metrics_request(ledger, RESOURCE, LABELS, 1, 2)
    )
    latency, samples, cache = request.resource_metrics[0].scope_metrics[0].metrics

    (point,) = latency.histogram.data_points
    assert (point.count, point.sum, point.start_time_unix_nano, point.time_unix_nano) == (1, 0.002, 1, 2)
    assert tuple(point.explicit_bounds) == catalogue.FIRST_BYTE.buckets
    assert point.bucket_counts == [0, 1] + [0] * (len(point.explicit_bounds) - 1)
    assert samples.sum.is_monotonic and samples.sum.data_points[0].as_double == 7
    assert cache.gauge.data_points[0].as_double == 9
    for data in (latency.histogram, samples.sum):
        assert data.aggregation_temporality == AGGREGATION_TEMPORALITY_CUMULATIVE
