"""Deals an epoch's positions to ranks and workers.

A rank's batches go to its workers in turn, which is how torch collects them. So a rank has at most one
short batch, and the number of batches it has taken says exactly how far each worker got.
"""

from dataclasses import dataclass

import numpy as np

from shardscope.plan.stable import Indices


@dataclass(frozen=True)
class Layout:
    ranks: int
    workers: int  # a rank's partitions: by default one for each worker, and 1 without workers
    batch_size: int
    uneven: str
    drop_last: bool = False


def _evenly(total: int, ranks: int) -> Indices:
    return total // ranks + (np.arange(ranks) < total % ranks)


class Deal:
    """Slot `rank * workers + worker` reads positions `bounds[slot]` up to `bounds[slot + 1]`, then pads."""

    def __init__(self, layout: Layout, total: int, quota: int | None) -> None:
        ranks, self.layout = layout.ranks, layout
        if quota is not None or layout.uneven == "pad":
            self.per_rank = np.full(ranks, -(-(total if quota is None else quota) // ranks))
        else:
            self.per_rank = _evenly(total if layout.uneven == "keep" else total - total % ranks, ranks)
        if layout.drop_last:
            self.per_rank -= self.per_rank % layout.batch_size
        self.dropped = max(total - int(self.per_rank.sum()), 0)
        self._real = self.per_rank if self.dropped else _evenly(total, ranks)
        real = self._shares(self._real)
        self.bounds = np.concatenate([[0], np.cumsum(real)])
        self.pad_bounds = np.concatenate([[0], np.cumsum(self._shares(self.per_rank) - real)])

    def batches(self, rank: int) -> int:
        return -(-int(self.per_rank[rank]) // self.layout.batch_size)

    def taken(self, batches: int, with_padding: bool = False) -> Indices:
        """How many samples each slot has given once every rank has taken `batches`."""
        limit = self.per_rank if with_padding else self._real
        return self._shares(np.minimum(limit, batches * self.layout.batch_size))

    def _shares(self, samples: Indices) -> Indices:
        """How many of each rank's first `samples` fall to each of its workers, as one flat array."""
        workers, size = self.layout.workers, self.layout.batch_size
        batches, rest = np.divmod(samples[:, None], size)
        worker = np.arange(workers)
        whole = (batches - worker + workers - 1) // workers
        counts: Indices = whole * size + rest * (worker == batches % workers)
        return counts.ravel()
