"""Opens connections, and keeps those that are idle.

urllib3 sets up TLS and tunnels through proxies. We choose the address, for which it has no public hook, hence
`_new_conn`.
"""

import contextlib
import functools
import os
import resource
import select
import socket
import ssl
import threading
import time
import weakref
from collections import deque
from typing import Any, NamedTuple

from urllib3.connection import HTTPConnection, HTTPSConnection, ProxyConfig
from urllib3.exceptions import (
    ConnectTimeoutError,
    LocationParseError,
    NameResolutionError,
    NewConnectionError,
    ProxyError,
)
from urllib3.util import Url

from shardscope.errors import ConfigurationError
from shardscope.storage.base import Address, Attempt
from shardscope.storage.network import addresses
from shardscope_telemetry.emit import events, stages
from shardscope_telemetry.process import PerProcess

CONNECT_SECONDS = 5.0
PORTS = {"http": 80, "https": 443}
MOST_CONNECTIONS = 512
_IDLE_SECONDS = 15.0  # S3 hangs up after about 20, and a gateway may forget a connection without a word


class Way(NamedTuple):
    """How a server is reached. Requests that agree on this share their connections."""

    server: Url
    proxy: Url | None
    proxy_headers: tuple[tuple[str, str], ...]
    ca_bundle: str | None


@functools.cache
def most_connections() -> int:
    """How many a process may reasonably hold. They leave three quarters of its open files to others."""
    files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return MOST_CONNECTIONS if files == resource.RLIM_INFINITY else min(files // 4, MOST_CONNECTIONS)


def _timed(activity: str, attempt: Attempt) -> contextlib.AbstractContextManager[None]:
    """All of a retry is timed as the failure that it follows."""
    return contextlib.nullcontext() if attempt.is_retry else stages.timed(activity)


class Connection:
    def __init__(self, way: Way, attempt: Attempt) -> None:
        dialer = _dialer(way, min(CONNECT_SECONDS, attempt.timeout))
        dialer.attempt = attempt
        try:
            with _timed("connect", attempt):
                dialer.connect()
        except BaseException as error:
            has_failed_at_proxy = way.proxy and not dialer.has_connected_to_proxy
            dialer.close()
            if has_failed_at_proxy and isinstance(error, OSError | ConnectTimeoutError):
                raise ProxyError("Cannot connect to the proxy", error) from error
            raise
        if way.proxy:
            fact = f"Requests go through the proxy at {way.proxy.netloc}, as the environment says."
            change = f"{way.server.host} in NO_PROXY, if this machine can reach it without the proxy"
            events.circumstance(stages.clock().dataset, "storage", fact, change)
        self.socket: Any = dialer.sock
        self.idle_since = 0.0
        self._address, self._has_other_addresses = dialer.address, dialer.has_other_addresses
        self._plain = getattr(self.socket, "socket", self.socket)  # TLS inside a proxy's TLS wraps the socket
        self._poller = select.poll()
        self._poller.register(self._plain, select.POLLIN)

    def serve(self, attempt: Attempt) -> None:
        """Take the attempt's timeout, and let another thread measure it or cut it off."""
        if self.socket.gettimeout() != attempt.timeout:  # setting it would wait for the GIL anew
            self.socket.settimeout(attempt.timeout)
        attempt.descriptor, attempt.address = self._plain.fileno(), self._address
        attempt.on_abort(self._cut_off)

    def suits(self, attempt: Attempt) -> bool:
        """Of an idle one. Whatever a server says unasked, such as that it hangs up, ends its use."""
        return not (self._has_other_addresses and self._address == attempt.avoid) and not self.is_readable()

    def is_readable(self) -> bool:
        return bool(self._poller.poll(0))

    def close(self) -> None:
        self.socket.close()

    def _cut_off(self) -> None:
        # Not SSLSocket.shutdown, which would leave the reading thread with ciphertext for data.
        socket.socket.shutdown(self._plain, socket.SHUT_RDWR)


class Pool:
    """The idle connections of a process. It needs no lock, since each step on a deque is atomic.

    The latest is used first, so those left over from a burst grow old, and any later request closes them.
    """

    def __init__(self) -> None:
        self._idle: dict[Way, deque[Connection]] = {}
        self._most = most_connections()
        weakref.finalize(self, _close_all, self._idle)

    def take(self, way: Way, attempt: Attempt) -> Connection:
        self._close_old()
        while connection := _pop(self._idle.get(way)):
            if connection.suits(attempt):
                return connection
            connection.close()
        return Connection(way, attempt)

    def give_back(self, way: Way, connection: Connection) -> None:
        connection.idle_since = time.monotonic()
        self._idle.setdefault(way, deque()).append(connection)
        kept = list(self._idle.values())
        if sum(map(len, kept)) > self._most and (surplus := _pop(max(kept, key=len))):
            surplus.close()

    def close_idle(self, way: Way) -> None:
        _close_all({way: self._idle.get(way, deque())})

    def _close_old(self) -> None:
        since = time.monotonic() - _IDLE_SECONDS
        for idle in filter(None, list(self._idle.values())):
            with contextlib.suppress(IndexError):  # none is left
                while idle[0].idle_since < since:
                    idle.popleft().close()


pool = PerProcess(Pool)
_loading = PerProcess(threading.Lock)


def _pop(idle: deque[Connection] | None) -> Connection | None:
    try:
        return idle.pop() if idle else None
    except IndexError:  # another thread took the last
        return None


def _close_all(idle: dict[Way, deque[Connection]]) -> None:
    for each in list(idle.values()):
        while connection := _pop(each):
            connection.close()


class _Dialer(HTTPConnection):
    attempt: Attempt
    address: Address | None = None
    has_other_addresses = False

    def _new_conn(self) -> socket.socket:
        try:
            with _timed("lookup", self.attempt):
                choices = addresses.in_order(self._dns_host, self.port, self.attempt.avoid)
        except socket.gaierror as error:
            raise NameResolutionError(self.host, self, error) from error
        except UnicodeError:
            raise LocationParseError(self.host) from None
        self.has_other_addresses = len(choices) > 1
        failure = OSError("the name has no address")
        for family, address in choices:
            try:
                sock = self._connect_to(family, address)
            except OSError as error:
                addresses.report_failure(address)
                failure = error
                if self.attempt.aborted:
                    break
            else:
                self.address = address
                return sock
        if isinstance(failure, TimeoutError):
            raise ConnectTimeoutError(f"{self.host} took no connection within {self.timeout} s")
        raise NewConnectionError(self, f"Cannot connect: {failure}")

    def _connect_to(self, family: socket.AddressFamily, address: Address) -> socket.socket:
        with contextlib.ExitStack() as on_failure:
            sock = on_failure.enter_context(socket.socket(family, socket.SOCK_STREAM))
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            sock.settimeout(self.timeout)
            sock.connect(address)
            on_failure.pop_all()
        return sock


class _TLSDialer(_Dialer, HTTPSConnection):
    pass


def _dialer(way: Way, timeout: float) -> _Dialer:
    first = way.proxy or way.server
    host, port = str(first.host).strip("[]"), first.port or PORTS[str(first.scheme)]
    if "https" not in (first.scheme, way.server.scheme):
        return _Dialer(host, port, timeout=timeout)
    with _loading.get():  # certificates are slow to load, and many threads connect at once
        context = _tls_context(way.ca_bundle)
    if not way.proxy or way.server.scheme != "https":
        return _TLSDialer(host, port, timeout=timeout, ssl_context=context)
    tunnelling = ProxyConfig(None, False, None, None)
    dialer = _TLSDialer(
        host, port, timeout=timeout, ssl_context=context, proxy=way.proxy, proxy_config=tunnelling
    )
    dialer.set_tunnel(
        str(way.server.host), way.server.port or PORTS["https"], dict(way.proxy_headers), str(first.scheme)
    )
    return dialer


@functools.lru_cache(maxsize=8)
def _tls_context(ca_bundle: str | None) -> ssl.SSLContext:
    try:
        if ca_bundle and os.path.isdir(ca_bundle):
            context = ssl.create_default_context(capath=ca_bundle)
        else:
            context = ssl.create_default_context(cafile=ca_bundle)
    except OSError as error:
        raise ConfigurationError(f"Cannot load the CA bundle {ca_bundle}: {error}") from None
    if not ca_bundle and not context.cert_store_stats()["x509_ca"]:
        from botocore.httpsession import get_cert_path  # Python on macOS often has no roots of its own

        context.load_verify_locations(get_cert_path(True))
    # The default from Python 3.13 on. It refuses many private CAs that botocore and curl accept.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    return context
