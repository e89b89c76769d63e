"""Every store behind one set of calls, each with retries, the watchdog and telemetry."""

import contextlib
import copy
import dataclasses
import difflib
import functools
import math
import time
from collections.abc import Callable, Collection, Hashable
from typing import TypeVar

from shardscope.credentials.refresher import Refresher
from shardscope.errors import ConfigurationError, NotFoundError
from shardscope.storage import sharing, urls
from shardscope.storage.base import Attempt, Buffer, ObjectInfo, Store
from shardscope.storage.hub import HubStore
from shardscope.storage.network.connections import MOST_CONNECTIONS, most_connections
from shardscope.storage.registry import Stores
from shardscope.stream import encodings, ranges, tuning
from shardscope.stream.buffers import new_buffer
from shardscope.stream.listing import Listing
from shardscope.stream.operation import Cancellation, Operation, Policy
from shardscope.stream.prefetch import Prefetcher
from shardscope.stream.settings import Options, ReadAhead, Retry, watchdog_from
from shardscope.stream.tasks import Task
from shardscope.stream.transfer import Transfer
from shardscope_telemetry.emit import events, stages

T = TypeVar("T")
Errors = tuple[type[Exception], ...]


def _setting(name: str, value: T | None, kind: type[T]) -> T:
    if value is not None and not isinstance(value, kind):
        raise ConfigurationError(f"{name} must be a shardscope.{kind.__name__}, not {value!r}.")
    return kind() if value is None else value


class Client:
    """Thread-safe, and survives fork and pickle. URLs must have been through `urls.normalize`.

    A call without a `Cancellation` is taken to be the consumer's own, and is timed as waiting for storage.
    """

    def __init__(self, options: Options, dataset: str = "", schemes: Collection[str] = ()) -> None:
        for name in options.keys() - Options.__annotations__.keys():
            similar = difflib.get_close_matches(name, Options.__annotations__, n=1)
            raise ConfigurationError(
                f"There is no option {name!r}." + "".join(f" Did you mean {s!r}?" for s in similar)
            )
        self.options, self.schemes, self._stores = options, schemes, Stores(options, schemes)
        retry = _setting("retry", options.get("retry"), Retry)
        self.policy = Policy(retry, watchdog_from(options.get("watchdog")), dataset)
        self.read_ahead = _setting("read_ahead", options.get("read_ahead"), ReadAhead)

    def connections(self, url: str) -> int:
        """How many requests this process should now keep in flight, to read ahead at this URL's store."""
        if self.read_ahead.connections:
            return self.read_ahead.connections
        seen = self.policy.paces[urls.origin(url)].seen
        count = tuning.in_flight(seen, time.monotonic(), most_connections())
        if count == most_connections() < MOST_CONNECTIONS:
            fact = f"The limit on open files holds each worker to {count} requests at once."
            events.circumstance(self.policy.dataset, "storage", fact, "a higher limit: ulimit -n 4096")
        return count

    def refresher(self, url: str) -> Refresher | None:
        """What keeps the credentials for this URL fresh, if it needs any."""
        return self._store(url).refresher_for(url)

    def namespace(self, url: str) -> str | None:
        """What decides, beside the URL, which store it means: on S3, the endpoint or the profile."""
        return self._store(url).namespace

    def with_retry(self, retry: Retry) -> "Client":
        """The same keys and connections, with another budget."""
        return self._with_policy(dataclasses.replace(self.policy, retry=retry))

    def accepting(self, accepted: encodings.Accepted) -> "Client":
        """The same keys and connections, for a reader that can deal with these Content-Encodings."""
        return self._with_policy(dataclasses.replace(self.policy, accepted_encodings=accepted))

    def transfer(
        self,
        info: ObjectInfo,
        start: int = 0,
        end: int | None = None,
        cancellation: Cancellation | None = None,
    ) -> Transfer:
        """One range on one connection at a time, for the caller to read at its own pace and to close."""
        store = self._store(info.url)
        return Transfer(self.policy, store, info, start, end, cancellation, store.namespace)

    def read_into(
        self, info: ObjectInfo, start: int, view: memoryview, cancellation: Cancellation | None = None
    ) -> int:
        """Fill the view from `start`, unless the object ends first. A long range is read in parallel."""
        step = self.read_ahead.range_bytes
        with self._timed(info.url, cancellation):
            if len(view) <= step * 3 // 2 or info.version is None or not info.ranged:
                return self._read_part(info, start, view, cancellation)
            tasks = (
                Task(info.url, 0, functools.partial(self._read_part, info, start + at, view[at:end]))
                for at, end in ranges.split(0, len(view), step)
            )
            with Prefetcher(tasks, 0, self.connections, None, cancellation) as counts:
                return sum(counts)

    def read(
        self, info: ObjectInfo, start: int, end: int, cancellation: Cancellation | None = None
    ) -> memoryview:
        view = new_buffer(end - start)
        return view[: self.read_into(info, start, view, cancellation)]

    def read_whole(
        self, url: str, cancellation: Cancellation | None = None, absent: Errors = (NotFoundError,)
    ) -> bytearray | None:
        """A whole object in one request; None if it does not exist."""
        try:
            return self.read_up_to(url, math.inf, cancellation, absent)
        except absent:
            return None

    def read_up_to(
        self, url: str, limit: float, cancellation: Cancellation | None, expected: Errors
    ) -> bytearray:
        """All of an object, or else more than `limit` bytes of it. `expected` errors alert no one."""
        transfer = self.transfer(ObjectInfo(url), 0, None, cancellation)
        transfer.expected_errors = expected
        whole, view = bytearray(), new_buffer(256 << 10)
        with contextlib.closing(transfer), self._timed(url, cancellation):
            while len(whole) <= limit and (count := transfer.readinto(view)):
                whole += view[:count]
        return whole if len(whole) > limit else encodings.unpacked(url, whole, transfer.encoding, limit)

    def stat(self, url: str, cancellation: Cancellation | None = None) -> ObjectInfo:
        return self._run("head", url, cancellation, lambda attempt: self._store(url).head(url, attempt))

    def find(
        self, url: str, cancellation: Cancellation | None = None, absent: Errors = (NotFoundError,)
    ) -> ObjectInfo | None:
        """Like `stat`, where a missing object is an answer rather than a failure."""
        head = functools.partial(self._store(url).head, url)
        try:
            return self._run("head", url, cancellation, head, absent)
        except absent:
            return None

    def list(self, prefix: str, cancellation: Cancellation | None = None) -> list[ObjectInfo]:
        """Every object whose URL starts with `prefix`, at any depth, sorted."""
        listing = Listing(prefix)
        while not listing.is_complete:
            list_page = functools.partial(self._store(prefix).list_page, prefix, listing.token)
            listing.add(*self._run("list", prefix, cancellation, list_page))
        return listing.objects()

    def commit_of(self, url: str) -> str:
        """The commit that the branch or tag of an hf:// URL stands at."""
        hub = self._store(url)
        assert isinstance(hub, HubStore)
        return self._run("head", url, None, functools.partial(hub.commit_of, url))

    def put(self, url: str, data: Buffer, cancellation: Cancellation | None = None) -> None:
        """Store an object of at most 5 GB, whole or not at all."""
        self._run("put", url, cancellation, functools.partial(self._store(url).put, url, data))

    def delete(self, url: str, cancellation: Cancellation | None = None) -> None:
        self._run("delete", url, cancellation, functools.partial(self._store(url).delete, url))

    def may_race(self, url: str) -> bool:
        """Whether a late range of this object may be fetched twice at once."""
        return self.policy.watchdog.enabled and self._store(url).abilities.can_cut_off

    def close_idle(self) -> None:
        self._stores.close_idle()

    def _read_part(self, info: ObjectInfo, start: int, part: memoryview, within: Cancellation | None) -> int:
        return self.transfer(info, start, start + len(part), within).readinto(part)

    def _with_policy(self, policy: Policy) -> "Client":
        other = copy.copy(self)
        other.policy = policy
        return other

    def _store(self, url: str) -> Store:
        return self._stores.for_url(url)

    def _timed(self, url: str, cancellation: Cancellation | None) -> contextlib.AbstractContextManager[None]:
        return (
            contextlib.nullcontext() if cancellation else stages.waiting_for_storage(url, self.policy.dataset)
        )

    def _run(
        self,
        name: str,
        url: str,
        cancellation: Cancellation | None,
        call: Callable[[Attempt], T],
        expected: Errors = (),
    ) -> T:
        operation = Operation(self.policy, name, url, cancellation, namespace=self.namespace(url))
        operation.expected_errors = expected
        with self._timed(url, cancellation):
            return operation.run(call)


_shared: dict[Hashable, Client] = {}


def shared_client(options: Options) -> Client:
    """One client for all callers with the same settings, so that they share keys and connections."""
    key = sharing.key(options)
    client = _shared.pop(key, None) or Client(options)
    _shared[key] = client
    for oldest in list(_shared)[:-8]:
        _shared.pop(oldest, None)
    return client
