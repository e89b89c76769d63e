"""WebDataset tars: adjacent members that share a key make one sample."""

import operator
import re
from bisect import bisect_left
from collections.abc import Callable, Iterator
from typing import Any

from shardscope.decoding.fields import Decode, FieldDecoder
from shardscope.errors import CorruptDataError
from shardscope.formats.base import (
    Damaged,
    FormatOptions,
    Position,
    Run,
    ScannedFormat,
    allows_pickle,
    own_decoders,
)
from shardscope.formats.compression import inflated
from shardscope.formats.reader import ByteReader
from shardscope.formats.tar_members import members
from shardscope.formats.tar_stretch import Stretch, regular_stretch

_META = re.compile(r"__[^/]*__(/|$)")
_KEYS_REMEMBERED = 200_000  # at least, for noticing a sample whose members lie apart


class Tar(ScannedFormat):
    name = "tar"
    suffixes = (
        ".tar",
        ".tgz",
        ".tbz",
        ".tbz2",
        ".txz",
        ".tzst",
        *(f".tar.{c}" for c in ("gz", "bz2", "xz", "zst", "zstd")),
    )
    options = ("decode", "allow_pickle")
    # Not a method, which would cost more: it is asked of every sample.
    origin = staticmethod(operator.itemgetter("__key__", "__url__"))  # type: ignore[assignment]

    def __init__(self, options: FormatOptions) -> None:
        super().__init__(options)
        self._decoders, self._allow_pickle = own_decoders(options), allows_pickle(options)

    def decoder(self) -> Callable[[Any], Any] | None:
        return None if self._decoders is None else self._field_decoder(self._decoders)

    def value_decoder(self) -> Callable[[Any], Any]:
        # Under `decode=`, bytes in a `.gz` field have been unpacked already.
        return self._field_decoder({} if self._decoders is None else {"gz": bytes})

    def _field_decoder(self, own: dict[str, Decode]) -> FieldDecoder:
        limit = self.max_sample_bytes
        return FieldDecoder(own, self._allow_pickle, limit, lambda data: inflated(data, limit, "it"))

    def runs(self, reader: ByteReader, url: str, mark: int, run_bytes: int, whole: bool) -> Iterator[Run]:
        records: list[Any] = []
        sample: dict[str, Any] = {}
        key: str | None = None
        seen: set[str] = set()
        seen_before: set[str] = set()
        start = sample_end = reader.offset
        run_end = start + run_bytes

        def spoil(reason: str) -> None:
            if records[-1] is sample:
                records[-1] = Damaged(f"Sample {key!r} of {url} at offset {start} cannot be read: {reason}.")

        def full_run() -> Run:
            nonlocal records, run_end, seen, seen_before
            run, records, run_end = Run(records, Position(sample_end)), [], sample_end + run_bytes
            if len(seen) > _KEYS_REMEMBERED:
                seen_before, seen = seen, set()
            return run

        def in_bulk(
            names: list[str], contents: list[bytes], ends: list[int]
        ) -> Iterator[tuple[str, bytes | Stretch, int]]:
            found, rest = regular_stretch(names, contents, ends, url), 0
            if found:
                rest = found.first
                yield from zip(names[:rest], contents, ends, strict=False)
                if seen.isdisjoint(found.keys) and seen_before.isdisjoint(found.keys):
                    rest = found.stop
                    yield "", found, found.ends[-1]
            yield from zip(names[rest:], contents[rest:], ends[rest:], strict=True)

        try:
            for name, data, end in members(reader, url, self.max_sample_bytes, whole, in_bulk):
                if isinstance(data, Stretch):
                    at = 0
                    while at < len(data.keys):
                        if sample_end >= run_end and records:
                            yield full_run()
                        stop = min(bisect_left(data.ends, run_end, at) + 1, len(data.keys))
                        records += data.samples[at:stop]
                        seen.update(data.keys[at:stop])
                        at, sample_end = stop, data.ends[stop - 1]
                    key, start, sample = data.keys[-1], data.ends[-2], data.samples[-1]
                    continue
                stem, _, field = name.partition(".")
                if "/" in field or not stem or stem[-1] == "/" or stem[0] == "_":
                    stem, field = _split_unusual(name)
                if not field:
                    continue
                if stem != key:
                    if sample_end >= run_end and records:
                        yield full_run()
                    key, start, sample = stem, sample_end, {"__key__": stem, "__url__": url}
                    records.append(sample)
                    if stem in seen or stem in seen_before:
                        spoil(f"{name!r} lies apart from its other members; pack with `tar --sort=name`")
                        _spoil_earlier_part(records, stem)
                    seen.add(stem)
                field = field.lower()
                if field in sample:
                    spoil(f"it has the field {field!r} twice")
                elif data.__class__ is not bytes:
                    spoil(str(data))
                sample[field] = data
                sample_end = end
        except CorruptDataError:
            # The last sample may lack members, so it goes with the damage.
            if records[:-1]:
                yield Run(records[:-1], Position(start))
            raise
        if records:
            yield Run(records, Position(sample_end))


def _split_unusual(name: str) -> tuple[str, str]:
    """Key and field; no field for what is not part of a sample, such as `._*` and `__meta__`."""
    while name.startswith("./"):
        name = name[2:]
    folder, slash, base = name.rpartition("/")
    stem, _, field = base.partition(".")
    return folder + slash + stem, "" if not stem or _META.match(name) else field


def _spoil_earlier_part(records: list[Any], key: str) -> None:
    # Otherwise the first that the user hears of it is a missing field in their transform.
    for position, record in enumerate(records):
        if isinstance(record, dict) and record["__key__"] == key:
            records[position] = records[-1]
