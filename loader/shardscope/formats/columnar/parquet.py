"""Parquet: a sample is a row, and a microshard is one or more row groups."""

import base64
import functools
import hashlib
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from shardscope.decoding.arrow_values import pyarrow
from shardscope.errors import ConfigurationError, CorruptDataError
from shardscope.formats import foreign
from shardscope.formats.base import FormatOptions
from shardscope.formats.columnar.arrow_rows import blaming_the_file
from shardscope.formats.columnar.base import ColumnarFormat, schema_from, schema_text
from shardscope.formats.columnar.parquet_rows import MAGIC, RowGroups, parsed_footer
from shardscope.formats.headers import RemoteFile
from shardscope.formats.parts import FetchedPart, Part, PartBytes
from shardscope.formats.reader import Spooled
from shardscope.plan.cuts import FINEST_STEP, Cut, Cuts
from shardscope.plan.manifest import Entry, Microshard, Shard
from shardscope.plan.sizing import TARGET_BYTES
from shardscope.stream.ranges import GAP_BYTES
from shardscope_telemetry.emit import events, stages

_MOST_RANGES = 16  # for one microshard, which fetches them in turn
# parquet-mr before 1.2.9 left a dictionary's header out of a column chunk's length, so pyarrow reads up to
# 100 bytes further. Such a file is marked in `Shard.version`, the one field that a dataset's id leaves out.
_OLD_WRITER = re.compile(r"parquet-mr(?! version \d)|parquet-mr version (0\.|1\.[01]\.|1\.2\.[0-8]\b)")
_OLD_VERSION = "parquet-mr before 1.2.9"
_UNDERSTATED_BYTES = 100
_MANY_GROUPS, _TINY_GROUP_BYTES = 32, 32 << 10
_HUGE_GROUP_BYTES = 128 << 20


Footer = dict[str, Any]  # what is noted of one


class _Group(NamedTuple):
    number: int
    rows: int  # in its microshard, up to its end
    plain: int  # likewise
    spans: list[tuple[int, int]]


class Parquet(ColumnarFormat):
    name = "parquet"
    has_cuts = True
    suffixes = (".parquet", ".parq", ".pq")

    def __init__(self, options: FormatOptions) -> None:
        pyarrow("pyarrow.parquet")
        super().__init__(options)

    def entry(self, file: RemoteFile) -> tuple[Any, Entry]:
        footer = file.noted("footer", lambda: self._footer(file))
        with blaming_the_file(file.url):
            schema = schema_from(footer["schema"])
            pieces = list(self._pieces(footer, schema))
        meta = {
            "footer": footer["at"],
            "footer_hash": footer["hash"],
            "columns": self.columns,
            "pieces": {str(microshard.mark): piece for microshard, piece, _ in pieces},
        }
        # Each part parses the footer again, so it should not be the smaller of the two.
        spacing = max(file.size - footer["at"], FINEST_STEP)
        cuts = Cuts.of(FINEST_STEP, (_cuts(microshard, own, spacing) for microshard, _, own in pieces))
        spans = [(each.number, *span) for *_, own in pieces for each in own for span in each.spans]
        is_cut = cuts.rows["samples"].any()
        guide = {"spans": base64.b64encode(np.array(spans, "<i8").tobytes()).decode()} if is_cut else None
        version = _OLD_VERSION if footer["is_old"] else None
        shard = Shard(file.name, file.size, version, meta, guide=guide, cuts=cuts)
        return schema, (shard, [microshard for microshard, *_ in pieces])

    def read_part(self, part: Part, reader: PartBytes) -> FetchedPart:
        """A cut's mark counts row groups. The guide has each group's number with each of its ranges."""
        whole, shard = part.microshard, part.shard
        assert shard.guide
        first = shard.meta["pieces"][str(whole.mark)]["groups"][0]
        groups = [first + part.low.mark, first + part.high.mark]
        every = np.frombuffer(base64.b64decode(shard.guide["spans"]), "<i8").reshape(-1, 3)
        spans = _joined(every[slice(*every[:, 0].searchsorted(groups)), 1:].tolist())
        count, mark = part.end - part.first, whole.mark + part.first
        own = whole._replace(samples=count, mark=mark, plain=whole.plain * count // whole.samples)
        shard = replace(
            shard, meta={**shard.meta, "pieces": {str(mark): {"groups": groups, "ranges": spans}}}
        )
        data = [reader.read(*span) for span in self.ranges(shard, own)[:-1]]
        return FetchedPart(shard, own, [*data, reader.footer()])

    def ranges(self, shard: Shard, microshard: Microshard) -> list[tuple[int, int]]:
        chunks = shard.meta["pieces"][str(microshard.mark)]["ranges"]
        more = _UNDERSTATED_BYTES if shard.version == _OLD_VERSION else 0
        return [
            *((start, min(end + more, shard.size)) for start, end in chunks),
            (shard.meta["footer"], shard.size),
        ]

    def footer_check(self, shard: Shard) -> Callable[[memoryview], bool]:
        return lambda data: bool(_hash(data) == shard.meta["footer_hash"])

    def reads_spooled(self, shard: Shard, microshard: Microshard) -> bool:
        return True

    def records(
        self, data: Sequence[memoryview], url: str, shard: Shard, microshard: Microshard
    ) -> Iterator[list[Any]]:
        row_bytes = max(microshard.plain // microshard.samples, 1)
        if row_bytes > self.max_sample_bytes:
            raise CorruptDataError(
                f"The rows of {url} unpack to about {row_bytes} bytes each, more than "
                f"max_sample_bytes={self.max_sample_bytes}; raise that to read them."
            )
        ranges = data.ranges if isinstance(data, Spooled) else self.ranges(shard, microshard)
        with blaming_the_file(url):
            file = RowGroups(ranges, data, url, self.columns_in, row_bytes)
            decode = self.row_decoder(file.schema)
        groups = range(*shard.meta["pieces"][str(microshard.mark)]["groups"])
        return file.records(groups, microshard.mark, self.max_sample_bytes, decode)

    def _footer(self, file: RemoteFile) -> Footer:
        ending = file.tail(8)
        footer_bytes = int.from_bytes(ending[:4], "little") + 8
        if ending[4:] == b"PARE":
            raise ConfigurationError(f"{file.url} is encrypted Parquet, which is not supported.")
        if ending[4:] != MAGIC or footer_bytes > file.size:
            file.refuse_unless(foreign.PARQUET, "Parquet")
            raise CorruptDataError(f"{file.url} has no Parquet footer: it is cut short, or is not Parquet.")
        footer = file.tail(footer_bytes)
        with blaming_the_file(file.url):
            metadata = parsed_footer(footer)
            groups = [metadata.row_group(number) for number in range(metadata.num_row_groups)]
            paths = [metadata.schema.column(at).path for at in range(metadata.num_columns)]
            schema = metadata.schema.to_arrow_schema().remove_metadata()
            leaves = range(len(paths)) if file.notes_are_kept else self._wanted(paths, schema)
            _note_layout(file.size, len(groups), metadata.num_rows)
            return {
                "at": file.size - footer_bytes,
                "hash": _hash(footer),
                "is_old": bool(_OLD_WRITER.match(metadata.created_by or "")),
                "schema": schema_text(schema),
                "rows": [group.num_rows for group in groups],
                "paths": [paths[leaf] for leaf in leaves],
                "chunks": [[_chunk(group, leaf) for group in groups] for leaf in leaves],
            }

    def _wanted(self, paths: list[str], schema: Any) -> list[int]:
        prefixes = tuple(f"{name}." for name in self.columns_in(schema) or ()) or ""
        return [at for at, path in enumerate(paths) if f"{path}.".startswith(prefixes)]

    def _pieces(
        self, footer: Footer, schema: Any
    ) -> Iterator[tuple[Microshard, dict[str, Any], list[_Group]]]:
        leaves = [footer["chunks"][at] for at in self._wanted(footer["paths"], schema)]
        spans: list[tuple[int, int]] = []
        groups: list[_Group] = []
        first_group = first_row = count = plain = 0
        for number, rows in enumerate(footer["rows"]):
            count += rows
            if rows < 0 or (rows and any(rows > leaf[number][2] for leaf in leaves)):
                raise ValueError(f"row group {number} is too small for its {rows:,} rows")
            own: list[tuple[int, int]] = []
            for start, length, unpacked in (leaf[number] for leaf in leaves if rows):
                if not 0 <= start <= start + length <= footer["at"]:
                    raise ValueError(f"row group {number} lies outside the file")
                own.append((start, start + length))
                plain += unpacked
            groups.append(_Group(number, count, plain, _joined(own)))
            spans = _joined(spans + own)
            full = plain >= TARGET_BYTES or len(spans) >= _MOST_RANGES
            if spans and (full or number == len(footer["rows"]) - 1):
                length = sum(end - start for start, end in spans)
                piece = {"groups": [first_group, number + 1], "ranges": spans}
                yield Microshard(spans[0][0], length, count, 0, first_row, plain), piece, groups
                groups = []
                spans, first_group, first_row, count, plain = [], number + 1, first_row + count, 0, 0


def _cuts(microshard: Microshard, groups: list[_Group], spacing: int) -> list[Cut]:
    """Row groups need not lie in a row, so an offset is only the share of the microshard that they take."""
    cuts, reached = [], 0
    for count, group in enumerate(groups, 1):
        if group.plain - reached >= spacing or group is groups[-1]:
            cuts.append(Cut(microshard.length * group.plain // max(microshard.plain, 1), group.rows, count))
            reached = group.plain
    return cuts


def _hash(footer: bytes | memoryview) -> str:
    return hashlib.sha256(footer).hexdigest()[:32]


def _chunk(group: Any, leaf: int) -> list[int]:
    """A column chunk's offset, length, and size when unpacked."""
    if not group.num_rows:
        return []
    chunk = group.column(leaf)
    start = min(chunk.dictionary_page_offset or chunk.data_page_offset, chunk.data_page_offset)
    # Dictionary encoding hides the size of the values, which is at least a word each.
    return [start, chunk.total_compressed_size, max(chunk.total_uncompressed_size, 8 * chunk.num_values)]


def _joined(spans: list[tuple[int, int]]) -> list[tuple[int, int]]:
    joined: list[tuple[int, int]] = []
    for start, end in sorted(spans):
        if joined and start - joined[-1][1] <= GAP_BYTES:
            joined[-1] = joined[-1][0], max(end, joined[-1][1])
        else:
            joined.append((start, end))
    return joined


def _note_layout(size: int, groups: int, rows: int) -> None:
    """For the verdict."""
    note, mean = functools.partial(events.circumstance, stages.clock().dataset), size / max(groups, 1)
    if groups >= _MANY_GROUPS and mean < _TINY_GROUP_BYTES:
        fact = f"Its Parquet files have tiny row groups, of {rows / groups:,.0f} rows."
        note("parsing", fact, "larger row groups: shardscope rewrite makes them")
    if mean > _HUGE_GROUP_BYTES:
        fact = f"Its Parquet files have row groups of {mean / 1e6:,.0f} MB, which cannot be divided."
        note("pieces", fact, "smaller row groups: shardscope rewrite makes them")
