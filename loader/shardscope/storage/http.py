"""Plain HTTP and HTTPS: reads only."""

from urllib.parse import urlsplit

from shardscope.errors import ConfigurationError
from shardscope.storage import failures, logins
from shardscope.storage.base import Abilities, Attempt, ObjectInfo, Response, Store, StoreOptions
from shardscope.storage.network.bodies import drain, etag, past_the_end, range_header, streamed
from shardscope.storage.network.redirects import Redirects
from shardscope.storage.network.transport import Transport
from shardscope_telemetry.redact import public_url, remember_secret

_SECRET_HEADER_WORDS = ("auth", "token", "key", "cookie", "secret", "password")


class HttpStore(Store):
    schemes = ("http", "https")
    abilities = Abilities(has_queries=True)
    option_names = ("headers",)

    def __init__(self, options: StoreOptions) -> None:
        self._headers = dict(options.get("headers") or {})
        for name, value in self._headers.items():
            if any(word in name.lower() for word in _SECRET_HEADER_WORDS):
                remember_secret(value.rpartition(" ")[2])
        self._transport = Transport()
        self._redirects = Redirects(self._transport, self._headers)

    @classmethod
    def normalize(cls, url: str) -> str:
        logins.check(url, "The URL")
        url = logins.escaped(url)
        try:
            urlsplit(url)
        except ValueError as error:
            raise ConfigurationError(f"{public_url(url)!r} is not a URL: {error}.") from None
        return url

    @classmethod
    def check_options(cls, options: StoreOptions) -> None:
        for name, value in dict(options.get("headers") or {}).items():
            if not isinstance(value, str) or "\n" in value or "\r" in value:
                raise ConfigurationError(f"The header {name!r} must be one line of text. Strip its value.")

    def get(self, url: str, start: int, end: int | None, version: str | None, attempt: Attempt) -> Response:
        # No If-Match: behind a redirect it would be put to the wrong object. The caller compares versions.
        is_known = start > 0 or version is not None
        answer = self._redirects.get(url, range_header(start, end), attempt, reuse=is_known)
        if answer.status == 416:
            return past_the_end(answer, start)
        if answer.status not in (200, 206):
            drain(answer)
            raise failures.from_status(answer.status, url, answer.headers)
        found = etag(answer.headers) or answer.headers.get("Last-Modified")
        if version not in (None, found) and answer.headers.get("Content-Type", "").startswith("text/html"):
            drain(answer)
            raise failures.signed_out(url)
        return streamed(answer, found)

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

    def close_idle(self) -> None:
        self._transport.close_idle()
