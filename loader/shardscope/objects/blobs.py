"""Values that are stored as bytes, and back."""

import functools
import io
import math
import re
import struct
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardscope.objects import tensors
from shardscope.objects.layout import CHUNK_BYTES
from shardscope.objects.nodes import Blob
from shardscope.storage.base import Buffer

ARRAY_TYPES = ("array", "numpy_scalar", "tensor")

# The dtypes that can be stored. Pointers and long doubles would mean something else on another machine.
_NUMPY_DTYPE = re.compile(r"[<>|](b1|[iu][1248]|f[248]|c8|c16|[SU][1-9]\d{0,8}|[mM]8(\[\w+\])?)")


class Codec(NamedTuple):
    python_type: type
    encode: Callable[[Any], Buffer]
    decode: Callable[[bytes], Any]


CODECS = {
    "bytes": Codec(bytes, memoryview, bytes),
    "bytearray": Codec(bytearray, memoryview, bytearray),
    "text": Codec(
        str,
        lambda text: text.encode(errors="surrogatepass"),
        lambda data: data.decode(errors="surrogatepass"),
    ),
    "int": Codec(
        int,
        lambda number: number.to_bytes(number.bit_length() // 8 + 1, "little", signed=True),
        lambda data: int.from_bytes(data, "little", signed=True),
    ),
    "float": Codec(float, struct.Struct("<d").pack, lambda data: struct.unpack("<d", data)[0]),
    "complex": Codec(
        complex,
        lambda number: struct.pack("<dd", number.real, number.imag),
        lambda data: complex(*struct.unpack("<dd", data)),
    ),
}
_CODEC_NAMES = {codec.python_type: name for name, codec in CODECS.items()}


class UnsupportedError(Exception):
    """Says what the value is. The caller knows where in the tree it lies."""


def from_value(value: Any) -> Blob:
    """A blob that reads from the value's own memory, a range at a time."""
    if name := _CODEC_NAMES.get(type(value)):
        data = memoryview(CODECS[name].encode(value))
        return Blob(name, len(data), read=lambda start, stop: data[start:stop])
    if type(value) in (np.ndarray, np.memmap) or isinstance(value, np.generic):
        array = np.asarray(value)
        if not _NUMPY_DTYPE.fullmatch(array.dtype.str):
            raise UnsupportedError(f"an array of dtype {array.dtype}")
        name = "numpy_scalar" if isinstance(value, np.generic) else "array"
        return Blob(name, array.nbytes, array.dtype.str, array.shape, read=functools.partial(_read, array))
    if not tensors.is_tensor(value):
        raise UnsupportedError(f"of type {type(value).__module__}.{type(value).__qualname__}")
    if problem := tensors.unsupported(value):
        raise UnsupportedError(problem)
    piecewise = tensors.needs_copy(value) and value.nbytes > CHUNK_BYTES // 64
    read = functools.partial(_read, value.detach() if piecewise else tensors.to_carrier(value))
    return Blob("tensor", value.nbytes, tensors.dtype_name(value.dtype), tuple(value.shape), read=read)


def _read(array: Any, start: int, stop: int) -> Buffer:
    """A range of an array's bytes in row-major order, without ever copying the whole."""
    if isinstance(array, np.ndarray) and array.flags.c_contiguous:
        return _bytes_of(array)[start:stop]
    first, last = start // array.itemsize, -(-stop // array.itemsize)
    data = b"".join(
        _bytes_of(np.ascontiguousarray(block if isinstance(block, np.ndarray) else tensors.to_carrier(block)))
        for block in _blocks(array, first, last)
    )
    return memoryview(data)[start - first * array.itemsize :][: stop - start]


def _blocks(array: Any, first: int, last: int) -> Iterator[Any]:
    """Views that hold the elements from `first` to `last`: whole rows where possible."""
    row = math.prod(array.shape[1:])
    while first < last:
        index, within = divmod(first, row)
        if rows := 0 if within else (last - first) // row:
            yield array[index : index + rows]
            first += rows * row
        else:
            count = min(row - within, last - first)
            yield from _blocks(array[index], within, within + count)
            first += count


def _bytes_of(array: NDArray[Any]) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


def element_type(blob: Blob) -> np.dtype[Any]:
    """Raises ValueError for a dtype that no push writes."""
    if blob.type == "tensor" and blob.dtype in tensors.CARRIERS:
        return np.dtype(tensors.CARRIERS[blob.dtype])
    if blob.type != "tensor" and _NUMPY_DTYPE.fullmatch(blob.dtype or ""):
        return np.dtype(blob.dtype)
    raise ValueError(f"the dtype {blob.dtype!r:.50} is unknown")


def allocate(blob: Blob) -> memoryview:
    """Make the memory that the value will have, for its bytes to be received into."""
    if blob.type in ARRAY_TYPES:
        blob.memory = np.empty(blob.shape, element_type(blob))
        return _bytes_of(blob.memory)
    blob.memory = io.BytesIO(bytes(blob.size))  # the one way to fill a `bytes` without copying it
    return blob.memory.getbuffer()


def to_value(blob: Blob, copy: bool) -> Any:
    assert blob.memory is not None
    if isinstance(blob.memory, io.BytesIO):
        return CODECS[blob.type].decode(blob.memory.getvalue())
    array = blob.memory.copy() if copy else blob.memory
    if blob.type == "tensor":
        return tensors.from_carrier(array, str(blob.dtype))
    return array[()] if blob.type == "numpy_scalar" else array
