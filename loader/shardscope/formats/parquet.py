"""Parquet: a sample is a row, and a microshard is one or more row groups."""

import functools
import hashlib
import io
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from shardscope.decoding import hugging_face
from shardscope.errors import ConfigurationError, CorruptDataError
from shardscope.formats.arrow_rows import Row, damage_named, pyarrow, rows
from shardscope.formats.base import RUN_BYTES, FormatOptions, own_decoders
from shardscope.formats.headers import Peek, entries_of
from shardscope.formats.numbered import NumberedFormat, unchanged
from shardscope.plan.manifest import Entry, Microshard, Shard
from shardscope.plan.sizing import TARGET_BYTES
from shardscope.storage import urls
from shardscope.storage.base import ObjectInfo
from shardscope.stream.client import Client
from shardscope_telemetry.emit import events

_MAGIC = b"PAR1"
_GAP_BYTES = 8 << 10  # cheaper to fetch than to ask again for what follows
_MOST_RANGES = 16  # for one microshard, which fetches them in turn
_MOST_BATCH_ROWS = 1024
_SPLIT = re.compile(r"(?:^|/)(train|test|validation)[-/]")


class Parquet(NumberedFormat):
    name = "parquet"
    suffixes = (".parquet", ".parq", ".pq")
    options = ("columns", "decode")
    unit = "row"

    def __init__(self, options: FormatOptions) -> None:
        super().__init__(options)
        pyarrow("pyarrow.parquet")
        columns = options.get("columns")
        usable = isinstance(columns, list | tuple) and columns and all(isinstance(c, str) for c in columns)
        if columns is not None and not usable:
            raise ConfigurationError(f'columns must be a list of names such as ["text"], not {columns!r}.')
        self._columns = columns and list(dict.fromkeys(columns))
        self._decoders = own_decoders(options)

    def own_entries(
        self, client: Client, folder: str, files: Sequence[ObjectInfo], index: bytes | None
    ) -> Iterable[Entry]:
        splits = {found[1] for file in files if (found := _SPLIT.search(urls.relative(folder, file.url)))}
        if len(splits) > 1:
            events.note(
                "warning",
                "Several splits are read as one dataset. Choose one with a glob such as train-*.parquet.",
                url=folder,
                splits=", ".join(sorted(splits)),
            )
        return entries_of(client, folder, files, self._entry)

    def ranges(self, shard: Shard, microshard: Microshard) -> list[tuple[int, int]]:
        """The footer comes along, so that a microshard in the cache is complete by itself."""
        chunks = shard.meta["pieces"][str(microshard.mark)]["ranges"]
        return [*((start, end) for start, end in chunks), (shard.meta["footer"], shard.size)]

    def records(
        self, data: Sequence[memoryview], url: str, shard: Shard, microshard: Microshard
    ) -> Iterator[list[Any]]:
        source = _Fetched(self.ranges(shard, microshard), data)
        row_bytes = max(microshard.plain // microshard.samples, 1)
        if row_bytes > self.max_sample_bytes:
            raise CorruptDataError(
                f"The rows of {url} unpack to about {row_bytes} bytes each, more than "
                f"max_sample_bytes={self.max_sample_bytes}; raise that to read them."
            )
        with damage_named(url):
            file = pyarrow("pyarrow.parquet").ParquetFile(
                source,
                metadata=_metadata(data[-1]),
                buffer_size=RUN_BYTES,
                pre_buffer=False,
                page_checksum_verification=True,
            )
            groups = range(*shard.meta["pieces"][str(microshard.mark)]["groups"])
            count = min(RUN_BYTES // row_bytes + 1, _MOST_BATCH_ROWS)
            batches = (  # a group at a time, since pyarrow cannot join some nested types across groups
                batch.select(self._columns) if self._columns else batch
                for group in groups
                for batch in file.iter_batches(count, [group], self._columns, use_threads=False)
            )
            finish = self._row_decoder(file.schema_arrow)
        return rows(batches, url, microshard.mark, finish)

    def value_decoder(self) -> Callable[[Any], Any]:
        return hugging_face.with_images

    def _row_decoder(self, schema: Any) -> Callable[[Row], Row]:
        if self._decoders is None:
            return unchanged
        declared = hugging_face.image_columns(schema.metadata)
        decoders = {
            field.name: functools.partial(hugging_face.with_images, declared=field.name in declared)
            for field in schema
            if "bytes: " in str(field.type)
        } | self._decoders
        return lambda row: {name: decoders.get(name, unchanged)(value) for name, value in row.items()}

    def _entry(self, file: Peek) -> Entry:
        ending = file.tail(8)
        footer_bytes = int.from_bytes(ending[:4], "little") + 8
        if ending[4:] == b"PARE":
            raise ConfigurationError(f"{file.url} is encrypted Parquet, which is not supported.")
        if ending[4:] != _MAGIC or footer_bytes > file.size:
            raise CorruptDataError(f"{file.url} has no Parquet footer: it is cut short, or is not Parquet.")
        footer = file.tail(footer_bytes)
        with damage_named(file.url):
            metadata = _metadata(footer)
            names = metadata.schema.to_arrow_schema().names
            if missing := [name for name in self._columns or () if name not in names]:
                raise ConfigurationError(f"{file.url} has no column {missing[0]!r}. It has {names}.")
            pieces = list(self._pieces(metadata, file.size - footer_bytes))
        meta = {
            "footer": file.size - footer_bytes,
            "footer_hash": hashlib.sha256(footer).hexdigest()[:32],
            "columns": self._columns,
            "pieces": {str(microshard.mark): piece for microshard, piece in pieces},
        }
        return Shard(file.name, file.size, None, meta), [microshard for microshard, _ in pieces]

    def _pieces(self, metadata: Any, data_end: int) -> Iterator[tuple[Microshard, dict[str, Any]]]:
        prefixes = tuple(f"{name}." for name in self._columns) if self._columns else ""
        leaves = [
            at
            for at in range(metadata.num_columns)
            if f"{metadata.schema.column(at).path}.".startswith(prefixes)
        ]
        spans: list[tuple[int, int]] = []
        first_group = first_row = count = plain = 0
        for number in range(metadata.num_row_groups):
            group = metadata.row_group(number)
            count += group.num_rows
            for chunk in map(group.column, leaves if group.num_rows else ()):
                start = min(chunk.dictionary_page_offset or chunk.data_page_offset, chunk.data_page_offset)
                if not 0 <= start <= start + chunk.total_compressed_size <= data_end:
                    raise ValueError(f"row group {number} lies outside the file")
                spans.append((start, start + chunk.total_compressed_size))
                # Dictionary encoding hides the size of the values, which is at least a word each.
                plain += max(chunk.total_uncompressed_size, 8 * chunk.num_values)
            spans = _joined(spans)
            full = plain >= TARGET_BYTES or len(spans) >= _MOST_RANGES
            if spans and (full or number == metadata.num_row_groups - 1):
                length = sum(end - start for start, end in spans)
                piece = {"groups": [first_group, number + 1], "ranges": spans}
                yield Microshard(spans[0][0], length, count, 0, first_row, plain), piece
                spans, first_group, first_row, count, plain = [], number + 1, first_row + count, 0, 0


def _metadata(footer: bytes | memoryview) -> Any:
    return pyarrow("pyarrow.parquet").read_metadata(pyarrow().BufferReader(_MAGIC + footer))


def _joined(spans: list[tuple[int, int]]) -> list[tuple[int, int]]:
    joined: list[tuple[int, int]] = []
    for start, end in sorted(spans):
        if joined and start - joined[-1][1] <= _GAP_BYTES:
            joined[-1] = joined[-1][0], max(end, joined[-1][1])
        else:
            joined.append((start, end))
    return joined


class _Fetched(io.RawIOBase):
    """The ranges that were fetched, each at its place in the file."""

    def __init__(self, ranges: list[tuple[int, int]], data: Sequence[memoryview]) -> None:
        self._parts = list(zip(ranges, data, strict=True))
        self._size, self._at = ranges[-1][1], 0

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._size)[whence]
        return self._at

    def read(self, size: int = -1) -> bytes:
        found = b""
        for (start, end), part in self._parts:
            if start <= self._at < end:
                found = bytes(part[self._at - start :][:size])
        self._at += size
        return found.ljust(size, b"\0")  # pyarrow reads a little past the chunks of some old writers
