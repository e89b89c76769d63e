"""GETs that follow redirects, keep the user's headers from strangers, and remember where a URL led.

A hub counts the requests that it redirects, and allows few, so each range must not cost one.
"""

import contextlib
import threading
import time
import weakref
from collections.abc import Iterator, Mapping
from urllib.parse import urljoin

import urllib3
from urllib3.util import parse_url

from shardscope.errors import ConfigurationError
from shardscope.storage import logins
from shardscope.storage.base import Attempt, TransientError
from shardscope.storage.network.answers import Answer
from shardscope.storage.network.bodies import drain
from shardscope.storage.network.connections import PORTS
from shardscope.storage.network.transport import Transport
from shardscope_telemetry.emit import events, stages
from shardscope_telemetry.process import PerProcess
from shardscope_telemetry.redact import public_url

MAX_REDIRECTS = 8
_MAX_TARGETS = 4096
_POLL_SECONDS = 0.05
_SLOW_HOP_SECONDS = 0.1


class UrlLocks:
    """A lock for each URL, so that of the ranges that start together only one asks where it leads."""

    def __init__(self) -> None:
        self._locks: PerProcess[weakref.WeakValueDictionary[str, threading.Semaphore]] = PerProcess(
            weakref.WeakValueDictionary
        )

    @contextlib.contextmanager
    def held(self, url: str, attempt: Attempt) -> Iterator[None]:
        lock = self._locks.get().setdefault(url, threading.Semaphore())
        attempt.waiting = False
        while not lock.acquire(timeout=_POLL_SECONDS):
            if attempt.aborted:
                raise TransientError("timeout", "no answer")
        try:
            yield
        finally:
            lock.release()


class Redirects:
    def __init__(self, transport: Transport, headers: Mapping[str, str]) -> None:
        self._transport = transport
        self._headers = headers
        self._targets: dict[str, str] = {}
        self._redirecting_hosts: set[str] = set()
        # A hub may sign the Range into its target. These hosts gave one that was later refused.
        self._hosts_to_ask_without_range: set[str] = set()
        self._resolving = UrlLocks()

    def get(self, url: str, wanted: str | None, attempt: Attempt, reuse: bool) -> Answer:
        """The first answer that is no redirect. `wanted` is the Range.

        A first read must not `reuse` an earlier target: a URL such as /latest may lead elsewhere by now.
        """
        host = url.split("/", 3)[2]
        if attempt.is_retry:
            self._targets.pop(url, None)
        if not reuse or host not in self._redirecting_hosts:
            return self._resolve(url, host, wanted, attempt)
        tried = self._targets.get(url)
        if tried and (answer := self._get_target(url, host, tried, wanted, attempt)):
            return answer
        with self._resolving.held(url, attempt):
            target = self._targets.get(url)
            if target is None or target is tried:
                return self._resolve(url, host, wanted, attempt)
        answer = self._get_target(url, host, target, wanted, attempt)
        return answer or self._resolve(url, host, wanted, attempt)

    def _get_target(
        self, url: str, host: str, target: str, wanted: str | None, attempt: Attempt
    ) -> Answer | None:
        """None if the target is refused, as it is once its signature has expired."""
        answer, _ = self._follow(url, target, wanted, wanted, attempt)
        if answer.status < 400 or answer.status >= 500 or answer.status == 429:
            return answer
        drain(answer)
        self._hosts_to_ask_without_range.add(host)
        return None

    def _resolve(self, url: str, host: str, wanted: str | None, attempt: Attempt) -> Answer:
        first_wanted = None if host in self._hosts_to_ask_without_range else wanted
        began = time.monotonic()
        answer, target = self._follow(url, url, first_wanted, wanted, attempt)
        if answer.status >= 300:
            self._targets.pop(url, None)
            return answer
        if target:
            self._redirecting_hosts.add(host)
            first, then = (parse_url(each).netloc for each in (url, target))  # without any login
            hop, last = attempt.sent_at - began, time.monotonic() - attempt.sent_at
            fact = f"{first} redirects to {then}, which took {hop * 1e3:,.0f} ms for the latest new object."
            is_slow = hop > max(2 * last, _SLOW_HOP_SECONDS)
            events.circumstance(
                stages.clock().dataset, "storage", fact, "URLs that need no redirect", is_slow
            )
        if host in self._redirecting_hosts:
            self._targets[url] = target or url
            if len(self._targets) > _MAX_TARGETS:
                self._targets.pop(next(iter(self._targets.copy())), None)
        if target or first_wanted == wanted:
            return answer
        drain(answer)  # no redirect after all, so this is the whole object
        return self._follow(url, url, wanted, wanted, attempt)[0]

    def _follow(
        self, url: str, start: str, first_wanted: str | None, wanted: str | None, attempt: Attempt
    ) -> tuple[Answer, str | None]:
        """The last answer on the way from `start`, and where it came from if there was a redirect."""
        place = start
        for redirects in range(MAX_REDIRECTS + 1):
            answer = self._request(url, place, wanted if redirects else first_wanted, attempt)
            location = answer.redirect()
            if not location:
                return answer, place if redirects else None
            drain(answer)
            place = destination(url, place, location)
        raise ConfigurationError(
            f"{public_url(url)} has too many redirects. Check the URL, and any login it needs."
        )

    def _request(self, url: str, place: str, wanted: str | None, attempt: Attempt) -> Answer:
        is_trusted = place is url or is_same_origin(url, place)
        headers = dict(self._headers) if is_trusted else {}
        login = "@" in place and logins.user_and_password(place)
        if login := login or (is_trusted and "@" in url and logins.user_and_password(url)):
            headers |= urllib3.make_headers(basic_auth=login)
        if wanted:
            headers["Range"] = wanted
        return self._transport.request("GET", sendable(place), headers, attempt)


def sendable(url: str) -> str:
    """Percent-encoded, with a path, and without a login."""
    parts = parse_url(logins.removed(url))
    return f"{parts.scheme}://{parts.netloc}{parts.request_uri}"


def is_same_origin(url: str, other: str) -> bool:
    """Also true of a move from http to https on the usual ports, which only makes the way safer."""
    first, second = (parse_url(logins.removed(each)) for each in (url, other))
    before, after = ((each.scheme, each.port or PORTS[each.scheme or ""]) for each in (first, second))
    return first.host == second.host and (
        before == after or (before, after) == (("http", 80), ("https", 443))
    )


def destination(url: str, place: str, location: str) -> str:
    with contextlib.suppress(ValueError):
        address = urljoin(logins.removed(place), location)
        parts = parse_url(address)
        if parts.scheme in PORTS and parts.host:
            return address
    raise ConfigurationError(
        f"{public_url(url)} redirects to something that is no http(s):// URL. Check the server."
    )
