"""Token files, raw or with a header: a sample is a block of `sequence_length` tokens, or a document."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from shardscope import checks
from shardscope.errors import ConfigurationError, CorruptDataError
from shardscope.formats import compression, foreign, megatron
from shardscope.formats.base import RUN_BYTES, RUN_RECORDS, FormatOptions
from shardscope.formats.headers import HeaderReader, RemoteFile
from shardscope.formats.numbered import NumberedFormat, numbered, unchanged
from shardscope.formats.reader import ByteReader
from shardscope.formats.token_headers import Layout, look_at
from shardscope.plan.manifest import Entry, Microshard, Shard
from shardscope.plan.sizing import Sizing, apportion
from shardscope.storage.base import ObjectInfo

_SAY_LENGTH = "These are tokens. Say how many make a sample, as in sequence_length=2048."


class NoLengthError(ConfigurationError):
    """Nothing says how many tokens make a sample."""


class Tokens(NumberedFormat):
    name = "tokens"
    suffixes = (".npy", ".bin")
    # Megatron's arrays of positions.
    by_products = re.compile(
        r"(_(doc|sample|shuffle)_idx|-(document|sample|shuffle|dataset(_sample)?)_index)\.npy$"
    )
    options = ("sequence_length", "dtype")

    def __init__(self, options: FormatOptions) -> None:
        super().__init__(options)
        self._length = None if (length := options.get("sequence_length")) is None else required_length(length)
        self.unit = "document" if self._length is None else "block"
        self._dtype = None if options.get("dtype") is None else _integer_type(options["dtype"])

    def own_entries(
        self, headers: HeaderReader, files: Sequence[ObjectInfo], index: bytes | None
    ) -> Iterable[Entry]:
        return headers.each(files, self._entry)

    def companions(self, shard: Shard, microshard: Microshard) -> list[tuple[str, int, int]]:
        return megatron.idx_ranges(shard, microshard) if self._length is None else []

    def records(
        self, data: Sequence[memoryview], url: str, shard: Shard, microshard: Microshard
    ) -> Iterator[list[Any]]:
        dtype = np.dtype(shard.meta["dtype"])
        if self._length is None:
            return megatron.documents(data, dtype, url, microshard, self.max_sample_bytes)
        return blocks(ByteReader(iter(data)), dtype, unchanged, url, microshard)

    def misread_before(self, shards: Sequence[Shard]) -> str:
        if shard := next((shard for shard in shards if "header" in shard.meta), None):
            return (
                f"Earlier releases took the {shard.meta['header']} of {shard.name!r} for tokens, so a state "
                "that one of them saved counts other blocks. Start the epoch anew."
            )
        return (
            "A state does not resume under another sequence_length= or dtype=, and Megatron's .idx now "
            "settles the type: if it was saved under a wrong one, start the epoch anew."
        )

    def _entry(self, file: RemoteFile) -> Entry:
        look = look_at(file)
        if self._length is None and look.idx is None:
            if self.indexing:  # what makes a sample is for the reader to say
                return Shard(file.name, file.size), []
            raise NoLengthError(_SAY_LENGTH)
        layout = look.layout or self._raw_layout(file, look.kind)
        if layout is None:
            return Shard(file.name, 0), []
        dtype = np.dtype(layout.dtype)
        if self._dtype is not None and self._dtype.name != dtype.name:
            raise ConfigurationError(
                f"{file.url} holds {dtype}, not {self._dtype}, as its {layout.told_by} says. "
                "Leave out dtype=."
            )
        if self._length is None and look.idx is not None:
            return self._documents(file, look.idx, dtype)
        meta = {"dtype": dtype.str}
        # The first release took these headers for tokens. The id hashes `meta`, so its states are refused.
        if layout.start and (layout.told_by != "header" or file.name.lower().endswith(".bin")):
            meta["header"] = layout.told_by
        shard = Shard(file.name, file.size, None, meta)
        return shard, block_microshards(
            layout.start, layout.tokens, required_length(self._length), dtype.itemsize
        )

    def _documents(self, file: RemoteFile, idx: RemoteFile, dtype: np.dtype[Any]) -> Entry:
        try:
            return megatron.documents_entry(file, idx, dtype)
        except ConfigurationError:
            if not self.indexing:
                raise
            return Shard(file.name, file.size), []  # it can still be read in blocks

    def _raw_layout(self, file: RemoteFile, kind: foreign.Kind | None) -> Layout | None:
        """None for an empty file of no known type."""
        if file.name.lower().endswith(compression.SUFFIXES):
            raise foreign.refusal(foreign.Kind("compressed", "Unpack it"), file.url, "tokens")
        # Tokens of one byte may spell anything, and wider ones may start like a short magic number.
        is_bytes = self._dtype is not None and self._dtype.itemsize == 1
        if kind and (kind == foreign.LFS_POINTER or (kind == foreign.WEB_PAGE and not is_bytes)):
            raise foreign.refusal(kind, file.url, "tokens")
        if self._dtype is None and not file.size:
            return None
        if self._dtype is None:
            raise ConfigurationError(
                f"{file.url} has no header that gives the type of its tokens, and no Megatron .idx beside "
                'it. Pass the type, as in dtype="uint16".'
            )
        if file.size % self._dtype.itemsize:
            raise CorruptDataError(
                f"{file.url} has {file.size} bytes, which is no whole number of {self._dtype} tokens. "
                "It is cut short, or dtype= is wrong."
            )
        return Layout(0, self._dtype.str, file.size // self._dtype.itemsize, "dtype=")


def required_length(value: int | None) -> int:
    if value is None:
        raise NoLengthError(_SAY_LENGTH)
    return checks.whole_number("sequence_length", value, 1)


def block_microshards(start: int, tokens: int, length: int, token_bytes: int) -> list[Microshard]:
    """The tokens after the last whole block are left out."""
    total, size, first, microshards = tokens // length, length * token_bytes, 0, []
    for count in apportion(total, [1] * Sizing().counts([total * size])[0]):
        microshards.append(Microshard(start + first * size, count * size, count, count * length, first))
        first += count
    return microshards


def blocks(
    reader: ByteReader, dtype: np.dtype[Any], decode: Callable[[Any], Any], url: str, microshard: Microshard
) -> Iterator[list[Any]]:
    """Each block owns its memory, so it is writable and keeps no neighbour alive."""
    length = microshard.tokens // microshard.samples
    size, native = length * dtype.itemsize, dtype.newbyteorder("=")
    step = min(max(RUN_BYTES // size, 1), RUN_RECORDS)
    for done in range(0, microshard.samples, step):
        count = min(step, microshard.samples - done)
        if len(data := reader.take(count * size)) < count * size:
            raise CorruptDataError(f"{url} is cut short at offset {reader.offset}. Replace it.")
        rows = np.frombuffer(data, dtype).reshape(count, length)
        yield numbered(decode, [row.astype(native) for row in rows], url, microshard.mark + done)


def _integer_type(given: Any) -> np.dtype[Any]:
    try:
        dtype: np.dtype[Any] = np.dtype(
            str(given).removeprefix("torch.") if type(given).__module__ == "torch" else given
        )
        if dtype.kind in "iu":
            return dtype
    except (TypeError, ValueError):
        pass
    raise ConfigurationError(f'dtype must be an integer type such as "uint16", not {given!r}.')
