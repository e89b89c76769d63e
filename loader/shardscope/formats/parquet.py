"""Parquet: a sample is a row, and a microshard is one or more row groups."""

import functools
import hashlib
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from shardscope.decoding import hugging_face
from shardscope.decoding.arrow_values import pyarrow
from shardscope.errors import ConfigurationError, CorruptDataError
from shardscope.formats import foreign
from shardscope.formats.arrow_rows import Row, damage_named, row_decoder
from shardscope.formats.base import FormatOptions, own_decoders
from shardscope.formats.headers import Peek, entries_of
from shardscope.formats.numbered import NumberedFormat, unchanged
from shardscope.formats.parquet_rows import MAGIC, RowGroups, parsed_footer
from shardscope.formats.parquet_schemas import SchemaCheck
from shardscope.plan.manifest import Entry, Microshard, Shard
from shardscope.plan.sizing import TARGET_BYTES
from shardscope.storage.base import ObjectInfo
from shardscope.stream.client import Client

_GAP_BYTES = 8 << 10  # cheaper to fetch than to ask again for what follows
_MOST_RANGES = 16  # for one microshard, which fetches them in turn
# parquet-mr before 1.2.9 left a dictionary's header out of a column chunk's length, so pyarrow reads up to
# 100 bytes further. Such a file is marked in `Shard.version`, the one field that a dataset's id leaves out.
_OLD_WRITER = re.compile(r"parquet-mr(?! version \d)|parquet-mr version (0\.|1\.[01]\.|1\.2\.[0-8]\b)")
_OLD_VERSION = "parquet-mr before 1.2.9"
_UNDERSTATED_BYTES = 100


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
        self._columns = list(dict.fromkeys(columns)) if columns else None
        self._decoders = own_decoders(options)

    def own_entries(
        self, client: Client, folder: str, files: Sequence[ObjectInfo], index: bytes | None
    ) -> Iterator[Entry]:
        check = SchemaCheck()
        for url, fields, entry in entries_of(client, folder, files, self._examined):
            if entry[1]:
                check.add(url, fields)
            yield entry

    def ranges(self, shard: Shard, microshard: Microshard) -> list[tuple[int, int]]:
        """The footer comes along, so that a microshard in the cache is complete by itself."""
        chunks = shard.meta["pieces"][str(microshard.mark)]["ranges"]
        more = _UNDERSTATED_BYTES if shard.version == _OLD_VERSION else 0
        return [
            *((start, min(end + more, shard.size)) for start, end in chunks),
            (shard.meta["footer"], shard.size),
        ]

    def records(
        self, data: Sequence[memoryview], url: str, shard: Shard, microshard: Microshard
    ) -> Iterator[list[Any]]:
        row_bytes = max(microshard.plain // microshard.samples, 1)
        if row_bytes > self.max_sample_bytes:
            raise CorruptDataError(
                f"The rows of {url} unpack to about {row_bytes} bytes each, more than "
                f"max_sample_bytes={self.max_sample_bytes}; raise that to read them."
            )
        with damage_named(url):
            file = RowGroups(self.ranges(shard, microshard), data, url, self._columns, row_bytes)
            decode = row_decoder(file.schema, self._column_decoder(file.schema))
        groups = range(*shard.meta["pieces"][str(microshard.mark)]["groups"])
        return file.records(groups, microshard.mark, decode)

    def value_decoder(self) -> Callable[[Any], Any]:
        return hugging_face.row_with_images

    def _column_decoder(self, schema: Any) -> Callable[[Row], Row]:
        if self._decoders is None:
            return unchanged
        declared = hugging_face.image_columns(schema.metadata)
        decoders: dict[str, Callable[[Any], Any]] = {
            field.name: functools.partial(hugging_face.with_images, declared=field.name in declared)
            for field in schema
            if "bytes: " in str(field.type)
        }
        decoders |= self._decoders
        return lambda row: {name: decoders.get(name, unchanged)(value) for name, value in row.items()}

    def _examined(self, file: Peek) -> tuple[str, list[Any], Entry]:
        """The file's URL, the fields that will be read, and its entry."""
        if not file.size:
            return file.url, [], (Shard(file.name, 0), [])
        ending = file.tail(8)
        footer_bytes = int.from_bytes(ending[:4], "little") + 8
        if ending[4:] == b"PARE":
            raise ConfigurationError(f"{file.url} is encrypted Parquet, which is not supported.")
        if ending[4:] != MAGIC or footer_bytes > file.size:
            file.refuse_unless(foreign.PARQUET, "Parquet")
            raise CorruptDataError(f"{file.url} has no Parquet footer: it is cut short, or is not Parquet.")
        footer = file.tail(footer_bytes)
        with damage_named(file.url):
            metadata = parsed_footer(footer)
            schema = metadata.schema.to_arrow_schema()
            names, is_old = schema.names, _OLD_WRITER.match(metadata.created_by or "")
            if metadata.num_rows and (missing := [name for name in self._columns or () if name not in names]):
                raise ConfigurationError(f"{file.url} has no column {missing[0]!r}. It has {names}.")
            pieces = list(self._pieces(metadata, file.size - footer_bytes))
        meta = {
            "footer": file.size - footer_bytes,
            "footer_hash": hashlib.sha256(footer).hexdigest()[:32],
            "columns": self._columns,
            "pieces": {str(microshard.mark): piece for microshard, piece in pieces},
        }
        shard = Shard(file.name, file.size, _OLD_VERSION if is_old else None, meta)
        fields = [field for field in schema if not self._columns or field.name in self._columns]
        return file.url, fields, (shard, [microshard for microshard, _ in pieces])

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


def _joined(spans: list[tuple[int, int]]) -> list[tuple[int, int]]:
    joined: list[tuple[int, int]] = []
    for start, end in sorted(spans):
        if joined and start - joined[-1][1] <= _GAP_BYTES:
            joined[-1] = joined[-1][0], max(end, joined[-1][1])
        else:
            joined.append((start, end))
    return joined
