import json

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from shardscope_telemetry.wire import quick_json
from shardscope_telemetry.wire.messages import SpanContext

texts = st.text(st.characters(exclude_categories=[])) | st.just("s3://bucket/\udcff\n.tar")
values = texts | st.integers(-(2**63), 2**63) | st.floats(allow_nan=False, allow_infinity=False) | st.none()


@given(st.dictionaries(texts, values | st.lists(values)))
def test_a_line_reads_as_the_standard_librarys_would(document):
    line = quick_json.line(document)
    assert line.splitlines(keepends=True) == [line] and line.endswith(b"\n")
    assert quick_json.loads(line) == json.loads(line) == json.loads(json.dumps(document))


def test_named_tuples_and_numpy_numbers_are_plain():
    assert json.loads(quick_json.line([SpanContext("a", "b"), np.float32(0.5)])) == [["a", "b", None], 0.5]
