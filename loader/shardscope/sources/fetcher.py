"""Byte ranges from the cache or the store, checked before anyone sees them."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from shardscope.cache.cache import CacheAccess
from shardscope.errors import ObjectChangedError, ShardscopeError
from shardscope.storage.base import ObjectInfo
from shardscope.stream.client import Client
from shardscope.stream.operation import Cancellation
from shardscope.stream.ranges import GAP_BYTES
from shardscope_telemetry import catalogue
from shardscope_telemetry.emit import events, stages

DOWNLOADS = 2  # of bytes whose hash is wrong, before the object itself takes the blame


class Extent(NamedTuple):
    file: ObjectInfo
    start: int
    end: int


class Check(NamedTuple):
    is_right: Callable[[Sequence[memoryview]], bool]
    failure: Callable[[], ShardscopeError]


class Fetcher:
    def __init__(self, client: Client, cache: CacheAccess | None) -> None:
        self._client, self._cache, self._name = client, cache, client.policy.dataset
        self.has_cache = cache is not None

    def is_cached(self, key: str | None) -> bool:
        if key is None or self._cache is None:
            return False
        with self._on_disk():
            return self._cache.has(key)

    def cached(self, extents: list[Extent], key: str | None) -> list[memoryview]:
        """Nothing, unless the cache has that entry undamaged."""
        with self._on_disk():
            found = self._cache.read(key)[0] if self._cache and key else None
        if found is None:
            return []
        file, offset, _ = extents[0]
        self._hit(self._lookup(file, offset), found)
        return _split(found, extents)

    def cached_inside(self, extent: Extent, key: str | None, offset: int, check: Check) -> memoryview | None:
        """Those bytes of a larger entry, which starts at `offset` of the file."""
        file, start, end = extent
        found = self._cache.read_unchecked(key, start - offset, end - offset) if self._cache and key else None
        if found is None or not check.is_right([found]):
            return None
        self._hit(self._lookup(file, start), found)
        return found

    def forget(self, keys: Iterable[str]) -> None:
        if self._cache:
            self._cache.remove(keys)

    def fetch(
        self,
        extents: list[Extent],
        key: str | None,
        check: Check | None,
        within: Cancellation,
        advice: str = "",
    ) -> list[memoryview]:
        """Without a `key` nothing is cached. `advice` is for an object that has changed."""
        if self._cache is None or key is None:
            return self._download(extents, check, within, advice)
        file, offset, _ = extents[0]
        lookup = self._lookup(file, offset)
        with self._on_disk():
            found, damaged = self._cache.read(key)
        if found is not None and (check is None or self._is_right([found], check)):
            self._hit(lookup, found)
            return _split(found, extents)
        if damaged := damaged or found is not None:
            lookup.end("the entry is damaged, and will be replaced", outcome="corrupt")
        else:
            lookup.end(outcome="miss", bytes=sum(end - start for _, start, end in extents))
        data = self._download(extents, check, within, advice)
        with self._on_disk():
            self._cache.write(key, data, replace=damaged)
        return data

    def report_retry(self, extent: Extent, attempt: int) -> None:
        retry = events.Span(catalogue.RETRY, dataset=self._name, url=extent.file.url, offset=extent.start)
        retry.end(reason="checksum", attempt=attempt, backoff=0.0, cause="the hash is wrong")

    def _on_disk(self) -> stages.timed:
        return stages.timed("cache_disk", self._name)

    def _is_right(self, data: Sequence[memoryview], check: Check) -> bool:
        with stages.timed("hash", self._name):
            return check.is_right(data)

    def _lookup(self, file: ObjectInfo, offset: int) -> events.Span:
        link = events.epoch_of(self._name)
        return events.Span(catalogue.CACHE_LOOKUP, link=link, dataset=self._name, url=file.url, offset=offset)

    def _hit(self, lookup: events.Span, found: memoryview) -> None:
        lookup.end(outcome="hit", bytes=len(found))
        events.add(catalogue.READ_BYTES, len(found), dataset=self._name, source="cache")

    def _download(
        self, extents: list[Extent], check: Check | None, within: Cancellation, advice: str
    ) -> list[memoryview]:
        attempt = 1
        while True:
            try:
                data = [part for run in _neighbours(extents) for part in self._read(run, within)]
            except ObjectChangedError as error:
                raise ObjectChangedError(f"{error} {advice}".rstrip()) from None
            if check is None or self._is_right(data, check):
                return data
            if attempt == DOWNLOADS:
                raise check.failure()
            self.report_retry(extents[0], attempt)
            attempt += 1

    def _read(self, run: list[Extent], within: Cancellation) -> list[memoryview]:
        file, first, last = run[0].file, run[0].start, run[-1].end
        data = self._client.read(file, first, last, within) if first < last else memoryview(b"")
        return [data[start - first : end - first] for _, start, end in run]


def _neighbours(extents: list[Extent]) -> list[list[Extent]]:
    """Runs that one request serves, such as a small Parquet file's columns and its footer."""
    runs = [extents[:1]]
    for before, each in itertools.pairwise(extents):
        if not (each.file is before.file and 0 <= each.start - before.end <= GAP_BYTES):
            runs.append([])
        runs[-1].append(each)
    return runs


def _split(joined: memoryview, extents: list[Extent]) -> list[memoryview]:
    parts = []
    for _, start, end in extents:
        parts.append(joined[: end - start])
        joined = joined[end - start :]
    return parts
