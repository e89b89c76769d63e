"""Reads the parts of a stored tree: first what describes them, and once that is within limits, the data."""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from shardscope.errors import ConfigurationError, CorruptDataError
from shardscope.objects import blobs, decoding, layout, limits, trees
from shardscope.objects.fetching import Fetcher
from shardscope.objects.movement import Movement
from shardscope.objects.nodes import Blob, Link, Node, Series, Table


class Reader:
    def __init__(self, movement: Movement, fetcher: Fetcher, max_bytes: int) -> None:
        self._movement = movement
        self._fetcher = fetcher
        self._max_bytes = max_bytes
        self._nodes: dict[str, Node] = {}

    def root(self, object_id: str) -> Node:
        self._fetch([object_id])
        node = self._nodes[object_id]
        if isinstance(node, Series) and node.type == "page":
            raise CorruptDataError(f"{self._where(object_id)} is a page of a list, and no value by itself.")
        return node

    def opened(self, node: Node) -> Node:
        """The node itself, where it is only linked to."""
        if not isinstance(node, Link):
            return node
        self._fetch([node.id])
        return self._follow(node)

    def keys(self, table: Table) -> list[Any]:
        keys: list[Any] = self.value(table.keys)
        values = self.opened(table.values)
        if not isinstance(values, Series) or values.length != len(keys):
            raise CorruptDataError("A dict in the tree does not have one value for each key.")
        return keys

    def items(self, node: Node, indexes: Sequence[int]) -> list[Node]:
        """Some items of a series, from only the pages that hold them."""
        series = self.opened(node)
        assert isinstance(series, Series)
        if not series.pages:
            return [series.items[index] for index in indexes]
        starts = [0, *itertools.accumulate(page.items or 0 for page in series.pages)]
        numbers = [bisect.bisect_right(starts, index) - 1 for index in indexes]
        self._fetch(series.pages[number].id for number in numbers)
        pages: dict[int, Any] = {number: self._follow(series.pages[number]) for number in set(numbers)}
        return [pages[n].items[index - starts[n]] for n, index in zip(numbers, indexes, strict=True)]

    def value(self, node: Node) -> Any:
        self._fetch_descriptions(node)
        limits.check(limits.measure(node, lambda link, _: self._follow(link)), self._max_bytes)
        self._fetch_chunks(self._empty_blobs(node))
        return trees.assemble(node, self._follow)

    def _fetch_descriptions(self, top: Node) -> None:
        """Level by level. Each object counts once here, which is enough to stop at an endless tree."""
        so_far = limits.Extent()
        levels: dict[str, int] = {}
        wanted: list[str] = []

        def want(link: Link, level: int) -> None:
            if link.id not in levels:
                levels[link.id] = level
                wanted.append(link.id)

        def look_into(node: Node, level: int) -> None:
            nonlocal so_far
            so_far = so_far.beside(limits.measure(node, want, level))
            limits.check(so_far, self._max_bytes)
            limits.check_count(len(levels), limits.MAX_OBJECTS, "objects")

        look_into(top, 0)
        while wanted:
            batch = wanted.copy()
            wanted.clear()
            self._fetch(batch, lambda object_id: look_into(self._nodes[object_id], levels[object_id]))

    def _fetch(self, ids: Iterable[str], then: Callable[[str], None] = lambda _: None) -> None:
        def read(object_id: str) -> tuple[Node, int]:
            data = self._fetcher.whole(object_id)
            return decoding.decode(data, self._where(object_id)), len(data)

        def arrived(object_id: str, result: tuple[Node, int]) -> None:
            self._nodes[object_id], size = result
            self._movement.expect(size)
            self._movement.count("pulled", size)
            then(object_id)

        missing = []
        for object_id in dict.fromkeys(ids):
            if object_id in self._nodes:
                then(object_id)
            else:
                missing.append(object_id)
        self._movement.each(read, missing, arrived)

    def _empty_blobs(self, top: Node) -> list[Blob]:
        """In the order of the tree, which is the order in which a push sends them."""
        found, seen, stack = [], set(), [top]
        while stack:
            node = stack.pop()
            if isinstance(node, Link):
                stack.append(self._follow(node))
            elif isinstance(node, Blob | Series | Table) and node not in seen:
                seen.add(node)
                if isinstance(node, Table):
                    stack += [node.values, node.metadata, node.keys]
                elif isinstance(node, Series):
                    stack += reversed([*node.items, *node.pages])
                elif node.memory is None:
                    found.append(node)
        return found

    def _fetch_chunks(self, empty: list[Blob]) -> None:
        distinct = {chunk for blob in empty for chunk in blob.chunks}
        limits.check_count(len(self._nodes) + len(distinct), limits.MAX_OBJECTS, "objects")
        places: defaultdict[tuple[str, int], list[memoryview]] = defaultdict(list)
        for blob in empty:
            try:
                memory = blobs.allocate(blob)
            except MemoryError:
                raise ConfigurationError(f"There is no room for {blob.size:,} bytes. Pull a part.") from None
            for chunk, (start, stop) in zip(blob.chunks, layout.chunk_ranges(blob.size), strict=True):
                places[chunk, stop - start].append(memory[start:stop])

        def receive(chunk: tuple[str, int]) -> None:
            first, *others = places[chunk]
            self._fetcher.chunk_into(chunk[0], first)
            for view in others:
                view[:] = first

        sizes = {length: len(layout.chunk_head(length)) + length for _, length in places}
        self._movement.expect(sum(sizes[length] for _, length in places))
        self._movement.each(receive, places, lambda chunk, _: self._movement.count("pulled", sizes[chunk[1]]))
        # Release the views of the buffers now, as a finishing thread may still hold this dict.
        # BytesIO.getvalue() copies a buffer that has a view.
        places.clear()

    def _follow(self, link: Link) -> Node:
        decoding.check_target(link, self._nodes[link.id], self._where(link.id))
        return self._nodes[link.id]

    def _where(self, object_id: str) -> str:
        return self._movement.store.where(layout.object_name(object_id))
