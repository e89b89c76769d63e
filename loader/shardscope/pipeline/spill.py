"""A nameless temporary file, for what does not fit in the memory budget."""

import bisect
import contextlib
import os
import tempfile
import threading
import weakref
from collections.abc import Iterable, Iterator

from shardscope.errors import ConfigurationError
from shardscope.stream import ranges


class Extents:
    """Hands out the first gap of a file that is large enough, so that space is used again."""

    def __init__(self) -> None:
        self._taken: list[tuple[int, int]] = []  # starts and ends, in order
        self._freed: list[int] = []  # filled from any thread, and by the garbage collector
        self._lock = threading.Lock()

    def take(self, size: int) -> int:
        with self._lock:
            while self._freed:
                del self._taken[bisect.bisect_left(self._taken, (self._freed.pop(), 0))]
            start, at = 0, 0
            for low, high in self._taken:
                if low - start >= size > 0:
                    break
                start, at = high, at + 1
            self._taken.insert(at, (start, start + max(size, 1)))
            return start

    def free(self, start: int) -> None:
        self._freed.append(start)


@contextlib.contextmanager
def _failure_named() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ConfigurationError(
            f"What does not fit in the memory budget waits in a temporary file, which failed: {error}. Set "
            "TMPDIR to a disk with room, raise ReadAhead(budget_bytes=), or lower shuffle_bytes=."
        ) from None


class SpillFile:
    def __init__(self) -> None:
        with _failure_named():
            self._file = tempfile.TemporaryFile(prefix="shardscope-", buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close).atexit = False
        self._extents = Extents()

    def write(self, pieces: Iterable[bytes | memoryview], size: int) -> "Spilled":
        spilled = Spilled(self, offset := self._extents.take(size), size)
        weakref.finalize(spilled, self._extents.free, offset).atexit = False
        with _failure_named():
            for piece in (memoryview(each) for each in pieces):
                while piece:
                    written = os.pwrite(self._file.fileno(), piece, offset)
                    piece, offset = piece[written:], offset + written
        return spilled

    def read(self, start: int, end: int) -> bytes:
        # One call reads at most 2 GiB.
        spans = ranges.split(start, end, 1 << 30)
        return b"".join([os.pread(self._file.fileno(), high - low, low) for low, high in spans])


class Spilled:
    """Bytes in the file. Their space is used again once this object is gone."""

    def __init__(self, file: SpillFile, offset: int, size: int) -> None:
        self.file, self.offset, self.size = file, offset, size

    def pieces(self, size: int) -> Iterator[memoryview]:
        for start, end in ranges.split(self.offset, self.offset + self.size, size):
            yield memoryview(self.file.read(start, end))

    def whole(self) -> memoryview:
        return memoryview(self.file.read(self.offset, self.offset + self.size))
