"""Python's trees to nodes, and back."""

import math
import re
import struct
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from shardscope.errors import ConfigurationError, CorruptDataError
from shardscope.objects import blobs, limits, tensors
from shardscope.objects.nodes import Blob, Link, Node, Series, Table, type_name

TABLE_TYPES: dict[str, type] = {"dict": dict, "ordered_dict": OrderedDict, "counter": Counter}
SEQUENCE_TYPES: dict[str, type] = {"list": list, "tuple": tuple}

_TABLE_NAMES = {kind: name for name, kind in TABLE_TYPES.items()} | {defaultdict: "dict"}
_LONGEST_PLAIN_TEXT = 1024
# Text with surrogates is not stored as JSON, which would read a pair of them back as one character.
_SURROGATE = re.compile("[\ud800-\udfff]")


def place(path: Iterable[object]) -> str:
    return "tree" + "".join(f"[{step!r:.200}]" for step in path)


def _is_plain(value: Any) -> bool:
    kind = type(value)
    if kind is str:
        return len(value) <= _LONGEST_PLAIN_TEXT and not _SURROGATE.search(value)
    if kind is int:
        return bool(abs(value) < 2**53)
    return math.isfinite(value) if kind is float else value is None or kind is bool


class Describer:
    """Turns a tree into nodes. A value that appears twice gives one node."""

    def __init__(self) -> None:
        self.blobs: list[Blob] = []
        # By id(). Each value is kept alive too, or Python could give its id to another.
        self._seen: dict[int, tuple[object, Node]] = {}
        self._open: set[int] = set()

    def node(self, value: Any, path: tuple[object, ...] = ()) -> Node:
        if tensors.is_a(value, "TorchVersion"):
            value = str.__str__(value)
        if _is_plain(value):
            plain: Node = value
            return plain
        if id(value) in self._open:
            raise ConfigurationError(f"{place(path)} contains itself, and a tree cannot. Break the cycle.")
        if id(value) not in self._seen:
            self._open.add(id(value))
            self._seen[id(value)] = (value, self._describe(value, path))
            self._open.remove(id(value))
        return self._seen[id(value)][1]

    def _describe(self, value: Any, path: tuple[object, ...]) -> Node:
        if name := _TABLE_NAMES.get(type(value)):
            if any(map(tensors.is_tensor, value)):
                raise ConfigurationError(f"{place(path)} has a tensor for a key. Push its state_dict().")
            keys = self._series("list", [(key, key) for key in value], path)
            metadata = self.node(getattr(value, "_metadata", None), (*path, "_metadata"))
            return Table(name, keys, self._series("list", list(value.items()), path), metadata)
        if type(value) in (list, tuple) or tensors.is_a(value, "Size"):
            return self._series("list" if type(value) is list else "tuple", list(enumerate(value)), path)
        if composite := tensors.take_apart(value):
            return self._series(composite[0], list(enumerate(composite[1])), path)
        try:
            self.blobs.append(blobs.from_value(value))
        except blobs.UnsupportedError as what:
            raise ConfigurationError(
                f"{place(path)} cannot be pushed: it is {what}. Convert it to dicts, lists, tuples, "
                "plain arrays or tensors, bytes, text, numbers, booleans or None."
            ) from None
        return self.blobs[-1]

    def _series(
        self, name: str, entries: Sequence[tuple[object, object]], path: tuple[object, ...]
    ) -> Series:
        if len(path) >= limits.MAX_DEPTH:
            limits.check_depth(len(path) + 1, place(path))
        return Series(name, [self.node(item, (*path, step)) for step, item in entries])


def python_type(node: Node) -> type:
    """The class that a node's value will have."""
    name = type_name(node)
    if name == "tensor" or name in tensors.COMPOSITES:
        torch_class: type = getattr(tensors.load_torch(), "dtype" if name == "tensor_dtype" else "Tensor")
        return torch_class
    if isinstance(node, Blob) and name == "numpy_scalar":
        return blobs.element_type(node).type
    if name in blobs.CODECS:
        return blobs.CODECS[name].python_type
    return {**TABLE_TYPES, **SEQUENCE_TYPES, "array": np.ndarray}.get(name, type(node))


def assemble(root: Node, follow: Callable[[Link], Node]) -> Any:
    """The value of a node whose objects have all arrived. No two of its arrays share memory."""
    handed_out: set[Blob] = set()

    def build(node: Node) -> Any:
        if isinstance(node, Link):
            return build(follow(node))
        if isinstance(node, Blob):
            again = node in handed_out
            handed_out.add(node)
            return blobs.to_value(node, copy=again)
        if isinstance(node, Table):
            return build_table(node)
        if not isinstance(node, Series):
            return node
        items = list(map(build, node.items))
        for page in node.pages:
            items += build(page)
        if node.type in tensors.COMPOSITES:
            return tensors.put_together(node.type, items)
        return tuple(items) if node.type == "tuple" else items

    def build_table(node: Table) -> Any:
        keys = build(node.keys)
        table = TABLE_TYPES[node.type](dict(zip(keys, build(node.values), strict=True)))
        if len(table) != len(keys):
            raise ValueError("a dict has the same key twice")
        if node.metadata is not None:
            table._metadata = build(node.metadata)
        return table

    try:
        return build(root)
    except (ValueError, TypeError, AttributeError, IndexError, RuntimeError, struct.error) as error:
        raise CorruptDataError(f"The tree's objects are intact, but describe no value: {error}") from error
