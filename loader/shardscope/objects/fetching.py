"""One object at a time: wait for it if it is on its way, and accept it only with the right hash."""

import dataclasses
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from shardscope.chance import chance
from shardscope.errors import CorruptDataError, NotFoundError, ObjectChangedError, UnavailableError
from shardscope.objects import layout, limits
from shardscope.objects.movement import Movement
from shardscope.storage.failures import ABSENT
from shardscope.stream import rules
from shardscope.stream.settings import Retry
from shardscope_telemetry import catalogue
from shardscope_telemetry.emit import events

T = TypeVar("T")

_READS_OF_A_BAD_OBJECT = 3
# Between looks for an object that is still being pushed. The store is not failing, so a longer backoff
# would only delay the pull.
_LONGEST_PAUSE = 2.0


def pause(retry: Retry, misses: int, draw: float) -> float:
    """Seconds until the next look for an object: the retry policy's steps, capped, give or take 20%."""
    capped = dataclasses.replace(retry, max_backoff_seconds=min(retry.max_backoff_seconds, _LONGEST_PAUSE))
    step = 2 * rules.backoff(capped, misses, 0)
    return step * (0.8 + 0.4 * draw)


class Fetcher:
    """Thread-safe. Any object's arrival shows that the push is alive, and renews everyone's patience."""

    def __init__(self, movement: Movement, root_id: str, tries: int) -> None:
        self._store = movement.store
        self._cancellation = movement.cancellation
        self._span = movement.span
        self._root_id = root_id
        self._tries = tries
        self._last_arrival = 0.0
        self._registered: frozenset[str] | None = None
        self._lock = threading.Lock()

    def whole(self, object_id: str) -> bytearray:
        def read(name: str) -> bytearray | None:
            data = self._store.read(name, limits.MAX_OBJECT_BYTES, self._cancellation)
            if len(data) > limits.MAX_OBJECT_BYTES:
                raise CorruptDataError(
                    f"{self._store.where(name)} is above the limit of {limits.MAX_OBJECT_BYTES:,} bytes."
                )
            return data if layout.id_of([data]) == object_id else None

        return self._fetch(object_id, read)

    def chunk_into(self, object_id: str, view: memoryview) -> None:
        def read(name: str) -> bool | None:
            wanted_head = layout.chunk_head(len(view))
            head = memoryview(bytearray(len(wanted_head)))
            whole = self._store.read_into(name, [head, view], self._cancellation)
            return (whole and head == wanted_head and layout.id_of([head, view]) == object_id) or None

        self._fetch(object_id, read)

    def _fetch(self, object_id: str, read: Callable[[str], T | None]) -> T:
        """`read` gives None for bytes that are not the object's."""
        name = layout.object_name(object_id)
        where = self._store.where(name)
        bad_reads = misses = 0
        since = time.monotonic()
        while True:
            try:
                result = read(name)
            except ObjectChangedError:  # a second push wrote the same object while we read it: read again
                result = None
            except ABSENT as absence:
                self._require_registered(object_id, absence)
                if self._last_arrival > since:
                    since, misses = self._last_arrival, 0
                misses += 1
                self._wait(where, misses, time.monotonic() - since, absence)
                continue
            if result is not None:
                self._last_arrival = time.monotonic()
                return result
            bad_reads += 1
            cause = "does not have the hash, head and length that its id and its parent promise"
            if bad_reads == _READS_OF_A_BAD_OBJECT:
                raise CorruptDataError(f"{where} {cause}. Delete it, and push the tree again.")
            self._retry(
                where, "checksum", bad_reads, pause(self._store.retry, bad_reads, chance()), f"it {cause}"
            )

    def _wait(self, where: str, misses: int, waited: float, absence: Exception) -> None:
        left = self._store.retry.outage_seconds - waited
        if misses >= self._tries or left <= 0:
            raise UnavailableError(
                f"{where} is registered, but had not arrived after {misses} tries and {waited:.1f} s. "
                "If the push was interrupted, repeat it; if it is slow, raise timeout= or tries=."
                + ("" if isinstance(absence, NotFoundError) else f" Last cause: {absence}")
            )
        seconds = min(pause(self._store.retry, misses, chance()), left)
        self._retry(where, "pending", misses, seconds, "it is registered, but not there yet")

    def _retry(self, where: str, reason: str, attempt: int, seconds: float, cause: str) -> None:
        events.Span(catalogue.RETRY, self._span, None, dataset="", url=where).end(
            reason=reason, attempt=attempt, offset=0, backoff=round(seconds, 3), cause=cause
        )
        self._cancellation.sleep(seconds)

    def _require_registered(self, object_id: str, absence: Exception) -> None:
        with self._lock:
            if self._registered is None:
                self._registered = self._read_registration()
        if object_id in self._registered:
            return
        if not isinstance(absence, NotFoundError):
            raise absence
        raise NotFoundError(
            f"The object {object_id} is not in {self._store.where()}, and no push has registered it there. "
            "Check the id, the URL and the endpoint."
        ) from None

    def _read_registration(self) -> frozenset[str]:
        name = layout.registration_name(self._root_id)
        try:
            data = self._store.read(name, limits.MAX_OBJECT_BYTES, self._cancellation)
        except ABSENT:
            return frozenset()
        ids = layout.parse_document(data, "tree", self._store.where(name)).get("objects")
        if not isinstance(ids, list) or not all(isinstance(each, str) for each in ids):
            raise CorruptDataError(
                f"{self._store.where(name)} lists no ids. Delete it, and push the tree again."
            )
        return frozenset(ids)
