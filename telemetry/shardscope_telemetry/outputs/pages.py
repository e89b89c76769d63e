"""What the port of `/metrics` serves beside it: the live report at `/`, and `/status.json` for `top`."""

import dataclasses
import importlib
import threading
import time
from collections.abc import Iterable
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from shardscope_telemetry.outputs.base import RankView
from shardscope_telemetry.outputs.history import history_of
from shardscope_telemetry.record import record_of
from shardscope_telemetry.scrape import STATUS_PATH, Status
from shardscope_telemetry.wire import quick_json

# By name, like the outputs: the report is built on all of this package, and most jobs never need it.
_REPORT = "shardscope_telemetry.report.live"
_FRESH_SECONDS = 2.0  # however many look, the page is made no more often


class Pages:
    """A WSGI application in front of that of the metrics. It only reads."""

    def __init__(self, rank: RankView, metrics: WSGIApplication) -> None:
        self._rank, self._metrics = rank, metrics
        self._making = threading.Lock()
        self._page, self._made_at = b"", 0.0

    def __call__(self, request: WSGIEnvironment, respond: StartResponse) -> Iterable[bytes]:
        path = request["PATH_INFO"] if request["REQUEST_METHOD"] == "GET" else None
        if path == "/" and _is_browser(request):
            kind, make = "text/html; charset=utf-8", self._report
        elif path == STATUS_PATH:
            kind, make = "application/json", self._status
        else:
            return self._metrics(request, respond)
        try:
            status, body = "200 OK", make()
        except Exception as error:  # the server would print its traceback in the training log
            status, kind, body = "500 Internal Server Error", "text/plain", type(error).__name__.encode()
        headers = {"Cache-Control": "no-store", "Vary": "Accept", "X-Content-Type-Options": "nosniff"}
        respond(status, [("Content-Type", kind), *headers.items()])
        return [body]

    def _report(self) -> bytes:
        with self._making:
            if not self._page or time.monotonic() - self._made_at >= _FRESH_SECONDS:
                job = self._rank.job(fresh=False)
                with self._rank.paused():
                    report, history = importlib.import_module(_REPORT), history_of(self._rank)
                    totals, spans = history.document(), list(history.recent_spans)
                record = dataclasses.replace(record_of(totals, None), recent_spans=spans)
                self._page, self._made_at = report.live_page(record, job).encode(), time.monotonic()
            return self._page

    def _status(self) -> bytes:
        rank = self._rank
        return quick_json.line(
            Status(time.time(), rank.workers(), rank.findings(), rank.job(fresh=False)).document()
        )


def _is_browser(request: WSGIEnvironment) -> bool:
    """Scrapers never ask for HTML, except Java's, whose default is this odd list."""
    accepted = request.get("HTTP_ACCEPT", "")
    return "text/html" in accepted and not accepted.startswith("text/html, image/gif")
