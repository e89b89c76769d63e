"""gzip, bzip2, xz and zstd, recognized by content and decompressed a bounded piece at a time."""

import bz2
import functools
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import zstandard

from shardscope.errors import CorruptDataError
from shardscope.formats.reader import ByteReader, peeked
from shardscope_telemetry.emit import stages

SUFFIXES = (".gz", ".bz2", ".xz", ".zst", ".zstd")

_PIECE = 128 << 10  # small, since a mix may have hundreds of shards open
_MAGIC_BYTES = 10


class _Gzip:
    """zlib behind the interface that bz2 and lzma share."""

    def __init__(self) -> None:
        self._zlib = zlib.decompressobj(wbits=31)
        self.needs_input = True

    def decompress(self, data: bytes | memoryview, limit: int) -> bytes:
        piece = self._zlib.decompress(data or self._zlib.unconsumed_tail, limit)
        self.needs_input = len(piece) < limit and not self._zlib.unconsumed_tail
        self.eof, self.unused_data = self._zlib.eof, self._zlib.unused_data
        return piece


class _Zstd:
    """zstandard takes no limit on output, so limit the input: 4 bytes can become at most 128 KiB."""

    _STEP = 2048

    def __init__(self) -> None:
        self._zstd = zstandard.ZstdDecompressor(max_window_size=1 << 31).decompressobj()
        self._input = memoryview(b"")

    def decompress(self, data: bytes | memoryview, limit: int) -> bytes:
        rest, pieces, size = memoryview(data) or self._input, [], 0
        while rest and size < limit and not self._zstd.eof:
            pieces.append(self._zstd.decompress(rest[: self._STEP]))
            rest, size = rest[self._STEP :], size + len(pieces[-1])
        self._input, self.needs_input, self.eof = rest, not rest, self._zstd.eof
        self.unused_data = self._zstd.unused_data + rest if self.eof else b""
        return b"".join(pieces)


_CODECS: dict[bytes, Callable[[], Any]] = {
    rb"\x1f\x8b\x08": _Gzip,
    rb"BZh[1-9](1AY&SY|\x17rE8P\x90)": bz2.BZ2Decompressor,
    rb"\xfd7zXZ\x00": functools.partial(lzma.LZMADecompressor, lzma.FORMAT_XZ),
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": _Zstd,  # pzstd starts with a skippable frame
}


def decompressed(
    chunks: Iterator[memoryview], url: str, on_frame: Callable[[int, int], None] | None = None
) -> tuple[bool, Iterator[memoryview]]:
    """Whether the stream is compressed, and its plain bytes either way.

    `on_frame` gets the compressed and the plain offset of each zstd frame, gzip member and the like.
    """
    head, chunks = peeked(chunks, _MAGIC_BYTES)
    for magic, codec in _CODECS.items():
        if re.match(magic, head):
            return True, _inflate(chunks, codec, url, on_frame)
    return False, chunks


def is_compressed(head: memoryview) -> bool:
    return any(re.match(magic, head[:_MAGIC_BYTES]) for magic in _CODECS)


def inflated(data: bytes | memoryview, limit: int, what: str) -> bytes:
    """One compressed value, whole."""
    compressed, pieces = decompressed(iter([memoryview(data)]), what)
    if not compressed:
        raise CorruptDataError(f"{what} should be compressed, and is not.")
    plain = ByteReader(pieces).take(limit + 1)
    if len(plain) > limit:
        raise CorruptDataError(
            f"{what} unpacks to more than max_sample_bytes={limit}; raise that to read it."
        )
    return plain


def _inflate(
    chunks: Iterator[memoryview],
    codec: Callable[[], Any],
    url: str,
    on_frame: Callable[[int, int], None] | None,
) -> Iterator[memoryview]:
    member, offset, plain = None, 0, 0  # a file may be several compressed members in a row
    for chunk in chunks:
        for start in range(0, len(chunk), _PIECE // 4):
            data: bytes | memoryview = chunk[start : start + _PIECE // 4]
            size = len(data)
            while True:
                if member is None:
                    data = bytes(data).lstrip(b"\0")  # padding to a block
                    if not data:
                        break
                    member = codec()
                    if on_frame:
                        on_frame(offset + size - len(data), plain)
                try:
                    with stages.timed("decompress"):
                        piece = member.decompress(data, _PIECE)
                except (OSError, zlib.error, lzma.LZMAError, zstandard.ZstdError) as error:
                    raise CorruptDataError(
                        f"{url} cannot be decompressed after offset {offset}: {error}. Read it again, "
                        "since it may have been damaged on its way. If it fails alike, replace the shard."
                    ) from None
                if piece:
                    plain += len(piece)
                    yield memoryview(piece)
                data = b""
                if member.eof:
                    data, member = member.unused_data, None
                elif member.needs_input:
                    break
            offset += size
    if member is not None:
        raise CorruptDataError(
            f"{url} is cut short: its compressed stream stops at offset {offset}. Replace the shard."
        )
