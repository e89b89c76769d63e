from hypothesis import given
from hypothesis import strategies as st
from opentelemetry.exporter.otlp.proto.common import trace_encoder

from shardscope_telemetry.outputs import otlp_data, otlp_encoder

LABELS = {"run": "r1", "rank": "3"}
RESOURCE = otlp_data.resource_of(LABELS)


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
        "error": st.none() | texts,
    }
)


@given(st.lists(records, min_size=1, max_size=12))
def test_our_message_is_the_one_that_the_official_encoder_makes(spans):
    batch = otlp_encoder.SpanBatch(spans, RESOURCE, LABELS)
    ours, official = otlp_encoder.encode_spans(batch), trace_encoder.encode_spans(batch)
    assert len(ours.resource_spans[0].scope_spans[0].spans) == len(spans)
    assert ours.SerializeToString() == official.SerializeToString()
