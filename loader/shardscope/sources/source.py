"""One dataset's bytes: from the cache or the store, and checked before anyone sees them."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, cast

from rich import filesize

from shardscope.cache.cache import CacheAccess
from shardscope.errors import CorruptDataError, ObjectChangedError
from shardscope.formats.base import FormatOptions, ScannedFormat
from shardscope.plan import stable
from shardscope.plan.manifest import Manifest, Microshard, Shard
from shardscope.sources import naming, splits
from shardscope.sources.cached_listing import discover_with_cache
from shardscope.sources.detect import make_format
from shardscope.sources.discovery import INDEX_AGAIN, ManifestChoice, discover
from shardscope.sources.fingerprint import fingerprint_of
from shardscope.storage import urls
from shardscope.storage.base import ObjectInfo
from shardscope.stream.client import Client
from shardscope.stream.operation import Cancellation
from shardscope.stream.ranges import aligned
from shardscope.stream.read_ahead import Adapter, ChunkedObjects
from shardscope.stream.settings import Options, ReadAhead
from shardscope.stream.tasks import Task
from shardscope_telemetry import catalogue
from shardscope_telemetry.emit import events
from shardscope_telemetry.redact import public_url

_DOWNLOADS = 2  # of a microshard whose hash is wrong, before the object itself takes the blame


class _ChangedAndWrongError(ObjectChangedError, CorruptDataError):
    """A new version with the wrong hash: nothing tells a replaced shard from a damaged copy."""


class DatasetOptions(Options, FormatOptions, total=False):
    pass


def split_options(options: DatasetOptions) -> tuple[FormatOptions, Options]:
    reading = {name: value for name, value in options.items() if name in FormatOptions.__annotations__}
    access = {name: value for name, value in options.items() if name not in reading}
    return cast(FormatOptions, reading), cast(Options, access)


class Source:
    def __init__(
        self,
        client: Client,
        locations: list[str],
        manifest: ManifestChoice,
        options: FormatOptions,
        cache: CacheAccess | None = None,
        pinned: str | None = None,  # the id of a lease's manifest
    ) -> None:
        self.client = client
        self.name = client.policy.dataset
        self._cache = cache
        self._doubted = set[str]()
        self._fingerprint: str | None = None
        self._fingerprinted = False
        try:
            if cache:
                catalog = discover_with_cache(client, locations, manifest, options, cache, pinned)
            else:
                catalog = discover(client, locations, manifest, options)
        finally:
            client.close_idle()
        self.files, self.manifest, self.added = catalog.files, catalog.manifest, catalog.added
        self._offline = catalog.offline
        self.format = make_format(catalog.format, options)
        splits.warn_of_several(locations, self.files)
        if cache:
            sizes = (min(file.size or 0, self._scan_range) for file in self.files)
            cache.expect_entries_of(
                int(self.manifest.table["length"].max() if self.manifest else max(sizes, default=0))
            )

    @property
    def indexed(self) -> Manifest:
        assert self.manifest is not None
        return self.manifest

    @functools.cached_property
    def content_id(self) -> str:
        """The manifest's id, or without one a hash of the shards' URLs and sizes."""
        if self.manifest:
            return self.manifest.id
        names = naming.told_apart([public_url(file.url) for file in self.files], self.files)
        return stable.digest([(name, file.size) for name, file in zip(names, self.files, strict=True)])

    def summary(self) -> str:
        """One line, such as "tar, 2 shards, 800 samples, 1.5 GB, indexed"."""
        sizes = [file.size for file in self.files]
        facts = [self.format.name, _counted(len(self.files), "shard")]
        if self.manifest is not None:
            facts.append(_counted(self.manifest.samples, "sample"))
        if None not in sizes:
            facts.append(filesize.decimal(sum(filter(None, sizes))))
        is_indexed = self.manifest is not None and isinstance(self.format, ScannedFormat)
        return ", ".join([*facts, "indexed" if is_indexed else "not indexed"])

    def fingerprint(self) -> str | None:
        """A hash of a few of the data's bytes, which are fetched at the first call.

        None if `content_id` rests on hashes of all the bytes already, or if the store is out of reach.
        """
        if not (self._fingerprinted or self._has_hashes()):
            self._fingerprint = fingerprint_of(self.client, self.files, self._cache, self._offline)
        self._fingerprinted = True
        return self._fingerprint

    def chunks(
        self, starts: Iterable[tuple[int, int]], settings: ReadAhead, adapt: Adapter | None = None
    ) -> ChunkedObjects:
        """Whole shards, each from an offset. A cache has its own size of range."""
        if self._cache:
            settings = dataclasses.replace(settings, range_bytes=self._scan_range)
        objects = ((self.files[shard], start) for shard, start in starts)
        return ChunkedObjects(self.client, objects, settings, self if self._cache else None, adapt=adapt)

    def has_range(self, file: ObjectInfo, start: int, end: int) -> bool:
        return self._cache is not None and self._cache.has(_range_key(file, start, end))

    def read_range(self, file: ObjectInfo, start: int, end: int, within: Cancellation) -> memoryview:
        def download() -> list[memoryview]:
            return [self.client.read(file, start, end, within)]

        if file.version is None:  # nothing would show that the entry had gone stale
            return download()[0]
        return self._through_cache(_range_key(file, start, end), file, start, download, lambda data: True)[0]

    def doubt(self, url: str) -> None:
        """A shard seems damaged. Without hashes a bad download may be why, so have it fetched once more."""
        if self._cache is None or self.manifest or url in self._doubted:
            return
        self._doubted.add(url)
        for file in (file for file in self.files if public_url(file.url) == url):
            # The mark keeps a shard that really is damaged from being fetched in every epoch.
            mark, size, step = f"doubted-{_range_key(file, 0, 0)}", file.size or 0, self._scan_range
            if not self._cache.has(mark):
                self._cache.remove(_range_key(file, *span) for span in aligned(0, size, step))
                self._cache.write(mark, [])

    def locate(self, number: int) -> tuple[ObjectInfo, Shard, Microshard]:
        shard = self.indexed.shard_number(number)
        return self.files[shard], self.indexed.shards[shard], self.indexed.microshard(number)

    def fetching(self, number: int) -> Task[list[memoryview]]:
        """The task that fetches and checks a microshard."""
        file, shard, microshard = self.locate(number)
        ranges = self.format.ranges(shard, microshard)
        size = sum(end - start for start, end in ranges)
        repeatable = not self._cache and self.client.may_race(file.url)
        return Task(file.url, size, functools.partial(self._fetch, number, ranges), repeatable=repeatable)

    def records(self, number: int, data: list[memoryview]) -> Iterator[list[Any]]:
        file, shard, microshard = self.locate(number)
        return self.format.records(data, public_url(file.url), shard, microshard)

    def describe(self, number: int) -> str:
        file, _, microshard = self.locate(number)
        return f"{public_url(file.url)} at offset {microshard.offset} ({microshard.length} bytes)"

    def _has_hashes(self) -> bool:
        ends = map(self.locate, (0, len(self.manifest) - 1)) if self.manifest else ()
        hashes = [self.format.expected_hash(shard, microshard) for _, shard, microshard in ends]
        return bool(hashes) and all(hashes)

    @property
    def _scan_range(self) -> int:
        return max(self.client.read_ahead.range_bytes // 2, 1)

    def _fetch(self, number: int, ranges: list[tuple[int, int]], within: Cancellation) -> list[memoryview]:
        file, shard, microshard = self.locate(number)
        expected = self.format.expected_hash(shard, microshard)

        def is_right(data: list[memoryview]) -> bool:
            return not expected or self.format.hash_of(data, shard) == expected

        def download() -> list[memoryview]:
            for attempt in range(1, _DOWNLOADS + 1):
                try:
                    data = [self.client.read(file, start, end, within) for start, end in ranges]
                except ObjectChangedError as error:
                    raise ObjectChangedError(f"{error} {INDEX_AGAIN}") from None
                if is_right(data):
                    return data
                if attempt < _DOWNLOADS:
                    retry = events.Span(catalogue.RETRY, dataset=self.name, url=file.url, offset=ranges[0][0])
                    retry.end(reason="checksum", attempt=attempt, backoff=0.0, cause="the hash is wrong")
            as_indexed = file.version is None or shard.version in (file.version, naming.indexed_version(file))
            raise (CorruptDataError if as_indexed else _ChangedAndWrongError)(
                f"{self.describe(number)} does not match its hash, in {_DOWNLOADS} downloads. If the shard "
                "is damaged, restore it; if it was replaced on purpose, run `shardscope index` again."
            )

        key = self.indexed.microshard_id(number).partition("-")[0]
        if not microshard.sha256:
            key += "-" + stable.digest(urls.identity(file.url), file.version, ranges)[:32]
        if not self._cache or not (expected or file.version):
            return download()
        data = self._through_cache(key, file, ranges[0][0] if ranges else 0, download, is_right)
        return data if len(data) == len(ranges) else _split(data[0], ranges)

    def _through_cache(
        self,
        key: str,
        file: ObjectInfo,
        offset: int,
        download: Callable[[], list[memoryview]],
        is_right: Callable[[list[memoryview]], bool],
    ) -> list[memoryview]:
        assert self._cache
        link = events.epoch_of(self.name)
        lookup = events.Span(
            catalogue.CACHE_LOOKUP, link=link, dataset=self.name, url=file.url, offset=offset
        )
        found, damaged = self._cache.read(key)
        if found is not None and is_right([found]):
            lookup.end(outcome="hit", bytes=len(found))
            events.add(catalogue.READ_BYTES, len(found), dataset=self.name, source="cache")
            return [found]
        if damaged := damaged or found is not None:
            lookup.end("the entry is damaged, and will be replaced", outcome="corrupt")
        else:
            lookup.end(outcome="miss")
        data = download()
        self._cache.write(key, data, replace=damaged)
        return data


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _range_key(file: ObjectInfo, start: int, end: int) -> str:
    return stable.digest(urls.identity(file.url), file.version, file.size, start, end)


def _split(joined: memoryview, ranges: list[tuple[int, int]]) -> list[memoryview]:
    parts = []
    for start, end in ranges:
        parts.append(joined[: end - start])
        joined = joined[end - start :]
    return parts
