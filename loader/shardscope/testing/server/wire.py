"""Just enough HTTP/1.1, with the control over the socket that faults need and http.server hides."""

import contextlib
import fcntl
import io
import os
import select
import socket
import ssl
import struct
import sys
import termios
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from http.client import responses
from typing import NoReturn
from urllib.parse import parse_qsl, unquote

_LINE_LIMIT = 65536
_PIECE = 2**20
_SO_NWRITE = 0x1024  # macOS's socket option for the bytes not yet sent


class Hangup(OSError):
    """Ends the connection, quietly."""


@dataclass
class Request:
    method: str
    path: str
    query: dict[str, str]
    headers: dict[str, str]
    body_unread: bool


class Connection:
    def __init__(self, accepted: socket.socket, tls: ssl.SSLContext | None) -> None:
        accepted.setblocking(True)
        accepted.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket = accepted
        if tls:  # the first read shakes hands, in the connection's own thread
            self._socket = tls.wrap_socket(accepted, server_side=True, do_handshake_on_connect=False)
        self._reader = self._socket.makefile("rb")
        self._poll = select.poll()
        self._poll.register(self._socket, select.POLLIN)
        self.slowed_under: object = None  # the Faults whose "slow" struck here; new Faults end that

    def requests(self) -> Iterator[Request]:
        while line := self._reader.readline(_LINE_LIMIT):
            words = line.decode("latin-1").split()
            if len(words) != 3:
                self.respond(400, b"Not an HTTP request.")
                return
            headers = {}
            while header := self._reader.readline(_LINE_LIMIT).strip():
                name, _, value = header.decode("latin-1").partition(":")
                headers[name.lower()] = value.strip()
            path, _, query = words[1].partition("?")
            has_body = headers.get("content-length", "0") != "0" or "transfer-encoding" in headers
            request = Request(words[0], unquote(path), dict(parse_qsl(query, True)), headers, has_body)
            yield request
            if request.body_unread:
                if "expect" in headers:  # refused early: the client may or may not send the body now
                    self._reader.read()
                    return
                for _ in self.body(request):
                    pass
            if headers.get("connection", "").lower() == "close" or words[2] == "HTTP/1.0":
                return

    def body(self, request: Request) -> Iterator[bytes]:
        request.body_unread = False
        if "expect" in request.headers:
            self.send(b"HTTP/1.1 100 Continue\r\n\r\n")
        if "chunked" in request.headers.get("transfer-encoding", ""):
            pieces = _chunks(self._reader)
        else:
            pieces = _exactly(self._reader, int(request.headers.get("content-length", 0)))
        if "aws-chunked" in request.headers.get("content-encoding", ""):  # how boto3 uploads over TLS
            pieces = _chunks(io.BytesIO(b"".join(pieces)))
        return pieces

    def respond(self, status: int, body: bytes = b"", headers: Mapping[str, object] | None = None) -> None:
        fields = {"Content-Length": len(body), **(headers or {})}
        lines = [f"HTTP/1.1 {status} {responses.get(status, 'Error')}"]
        lines += [f"{name}: {value}" for name, value in fields.items()]
        self.send("\r\n".join([*lines, "", ""]).encode("latin-1") + body)

    def send(self, data: bytes) -> None:
        self._socket.sendall(data)

    def send_file(self, file: int, offset: int, count: int) -> int:
        """Send up to `count` bytes, and at least one."""
        if isinstance(self._socket, ssl.SSLSocket):
            data = os.pread(file, min(count, 2**18), offset)
            self.send(data)
            sent = len(data)
        else:
            sent = os.sendfile(self._socket.fileno(), file, offset, count)
        if not sent:
            raise Hangup("the file shrank")
        return sent

    def pause(self, seconds: float | None) -> None:
        """Wait, for ever if None, unless the client leaves. One that awaits a reply sends nothing else."""
        if self._poll.poll(None if seconds is None else seconds * 1000):
            raise Hangup("the client left")

    def drain(self) -> None:
        """Wait until the client's side holds all that was sent, which a reset would otherwise discard."""
        delay = 0.001
        self.pause(0)
        while self._unsent():
            self.pause(delay)
            delay = min(delay * 2, 0.05)

    def _unsent(self) -> int:
        try:
            if sys.platform == "darwin":
                return self._socket.getsockopt(socket.SOL_SOCKET, _SO_NWRITE)
            return int.from_bytes(fcntl.ioctl(self._socket, termios.TIOCOUTQ, bytes(4)), sys.byteorder)
        except OSError:  # some sandboxes cannot tell
            self.pause(0.02)
            return 0

    def hang(self) -> NoReturn:
        """Say nothing more until the client leaves."""
        while self._reader.read1(_PIECE):
            pass
        raise Hangup("the client left")

    def reset(self) -> NoReturn:
        self._reset_on_close()
        raise Hangup("reset")

    def interrupt(self) -> None:
        """End the connection from another thread."""
        with contextlib.suppress(OSError):
            self._reset_on_close()
            socket.socket.shutdown(self._socket, socket.SHUT_RDWR)  # SSLSocket's own is not thread-safe

    def _reset_on_close(self) -> None:
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))

    def close(self) -> None:
        self._reader.close()
        self._socket.close()


def _exactly(reader: io.BufferedIOBase, count: int) -> Iterator[bytes]:
    while count > 0:
        piece = reader.read(min(count, _PIECE))
        if not piece:
            raise Hangup("the request's body was cut short")
        count -= len(piece)
        yield piece


def _chunks(reader: io.BufferedIOBase) -> Iterator[bytes]:
    while True:
        line = reader.readline(_LINE_LIMIT)
        if not line:
            raise Hangup("the request's body was cut short")
        size = int(line.partition(b";")[0], 16)
        if not size:
            break
        yield from _exactly(reader, size)
        reader.readline(_LINE_LIMIT)
    while reader.readline(_LINE_LIMIT).strip():  # trailers
        pass
