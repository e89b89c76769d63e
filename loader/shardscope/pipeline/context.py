"""What the parts of a running pipeline have in common in one process."""

import multiprocessing
import pickle
import weakref
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from shardscope.pipeline.memory import Memory
from shardscope_telemetry.catalogue import Metric
from shardscope_telemetry.emit import events, stages
from shardscope_telemetry.ledger import Tally
from shardscope_telemetry.wire.status import ALL_ITEMS, NO_ITEM

# The sample's name and the URL of its shard; where those leave doubt, also its source's name and its place.
SampleId = tuple[Any, ...]
Item = tuple[Any, SampleId]  # a sample, or what stages have made of it

_PAGE_BYTES = 1 << 16
_HEAD = 8


def joined(ids: list[SampleId]) -> SampleId:
    """Of what was made of several samples: it has the name of the first, and ends with them all."""
    return ids[0][0], ids[0][1], ids


def is_joined(id: SampleId) -> bool:
    return isinstance(id[-1], list)


class InHand:
    """Which samples the user's code is working on. Other threads of this process can read it."""

    items: Sequence[Item] = ()

    def __init__(self) -> None:
        self.index: Any = [NO_ITEM]  # its first entry is a place among the ids, or one of the constants

    def hold(self, items: Sequence[Item]) -> None:
        self.items, stages.clock().status.in_hand = items, self

    def read(self) -> tuple[SampleId | None, bool]:
        index, items = self.index[0], self.items
        return (items[max(index, 0)][1] if index != NO_ITEM and items else None), index == ALL_ITEMS


class SharedInHand(InHand):
    """In memory that the trainer can still read when the worker has been killed."""

    def __init__(self, page: Any = None) -> None:
        self._page = multiprocessing.RawArray("B", _PAGE_BYTES) if page is None else page
        self._bytes = memoryview(self._page).cast("B")
        self.index = self._bytes[:_HEAD].cast("q")
        self.index[0] = NO_ITEM
        self._ids: list[SampleId] | None = None
        self._pickled = b""

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedInHand, (self._page,)

    def hold(self, items: Sequence[Item]) -> None:
        self.items = items
        if (ids := [id for _, id in items]) == self._ids:
            return
        self._ids, self._pickled = ids, pickle.dumps(ids)
        data, count = self._pickled, len(ids)
        while len(data) > _PAGE_BYTES - _HEAD:
            data, count = pickle.dumps([id[:2] for id in ids[:count]]), count // 2
        self._bytes[_HEAD : _HEAD + len(data)] = data

    def pickled(self, ids: list[SampleId]) -> bytes:
        """A batch's ids have mostly been pickled for `hold` already."""
        return self._pickled if ids == self._ids else pickle.dumps(ids)

    def read(self) -> tuple[SampleId | None, bool]:
        """The sample, and whether it is only the first of several that went into one call."""
        index = self.index[0]
        ids = [] if index == NO_ITEM else pickle.loads(self._bytes[_HEAD:])
        return (ids[max(index, 0)] if max(index, 0) < len(ids) else None), index == ALL_ITEMS


@dataclass
class Context:
    memory: Memory
    seeding: bool  # whether the global generators are seeded before the user's code runs
    several_inputs: bool = False
    in_hand: InHand = field(default_factory=InHand)
    # What has killed a worker too often, as `InHand.read` gave it, and how that worker died.
    fatal: dict[tuple[SampleId, bool], str] = field(default_factory=dict)
    # Shared by the partitions of one process, for as long as any of them reads by it.
    plans: "weakref.WeakValueDictionary[Hashable, Any]" = field(default_factory=weakref.WeakValueDictionary)
    _tallies: dict[Hashable, Tally] = field(default_factory=dict)

    def tally(self, metric: Metric, **labels: str) -> Tally:
        key = (metric, *labels.values())
        if key not in self._tallies:
            self._tallies[key] = events.tally(metric, **labels)
        return self._tallies[key]
