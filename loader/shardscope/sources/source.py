"""One dataset's bytes: from the cache or the store, and checked before anyone sees them."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, cast

from rich import filesize

from shardscope.cache.cache import CATALOG_PREFIX, CacheAccess
from shardscope.errors import CorruptDataError, ObjectChangedError
from shardscope.formats.base import FormatOptions, ScannedFormat, ShardPosition
from shardscope.formats.reader import Spooled
from shardscope.plan import stable
from shardscope.plan.manifest import Manifest, Microshard, Shard
from shardscope.plurals import counted
from shardscope.sources import naming
from shardscope.sources.catalog import INDEX_AGAIN, Catalog, companion_url
from shardscope.sources.earlier import content_id_of, earlier, subset
from shardscope.sources.fetcher import DOWNLOADS, Check, Extent, Fetcher
from shardscope.sources.finding.cached_listing import discover_with_cache
from shardscope.sources.finding.detect import format_of
from shardscope.sources.finding.discovery import AS_INDEXED, ManifestChoice, discover
from shardscope.sources.fingerprint import fingerprint_of
from shardscope.sources.footers import Footers
from shardscope.sources.pieces import Pieces, Reader, Spill, cut
from shardscope.sources.pieces.streaming import ShardReader
from shardscope.sources.rereading import ShardRereader
from shardscope.storage import urls
from shardscope.storage.base import ObjectInfo
from shardscope.stream.client import Client
from shardscope.stream.operation import Cancellation
from shardscope.stream.ranges import aligned
from shardscope.stream.read_ahead import Adapter, ChunkedObjects
from shardscope.stream.settings import Options, ReadAhead
from shardscope.stream.tasks import Task
from shardscope_telemetry.process import PerProcess
from shardscope_telemetry.redact import public_url


class _ChangedAndWrongError(ObjectChangedError, CorruptDataError):
    """A new version with the wrong hash: nothing tells a replaced shard from a damaged copy."""


class DatasetOptions(Options, FormatOptions, total=False):
    pass


def split_options(options: DatasetOptions) -> tuple[FormatOptions, Options]:
    reading = {name: value for name, value in options.items() if name in FormatOptions.__annotations__}
    access = {name: value for name, value in options.items() if name not in reading}
    return cast(FormatOptions, reading), cast(Options, access)


class Source:
    weight = 1.0  # the bytes that are read for each byte of `files`: more in a join

    def __init__(
        self,
        client: Client,
        locations: list[str],
        manifest: ManifestChoice,
        options: FormatOptions,
        cache: CacheAccess | None = None,
        pinned: str | None = None,  # the id of a lease's manifest
        preview: bool = False,  # may leave shards `unopened`
    ) -> None:
        self.name, self.locations = client.policy.dataset, locations
        self.cache = cache
        self.footers = PerProcess(Footers)
        self._evicted = set[str]()
        try:
            if cache:
                catalog = discover_with_cache(client, locations, manifest, options, cache, pinned)
            else:
                catalog = discover(client, locations, manifest, options, preview=preview, pinned=pinned)
        finally:
            client.close_idle()
        if pinned not in (None, AS_INDEXED) and catalog.manifest and catalog.manifest.id != pinned:
            catalog = earlier(catalog, str(pinned)) or catalog
        self._settle(catalog)
        self.format = format_of(catalog, locations, options)
        self.client = client if isinstance(self.format, ScannedFormat) else client.accepting("none")
        self.fetcher = Fetcher(self.client, cache)
        self.rereader = self.format.rereader = ShardRereader(
            self.client, self.files, self._scan_range, self if cache else None
        )
        if cache:
            cache.expect_entries_of(self._largest_entry())

    def _settle(self, catalog: Catalog) -> None:
        self.catalog, self.files, self.added = catalog, catalog.files, catalog.added
        self.manifest, self.partial = catalog.manifest, catalog.partial
        self.is_indexed, self.unopened, self._offline = catalog.is_indexed, catalog.unopened, catalog.offline
        self._companions = {public_url(file.url): file for file in catalog.companions}
        self._pieces: dict[int, Pieces] = {}
        self._fingerprint: str | None = None
        self._fingerprinted = False
        vars(self).pop("content_id", None)

    @property
    def indexed(self) -> Manifest:
        """The manifest that microshards' numbers refer to."""
        manifest = self.partial or self.manifest
        assert manifest is not None
        return manifest

    @property
    def lead(self) -> "Source":
        """Itself, or of a join the part that gives the samples their names and their order."""
        return self

    @property
    def preshuffled(self) -> bool:
        """Whether its manifest says that its samples are stored in random order."""
        return self.manifest is not None and self.manifest.preshuffled

    @functools.cached_property
    def content_id(self) -> str:
        return content_id_of(self.catalog)

    @property
    def stored_bytes(self) -> int | None:
        sizes = [file.size for file in (*self.files, *self._companions.values(), *self.unopened)]
        return None if None in sizes else sum(filter(None, sizes))

    def summary(self) -> str:
        """One line, such as "tar, 2 shards, 800 samples, 1.5 GB, indexed"."""
        facts, has_shards = [self.format.name], not self.format.is_loose
        if has_shards:
            facts.append(counted(len(self.files) + len(self.unopened), "shard"))
        if self.manifest is not None and not self.unopened:
            facts.append(counted(self.manifest.samples, "sample"))
        if (size := self.stored_bytes) is not None:
            facts.append(filesize.decimal(size))
        if has_shards:
            facts.append("indexed" if self.is_indexed else "not indexed")
        return ", ".join(facts)

    def fingerprint(self) -> str | None:
        """A hash of a few of the data's bytes, which are fetched at the first call.

        None if `content_id` rests on hashes of all the bytes already, or if the store is out of reach.
        """
        if not (self._fingerprinted or self.has_hashes()):
            self._fingerprint = fingerprint_of(self.client, self.files, self.cache, self._offline)
        self._fingerprinted = True
        return self._fingerprint

    def pieces(self, grain: int) -> Pieces:
        """Pieces of about `grain` bytes where the data allows, and else as small as they can be."""
        if grain not in self._pieces:
            try:
                pieces = self._cut(grain)
            finally:
                self.close_idle()
            self._pieces[grain] = self._pieces.setdefault(pieces.grain, pieces)
        return self._pieces[grain]

    def as_of(self, content_id: str, shards: int) -> "Source | None":
        """The source as it was with that id and that many shards, if shards have only been added since."""
        if content_id == self.content_id:
            return self
        found = earlier(self.catalog, content_id, shards)
        return self.with_catalog(found) if found else None

    def subset(self, shards: list[int]) -> "Source":
        return self.with_catalog(subset(self.catalog, shards))

    def with_catalog(self, catalog: Catalog) -> "Source":
        other = copy.copy(self)
        other._settle(catalog)
        return other

    def stream(
        self,
        shard: int,
        position: ShardPosition,
        budget: int,
        spill: Spill | None = None,
        crowded: bool = False,
    ) -> Reader:
        """Reads a shard from a position on, without its manifest."""
        return ShardReader(self, shard, position, budget, spill, crowded)

    def ranges_of(
        self,
        objects: Iterable[tuple[ObjectInfo, int]],
        settings: ReadAhead,
        adapt: Adapter | None = None,
        until: int | None = None,
    ) -> ChunkedObjects:
        """Whole shards, each from an offset. A cache has its own size of range."""
        settings = dataclasses.replace(settings, range_bytes=self.range_bytes(settings))
        return ChunkedObjects(
            self.client, objects, settings, self if self.cache else None, adapt=adapt, until=until
        )

    def close_idle(self) -> None:
        self.client.close_idle()

    def range_bytes(self, settings: ReadAhead) -> int:
        return self._scan_range if self.cache else settings.range_bytes

    def has_range(self, file: ObjectInfo, start: int, end: int) -> bool:
        return self.cache is not None and self.cache.has(_range_key(file, start, end))

    def read_range(self, file: ObjectInfo, start: int, end: int, within: Cancellation) -> memoryview:
        """Any range of a shard that has no hashes. A scan's cached ranges also serve those inside them."""
        key = None
        if self.cache and file.version is not None:  # without one, nothing would show a stale entry
            key, scanned = _range_key(file, start, end), self._scan_ranges(file, start, end)
            if scanned != [(start, end)]:
                # `evict` cannot list such entries to remove them, so its mark gives them new names.
                key += "-again" if self.cache.has(_eviction_mark(file)) else ""
                if not self.cache.has(key) and all(self.has_range(file, *span) for span in scanned):
                    inside = (
                        self.read_range(file, low, high, within)[max(start - low, 0) : end - low]
                        for low, high in scanned
                    )
                    return memoryview(b"".join(inside))
        return self.fetcher.fetch([Extent(file, start, end)], key, None, within)[0]

    def evict(self, url: str) -> None:
        """A shard seems damaged. Without hashes a bad download may be why, so have it fetched once more."""
        if self.cache is None or self.manifest or url in self._evicted:
            return
        self._evicted.add(url)
        for file in (file for file in self.files if public_url(file.url) == url):
            # The mark keeps a shard that really is damaged from being fetched in every epoch.
            if not self.cache.has(mark := _eviction_mark(file)):
                spans = self._scan_ranges(file, 0, file.size or 0)
                self.cache.remove(_range_key(file, *span) for span in spans)
                self.cache.write(mark, [])

    def locate(self, number: int) -> tuple[ObjectInfo, Shard, Microshard]:
        shard = self.indexed.shard_number(number)
        return self.files[shard], self.indexed.shards[shard], self.indexed.microshard(number)

    def fetching(self, number: int) -> Task[list[memoryview]]:
        """The task that fetches and checks a microshard."""
        extents = self.extents(number)
        held = extents[:-1] if self._shares_footer(number) else extents
        url, size = extents[0].file.url, sum(end - start for _, start, end in held)
        repeatable = not self.cache and self.client.may_race(url)
        return Task(url, size, functools.partial(self._fetch, number, extents), repeatable=repeatable)

    def records(self, number: int, data: Sequence[memoryview]) -> Iterator[list[Any]]:
        """`data` is what `fetching` gave."""
        file, shard, microshard = self.locate(number)
        if (
            self._shares_footer(number)
            and not isinstance(data, Spooled)
            and len(data) < len(self.extents(number))
        ):
            data = [*data, self.footers.get().read(file.url)]
        return self.format.records(data, public_url(file.url), shard, microshard)

    def extents(self, number: int) -> list[Extent]:
        """All that a microshard needs: its ranges, and those of its companions."""
        file, shard, microshard = self.locate(number)
        extents = [Extent(file, *span) for span in self.format.ranges(shard, microshard)]
        for name, start, end in self.format.companions(shard, microshard):
            companion = self._companions[public_url(companion_url(file.url, name))]
            extents.append(Extent(companion, start, end))
        return extents

    def cache_key(self, number: int, extents: list[Extent]) -> str | None:
        """None if there is no cache, or if nothing would show that the entry had gone stale."""
        if not self.cache:
            return None
        file, shard, microshard = self.locate(number)
        key = self.indexed.microshard_id(number).partition("-")[0]
        if microshard.sha256:
            return key
        if not (self.format.expected_hash(shard, microshard) or all(each.file.version for each in extents)):
            return None
        own = [(start, end) for each, start, end in extents if each is file]
        others = [(each.version, start, end) for each, start, end in extents if each is not file]
        return f"{key}-{stable.digest(urls.identity(file.url), file.version, own, *others)[:32]}"

    def cached(self, number: int, extents: list[Extent]) -> list[memoryview]:
        """A microshard's `extents` if the cache has them whole, perhaps but for a footer; else nothing."""
        key = self.cache_key(number, extents)
        return self.fetcher.cached(extents, key) or self.fetcher.cached(extents[:-1], key and f"{key}-body")

    def check(self, number: int) -> Check | None:
        _, shard, microshard = self.locate(number)
        if not (expected := self.format.expected_hash(shard, microshard)):
            return None
        return Check(lambda data: self.format.hash_of(data, shard) == expected, lambda: self.mismatch(number))

    def mismatch(self, number: int, what: str = "") -> CorruptDataError:
        file, shard, _ = self.locate(number)
        as_indexed = file.version is None or shard.version in (file.version, naming.indexed_version(file))
        return (CorruptDataError if as_indexed else _ChangedAndWrongError)(
            f"{what or self.describe(number)} does not match its hash, in {DOWNLOADS} downloads. "
            "If the shard is damaged, restore it; if it was replaced on purpose, run "
            "`shardscope index` again."
        )

    def footer(self, number: int, within: Cancellation) -> Callable[[], memoryview]:
        """Fetches the shard's footer unless this process has it, and gives a way to read it."""
        (file, shard, _), extent = self.locate(number), self.extents(number)[-1]
        is_footer, footers = self.format.footer_check(shard), self.footers.get()
        assert is_footer
        check = Check(
            lambda data: is_footer(data[0]),
            lambda: self.mismatch(number, f"The footer of {public_url(file.url)}"),
        )
        key = file.version and f"{CATALOG_PREFIX}footer-{_range_key(*extent)}"
        footers.keep(file.url, lambda: self.fetcher.fetch([extent], key, check, within, INDEX_AGAIN)[0])
        return functools.partial(footers.read, file.url)

    def describe(self, number: int, start: int = 0, end: int = 0) -> str:
        """A microshard, or that range in it."""
        file, _, microshard = self.locate(number)
        offset, length = (start, end - start) if end else microshard[:2]
        return f"{public_url(file.url)} at offset {offset} ({length} bytes)"

    def _cut(self, grain: int) -> Pieces:
        return cut(self, grain)

    def _largest_entry(self) -> int:
        if not self.manifest:
            return max((min(file.size or 0, self._scan_range) for file in self.files), default=0)
        _, shard, microshard = self.locate(int(self.manifest.table["length"].argmax()))
        return min(microshard.length, shard.blocks.size) if shard.blocks else microshard.length

    def has_hashes(self) -> bool:
        ends = map(self.locate, (0, len(self.manifest) - 1)) if self.manifest else ()
        hashes = [self.format.expected_hash(shard, microshard) for _, shard, microshard in ends]
        return bool(hashes) and all(hashes)

    @property
    def _scan_range(self) -> int:
        return max(self.client.read_ahead.range_bytes // 2, 1)

    def _scan_ranges(self, file: ObjectInfo, start: int, end: int) -> list[tuple[int, int]]:
        """Those in which a scan caches these bytes."""
        step = self._scan_range
        return list(aligned(start, min(end + -end % step, file.size or end), step))

    def _shares_footer(self, number: int) -> bool:
        shard = self.indexed.shard_number(number)
        return (
            bool(self.format.footer_check(self.indexed.shards[shard]))
            and len(self.indexed.numbers_in(shard)) > 1
        )

    def _fetch(self, number: int, extents: list[Extent], within: Cancellation) -> list[memoryview]:
        key = self.cache_key(number, extents)
        # The first release cached a microshard together with its footer, and such entries must still serve.
        if self._shares_footer(number) and not self.fetcher.is_cached(key):
            self.footer(number, within)
            extents, key = extents[:-1], key and f"{key}-body"
        advice = "" if self.format.is_loose else INDEX_AGAIN
        return self.fetcher.fetch(extents, key, self.check(number), within, advice)


def _eviction_mark(file: ObjectInfo) -> str:
    return f"doubted-{_range_key(file, 0, 0)}"


def _range_key(file: ObjectInfo, start: int, end: int) -> str:
    return stable.digest(urls.identity(file.url), file.version, file.size, start, end)
