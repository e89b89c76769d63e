"""A strict reader of tar archives. Unlike `tarfile`, it never takes damage for the end."""

import posixpath
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar
from zlib import adler32

from shardscope.errors import CorruptDataError
from shardscope.formats.reader import ByteReader
from shardscope.formats.tar import sparse
from shardscope.formats.tar.bulk import BLOCK, SMALL, ordinary_members
from shardscope.formats.tar.names import path_of

T = TypeVar("T")

_MAX_PADDING = (1 << 20) + 2 * BLOCK
_BULK_BYTES = 1 << 20
_BULK_AFTER = 16  # small, ordinary members in a row
_ZEROS = bytes(BLOCK)
_MAX_EXTENSION_BYTES = 64 << 20  # a PAX header may list a file's holes
_FILE_TYPES = b"0\x007S"
_EXTENSION_TYPES = b"LKxXg"  # GNU long names and links; PAX records for the next member, or for all
_HARD_LINK, _SYMBOLIC_LINK, _GNU_SPARSE = b"12S"
_EMPTY_TYPES = b"123456"  # no data follows these, whatever their size says

# For each checksum field that was found right, the sum of its header's bytes.
_sums_checked: dict[bytes, int] = {}


class Unreadable(str):
    """In place of a member's data: why there is none."""


class Link(str):
    """In place of a member's data: the path of the member that has it."""


Member = tuple[str, bytes | Unreadable | Link, int]  # with its end offset


class CutInsideError(CorruptDataError):
    """The archive fails in the data of a member whose header was whole."""

    member = ""


def members(
    reader: ByteReader,
    url: str,
    max_bytes: int,
    whole: bool,
    in_bulk: Callable[[list[str], Sequence[bytes], Sequence[int]], Iterator[tuple[str, T, int]]],
    is_wanted: Callable[[str], bool],
) -> Iterator[tuple[str, bytes | Unreadable | Link | T | None, int]]:
    """Each file's name, data and end offset. `whole` demands the end-of-archive marker.

    Where many small members were read at once, what `in_bulk` makes of them comes in their place. Any other
    that is not small is first announced, with None for its data, so that the caller can pause before it.
    The data of a member that is not wanted may be left out.
    """
    extension: dict[bytes, bytes] = {}
    view, at, limit, base = reader.view, reader.at, len(reader.view), reader.base
    small_in_a_row = 0
    while True:
        if small_in_a_row >= _BULK_AFTER and at + BLOCK <= limit:
            names, contents, ends = ordinary_members(view[at : at + _BULK_BYTES], base + at, max_bytes)
            yield from in_bulk(names, contents, ends)
            del names, contents
            at = ends[-1] - base if ends else at
            if len(ends) >= _BULK_AFTER:
                continue
            # Where it doesn't pay, try again only after a long while.
            small_in_a_row = 0 if at + _BULK_BYTES > limit else -64 * _BULK_AFTER

        if at + BLOCK <= limit:
            header = view[at : at + BLOCK].tobytes()
            at += BLOCK
        else:
            reader.at = at
            header = reader.take(BLOCK)
            view, at, limit, base = reader.view, reader.at, len(reader.view), reader.base
            if len(header) < BLOCK:
                if header or extension or (whole and base + at):  # no bytes at all are an empty shard
                    raise _damage(url, base + at, "it is cut short, with no end-of-archive marker")
                return

        # The low half of Adler-32 is the sum of the bytes, and far quicker to get than sum().
        if _sums_checked.get(header[148:156]) != adler32(header) & 0xFFFF:
            if header == _ZEROS and not extension:
                reader.at = at
                _expect_only_padding(reader, url)
                return
            _check_sum(header, url, base + at - BLOCK)
            _sums_checked[header[148:156]] = adler32(header) & 0xFFFF
        try:
            size = _number(header[124:136]) if header[135] else int(header[124:135], 8)
        except ValueError:
            size = _size(header[124:136])
        raw_name, kind = header[:100].partition(b"\0")[0], header[156]
        if header[345] and header[257:263] == b"ustar\0":
            raw_name = header[345:500].partition(b"\0")[0] + b"/" + raw_name

        end = at + (size + 511 & -BLOCK)
        if kind == 48 and at <= end <= limit and 0 <= size <= max_bytes and not extension:
            name = raw_name.decode("utf-8", "surrogateescape")
            if size > SMALL:
                yield name, None, 0
            yield name, view[at : at + size].tobytes(), base + end
            at = end
            small_in_a_row = small_in_a_row + 1 if size <= SMALL else 0
            continue

        small_in_a_row = min(small_in_a_row, 0)
        reader.at = at
        if kind in _EXTENSION_TYPES:
            extension |= _read_extension(reader, url, kind, size)
        else:
            yield from _uncommon_member(reader, url, header, raw_name, size, extension, max_bytes, is_wanted)
            extension = {}
        view, at, limit, base = reader.view, reader.at, len(reader.view), reader.base


def plain_members(reader: ByteReader, max_bytes: int, load: bool) -> Iterator[Member]:
    """One by one, for a second look at a shard."""
    for name, data, end in members(reader, "", max_bytes, False, zip, lambda _: load):
        if data is not None:
            yield name, data, end


def file_name_in(block: memoryview) -> str | None:
    """If the block is the header of a file or a link: as much of its name as that holds."""
    if block[156] not in _FILE_TYPES + b"12" or not block[0] or block[155] not in b" \0":
        return None
    header = block.tobytes()
    return _text(header[:100].partition(b"\0")[0]) if has_right_sum(header) else None


def _text(name: bytes) -> str:
    return name.decode("utf-8", "surrogateescape")


def _uncommon_member(
    reader: ByteReader,
    url: str,
    header: bytes,
    raw_name: bytes,
    size: int,
    extension: dict[bytes, bytes],
    max_bytes: int,
    is_wanted: Callable[[str], bool],
) -> Iterator[tuple[str, bytes | Unreadable | Link | None, int]]:
    offset, kind = reader.offset - BLOCK, header[156]
    name = _text(extension.get(sparse.PREFIX + b"name") or extension.get(b"path") or raw_name)
    if b"size" in extension:
        size = int(extension[b"size"]) if extension[b"size"].isdigit() else -1
    if size < 0:
        raise _damage(url, offset, f"the size of {name!r} is not a number")
    if kind in (_HARD_LINK, _SYMBOLIC_LINK):
        target = _text(extension.get(b"linkpath") or header[157:257].partition(b"\0")[0])
        folder = posixpath.dirname(name) if kind == _SYMBOLIC_LINK else ""
        yield name, Link(path_of(posixpath.join(folder, target))), reader.offset
    if kind in _EMPTY_TYPES:
        return
    if kind == _GNU_SPARSE:  # put as PAX would
        numbers = b",".join(b"%d" % _size(each) for each in sparse.gnu_map(header, reader))
        extension = {sparse.MAP: numbers, sparse.PREFIX + b"size": b"%d" % _size(header[483:495])}
    is_file = kind in _FILE_TYPES and not name.endswith("/")
    if is_file and size > SMALL:
        yield name, None, 0
    try:
        data = _content(
            reader, url, name, size, extension, max_bytes if is_file and is_wanted(name) else None
        )
    except CorruptDataError as damage:
        error = CutInsideError(str(damage))
        error.member = name
        raise error from None
    if is_file:
        yield name, data, reader.offset


def _content(
    reader: ByteReader,
    url: str,
    name: str,
    size: int,
    extension: dict[bytes, bytes],
    max_bytes: int | None,  # None passes over the data
) -> bytes | Unreadable:
    end = reader.offset + size + -size % BLOCK
    data: bytes | Unreadable
    if max_bytes is None:
        data = b""
    elif any(key.startswith(sparse.PREFIX) for key in extension):
        try:
            full = sparse.full_size(extension)
            data = _too_large(name, full, max_bytes) or sparse.filled(reader, size, extension)
        except ValueError:
            data = Unreadable(f"the list of the holes in {name!r} is damaged")
    else:
        data = _too_large(name, size, max_bytes) or reader.take(size)
    reader.skip(end - reader.offset)
    if reader.offset < end:
        reason = data if isinstance(data, Unreadable) else f"it is cut short inside {name!r}"
        raise _damage(url, reader.offset, reason)
    return data


def _too_large(name: str, size: int, limit: int) -> Unreadable | None:
    if size <= limit:
        return None
    return Unreadable(f"{name!r} has {size} bytes, more than max_sample_bytes={limit}; raise that to read it")


def _read_extension(reader: ByteReader, url: str, kind: int, size: int) -> dict[bytes, bytes]:
    offset = reader.offset - BLOCK
    padded = size + -size % BLOCK
    if not 0 <= size <= _MAX_EXTENSION_BYTES or len(data := reader.take(padded)) < padded:
        raise _damage(url, offset, "an extended header is cut short or far too long")
    if kind in b"LK":
        return {b"path" if kind == ord("L") else b"linkpath": data[:size].partition(b"\0")[0]}
    records, holes, at = {}, [], 0
    while kind in b"xX" and at < size and data[at]:
        length = data[at : at + 20].partition(b" ")[0]
        end = at + int(length) if length.isdigit() else at
        key, equals, value = data[at + len(length) + 1 : end].partition(b"=")
        if not equals or end > size or not value.endswith(b"\n"):
            raise _damage(url, offset, "a PAX header is malformed")
        if key in (sparse.PREFIX + b"offset", sparse.PREFIX + b"numbytes"):  # these come once for each part
            holes.append(value[:-1])
        elif key in (b"path", b"linkpath", b"size") or key.startswith(sparse.PREFIX):
            records[key] = value[:-1]
        at = end
    return records | ({sparse.MAP: b",".join(holes)} if holes else {})


def _number(field: bytes) -> int:
    if field[0] == 0x80:  # base 256, for sizes from 8 GiB
        return int.from_bytes(field[1:], "big")
    return int(field.partition(b"\0")[0].strip() or b"0", 8)


def _size(field: bytes) -> int:
    try:
        return _number(field)
    except ValueError:
        return -1


def has_right_sum(header: bytes) -> bool:
    counted = header[:148] + b" " * 8 + header[156:]
    stated, unsigned = _size(header[148:156]), sum(counted)
    # Some old tars add the bytes up as signed numbers.
    return stated == unsigned or stated == unsigned - 256 * sum(byte > 127 for byte in counted)


def _check_sum(header: bytes, url: str, offset: int) -> None:
    if not has_right_sum(header):
        what = "a header's checksum is wrong" if offset else "it does not start with a tar header"
        raise _damage(url, offset, what)


def _expect_only_padding(reader: ByteReader, url: str) -> None:
    offset = reader.offset - BLOCK
    while rest := reader.take(1 << 16):
        if reader.offset - offset > _MAX_PADDING:
            raise _damage(
                url, offset, "more follows the end than any tar pads with (a wiped tail, or joined tars)"
            )
        if rest.strip(b"\0"):
            raise _damage(
                url, offset, "data follows the end-of-archive marker (a wiped header, or joined tars)"
            )


def _damage(url: str, offset: int, reason: str) -> CorruptDataError:
    return CorruptDataError(f"{url} cannot be read at offset {offset}: {reason}.")
