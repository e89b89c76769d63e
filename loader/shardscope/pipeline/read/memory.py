"""A worker's one memory budget, which covers reading ahead and the records that wait for their turn.

What does not fit waits on disk, so no order ever depends on it.
"""

import array
import copyreg
import dataclasses
import functools
import itertools
import pickle
import sys
import tempfile
import threading
from collections.abc import Sequence
from typing import Any

from shardscope.pipeline.read.spill import Spilled, SpillFile
from shardscope.stream.operation import Cancellation
from shardscope.stream.settings import ReadAhead, budget_of_one
from shardscope.stream.tasks import Task
from shardscope_telemetry.emit import events

_SAMPLED = 3  # items of a long list that are measured, to estimate the rest
_LARGE = 64 << 10  # records that are worth measuring one by one
_HUGE = 4 << 20  # a larger value counts half as much again, for the hole that it leaves in the heap
_FLAT = (bytes, str, int, float)  # a union would be made anew for each call
_SPILLED = object()  # in a pile, in place of a record that is on disk


class Memory:
    def __init__(self, budget: int, window_bytes: int, feeds: int) -> None:
        """`window_bytes` is the sum of the shuffle windows of all `feeds`."""
        self.feeds = feeds
        self.room = min(budget * 2 // 3, window_bytes + budget // 12)  # left for records
        self._budget, self._window_bytes = budget, window_bytes
        self._in_transit = 0
        self._transit = threading.Condition()

    def read_ahead(self, settings: ReadAhead) -> int:
        """The bytes that a feed may fetch ahead."""
        return budget_of_one(settings, self._window_bytes, self.feeds)

    def is_crowded(self, share: int, fetch_bytes: int) -> bool:
        """Whether a reader's share cannot hold one fetch while it works on another."""
        return self.feeds > 1 and share < 2 * fetch_bytes

    def spilling(self, task: Task[Any]) -> Task[Any]:
        """The task, with the buffers that it fetches put on disk. Only so many such tasks run at once."""

        def run(within: Cancellation) -> Spilled | list[Spilled]:
            with self._transit:
                self._transit.wait_for(lambda: self._in_transit <= self._budget // 8)
                self._in_transit += task.size
            try:
                fetched = task.run(within)
                if isinstance(fetched, list):
                    return [self.spill([each], len(each)) for each in fetched]
                return self.spill([fetched], len(fetched))
            finally:
                with self._transit:
                    self._in_transit -= task.size
                    self._transit.notify(2)  # not all: thousands may wait

        return dataclasses.replace(task, run=run, repeatable=False)

    def spill(self, pieces: Sequence[bytes | memoryview], size: int) -> Spilled:
        return self._file.write(pieces, size)

    @functools.cached_property
    def _file(self) -> SpillFile:
        events.note_once(
            "info",
            "What does not fit in a worker's memory budget waits in a temporary file. "
            "ReadAhead(budget_bytes=) raises the budget.",
            folder=tempfile.gettempdir(),
        )
        return SpillFile()


class Pile:
    """Records that each wait to be taken once: in memory while there is room, and else on disk."""

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self._records: list[Any] = []
        self._sizes = array.array("q")  # what each record counts against the budget; 0 on disk
        self._spilled: list[Spilled] = []
        # Once any is on disk: where each record starts and ends there, or 0 and 0.
        self._starts, self._ends = array.array("q"), array.array("q")

    def __len__(self) -> int:
        return len(self._records)

    def extend(self, records: list[Any], spill: bool = False) -> None:
        """Takes the records out of the list, so that whoever made it keeps none of them alive."""
        if not records:
            return
        each = memory_of(records) // len(records)
        sizes = (
            array.array("q", map(memory_of, records))
            if each > _LARGE
            else array.array("q", [each]) * len(records)
        )
        size = sum(sizes)
        if (spill or size > self._memory.room) and self._spill(records):
            sizes = array.array("q", [0]) * len(records)
        else:
            self._memory.room -= size
            self._records += records
        self._sizes += sizes
        records.clear()

    def take(self, indices: Sequence[int]) -> list[Any]:
        records, sizes, freed = self._records, self._sizes, 0
        taken = [records[at] for at in indices]
        for at in indices:
            freed += sizes[at]
            records[at], sizes[at] = None, 0
        self._memory.room += freed
        if self._spilled:
            return [self._restored(at, kept) for at, kept in zip(indices, taken, strict=True)]
        return taken

    def close(self) -> None:
        self._memory.room += sum(self._sizes)
        self._records, self._sizes, self._spilled = [], array.array("q"), []

    def _spill(self, records: list[Any]) -> bool:
        # The function at the head of a numbered record may not pickle, and is shared, so it stays here.
        heads = [each[0] if each.__class__ is tuple and callable(each[0]) else _SPILLED for each in records]
        views, ends = PickledViews(), []
        pickler = pickle.Pickler(views, pickle.HIGHEST_PROTOCOL)
        if torch := sys.modules.get("torch"):
            pickler.dispatch_table = copyreg.dispatch_table | {torch.Tensor: _reduced_view}
        try:
            for head, record in zip(heads, records, strict=True):
                pickler.dump(record if head is _SPILLED else record[1:])
                pickler.clear_memo()
                ends.append(views.size)
        except Exception:  # a user's value, which can then only stay in memory
            return False
        self._spilled.append(spilled := self._memory.spill(views, views.size))
        for column, offsets in ((self._starts, [0, *ends[:-1]]), (self._ends, ends)):
            column.extend(itertools.repeat(0, len(self._records) - len(column)))
            column.extend(spilled.offset + offset for offset in offsets)
        self._records += heads
        return True

    def _restored(self, at: int, kept: Any) -> Any:
        if at >= len(self._ends) or not self._ends[at]:
            return kept
        record = pickle.loads(self._spilled[0].file.read(self._starts[at], self._ends[at]))
        return record if kept is _SPILLED else (kept, *record)


def _reduced_view(tensor: Any) -> Any:
    """torch pickles a slice with all that it was cut from."""
    is_plain = str(tensor.layout) == "torch.strided" and not (tensor.requires_grad or vars(tensor))
    is_slice = is_plain and tensor.untyped_storage().nbytes() > tensor.nbytes
    return (tensor.clone() if is_slice else tensor).__reduce_ex__(pickle.HIGHEST_PROTOCOL)


class PickledViews(list[Any]):
    """A file for the pickler, which hands it large values as they are, without a copy."""

    size = 0

    def write(self, piece: Any) -> None:
        self.append(view := pickle.PickleBuffer(piece).raw())
        self.size += len(view)


def memory_of(value: Any) -> int:
    """About the memory that a value takes, from a look at a few items of each long list."""
    size = sys.getsizeof(value)
    if isinstance(value, _FLAT):
        return size if size < _HUGE else size * 3 // 2
    if isinstance(value, dict):
        return size + sum(map(memory_of, value.values()))
    if isinstance(value, list | tuple):
        if len(value) <= 2 * _SAMPLED:
            return size + sum(map(memory_of, value))
        # A run of records ends with the one that filled it, which may be far the largest.
        some = value[: -1 : len(value) // _SAMPLED]
        return size + sum(map(memory_of, some)) * (len(value) - 1) // len(some) + memory_of(value[-1])
    if hasattr(value, "getbands"):  # a Pillow image
        return 4 * int(value.width * value.height)
    return 0 if callable(value) else max(size, int(getattr(value, "nbytes", 0)))
