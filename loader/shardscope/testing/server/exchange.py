"""One request and its reply: what all protocols share, such as the faults that precede a reply."""

import errno
import os
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from email.utils import formatdate
from pathlib import Path
from typing import ClassVar, NamedTuple

from shardscope.testing.folder import Folder, etag
from shardscope.testing.records import LoggedRequest
from shardscope.testing.server.body import BodySender
from shardscope.testing.server.documents import StoreError
from shardscope.testing.server.keys import Keys, Verdict
from shardscope.testing.server.state import Scripted, State
from shardscope.testing.server.wire import Connection, Request

_COUNTERS = {
    "GET": "gets",
    "HEAD": "heads",
    "LIST": "lists",
    "PUT": "puts",
    "DELETE": "deletes",
    "RESOLVE": "resolves",
}
_RANGE = re.compile(r"bytes=(?:(\d+)-(\d*)|-(\d+))")
_NOT_A_FILE_NAME = (errno.ENOTDIR, errno.EISDIR, errno.ENAMETOOLONG)


class Shared(NamedTuple):
    folder: Folder
    state: State
    keys: Keys


class Subject(NamedTuple):
    """What a request is about, whatever its protocol."""

    operation: str  # an HTTP method as S3 would use it, LIST, or the hub's RESOLVE
    url: str
    access_key: str | None
    prefix: str = ""  # of a listing


class Exchange(ABC):
    # A protocol's status and error code for each thing that can be wrong, and its code for a scripted status.
    errors: ClassVar[Mapping[str, tuple[int, str]]]
    scripted_codes: ClassVar[Mapping[int, str]] = {}

    def __init__(self, shared: Shared, connection: Connection, request: Request) -> None:
        self.folder, self.state, self.keys = shared
        self.connection = connection
        self.request = request
        self.faults = self.state.faults
        self.subject = self.understand()
        self.operation = self.subject.operation
        self.entry = LoggedRequest(
            method=request.method,
            url=self.subject.url,
            query=request.query,
            headers={name: value for name, value in request.headers.items() if name != "authorization"},
            range=request.headers.get("x-ms-range") or request.headers.get("range"),
            access_key=self.subject.access_key,
            time=time.time(),
        )

    @classmethod
    def serve(cls, shared: Shared, connection: Connection, request: Request) -> None:
        exchange = cls(shared, connection, request)
        try:
            exchange.perform(exchange.admit())
        except StoreError as error:
            exchange.refuse(error)
        except ValueError as error:
            exchange.refuse(StoreError(400, "InvalidArgument", str(error)))

    @abstractmethod
    def understand(self) -> Subject: ...

    @abstractmethod
    def perform(self, scripted: Scripted) -> None: ...

    @abstractmethod
    def describe(self, error: StoreError) -> tuple[bytes, Mapping[str, str]]:
        """The body and headers of an error."""

    def verdict(self) -> Verdict | None:
        return self.keys.verdict(self.subject.access_key)

    def check_terms(self) -> None:  # noqa: B027 - a protocol may have none
        """Raise if a request with good keys is refused all the same."""

    def error(self, kind: str, message: str, headers: Mapping[str, str] | None = None) -> StoreError:
        return StoreError(*self.errors[kind], message, headers)

    def bearer(self) -> str | None:
        kind, _, token = self.request.headers.get("authorization", "").partition(" ")
        return token if kind.lower() == "bearer" else None

    def admit(self) -> Scripted:
        """Count the request and raise whatever stops it. Returns the fault meant for its body."""
        self.state.log.append(self.entry)
        self.state.add("requests")
        if self.operation in _COUNTERS:
            self.state.add(_COUNTERS[self.operation])
        verdict = self.verdict()  # judged on arrival, not after the latency
        if self.faults.latency:
            time.sleep(self.faults.latency)
        if verdict:
            self.state.add("rejected")
            raise self.error(verdict.name, verdict.value)
        self.check_terms()

        scripted = self.state.fault_for_request(self.operation, self.subject.url + self.subject.prefix)
        fault = scripted.fault
        if fault == "throttle":
            self.state.struck(self.entry, fault)
            raise self.error("throttled", "Send fewer requests.")
        if isinstance(fault, int):
            self.state.struck(self.entry, fault)
            raise StoreError(fault, self.scripted_codes.get(fault, str(fault)), "A scripted fault.")
        if fault == "hang":
            self.state.struck(self.entry, fault)
            self.connection.hang()
        if fault == "reset" and self.operation != "GET":
            self.state.struck(self.entry, fault)
            self.connection.reset()
        return scripted

    def version_headers(self, stat: os.stat_result) -> Mapping[str, object]:
        """What a reply says of an object's version. Raises if the request wants another."""
        if self.request.headers.get("if-match", "*").strip('"') not in ("*", etag(stat).strip('"')):
            raise self.error("changed", "The object has another ETag.")
        return {"ETag": etag(stat)}

    def read(self, path: Path, scripted: Scripted) -> None:
        try:
            file = path.open("rb", buffering=0)
        except OSError as error:
            if error.errno in (errno.ENOENT, *_NOT_A_FILE_NAME):
                raise self.error("missing", "There is no such key.") from error
            raise StoreError(500, "InternalError", str(error)) from error
        with file:
            stat = os.fstat(file.fileno())
            version = self.version_headers(stat)
            wanted = None if self.faults.ignore_range else _byte_range(self.entry.range, stat.st_size)
            start, end = wanted or (0, stat.st_size)
            headers = {
                "Content-Length": end - start,
                "Content-Type": "application/octet-stream",
                "Last-Modified": formatdate(stat.st_mtime, usegmt=True),
                "Accept-Ranges": "none" if self.faults.ignore_range else "bytes",
                **version,
            }
            if wanted:
                headers["Content-Range"] = f"bytes {start}-{end - 1}/{stat.st_size}"
            self.reply(206 if wanted else 200, headers=headers)
            if self.request.method == "GET":
                BodySender(self.connection, self.state, self.entry, file.fileno()).send(start, end, scripted)

    def received(self) -> Iterator[bytes]:
        for piece in self.connection.body(self.request):
            self.state.add("bytes_received", len(piece))
            if self.faults.rate:
                time.sleep(len(piece) / self.faults.rate)
            yield piece

    def write(self, path: Path, pieces: Iterable[bytes]) -> str:
        replace = self.request.headers.get("if-none-match") != "*"
        try:
            return self.folder.write(path, pieces, replace=replace)
        except FileExistsError as error:
            raise self.error("changed", "The object exists.") from error
        except OSError as error:
            if error.errno in _NOT_A_FILE_NAME:
                raise ValueError(f"This store cannot keep the key as a file: {error.strerror}.") from error
            raise

    def refuse(self, error: StoreError) -> None:
        body, described = self.describe(error)
        headers = {**described, **error.headers}
        if self.request.body_unread and "expect" in self.request.headers:
            headers["Connection"] = "close"
        self.reply(error.status, b"" if self.request.method == "HEAD" else body, headers)

    def reply(self, status: int, body: bytes = b"", headers: Mapping[str, object] | None = None) -> None:
        self.entry.status = status
        self.connection.respond(status, body, headers)


def not_implemented() -> StoreError:
    return StoreError(501, "NotImplemented", "The fault store does not have this operation.")


def _byte_range(header: str | None, size: int) -> tuple[int, int] | None:
    """Start and end of the bytes asked for. Like S3, ignores a header that makes no sense."""
    match = _RANGE.fullmatch(header or "")
    if not match:
        return None
    first, last, suffix = match.groups()
    if last and int(last) < int(first):
        return None
    start = max(0, size - int(suffix)) if suffix else int(first)
    if start >= size:
        raise StoreError(
            416, "InvalidRange", "The range is past the end.", {"Content-Range": f"bytes */{size}"}
        )
    return start, min(size, int(last) + 1) if last else size
