"""Notices a cache that loses what it was given."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from shardscope_telemetry.catalogue import CACHE_LOOKUP, STREAM
from shardscope_telemetry.findings import Finding, circumstance
from shardscope_telemetry.wire.messages import Report, SpanRecord

_WATCHED = 64  # entries of each dataset
_LEAST_LOST = 3
_APART_NANOSECONDS = 1e9  # two workers may miss one entry at about the same time
_LOST = (
    "Data that has been through the cache is no longer found in it, though it has room.",
    "a cache_dir= that lasts: look for a cleaner or another job that empties it, and for a folder or objects "
    "that are new in each pass",
)


@dataclass
class _Entries:
    # By URL and offset: when it was found or fetched, or None while it has only been missed.
    held_at: dict[tuple[object, object], int | None] = field(default_factory=dict)
    sizes: dict[tuple[object, object], object] = field(default_factory=dict)
    lost: int = 0
    takes_all: bool = True  # until the cache says that it is full, or cannot be written

    def take(self, span: SpanRecord) -> bool:
        """Whether this is the loss of one."""
        get = span["attributes"].get
        entry, outcome = (get("url"), get("offset")), get("outcome")
        if span["name"] == CACHE_LOOKUP.name and len(self.held_at) < _WATCHED:
            self.held_at.setdefault(entry, None)
            self.sizes.setdefault(entry, get("bytes"))
        if span["name"] == CACHE_LOOKUP.name and self.sizes.get(entry) != get("bytes"):
            return False  # another entry, which only starts at the same place
        if (held_at := self.held_at.get(entry, 0)) is None and outcome in ("hit", "ok"):
            self.held_at[entry] = span["end"]
        is_lost = outcome == "miss" and bool(held_at and span["start"] - held_at > _APART_NANOSECONDS)
        self.lost += is_lost
        return is_lost


class Forgetting:
    def __init__(self) -> None:
        self._entries = defaultdict[object, _Entries](_Entries)  # by dataset

    def take(self, report: Report) -> Iterator[Finding]:
        for found in (Finding(*each) for each in report["findings"]):
            if found.topic == "cache":
                self._entries[found.dataset].takes_all = False
        for span in report["spans"]:
            name, dataset = span["name"], span["attributes"].get("dataset")
            if name == CACHE_LOOKUP.name or (name == STREAM.name and dataset in self._entries):
                own = self._entries[dataset]
                if own.take(span) and own.lost >= _LEAST_LOST and own.takes_all:
                    yield circumstance(str(dataset), "misses", *_LOST, explains=True)
