"""Loose files, as in a folder of images. They give the samples that `shardscope pack` would store.

A sample's first file is its shard and its one microshard, and any others are companions of that.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from shardscope.formats.base import too_large
from shardscope.formats.grouping import Grouping, grouped, key_and_field
from shardscope.formats.headers import HeaderReader, size_of
from shardscope.formats.keyed import KeyedFormat
from shardscope.plan.manifest import Entry, Microshard, Shard
from shardscope.storage import urls
from shardscope.storage.base import ObjectInfo
from shardscope_telemetry.emit import events
from shardscope_telemetry.redact import public_url


class Files(KeyedFormat):
    name = "files"
    options = ("decode", "allow_pickle")
    is_loose = True

    def own_entries(
        self, headers: HeaderReader, files: Sequence[ObjectInfo], index: bytes | None
    ) -> Iterator[Entry]:
        by_name = {urls.relative(headers.folder, file.url): file for file in files}
        found = grouped(public_url(headers.folder), by_name)
        _warn_of_surprises(found, public_url(headers.folder))
        # All samples of a class share one `meta`, rather than having a dict each.
        shared: dict[int | None, dict[str, Any]] = {None: {}}
        shared |= {label: {"cls": label} for label in range(len(found.classes))}
        for key in sorted(found.samples):
            (field, name), *others = found.samples[key].items()
            meta, size = shared[found.labels.get(key)], size_of(by_name[name])
            more = [[field, other.rpartition("/")[2], size_of(by_name[other])] for field, other in others]
            if more or key_and_field(name) != (key, field):
                meta = meta | {"key": key, "field": field, "others": more}
            headers.companions += [by_name[other] for _, other in others]
            total = size + sum(size_of(by_name[other]) for _, other in others)
            fits = total <= self.max_sample_bytes  # a sample that is too large is not fetched
            yield Shard(name, size, None, meta), [Microshard(0, size if fits else 0, 1, plain=total)]

    def companions(self, shard: Shard, microshard: Microshard) -> list[tuple[str, int, int]]:
        others = shard.meta.get("others", ()) if microshard.plain <= self.max_sample_bytes else ()
        return [(name, 0, size) for _, name, size in others]

    def key_of(self, shard: Shard) -> str:
        return str(shard.meta.get("key") or key_and_field(shard.name)[0])

    def records(
        self, data: Sequence[memoryview], url: str, shard: Shard, microshard: Microshard
    ) -> Iterator[list[Any]]:
        meta = shard.meta
        key, field = (meta["key"], meta["field"]) if "key" in meta else key_and_field(shard.name)
        if microshard.plain > self.max_sample_bytes:
            return iter([[too_large(key, url, self.max_sample_bytes)]])
        fields = [field, *(field for field, _, _ in meta.get("others", ()))]
        sample = {"__key__": key, "__url__": url, **dict(zip(fields, map(bytes, data), strict=True))}
        return iter([[sample | {"cls": b"%d" % meta["cls"]} if "cls" in meta else sample]])


def _warn_of_surprises(found: Grouping, url: str) -> None:
    if len(found.splits) > 1:
        message = "Several splits are read as one dataset. Choose one by its folder."
        events.note("warning", message, url=url, splits=", ".join(found.splits))
    for reason, count in Counter(found.left_out.values()).items():
        first = next(name for name, why in found.left_out.items() if why == reason)
        events.note("warning", f"Passed over files {reason}.", url=url, files=count, first=first)
