"""Notices a cache that loses what it was given."""

from collections import Counter
from collections.abc import Iterator

from shardscope_telemetry.catalogue import CACHE_LOOKUP
from shardscope_telemetry.findings import Finding, circumstance
from shardscope_telemetry.wire.messages import Report

_WATCHED = 256  # entries
_LEAST_LOST = 3
_APART_NANOSECONDS = 1e9  # two workers may miss one entry at about the same time
_LOST = (
    "Data that has been through the cache is no longer found in it, though it has room.",
    "a cache_dir= that lasts: look for a cleaner or another job that empties it, and for a folder or objects "
    "that are new in each pass",
)


class Forgetting:
    def __init__(self) -> None:
        self._read_at: dict[tuple[object, ...], int] = {}
        self._lost = Counter[str]()
        self._takes_all = True  # until the cache says that it is full, or cannot be written

    def take(self, report: Report) -> Iterator[Finding]:
        self._takes_all &= all(Finding(*each).topic != "cache" for each in report["findings"])
        for span in (
            each for each in report["spans"] if each["name"] == CACHE_LOOKUP.name and self._takes_all
        ):
            get = span["attributes"].get
            dataset, entry = str(get("dataset")), (get("dataset"), get("url"), get("offset"))
            if (before := self._read_at.get(entry)) is None and len(self._read_at) < _WATCHED:
                self._read_at[entry] = span["end"]
            elif before and get("outcome") == "miss" and span["start"] - before > _APART_NANOSECONDS:
                self._lost[dataset] += 1
                if self._lost[dataset] >= _LEAST_LOST:
                    yield circumstance(dataset, "storage", *_LOST, explains=True)
