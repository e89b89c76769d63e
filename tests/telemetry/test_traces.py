import uuid

import torch

import shardscope
from tests.support.shards import write_shards
from tests.telemetry.jobs import job, told


def test_waits_and_stages_show_in_torchs_profiler(tmp_path):
    dataset = shardscope.StreamingDataset(write_shards(tmp_path, [8]), transform=len, name=uuid.uuid4().hex)
    with torch.profiler.profile() as profile:
        list(shardscope.DataLoader(dataset, 4))
    assert {"shardscope.wait", "shardscope.transform"} <= {each.name for each in profile.events()}


def test_the_applications_processor_gets_spans_with_the_semantic_conventions(store):
    store.put("s3://bucket/a", b"x")
    store.script("s3://bucket/a", "throttle")
    code = """
        spans = {}
        class Processor:
            def on_end(self, span):
                seconds = (span.end_time - span.start_time) / 1e9
                spans[span.name] = {**span.attributes, "kind": span.kind.name, "seconds": seconds}
        shardscope.observe(span_processor=Processor())
        shardscope.open("s3://bucket/a").read()
        until(lambda: {"shardscope.stream", "shardscope.retry"} <= set(spans))
        tell(spans)
        """
    spans = told(job(code))
    stream, retry = spans["shardscope.stream"], spans["shardscope.retry"]
    assert (stream["kind"], stream["url.full"], stream["server.address"]) == (
        "CLIENT",
        stream["url"],
        "127.0.0.1",
    )
    assert stream["process.pid"] == stream["pid"] and retry["http.response.status_code"] == 503
    assert retry["seconds"] >= retry["backoff"]


def test_a_busy_metrics_port_is_taken_once_it_is_free():
    code = """
        import socket
        holder = socket.create_server(("127.0.0.1", 0))
        assert shardscope.observe(holder.getsockname()[1]) is None
        holder.close()
        until(shardscope.observe)
        tell(page(shardscope.observe()))
        """
    assert "shardscope_info{" in told(job(code))
