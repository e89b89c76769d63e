"""WebDataset tars: adjacent members that share a key make one sample."""

import re
import weakref
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from typing import Any

from shardscope.errors import CorruptDataError
from shardscope.formats import compression, foreign
from shardscope.formats.base import Damaged, FormatOptions, Position, Run, ScannedFormat, names_in
from shardscope.formats.keyed import KeyedFormat
from shardscope.formats.reader import ByteReader
from shardscope.formats.tar_keys import Fields, SeenKeys
from shardscope.formats.tar_members import CutInsideError, members
from shardscope.formats.tar_stretch import Stretch, regular_stretch
from shardscope_telemetry.emit import events

_META = re.compile(r"__[^/]*__(/|$)")
# For noticing a sample whose members lie apart. The shards that are open in a process share this many.
_KEYS_REMEMBERED = 100_000
_REPACK = "Unpack the shard, and pack it again with `tar --sort=name` or `shardscope pack`"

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

    def runs(self, reader: ByteReader, url: str, mark: int, run_bytes: int, whole: bool) -> Iterator[Run]:
        records: list[Any] = []
        sample: dict[str, Any] = {}
        key: str | None = None
        seen, seen_before = SeenKeys(), SeenKeys()  # of the samples that have ended
        fields: Fields = ()
        layouts: set[Fields] = set()  # of those samples
        warned, damage = False, None
        start = sample_end = reader.offset
        run_end = start + run_bytes
        _open_shards.add(reader)

        def spoil(reason: str) -> None:
            if records[-1] is sample:
                records[-1] = Damaged(f"Sample {key!r} of {url} at offset {start} cannot be read: {reason}.")

        def end_sample() -> None:
            nonlocal fields
            if key is None:
                return
            if (own := tuple(sample)) != fields:  # otherwise one tuple serves them all
                layouts.add(fields := own)
            if earlier := seen.fields_of(key) or seen_before.fields_of(key):
                _judge_repeat(records, sample, earlier, url, start)
            seen.add(key, fields)

        def last_is_whole(error: CorruptDataError) -> bool:
            if isinstance(error, CutInsideError) and (following := _split_unusual(error.member))[1]:
                return following[0] != key
            if not whole:  # the manifest's count settles it
                return True
            # A resumed read knows no earlier run, and must decide as the first read did.
            known = layouts if self.indexing else [each for each in records[:-1] if isinstance(each, dict)]
            return bool(known) and all(sample.keys() >= set(each) for each in known)

        def ended_run() -> Run:
            """Keeps no sample, so that a scan that waits holds none in memory."""
            nonlocal records, sample, key, run_end, seen, seen_before
            sample, key = {}, None
            if self._fields:
                records = list(map(self._narrowed, records))
            run, records, run_end = Run(records, Position(sample_end)), [], sample_end + run_bytes
            if seen.count * len(_open_shards) > _KEYS_REMEMBERED and not self.indexing:
                seen_before, seen = seen, SeenKeys()
            return run

        def in_bulk(
            names: list[str], contents: Sequence[bytes], ends: list[int]
        ) -> Iterator[tuple[str, bytes | Stretch, int]]:
            found, rest = regular_stretch(names, contents, ends, url), 0
            if found:
                rest = found.first
                yield from zip(names[:rest], contents, ends, strict=False)
                keys, least = found.keys, min(found.keys)
                repeats_open_key = key is not None and key >= least and key in keys
                if not (repeats_open_key or seen.has_any(keys, least) or seen_before.has_any(keys, least)):
                    rest = found.stop
                    yield "", found, found.ends[-1]
            yield from zip(names[rest:], contents[rest:], ends[rest:], strict=True)

        try:
            for name, data, end in members(
                reader, url, self.max_sample_bytes, whole, in_bulk, self._is_wanted
            ):
                if isinstance(data, Stretch):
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
                    continue
                stem, _, field = name.partition(".")
                if "/" in field or not stem or stem[-1] == "/" or stem[0] == "_":
                    stem, field = _split_unusual(name)
                if data is None:
                    if field and stem != key and sample_end >= run_end and records:
                        end_sample()
                        yield ended_run()
                    continue
                if not field:
                    warned = warned or _warn_if_without_extension(name, url)
                    continue
                if stem != key:
                    end_sample()
                    if sample_end >= run_end and records:
                        yield ended_run()
                    key, start, sample = stem, sample_end, {"__key__": stem, "__url__": url}
                    records.append(sample)
                field = field.lower()
                if field in sample:
                    spoil(f"it has the field {field!r} twice")
                elif data.__class__ is not bytes:
                    spoil(str(data))
                sample[field] = data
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
        if damage:
            raise damage

    def _is_wanted(self, name: str) -> bool:
        return not self._fields or _split_unusual(name)[1].lower() in self._fields

    def _narrowed(self, record: Any) -> Any:
        """A sample keeps its position whatever it has, so that `fields=` changes no order."""
        if isinstance(record, Damaged) or not self._fields:
            return record
        if len(kept := {name: data for name, data in record.items() if name in self._fields}) > 2:
            return kept
        (key, url), has = self.origin(record), list(record)[2:]
        return Damaged(f"Sample {key!r} of {url} has none of those in fields=. It has {has}.")


def _split_unusual(name: str) -> tuple[str, str]:
    """Key and field; no field for what is not part of a sample, such as `._*` and `__meta__`."""
    while name.startswith("./"):
        name = name[2:]
    folder, slash, base = name.rpartition("/")
    stem, _, field = base.partition(".")
    return folder + slash + stem, "" if not stem or _META.match(name) else field


def _warn_if_without_extension(name: str, url: str) -> bool:
    base = name.rpartition("/")[2]
    is_note = base.isalpha() and base.isupper()  # README, LICENSE
    if base.startswith(".") or is_note or _META.match(name.removeprefix("./")):
        return False
    events.note(
        "warning",
        "Passed over the members of a tar that have no extension. The extension names a sample's field: "
        "rename the files, as in 0001.jpg, and pack them again.",
        url=url,
        first=name,
    )
    return True


def _judge_repeat(records: list[Any], sample: dict[str, Any], earlier: Fields, url: str, offset: int) -> None:
    """A key that comes again is another sample if it repeats a field, and else the rest of the first."""
    key, own = sample["__key__"], list(sample)[2:]
    if sample.keys() == set(earlier):
        return
    if not set(own).isdisjoint(earlier):
        message = (
            "Two samples have one key and different fields. If they are meant to be one, pack them again."
        )
        events.note("warning", message, url=url, key=key)
        return
    damage = Damaged(
        f"Sample {key!r} of {url} at offset {offset} cannot be read: {f'{key}.{own[0]}'!r} lies apart from "
        f"its other members, which would pass for a whole sample. {_REPACK}.",
        spoils_shard=True,
    )
    # The earlier part too, or the first that the user hears of it is a missing field in their transform.
    for position, record in enumerate(records):
        if isinstance(record, dict) and record["__key__"] == key:
            records[position] = damage
