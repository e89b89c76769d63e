"""Manifest entries made from the files' own headers and footers."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from shardscope.errors import ConfigurationError
from shardscope.formats import foreign
from shardscope.storage import urls
from shardscope.storage.base import ObjectInfo
from shardscope.storage.failures import ABSENT
from shardscope.stream.client import Client
from shardscope.stream.operation import Cancellation
from shardscope.stream.prefetch import Prefetcher
from shardscope.stream.tasks import Task
from shardscope_telemetry.redact import public_url

T = TypeVar("T")

_AT_ONCE = 32  # these reads are small, so they cost only their latency
_TAIL_BYTES = 64 << 10


class Peek:
    """A file, and small reads from it."""

    def __init__(self, client: Client, folder: str, file: ObjectInfo, within: Cancellation) -> None:
        self.name, self.url = urls.relative(folder, file.url), public_url(file.url)
        if file.size is None:
            raise ConfigurationError(f"The server gives no size for {self.url}. Read a local copy.")
        self.size = file.size
        self._client, self._file, self._within = client, file, within
        self._tail = b""

    def head(self, count: int) -> bytes:
        return self.read(0, min(count, self.size))

    def tail(self, count: int) -> bytes:
        """The first request takes more than is asked for, since a footer follows from its length."""
        if len(self._tail) < min(count, self.size):
            start = max(self.size - max(count, _TAIL_BYTES), 0)
            self._tail = self.read(start, self.size - len(self._tail)) + self._tail
        return self._tail[-count:]

    def sibling(self, suffix: str) -> "Peek | None":
        """The file beside this one whose name differs only in its suffix, if there is one."""
        folder, stem = urls.parent(self._file.url), urls.base_name(self._file.url).rpartition(".")[0]
        found = self._client.find(urls.join(folder, stem + suffix), self._within, ABSENT)
        return Peek(self._client, folder, found, self._within) if found and found.size else None

    def refuse_unless(self, expected: foreign.Kind | None, read_as: str) -> None:
        """Before calling the file damaged, see whether it is a healthy one of another kind."""
        foreign.refuse_unless(expected, self.head(foreign.HEAD_BYTES), self.url, read_as)

    def read(self, start: int, end: int) -> bytes:
        return bytes(self._client.read(self._file, start, end, self._within)) if start < end else b""


def entries_of(
    client: Client, folder: str, files: Sequence[ObjectInfo], entry: Callable[[Peek], T]
) -> Iterator[T]:
    def run(file: ObjectInfo, within: Cancellation) -> T:
        return entry(Peek(client, folder, file, within))

    tasks = (Task(file.url, 0, functools.partial(run, file)) for file in files)
    with Prefetcher(tasks, 0, _AT_ONCE, client.policy.dataset) as entries:
        yield from entries
