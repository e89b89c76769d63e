"""Footers, each fetched once by a process however many microshards need it."""

import collections
import tempfile
import threading
import weakref
from collections.abc import Callable

from shardscope.errors import ConfigurationError

_IN_MEMORY_BYTES = 8 << 20  # beyond this they wait on disk: a shuffle comes back to any file at any time


class Footers:
    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES, buffering=0, prefix="shardscope-")  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._places: dict[int, tuple[int, int]] = {}  # by shard: offset and length
        self._fetching = collections.defaultdict[int, threading.Lock](threading.Lock)
        self._lock = threading.Lock()

    def keep(self, shard: int, fetch: Callable[[], memoryview]) -> None:
        with self._lock:
            fetching = self._fetching[shard]
        with fetching:
            if shard not in self._places:
                self._append(shard, fetch())

    def read(self, shard: int) -> memoryview:
        offset, length = self._places[shard]
        with self._lock:
            self._file.seek(offset)
            return memoryview(self._file.read(length))

    def _append(self, shard: int, footer: memoryview) -> None:
        with self._lock:
            offset, rest = self._file.seek(0, 2), footer
            try:
                while rest:
                    rest = rest[self._file.write(rest) :]
            except OSError as error:
                raise ConfigurationError(
                    f"Footers are kept in {tempfile.gettempdir()}, which failed: {error.strerror}. "
                    "Set TMPDIR to a larger disk."
                ) from None
            self._places[shard] = offset, len(footer)
