"""A loopback port with a thread for each connection, which can be taken down and brought back."""

import contextlib
import select
import socket
import ssl
import threading
from collections.abc import Callable

from shardscope.testing.server.wire import Connection, Request


class Listener:
    def __init__(
        self, serve: Callable[[Connection, Request], None], tls: ssl.SSLContext | None = None
    ) -> None:
        self.accepted = 0
        self.open: set[Connection] = set()
        self._serve = serve
        self._tls = tls
        self._socket = _bind(0)
        self.port: int = self._socket.getsockname()[1]
        self._wake, self._woken = socket.socketpair()
        self._acceptor: threading.Thread | None = None
        self._switching = threading.Lock()
        self.start()

    def start(self) -> None:
        with self._switching:
            if self._acceptor is None:
                self._socket.listen(4096)
                self._acceptor = threading.Thread(target=self._accept, daemon=True)
                self._acceptor.start()

    def stop(self) -> None:
        with self._switching:
            if self._acceptor is None:
                return
            self._wake.send(b"!")
            self._acceptor.join()
            self._woken.recv(1)
            self._acceptor = None
            self._socket.close()
            self._socket = _bind(self.port)  # keep the port from others, without listening on it
            for connection in self.open.copy():
                connection.interrupt()

    def _accept(self) -> None:
        poll = select.poll()
        poll.register(self._socket, select.POLLIN)
        poll.register(self._woken, select.POLLIN)
        while self._woken.fileno() not in dict(poll.poll()):
            with contextlib.suppress(OSError):  # the client may be gone already
                connection = Connection(self._socket.accept()[0], self._tls)
                self.accepted += 1
                self.open.add(connection)
                threading.Thread(target=self._converse, args=(connection,), daemon=True).start()

    def _converse(self, connection: Connection) -> None:
        try:
            with contextlib.suppress(OSError), contextlib.closing(connection):
                for request in connection.requests():
                    self._serve(connection, request)
        finally:
            self.open.discard(connection)


def _bind(port: int) -> socket.socket:
    bound = socket.socket()
    bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    bound.bind(("127.0.0.1", port))
    bound.setblocking(False)
    return bound
