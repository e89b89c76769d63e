import re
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


def test_each_attempts_span_has_the_id_that_the_store_gave_that_request():
    code = """
        import http.server
        given, spans = [], []

        class Store(http.server.BaseHTTPRequestHandler):
            def do_GET(self):
                header = self.path.rpartition("/")[2]
                refuses = not any(header in each for each in given)
                given.append(f"{header}-{len(given)}")
                self.send_response(503 if refuses else 200)
                self.send_header(header, given[-1])
                self.send_header("Content-Length", "0" if refuses else "1")
                self.end_headers()
                self.wfile.write(b"" if refuses else b"x")

        class Processor:
            def on_end(self, span):
                if "status" in span.attributes:
                    spans.append([span.name, *map(span.attributes.get, ("request_id", "aws.request_id"))])

        server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Store)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        shardscope.observe(span_processor=Processor())
        for header in ("X-Amz-Request-Id", "x-ms-request-id", "X-GUploader-UploadID", "X-Request-Id"):
            assert shardscope.open(f"http://127.0.0.1:{server.server_port}/{header}").read() == b"x"
        until(lambda: len(spans) >= 8)
        tell([given, spans])
        """
    given, spans = told(job(code))
    assert spans == [
        [name, id, id] for name, id in zip(["shardscope.retry", "shardscope.stream"] * 4, given, strict=True)
    ]


def test_a_real_stores_request_id_reaches_the_span_of_a_failure(minio):
    code = """
        spans = []
        class Processor:
            def on_end(self, span):
                spans.append(dict(span.attributes))
        shardscope.observe(span_processor=Processor())
        try:
            shardscope.open(sys.argv[1]).read()
        except shardscope.NotFoundError:
            until(lambda: any(each.get("status") == 404 for each in spans))
        tell(next(each for each in spans if each.get("status") == 404))
        """
    span = told(job(code, f"s3://{minio.bucket}/absent"))
    assert re.fullmatch("[0-9A-F]{16}", span["aws.request_id"]) and span["error.type"]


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
