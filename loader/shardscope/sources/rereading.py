"""A format's way to other parts of a shard than those that it was given."""

import contextlib
import dataclasses
import functools
from collections import Counter
from collections.abc import Generator, Sequence

from shardscope.errors import ConfigurationError
from shardscope.storage.base import ObjectInfo
from shardscope.stream.client import Client
from shardscope.stream.operation import Cancellation
from shardscope.stream.read_ahead import ChunkedObjects, RangeCache
from shardscope_telemetry.redact import public_url

_RANGES_AHEAD = 2  # few, since this comes on top of the reader's own budget


class ShardRereader:
    def __init__(
        self, client: Client, files: Sequence[ObjectInfo], range_bytes: int, cached: RangeCache | None = None
    ) -> None:
        """With the `range_bytes` of the cache's own scans, a shard is downloaded only once."""
        self._client, self._files, self._cached = client, files, cached
        self._settings = dataclasses.replace(
            client.read_ahead, range_bytes=range_bytes, budget_bytes=_RANGES_AHEAD * range_bytes
        )

    def learn(self, file: ObjectInfo) -> None:
        """For a shard whose size no listing gave. Without it, any look elsewhere would fetch all again."""
        for name in (file.url, public_url(file.url)):
            if (known := self._by_url.get(name)) and known.url == file.url:
                self._by_url[name] = file

    def ranged_size(self, url: str) -> int | None:
        file = self._by_url.get(url)
        return file.size if file and file.ranged else None

    def part(self, url: str, start: int, end: int) -> memoryview:
        read = self._cached.read_range if self._cached else self._client.read
        return read(self._by_url[url], start, end, Cancellation(None))

    def whole(self, url: str) -> Generator[memoryview, None, None]:
        if url not in self._by_url:
            raise ConfigurationError(
                f"{url} has links, and several shards have that address apart from their queries. "
                "Pass manifest=False, or give the shards names of their own."
            )
        objects = ChunkedObjects(self._client, [(self._by_url[url], 0)], self._settings, self._cached)
        with contextlib.closing(objects):
            yield from objects.next_object()

    @functools.cached_property
    def _by_url(self) -> dict[str, ObjectInfo]:
        """Formats know a shard by its URL, or by the form of it that messages show."""
        shown = [public_url(file.url) for file in self._files]
        counts = Counter(shown)
        by_shown = {url: file for url, file in zip(shown, self._files, strict=True) if counts[url] == 1}
        return by_shown | {file.url: file for file in self._files}
