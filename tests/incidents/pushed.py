"""Stands in for a Collector and Prometheus's OTLP receiver, by serving the latest pushes as a page."""

import contextlib
import itertools
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest

from tests.support.collector import Collector


class Relay(Collector):
    def __init__(self):
        self.latest = {}
        super().__init__()

    def _take_metrics(self, body, headers):
        for group in ExportMetricsServiceRequest.FromString(body).resource_metrics:
            for metric in (metric for scope in group.scope_metrics for metric in scope.metrics):
                # Prometheus would add a unit, or a missing _total, to the name.
                assert not metric.unit and metric.name.endswith("_total") == metric.HasField("sum")
                # In place: ranks push at once, and a copy written back would undo the other's values.
                self.latest.update(dict(_samples(metric)))
        return b""

    @contextlib.contextmanager
    def page(self, port):
        relay = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                latest = relay.latest.copy()
                self.send_response(200)
                self.send_header("Content-Type", "text/plain; version=0.0.4")
                self.end_headers()
                with contextlib.suppress(ConnectionError):
                    self.wfile.write("".join(f"{k} {v}\n" for k, v in latest.items()).encode())

            def log_message(self, *_):
                pass

        with ThreadingHTTPServer(("127.0.0.1", port), Handler) as server:
            threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
            try:
                yield
            finally:
                server.shutdown()


def _samples(metric):
    kind = metric.WhichOneof("data")
    for point in getattr(metric, kind).data_points:
        labels = ",".join(f"{each.key}={json.dumps(each.value.string_value)}" for each in point.attributes)
        if kind != "histogram":
            yield f"{metric.name}{{{labels}}}", point.as_double
            continue
        yield f"{metric.name}_sum{{{labels}}}", point.sum
        yield f"{metric.name}_count{{{labels}}}", point.count
        # The receiver writes 1 where a scrape has 1.0.
        bounds = [*(f"{bound:f}".rstrip("0").rstrip(".") for bound in point.explicit_bounds), "+Inf"]
        for bound, count in zip(bounds, itertools.accumulate(point.bucket_counts), strict=True):
            yield f'{metric.name}_bucket{{{labels},le="{bound}"}}', count
