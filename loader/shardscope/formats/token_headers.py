"""What a token file says of itself: NumPy's, llm.c's and Lit-GPT's headers, and Megatron's index."""

import io
import math
import struct
import tokenize
from typing import Any, NamedTuple

import numpy as np

from shardscope.errors import ConfigurationError, CorruptDataError
from shardscope.formats.headers import Peek

_LLM_C = struct.Struct("<iii1012x")  # magic, version, tokens
_LLM_C_TYPES = {20240520: "<u2", 20240801: "<u4"}
_LLM_C_OTHERS = {
    20240326: "model weights",
    20240327: "a debugging state",
    20240328: "a tokenizer",
    20240522: "multiple-choice evaluation examples",
    20240527: "a training state",
    20240803: "model weights",
}
_LIT_GPT = struct.Struct("<7sQBQ")  # magic, version, type, tokens
_MEGATRON = struct.Struct("<9sQBQQ")  # magic, version, type, sequences, documents
# By the numbers that Megatron, its forks and Lit-GPT give them. 6 and 7 are floats.
_NUMBERED_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2", 9: "<u4", 10: "<u8"}


class Layout(NamedTuple):
    start: int
    dtype: np.dtype[Any]
    tokens: int
    told_by: str


def layout_of(file: Peek, head: bytes) -> Layout | None:
    """None for a raw file. `head` is its first bytes."""
    layout = _npy(file, head) or _llm_c(file, head) or _lit_gpt(file, head) or _megatron(file)
    if layout and layout.start + layout.tokens * layout.dtype.itemsize != file.size:
        raise CorruptDataError(
            f"{file.url} has {file.size} bytes, which does not fit the {layout.tokens} {layout.dtype} tokens "
            f"that its {layout.told_by} promises. It was cut short or appended to: save it again."
        )
    return layout


def _npy(file: Peek, head: bytes) -> Layout | None:
    if not head.startswith(b"\x93NUMPY"):
        return None
    stream, npy = io.BytesIO(head), np.lib.format
    try:
        read = npy.read_array_header_1_0 if npy.read_magic(stream)[0] == 1 else npy.read_array_header_2_0
        shape, by_column, dtype = read(stream)
    except (ValueError, SyntaxError, TypeError, tokenize.TokenError) as error:
        raise CorruptDataError(f"The header of {file.url} is damaged: {error}. Replace it.") from None
    if dtype.kind not in "iu" or (by_column and len(shape) > 1):
        raise ConfigurationError(
            f"{file.url} holds {dtype}{' in Fortran order' if by_column else ''}, and tokens are "
            "integers in C order. Save it as such, or leave it out with a glob."
        )
    return Layout(stream.tell(), dtype, math.prod(shape), "header")


def _llm_c(file: Peek, head: bytes) -> Layout | None:
    magic, version, tokens = _LLM_C.unpack_from(head.ljust(_LLM_C.size, b"\0"))
    if not 0 < version < 256:  # two raw tokens may well look like the magic number alone
        return None
    if magic in _LLM_C_OTHERS:
        raise ConfigurationError(
            f"{file.url} is an llm.c file of {_LLM_C_OTHERS[magic]}, not of tokens. Leave it out with a glob."
        )
    if magic not in _LLM_C_TYPES:
        return None
    return Layout(_LLM_C.size, np.dtype(_LLM_C_TYPES[magic]), tokens, "llm.c header")


def _lit_gpt(file: Peek, head: bytes) -> Layout | None:
    if not head.startswith(b"LITPKDS") or len(head) < _LIT_GPT.size:
        return None
    _, _, code, tokens = _LIT_GPT.unpack_from(head)
    return Layout(_LIT_GPT.size, _numbered_type(code, file), tokens, "Lit-GPT header")


def _megatron(file: Peek) -> Layout | None:
    index = file.sibling(".idx") if file.name.lower().endswith(".bin") else None
    if index is None or not (head := index.head(_MEGATRON.size)).startswith(b"MMIDIDX\0\0"):
        return None
    if len(head) < _MEGATRON.size:
        raise CorruptDataError(f"{index.url} is cut short. Restore it.")
    _, _, code, sequences, documents = _MEGATRON.unpack(head)
    dtype = _numbered_type(code, index)
    tokens = file.size // dtype.itemsize
    # Lengths (int32) and offsets (int64) follow. Forks lay them out in other ways, which the size shows.
    offsets_at = _MEGATRON.size + 4 * sequences
    if sequences and index.size - (offsets_at + 8 * sequences + 8 * documents) in (0, sequences):
        last_at = offsets_at + 8 * (sequences - 1)
        (length,) = struct.unpack("<i", index.read(offsets_at - 4, offsets_at))
        (offset,) = struct.unpack("<q", index.read(last_at, last_at + 8))
        tokens = offset // dtype.itemsize + length
    return Layout(0, dtype, tokens, "Megatron index")


def _numbered_type(code: int, file: Peek) -> np.dtype[Any]:
    if code not in _NUMBERED_TYPES:
        raise ConfigurationError(
            f"{file.url} gives its values the type number {code}, which is not an integer type, so they are "
            "not tokens. Leave it out with a glob."
        )
    return np.dtype(_NUMBERED_TYPES[code])
