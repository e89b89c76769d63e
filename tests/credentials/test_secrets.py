"""A job that is careless with planted secrets, and everything that it lets out."""

import gzip

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from shardscope.testing import tar_bytes
from tests.credentials.mocks import Service
from tests.support import run_python

JOB = """
import json, logging, os, pickle, sys, time, traceback, urllib.request
import shardscope

logging.basicConfig(stream=sys.stderr)
logging.getLogger("shardscope").setLevel(logging.DEBUG)
metrics = shardscope.observe(prometheus_port=0, record=sys.argv[1])
signed = sys.argv[2] + "/bucket/{}?X-Amz-Signature=" + os.environ["MARK"] + "-signature"
failing = False


def careless():
    mark = os.environ["MARK"]
    keys = shardscope.Credentials("access", f"{mark}-secret", f"{mark}-token")
    if failing:
        raise ConnectionError(f"careless {keys.secret_key} {keys.token} {signed.format('issuer')}")
    return keys


def show_error(call):
    try:
        call()
    except shardscope.ShardscopeError:
        traceback.print_exc()
    else:
        sys.exit("no error")


refresh = shardscope.Refresh(assumed_lifetime_seconds=0.4, grace_seconds=0, expired_seconds=0.2)
for source in ("s3://bucket/train/", signed.format("train/0.tar")):
    dataset = shardscope.StreamingDataset(source, credentials=careless, refresh=refresh)
    loader = shardscope.DataLoader(dataset, batch_size=2, num_workers=1, multiprocessing_context="fork")
    batches = iter(loader)
    print(next(batches)["__key__"], json.dumps(loader.state_dict()), len(list(batches)))
    print(repr(dataset), repr(loader), careless())
    if source.startswith("s3"):
        print(pickle.dumps(dataset))
        s3_loader = loader

show_error(lambda: shardscope.open(signed.format("missing")))
failing = True
time.sleep(0.4)
show_error(lambda: list(s3_loader))
print(shardscope.stats(), shardscope.diagnose())
print(urllib.request.urlopen(metrics).read().decode())
"""


class Collector(Service):
    def env(self):
        return {"OTEL_EXPORTER_OTLP_ENDPOINT": self.url}

    def answer(self, request):
        return 200, ""

    def bodies(self, path):
        bodies = [request.body for request in self.requests if request.path == path]
        return [gzip.decompress(body) if body.startswith(b"\x1f\x8b") else body for body in bodies]


def test_no_secret_reaches_a_span_metric_log_error_repr_state_or_run_record(store, serve, tmp_path):
    store.put("s3://bucket/train/0.tar", tar_bytes({"__key__": f"{n}", "bin": b"x"} for n in range(8)))
    store.script("s3://bucket/train/0.tar", *["reset", "ok", "throttle", "ok"] * 2)
    collector = serve(Collector)
    (tmp_path / "job.py").write_text(JOB)
    job = run_python(tmp_path / "job.py", tmp_path / "record", store.endpoint, env={"MARK": "planted"})

    record = [path.read_bytes() for path in (tmp_path / "record").rglob("*") if path.is_file()]
    spans = [ExportTraceServiceRequest.FromString(body) for body in collector.bodies("/v1/traces")]
    # Each output must hold the places where a secret would be, or its absence proves nothing.
    outputs = [
        (job.stdout, ["shardscope_credential_refreshes_total", "Credentials(<hidden>"]),
        (job.stderr, ["careless *** ***", "CredentialsError", "/bucket/missing"]),
        (str(spans), ["careless *** ***", "/bucket/train/0.tar", "shardscope.retry"]),
        (str(collector.bodies("/v1/metrics")), ["credential"]),
        (str(record), ["careless *** ***"]),
    ]
    for text, expected in outputs:
        assert all(part in text for part in expected), (expected, text)
        assert "planted" not in text
    used = str(store.requests())
    assert "planted-token" in used and "planted-signature" in used
