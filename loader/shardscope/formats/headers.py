"""Manifest entries made from the files' own headers and footers."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol, TypeVar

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


class Notebook(Protocol):
    """What earlier looks at the files have found, which saves looking again."""

    is_kept: bool  # the notes will be stored, so they must serve a reader with any options

    def noted(self, file: ObjectInfo, topic: str, find_out: Callable[[], T]) -> T:
        """`find_out` is called only if nothing is known of this version of the file. It gives JSON."""


class HeaderReader:
    """Looks into the files of one folder, many at once."""

    def __init__(
        self, client: Client, folder: str, notebook: Notebook, beside: Mapping[str, ObjectInfo | None]
    ) -> None:
        """`beside` has the `.idx` of each file, or None, where a listing has settled that."""
        self.client = client.accepting("none")
        self.folder, self.notebook, self.beside = folder, notebook, beside
        self.companions: list[ObjectInfo] = []  # files that are no shards, and that microshards need
        self.requests = 0

    def each(self, files: Sequence[ObjectInfo], look: Callable[["RemoteFile"], T]) -> Iterator[T]:
        def run(file: ObjectInfo, within: Cancellation) -> T:
            return look(RemoteFile(self, file, within))

        tasks = (Task(file.url, 0, functools.partial(run, file)) for file in files)
        with Prefetcher(tasks, 0, _AT_ONCE, self.client.policy.dataset) as results:
            yield from results


class RemoteFile:
    """A file, and small reads from it."""

    def __init__(self, headers: HeaderReader, file: ObjectInfo, within: Cancellation) -> None:
        self.name, self.url = urls.relative(headers.folder, file.url), public_url(file.url)
        self.size, self.version = size_of(file), file.version
        self.notes_are_kept = headers.notebook.is_kept
        self._headers, self._file, self._within = headers, file, within
        self._tail = b""

    def noted(self, topic: str, find_out: Callable[[], Any]) -> Any:
        """Reads belong in `find_out`. The topic must hold whatever else its result depends on."""
        return self._headers.notebook.noted(self._file, topic, find_out)

    def head(self, count: int) -> bytes:
        return self.read(0, min(count, self.size))

    def tail(self, count: int) -> bytes:
        """The first request takes more than is asked for, since a footer follows from its length."""
        if len(self._tail) < min(count, self.size):
            start = max(self.size - max(count, _TAIL_BYTES), 0)
            self._tail = self.read(start, self.size - len(self._tail)) + self._tail
        return self._tail[-count:]

    def idx(self) -> "RemoteFile | None":
        """The file beside this one whose name ends in `.idx` instead, if there is one."""
        headers, url = self._headers, self._file.url
        if url in headers.beside:
            found = headers.beside[url]
        else:
            found = headers.client.find(idx_url(url), self._within, ABSENT)
        return RemoteFile(headers, found, self._within) if found and found.size else None

    def keep_as_companion(self) -> None:
        self._headers.companions.append(self._file)

    def refuse_unless(self, expected: foreign.Kind | None, read_as: str) -> None:
        """Before calling the file damaged, see whether it is a healthy one of another kind."""
        foreign.refuse_unless(expected, self.head(foreign.HEAD_BYTES), self.url, read_as)

    def read(self, start: int, end: int) -> bytes:
        if start >= end:
            return b""
        self._headers.requests += 1
        return bytes(self._headers.client.read(self._file, start, end, self._within))


def size_of(file: ObjectInfo) -> int:
    if file.size is None:
        raise ConfigurationError(f"The server gives no size for {public_url(file.url)}. Read a local copy.")
    return file.size


def idx_url(url: str) -> str:
    return urls.join(urls.parent(url), urls.base_name(url).rpartition(".")[0] + ".idx")
