"""Plain HTTP and HTTPS: reads only."""

import urllib3

from shardscope.errors import ConfigurationError
from shardscope.storage import failures
from shardscope.storage.base import (
    Abilities,
    Attempt,
    Buffer,
    EmptyBody,
    ObjectInfo,
    Response,
    Store,
    StoreOptions,
)
from shardscope.storage.transport import SocketBody, Transport, basic_login, located, range_header, read_all
from shardscope_telemetry.redact import public_url, remember_secret


class HttpStore(Store):
    schemes = ("http", "https")
    abilities = Abilities(has_queries=True)

    def __init__(self, options: StoreOptions) -> None:
        self._headers = dict(options.get("headers") or {})
        for name, value in self._headers.items():
            if any(word in name.lower() for word in ("auth", "token", "key", "cookie")):
                remember_secret(value.rpartition(" ")[2])
        self._transport = Transport()

    @classmethod
    def check_options(cls, options: StoreOptions) -> None:
        for name, value in dict(options.get("headers") or {}).items():
            if not isinstance(value, str) or "\n" in value or "\r" in value:
                raise ConfigurationError(f"The header {name!r} must be one line of text. Strip its value.")

    def get(self, url: str, start: int, end: int | None, version: str | None, attempt: Attempt) -> Response:
        headers = dict(self._headers)
        if login := basic_login(url):
            headers |= urllib3.make_headers(basic_auth=login)
        if wanted := range_header(start, end):
            headers["Range"] = wanted
        # No If-Match: behind a redirect it would be put to the wrong object. The caller compares versions.
        answer = self._transport.request("GET", url, headers, attempt, redirects=8)
        if answer.status not in (200, 206):
            read_all(answer, attempt, limit=1 << 16)
            if answer.status == 416:
                size = answer.headers.get("Content-Range", "").rpartition("/")[2]
                return Response(EmptyBody(), start, int(size) if size.isdecimal() else start, None)
            raise failures.from_status(answer.status, url)
        found = answer.headers
        version = found.get("ETag", "").removeprefix("W/").strip('"') or found.get("Last-Modified")
        return located(
            SocketBody(answer, attempt), found.get("Content-Range"), found.get("Content-Length"), version
        )

    def head(self, url: str, attempt: Attempt) -> ObjectInfo:
        # A presigned URL allows no HEAD, and this also shows whether the server honours Range.
        response = self.get(url, 0, 1, None, attempt)
        try:
            response.body.readinto(memoryview(bytearray(1)))
        finally:
            response.body.close()
        return ObjectInfo(url, response.size, response.version, response.ranged)

    def list_page(self, prefix: str, token: str | None, attempt: Attempt) -> tuple[list[ObjectInfo], None]:
        raise ConfigurationError(
            f"HTTP cannot list {public_url(prefix)}. Name the files, as in shard-{{000..099}}.tar, "
            "or publish a manifest from `shardscope index` beside them."
        )

    def put(self, url: str, data: Buffer, attempt: Attempt) -> None:
        raise _read_only(url)

    def delete(self, url: str, attempt: Attempt) -> None:
        raise _read_only(url)

    def close_idle(self) -> None:
        self._transport.close_idle()


def _read_only(url: str) -> ConfigurationError:
    return ConfigurationError(f"Cannot write to {public_url(url)} over HTTP. Use an s3:// URL or a folder.")
