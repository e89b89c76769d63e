"""WebDataset tars: adjacent members that share a key make one sample."""

import copy
import weakref
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

from shardscope.errors import CorruptDataError
from shardscope.formats import compression, foreign
from shardscope.formats.base import (
    RUN_BYTES,
    Damaged,
    FormatOptions,
    Run,
    ScannedFormat,
    ShardPosition,
    names_in,
)
from shardscope.formats.keyed import KeyedFormat
from shardscope.formats.reader import ByteReader
from shardscope.formats.tar import halves
from shardscope.formats.tar.bulk import SMALL
from shardscope.formats.tar.elsewhere import Elsewhere, Findings
from shardscope.formats.tar.keys import Fields, SeenKeys
from shardscope.formats.tar.lone import lone_sample
from shardscope.formats.tar.members import CutInsideError, Link, members
from shardscope.formats.tar.names import key_and_field
from shardscope.formats.tar.regular import RegularSamples, regular_samples
from shardscope.plan.manifest import EntryPoint, Microshard, Shard
from shardscope_telemetry.emit import events
from shardscope_telemetry.process import PerProcess

# For noticing a sample whose members lie apart. The shards that are open in a process share this many.
_KEYS_REMEMBERED = 100_000
_NO_EXTENSION = (
    "its member {!r} has no extension to name its field. Rename it, as in 0001.jpg, or list the fields to "
    'read with fields=, where "" stands for such members'
)

_open_shards = weakref.WeakSet[ByteReader]()


class Tar(KeyedFormat, ScannedFormat):
    name = "tar"
    suffixes = (".tar", ".tgz", ".tbz", ".tbz2", ".txz", ".tzst", *(f".tar{s}" for s in compression.SUFFIXES))
    kind = foreign.TAR
    options = ("decode", "allow_pickle", "fields")

    def __init__(self, options: FormatOptions) -> None:
        super().__init__(options)
        names = names_in("fields", options.get("fields"), "jpg")
        self._fields = names and {"__key__", "__url__", *(name.lower().lstrip(".") for name in names)}
        self._findings = PerProcess(Findings)
        self._guides: dict[str, Mapping[str, Any]] = {}  # made while indexing
        # Each scan has a copy of the format, with its own of these.
        self._elsewhere = Elsewhere(None, "", self.max_sample_bytes, Findings())
        self._shard: Shard | None = None
        self._url = ""
        self._piece_layouts: set[Fields] | None = None

    def for_piece(self, layouts: set[Fields]) -> Self:
        """A copy for a piece that no manifest describes. Its caller guards against halves, by `layouts`."""
        own = copy.copy(self)
        own._piece_layouts = layouts
        return own

    def scan(
        self,
        chunks: Iterator[memoryview],
        url: str,
        start: ShardPosition,
        run_bytes: int = RUN_BYTES,
        whole: bool = True,
        entered: int = 0,
        on_frame: Callable[[int, int], None] | None = None,
    ) -> Iterator[Run]:
        own, guide = copy.copy(self), self._shard and self._shard.guide
        targets = guide["links"] if guide else None
        own._url = url
        own._elsewhere = Elsewhere(self.rereader, url, self.max_sample_bytes, self._findings.get(), targets)
        chunks = own._elsewhere.watching(chunks, start.offset, start.compressed)
        return super(Tar, own).scan(chunks, url, start, run_bytes, whole, entered, on_frame)

    def records(
        self, data: Sequence[memoryview], url: str, shard: Shard, microshard: Microshard
    ) -> Iterator[list[Any]]:
        is_lone = microshard.samples == len(data) == 1 and not (microshard.sha256 or self._fields)
        if is_lone and (sample := lone_sample(data[0], url, self.max_sample_bytes)):
            return iter([[sample]])
        return super().records(data, url, shard, microshard)

    def records_from(
        self,
        chunks: Iterator[memoryview],
        url: str,
        shard: Shard,
        microshard: Microshard,
        entry: EntryPoint | None = None,
    ) -> Iterator[list[Any]]:
        own = copy.copy(self)
        own._shard = shard
        return super(Tar, own).records_from(chunks, url, shard, microshard, entry)

    def guide_to(self, url: str) -> Mapping[str, Any] | None:
        """A shard has one if it has links or members without an extension, and it says that they count."""
        return self._guides.pop(url, None)

    def runs(self, reader: ByteReader, url: str, mark: int, run_bytes: int, whole: bool) -> Iterator[Run]:
        records: list[Any] = []
        sample: dict[str, Any] = {}
        key: str | None = None
        # Of the samples that have ended. The first are never forgotten, so a second field's lot is noticed.
        seen, seen_before, seen_first = SeenKeys(), SeenKeys(), SeenKeys()
        is_piece = self._piece_layouts is not None
        split: frozenset[str] | None = None if whole and not (self.indexing or is_piece) else frozenset()
        uncounted = _Uncounted(url) if self._shard and self._shard.guide is None else None
        held, limit, wanted = 0, self.max_sample_bytes, self._fields  # `held` is the sample's bytes
        fields: Fields = ()
        layouts = set[Fields]() if self._piece_layouts is None else self._piece_layouts  # of those samples
        damage = None
        start = sample_end = reader.offset
        run_end = self.run_end(start, run_bytes)
        _open_shards.add(reader)

        def spoil(reason: str) -> None:
            if records[-1] is sample:
                records[-1] = Damaged(f"Sample {key!r} of {url} at offset {start} cannot be read: {reason}.")

        def add(field: str, name: str, data: Any, end: int) -> None:
            nonlocal held, run_end
            if field in sample:
                spoil(f"it has the field {field!r} twice")
            elif not (field or wanted or self.indexing):
                spoil(_NO_EXTENSION.format(name))
            sample[field] = b""
            if records[-1] is not sample or (wanted and field not in wanted):
                return
            if isinstance(data, Link):
                data = self._elsewhere.data_of(name, data, end, load=not self.indexing)
            if not isinstance(data, bytes):
                spoil(data)
            elif (held := held + len(data)) > limit:
                spoil(f"its members together have more than max_sample_bytes={limit}; raise that to read it")
            else:
                sample[field] = data
                run_end -= len(data) if len(data) > end - sample_end else 0  # it was a link, or sparse

        def end_sample() -> None:
            nonlocal fields
            if key is None:
                return
            if (own := tuple(sample)) != fields:  # otherwise one tuple serves them all
                layouts.add(fields := own)
            if earlier := seen.fields_of(key) or seen_before.fields_of(key) or seen_first.fields_of(key):
                _judge_repeat(records, sample, earlier)
            seen.add(key, fields)

        def last_is_whole(error: CorruptDataError) -> bool:
            if isinstance(error, CutInsideError) and (following := key_and_field(error.member))[1]:
                return following[0] != key
            if not (whole or is_piece):  # the manifest's count settles it
                return True
            # A resumed read knows no earlier run, and must decide as the first read did.
            known = layouts if self.indexing or is_piece else [r for r in records[:-1] if isinstance(r, dict)]
            return bool(known) and all(sample.keys() >= set(each) for each in known)

        def ended_run() -> Run:
            """Keeps no sample, so that a scan that waits holds none in memory."""
            nonlocal records, sample, key, run_end, seen, seen_before, seen_first, split
            sample, key = {}, None
            if split is None:
                split = self._split_keys(records)
            if split:
                records = [_unless_split(record, split) for record in records]
            if self._fields:
                records = list(map(self._narrowed, records))
            run, records = Run(records, ShardPosition(sample_end)), []
            run_end = self.run_end(sample_end, run_bytes)
            if seen.count * len(_open_shards) > _KEYS_REMEMBERED and not self.indexing:
                seen_before, seen_first, seen = seen, seen_first if seen_first.count else seen, SeenKeys()
            return run

        def in_bulk(
            names: list[str], contents: Sequence[bytes], ends: Sequence[int]
        ) -> Iterator[tuple[str, bytes | RegularSamples, int]]:
            found, rest = regular_samples(names, contents, ends, url), 0
            if found and SMALL * len(found.samples[0]) <= limit:
                rest = found.first
                yield from zip(names[:rest], contents, ends, strict=False)
                keys, least = found.keys, min(found.keys)
                repeats_open_key = key is not None and key >= least and key in keys
                if not (
                    repeats_open_key
                    or any(each.has_any(keys, least) for each in (seen, seen_before, seen_first))
                ):
                    rest = found.stop
                    yield "", found, found.ends[-1]
            yield from zip(names[rest:], contents[rest:], ends[rest:], strict=True)

        try:
            for name, data, end in members(
                reader, url, self.max_sample_bytes, whole, in_bulk, self._is_wanted
            ):
                if isinstance(data, RegularSamples):
                    end_sample()
                    at, fields = 0, tuple(data.samples[0])
                    layouts.add(fields)
                    while at < len(data.keys):
                        if sample_end >= run_end and records:
                            yield ended_run()
                        stop = min(bisect_left(data.ends, run_end, at) + 1, len(data.keys))
                        records += data.samples[at:stop]
                        # Not the last key, since more of its members may follow.
                        seen.add_new(data.keys[at : min(stop, len(data.keys) - 1)], fields)
                        at, sample_end = stop, data.ends[stop - 1]
                    key, start, sample = data.keys[-1], data.ends[-2], data.samples[-1]
                    held = sum(len(sample[each]) for each in fields[2:] if not wanted or each in wanted)
                    continue
                stem, _, field = name.partition(".")
                if "/" in field or not field or not stem or stem[-1] == "/" or stem[0] == "_":
                    stem, unusual = key_and_field(name)
                    if unusual is None:
                        continue
                    field = unusual
                if data is None:
                    if stem != key and sample_end >= run_end and records:
                        end_sample()
                        yield ended_run()
                    continue
                field, link = field.lower(), data if data.__class__ is Link else None
                if link is not None or not field:
                    if self.indexing and (link is not None or self._url not in self._guides):
                        self._guides[self._url] = {"links": {} if link is None else self._elsewhere.targets()}
                    if uncounted and not (field and stem == key):
                        uncounted.add(name, stem, field, link)
                        continue
                if stem != key:
                    end_sample()
                    if sample_end >= run_end and records:
                        yield ended_run()
                    key, start, sample = stem, sample_end, {"__key__": stem, "__url__": url}
                    records.append(sample)
                    held = 0
                    for each, its_name, its_link in uncounted.links_of(stem) if uncounted else ():
                        add(each, its_name, its_link, end)
                is_ordinary = field and data.__class__ is bytes and not wanted and field not in sample
                if is_ordinary and held + (size := len(data)) <= limit and size < end - sample_end:
                    sample[field], held, sample_end = data, held + size, end
                    continue
                add(field, name, data, end)
                sample_end = end
        except CorruptDataError as error:
            damage = CorruptDataError(str(error))  # without the traceback, which holds what was read
            if records and not last_is_whole(error):  # it may lack members, so it goes with the damage
                records.pop()
                key, sample_end = None, start
        data = None
        end_sample()
        if records:
            yield ended_run()
        if uncounted:
            uncounted.links_of("")
        may_be_halves = self.indexing and len(layouts) > 1 and _share_no_field(layouts)
        if may_be_halves and (split := self._elsewhere.split_keys(None)):
            yield Run([_apart(min(split), url)], ShardPosition(sample_end))
        if damage:
            raise damage

    def _split_keys(self, first: list[Any]) -> frozenset[str]:
        """Samples of one field may be halves, and only the rest of the shard can tell."""
        lone = [tuple(each)[2] for each in first if isinstance(each, dict) and len(each) == 3]
        if 2 * len(lone) <= sum(isinstance(each, dict) for each in first):
            return frozenset()
        return self._elsewhere.split_keys(lone[0] if len(set(lone)) == 1 else None)

    def _is_wanted(self, name: str) -> bool:
        return not self._fields or key_and_field(name)[1] in self._fields

    def _narrowed(self, record: Any) -> Any:
        """A sample keeps its position whatever it has, so that `fields=` changes no order."""
        if isinstance(record, Damaged) or not self._fields:
            return record
        if len(kept := {name: data for name, data in record.items() if name in self._fields}) > 2:
            return kept
        (key, url), has = self.origin(record), list(record)[2:]
        return Damaged(f"Sample {key!r} of {url} has none of those in fields=. It has {has}.")


class _Uncounted:
    """Links and members without an extension, under a manifest that has no guide and so left them out.

    Each counted sample keeps its position, and gets its links.
    """

    def __init__(self, url: str) -> None:
        self._url = url
        self._key = ""
        self._links: list[tuple[str, str, Link]] = []

    def add(self, name: str, key: str, field: str, link: Any) -> None:
        if field and key != self._key:
            self.links_of("")
            self._key = key
        if field:
            self._links.append((field, name, link))
        else:
            self._report()

    def links_of(self, key: str) -> list[tuple[str, str, Link]]:
        """Those that came just before the first counted member of a sample."""
        found, self._links = self._links, []
        if found and key != self._key:
            self._report()
        return found if key == self._key else []

    def _report(self) -> None:
        events.note_once(
            "warning",
            "The manifest is of an earlier release, which did not count links or members without an "
            "extension as samples. To read those too, delete it and run `shardscope index`.",
            url=self._url,
        )


def _share_no_field(layouts: Iterable[Fields]) -> bool:
    return not set.intersection(*(set(each[2:]) for each in layouts))


def _apart(key: str, url: str) -> Damaged:
    return Damaged(halves.explained(key, url), spoils_shard=True)


def _unless_split(record: Any, split: frozenset[str]) -> Any:
    is_split = isinstance(record, dict) and record["__key__"] in split
    return _apart(record["__key__"], record["__url__"]) if is_split else record


def _judge_repeat(records: list[Any], sample: dict[str, Any], earlier: Fields) -> None:
    """A key that comes again is another sample if it repeats a field, and else the rest of the first."""
    if _share_no_field((tuple(sample), earlier)):
        # The earlier part too, or the first that the user hears of it is a missing field in their transform.
        split = frozenset([sample["__key__"]])
        records[:] = [_unless_split(record, split) for record in records]
