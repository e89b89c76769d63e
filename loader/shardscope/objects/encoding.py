"""Nodes to objects. What is small shares an object with its neighbours, and what is large has its own."""

import functools
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from shardscope.objects import layout
from shardscope.objects.nodes import Blob, Link, Node, Series, Table, type_name
from shardscope.storage.base import Buffer

INLINE_BYTES = 16 << 10
_USUAL_PAGE_BYTES = 64 << 10
_FULL_PAGE_BYTES = 128 << 10
_ID_BYTES = 67  # an id in a JSON list: 64 digits, two quotes and a comma


class Outgoing(NamedTuple):
    """An object whose body is still in the tree, and is read from there when it is wanted."""

    id: str
    size: int
    parts: Callable[[], list[Buffer]]


class _Fragment(NamedTuple):
    """A node as it appears inside an object, with the children and the parts of the body that it takes."""

    text: str
    children: Sequence[str] = ()
    inline: Sequence[Blob] = ()

    @property
    def weight(self) -> int:
        return len(self.text) + _ID_BYTES * len(self.children) + sum(blob.size for blob in self.inline)


def chunk(blob: Blob, start: int, stop: int) -> Outgoing:
    read, head = blob.read, layout.chunk_head(stop - start)
    assert read is not None
    return _outgoing(len(head) + stop - start, lambda: [head, read(start, stop)])


def encode(root: Node) -> list[Outgoing]:
    """Every object but the chunks, whose ids the blobs must have. Parents come first, the root at 0."""
    encoder = _Encoder()
    encoder.add_object(type_name(root), encoder.written_out(root))
    return list(reversed(encoder.objects.values()))


class _Encoder:
    def __init__(self) -> None:
        self.objects: dict[str, Outgoing] = {}
        self._containers: dict[Series | Table, _Fragment] = {}

    def add_object(self, name: str, fragment: _Fragment) -> str:
        length = sum(blob.size for blob in fragment.inline)
        head = layout.head(name, fragment.children, length, fragment.text)
        outgoing = _outgoing(len(head) + length, functools.partial(_with_body, head, fragment.inline))
        self.objects.setdefault(outgoing.id, outgoing)
        return outgoing.id

    def written_out(self, node: Node) -> _Fragment:
        assert not isinstance(node, Link)
        if isinstance(node, Blob):
            return _blob(node)
        if isinstance(node, Table):
            fields = (node.keys, node.values, node.metadata)
            parts = [self._fragment(field) for field in fields]
            return _joined(f'{{"type":"{node.type}","entries":[', parts)
        if not isinstance(node, Series):
            return _Fragment(layout.compact(node))
        items = list(map(self._fragment, node.items))
        pages = list(_pages(items))
        if len(pages) <= 1:
            return _joined(f'{{"type":"{node.type}","items":[', items)
        ids = [self.add_object("page", _joined('{"type":"page","items":[', page)) for page in pages]
        return _Fragment(layout.compact({"type": node.type, "pages": list(map(len, pages))}), ids)

    def _fragment(self, node: Node) -> _Fragment:
        if not isinstance(node, Series | Table):
            return self.written_out(node)
        if node not in self._containers:
            fragment = self.written_out(node)
            if fragment.weight > INLINE_BYTES:
                fragment = _Fragment(
                    layout.compact({"link": node.type}), [self.add_object(node.type, fragment)]
                )
            self._containers[node] = fragment
        return self._containers[node]


def _blob(blob: Blob) -> _Fragment:
    fields: dict[str, object] = {"type": blob.type, "size": blob.size}
    if blob.dtype:
        fields |= {"dtype": blob.dtype, "shape": blob.shape}
    if blob.chunks:
        return _Fragment(layout.compact(fields | {"chunked": True}), blob.chunks)
    return _Fragment(layout.compact(fields), (), [blob])


def _joined(opening: str, parts: Sequence[_Fragment]) -> _Fragment:
    return _Fragment(
        opening + ",".join(part.text for part in parts) + "]}",
        [child for part in parts for child in part.children],
        [blob for part in parts for blob in part.inline],
    )


def _pages(items: Sequence[_Fragment]) -> Iterator[Sequence[_Fragment]]:
    """Cut where the content says, so that a changed or inserted item leaves the other pages as they were."""
    start = filled = 0
    for end, item in enumerate(items, 1):
        weight = item.weight
        filled += weight
        may_end = filled > INLINE_BYTES and _fingerprint(item) % (_USUAL_PAGE_BYTES - INLINE_BYTES) < weight
        if may_end or filled >= _FULL_PAGE_BYTES or end == len(items):
            yield items[start:end]
            start, filled = end, 0


def _fingerprint(item: _Fragment) -> int:
    checksum = 0
    for part in _with_body("".join([item.text, *item.children]).encode(), item.inline):
        checksum = zlib.crc32(part, checksum)
    return checksum


def _with_body(head: bytes, inline: Sequence[Blob]) -> list[Buffer]:
    return [head, *(blob.read(0, blob.size) for blob in inline if blob.read and blob.size)]


def _outgoing(size: int, parts: Callable[[], list[Buffer]]) -> Outgoing:
    return Outgoing(layout.id_of(parts()), size, parts)
