"""A quicker way from our span records to the message that the official exporters send.

Their encoder builds every part of every span anew, and holds the trainer's GIL meanwhile. Nearly all parts
repeat, so this one keeps them as bytes, which protobuf merges. A test holds the two messages equal.
"""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from opentelemetry.exporter.otlp.proto.common import trace_encoder
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Span
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan

from shardscope_telemetry.emit.recorder import SpanRecord
from shardscope_telemetry.outputs import otlp_data


@dataclass(frozen=True)
class SpanBatch(Sequence[ReadableSpan]):
    """To an exporter that does not call our `encode_spans`, it is the SDK's spans as usual."""

    records: list[SpanRecord]
    resource: Resource
    labels: Mapping[str, str]

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, position: Any) -> Any:
        if isinstance(position, slice):
            return SpanBatch(self.records[position], self.resource, self.labels)
        return otlp_data.readable_span(self.records[position], self.resource, self.labels)


def encode_spans(batch: SpanBatch) -> ExportTraceServiceRequest:
    request = trace_encoder.encode_spans([batch[0]])
    spans = request.resource_spans[0].scope_spans[0].spans
    frames: dict[object, bytes] = {}
    for position, record in enumerate(batch.records[1:], 1):
        link = record["link"]
        alike = record["name"], record["parent_id"], record["error"], link and tuple(link)
        if alike not in frames:
            frames[alike] = _frame(batch[position])
        attributes = otlp_data.attributes_of(record, batch.labels)
        span = spans.add()
        span.MergeFromString(b"".join([frames[alike], *map(_attribute, attributes, attributes.values())]))
        span.trace_id, span.span_id = bytes.fromhex(record["trace_id"]), bytes.fromhex(record["span_id"])
        span.start_time_unix_nano, span.end_time_unix_nano = record["start"], record["end"]
    return request


def _frame(example: ReadableSpan) -> bytes:
    """All but the attributes, as the official encoder has it."""
    span = trace_encoder.encode_spans([example]).resource_spans[0].scope_spans[0].spans[0]
    span.ClearField("attributes")
    return bytes(span.SerializeToString())


@functools.lru_cache(maxsize=1024, typed=True)
def _attribute(key: str, value: str | int | float | bool) -> bytes:
    span = Span()
    encoded = span.attributes.add(key=key).value
    if isinstance(value, bool):
        encoded.bool_value = value
    elif isinstance(value, float):
        encoded.double_value = value
    elif isinstance(value, int) and -(1 << 63) <= value < 1 << 63:
        encoded.int_value = value
    else:
        encoded.string_value = otlp_data.encodable(str(value))
    return bytes(span.SerializeToString())
