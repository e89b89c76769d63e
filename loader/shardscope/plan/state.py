"""How far one rank has got in an epoch."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from shardscope.plan.deal import Layout


class OpenBlock(NamedTuple):
    """A block that a partition of an earlier layout had begun, and that one of today's will finish."""

    generation: int  # the layout's place in the history
    partition: int  # counted over all ranks
    start: int
    delivered: int


@dataclass(frozen=True)
class PassState:
    """A rank has `layout.workers` partitions, numbered from 0, and takes a batch from each in turn."""

    epoch: int
    layout: Layout
    batches: int = 0  # that the trainer has received under this layout
    skipped: Mapping[str, int] = field(default_factory=dict)  # by rank, for receipts
    history: tuple[tuple[Layout, int], ...] = ()  # the epoch's earlier layouts, each with its batches
    # Whose state this is, and where each partition stands. Where the counts above say that for every
    # rank, there is no rank and there are no cursors.
    rank: int | None = None
    cursors: Mapping[str, Any] = field(default_factory=dict)
    next_worker: int = 0  # the partition whose turn it is
    # With stages: how many inputs each partition of each earlier layout opened, and the blocks left open.
    opened: tuple[tuple[int, ...], ...] = ()
    carried: tuple[OpenBlock, ...] = ()
    # The digest of each source that was removed from an endless mix, by name. Its cursor is kept too.
    retired: Mapping[str, str] = field(default_factory=dict)

    @property
    def started(self) -> bool:
        return bool(self.batches or self.history or self.cursors)

    @property
    def job_batches(self) -> int:
        """The batches of all ranks in this epoch, if every rank has taken as many as this one."""
        return sum(layout.ranks * batches for layout, batches in (*self.history, (self.layout, self.batches)))

    @property
    def turns(self) -> list[int]:
        """The partitions, starting with the one whose turn it is."""
        count = self.layout.workers
        return [(self.next_worker + step) % count for step in range(count)]

    def carried_by(self, rank: int, partition: int) -> tuple[OpenBlock, ...]:
        """The open blocks go round the ranks first, so that each has about the same to replay."""
        ranks = self.layout.ranks
        return self.carried[partition * ranks + rank :: ranks * self.layout.workers]

    def advance(self, partition: int, cursor: Any) -> "PassState":
        """After one more batch. It runs for every batch, so it avoids `dataclasses.replace`."""
        state = object.__new__(PassState)
        cursors = self.cursors if self.rank is None else {**self.cursors, str(partition): cursor}
        turn = (partition + 1) % self.layout.workers
        vars(state).update(vars(self), batches=self.batches + 1, cursors=cursors, next_worker=turn)
        return state

    def skipping(self, rank: int, samples: int) -> "PassState":
        total = self.skipped.get(str(rank), 0) + samples
        return dataclasses.replace(self, skipped={**self.skipped, str(rank): total})

    def move(self, layout: Layout, rank: int | None) -> "PassState":
        """The start of another layout in the same epoch. The caller supplies any cursors."""
        history = self.history + (((self.layout, self.batches),) if self.batches else ())
        skipped = self.skipped if layout.ranks == self.layout.ranks == 1 else {}
        return dataclasses.replace(
            self,
            layout=layout,
            batches=0,
            skipped=skipped,
            history=history,
            rank=rank,
            cursors={},
            next_worker=0,
        )
