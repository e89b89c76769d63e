"""Entries on disk: written whole or not at all, and checked on every read."""

import contextlib
import os
import re
import shutil
import struct
import time
from collections.abc import Iterable, Iterator, Sequence

import xxhash

from shardscope import checks
from shardscope.cache import space
from shardscope.errors import ConfigurationError, NotFoundError
from shardscope.plan.view import Portion
from shardscope.storage import urls
from shardscope.storage.base import Buffer
from shardscope.stream.buffers import new_buffer
from shardscope_telemetry import catalogue
from shardscope_telemetry.emit import events, stages

_FOLDER = "shardscope-v1"
_MAGIC = b"SSCACHE1"
_HEADER = struct.Struct("<8sQQ")  # magic, length and XXH3 of what follows
_KEY = re.compile(r"[0-9a-z-]+")
_HASH_LENGTH = 64
_SURVEY_SECONDS = 30.0
_KEEP_FREE = 0.05  # of the disk, when no limit is given: checkpoints must still fit

CATALOG_PREFIX = "catalog-"


class Cache:
    """A folder that datasets use as `cache_dir=`, opened to evict entries by hand.

    Args:
        folder: The local folder.
        limit: The size that it may reach, as `cache_bytes=`. It has no effect on `evict_all_but`.
    """

    def __init__(self, folder: urls.Location, limit: int | str | None = None) -> None:
        self.folder = urls.normalize(folder)
        if not urls.abilities(self.folder).is_local:
            raise ConfigurationError(f"cache_dir must be a local folder, not {folder!r}.")
        self._limit = None if limit is None else checks.byte_size("cache_bytes", limit)
        self._entries = os.path.join(self.folder, _FOLDER)
        self._born = time.time()
        self._writable = True
        self._evictable: list[space.StoredFile] = []
        self._surveyed = 0.0

    def evict_all_but(self, microshards: Iterable[Portion | str]) -> int:
        """Remove the cached data of all but some microshards, and return how many entries went.

        Args:
            microshards: Those to keep, from `lease.microshards` or `dataset.view.microshards`, or their ids.
        """
        if isinstance(microshards, str):
            raise ConfigurationError("evict_all_but takes a collection of microshard ids, not one string.")
        kept = {(each if isinstance(each, str) else each.id)[:_HASH_LENGTH] for each in microshards}
        if not os.path.isdir(self.folder):
            raise NotFoundError(f"There is no cache folder at {self.folder}. Check the path.")
        with space.locked(self._entries) as held:
            names = [file.name for file in held.survey() if not file.name.startswith(CATALOG_PREFIX)]
            count = sum(held.remove(name) for name in names if name[:_HASH_LENGTH] not in kept)
        events.add(catalogue.CACHE_EVICTIONS, count)
        return count


class CacheAccess(Cache):
    """The side of a cache that datasets use. No failure of the disk gets past it.

    When it is full, a new entry displaces only those that no one has used since this object was made. So a
    job keeps what it has, and hits that share in every epoch, where LRU would always evict the entry that is
    needed next; and a new job still takes the space over from an old one.
    """

    def prepare(self) -> None:
        """Clean up after killed processes, and shrink to the limit."""
        with self._disk_failures_warned(), space.locked(self._entries) as held:
            self._make_room(held, 0)
            if not self._surveyed:
                held.survey()
        space.publish_size(self._entries)

    def expect_entries_of(self, size: int) -> None:
        if self._limit is not None and size + _HEADER.size > self._limit:
            self._stop_writing(f"cache_bytes={self._limit} is less than one entry of {size} bytes")

    def has(self, key: str) -> bool:
        return os.path.exists(self._path(key))

    def read(self, key: str) -> tuple[memoryview | None, bool]:
        """The entry if it is there and whole, and whether a damaged one is there instead."""
        try:
            with open(self._path(key), "rb") as file:
                header = file.read(_HEADER.size)
                view = new_buffer(max(os.fstat(file.fileno()).st_size - _HEADER.size, 0))
                if file.readinto(view) != len(view) or header != _header([view]):
                    return None, True
                with contextlib.suppress(OSError):  # a read-only cache still serves
                    os.utime(file.fileno())
                return view, False
        except OSError:
            return None, False

    def read_unchecked(self, key: str, start: int, end: int) -> memoryview | None:
        """Some of an entry's bytes, for a caller that has its own hash of them."""
        with contextlib.suppress(OSError), open(self._path(key), "rb") as file:
            file.seek(_HEADER.size + start)
            view = new_buffer(end - start)
            with contextlib.suppress(OSError):
                os.utime(file.fileno())
            return view[: file.readinto(view)]
        return None

    def write(self, key: str, data: Sequence[Buffer], replace: bool = False) -> None:
        if not self._writable:
            return
        header = _header(data)
        size = len(header) + sum(map(len, data))
        partial = f"{key}.{os.urandom(6).hex()}{space.PARTIAL}"
        with self._disk_failures_warned(), contextlib.ExitStack() as cleanup:
            with space.locked(self._entries) as held:
                if replace:
                    held.remove(key)
                if self.has(key) or not self._make_room(held, size):
                    return
                held.record(held.total + size)
                file = cleanup.enter_context(open(os.path.join(self._entries, partial), "xb"))
                space.try_lock(file.fileno())
                cleanup.callback(self._discard, partial)
                file.truncate(size)  # so that a survey counts it in full
            file.writelines([header, *data])
            file.flush()
            with space.locked(self._entries) as held:
                held.remove(key)  # another process may have stored it meanwhile
                os.rename(file.name, self._path(key))

    def remove(self, keys: Iterable[str]) -> None:
        with self._disk_failures_warned(), space.locked(self._entries) as held:
            for key in keys:
                held.remove(key)

    def _discard(self, partial: str) -> None:
        if os.path.exists(os.path.join(self._entries, partial)):
            with space.locked(self._entries) as held:
                held.remove(partial)

    def _make_room(self, held: space.Space, size: int) -> bool:
        limit = self._limit
        if limit is None:
            disk = shutil.disk_usage(self._entries)
            limit = held.total + disk.free - min(int(disk.total * _KEEP_FREE), 20 << 30)
        if (
            held.total + size > limit
            and not self._evictable
            and time.time() > self._surveyed + _SURVEY_SECONDS
        ):
            self._surveyed = time.time()
            self._evictable = [file for file in held.survey() if file.used < self._born]
        while held.total + size > limit >= size and self._evictable:
            if held.remove(self._evictable.pop().name, unless_used_since=self._born):
                events.add(catalogue.CACHE_EVICTIONS)
        if self._limit is None and held.total + size > limit:
            self._stop_writing("the disk is nearly full")
        elif held.total + size > limit:
            fact = f"The cache is full at {limit / 1e6:,.0f} MB, so the rest is fetched in each epoch."
            events.circumstance(stages.clock().dataset, "cache", fact, "a larger cache_bytes=")
        return held.total + size <= limit

    def _path(self, key: str) -> str:
        if not _KEY.fullmatch(key):
            raise ValueError(f"A cache key is made of hashes, never of names: {key!r}")
        return os.path.join(self._entries, key)

    @contextlib.contextmanager
    def _disk_failures_warned(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._stop_writing(error.strerror or str(error))

    def _stop_writing(self, reason: str) -> None:
        if self._writable:
            self._writable = False
            events.note_once(
                "warning",
                "Nothing more will be cached; reading goes on from the store.",
                folder=self.folder,
                reason=reason,
            )
            fact = f"The cache in {self.folder} cannot be written: {reason}."
            events.circumstance(stages.clock().dataset, "cache", fact, "a cache_dir= that can be written")


def _header(data: Sequence[Buffer]) -> bytes:
    digest = xxhash.xxh3_64()
    for part in data:
        digest.update(part)
    return _HEADER.pack(_MAGIC, sum(map(len, data)), digest.intdigest())
