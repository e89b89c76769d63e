"""OpenTelemetry's semantic conventions, beside our own attributes."""

import contextlib
import functools
import re
from collections.abc import Mapping
from urllib.parse import urlsplit

from shardscope_telemetry.catalogue import OPERATION, STREAM
from shardscope_telemetry.wire.messages import Attributes, SpanRecord

CLIENT_SPANS = (STREAM.name, OPERATION.name)
_RENAMED = {
    "url": "url.full",
    "pid": "process.pid",
    "status": "http.response.status_code",
    "request_id": "aws.request_id",
    "stack": "code.stacktrace",
}
_REQUEST_IDS = ("x-amz-request-id", "x-ms-request-id", "x-guploader-uploadid", "x-request-id")
_ERROR_TYPE = re.compile(r"[A-Za-z_][\w.]*(?=:|$)")


def of_reply(url: str, status: int, headers: Mapping[str, str]) -> dict[str, str | int | None]:
    """What a span keeps of a store's answer."""
    request_id = next((headers[name] for name in _REQUEST_IDS if name in headers), None)
    return {"server": _server(url), "status": status, "request_id": request_id}


def attributes_of(span: SpanRecord) -> Attributes:
    own = span["attributes"]
    added = {theirs: own[ours] for ours, theirs in _RENAMED.items() if ours in own}
    if server := own.get("server") or _server(str(own.get("url", ""))):
        added["server.address"] = server
    if span["error"]:
        added["error.type"] = found[0] if (found := _ERROR_TYPE.match(span["error"])) else "_OTHER"
    return own | added


@functools.lru_cache(maxsize=256)
def _server(url: str) -> str | None:
    """A bucket's name is no server, so only a web URL tells."""
    with contextlib.suppress(ValueError):
        return urlsplit(url).hostname if url.startswith(("http://", "https://")) else None
    return None
