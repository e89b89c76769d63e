"""The plan of one epoch over sources with manifests, through any number of changes of layout.

A plain dataset is a mix of one. Each change of layout makes a new sequence out of what the old workers
left, and deals that; so a state needs only the layouts and how many batches each took.
"""

import itertools
from collections.abc import Iterable
from typing import NamedTuple

from shardscope.plan.blend import Blend
from shardscope.plan.deal import Deal, Layout
from shardscope.plan.sequence import EndlessOrder, Ordering, Remainder, Sequence, Stretch


class Segment(NamedTuple):
    """Positions of a blend, and each source's stretch for them."""

    blend: Blend
    start: int
    end: int
    stretches: list[Stretch]

    @property
    def size(self) -> int:
        return self.end - self.start

    def consumed(self, count: int) -> list[int]:
        """Each source's part of the segment's first `count` positions."""
        reached = self.blend.before(min(self.start + count, self.end))
        return [position - stretch.start for position, stretch in zip(reached, self.stretches, strict=True)]


class EpochPlan:
    def __init__(
        self,
        orderings: list[Ordering],
        counts: list[int],  # the samples that an epoch takes from each source
        epoch: int,
        # Earlier layouts, each with the batches that a rank took, or the samples that each worker did.
        history: Iterable[tuple[Layout, int | tuple[int, ...]]],
        layout: Layout,
        quota: int | None = None,  # samples in an epoch over all ranks, if that is fixed
    ) -> None:
        self._orderings = orderings
        self._epoch = epoch
        self._generation = 0
        # A source in order, of which a mix takes only part, goes on where the last epoch stopped.
        self._sequences: list[Sequence] = [
            EndlessOrder(each, epoch, 0 if each.window_bytes or count >= each.samples else epoch * count)
            for each, count in zip(orderings, counts, strict=True)
        ]
        self._blend = Blend(counts, *orderings[0].seed, epoch)
        self._whole = (self._blend, self._sequences)
        self.earlier: list[list[Segment]] = []  # each earlier layout's segments, by slot
        for earlier, taken in history:
            deal = Deal(earlier, self._blend.total, quota)
            if isinstance(taken, int):
                if quota is not None:
                    quota = max(quota - int(deal.taken(taken, with_padding=True).sum()), 0)
                taken = tuple(deal.taken(taken).tolist())
            self._keep_remainder(deal, taken)
        self.deal = Deal(layout, self._blend.total, quota)

    def segments(self, rank: int, worker: int) -> tuple[Segment, Segment]:
        """A worker's own samples, and then its padding."""
        slot = rank * self.deal.layout.workers + worker
        start, end = self.deal.bounds[slot : slot + 2].tolist()
        pad_start, pad_end = self.deal.pad_bounds[slot : slot + 2].tolist()
        return self._segment(self._blend, self._sequences, start, end), self.extra(pad_start, pad_end)

    def dropped(self) -> Segment:
        return self._segment(self._blend, self._sequences, int(self.deal.bounds[-1]), self._blend.total)

    def extra(self, start: int, end: int, shuffled: bool = True) -> Segment:
        """Positions counted from the end of the epoch, where the data starts over."""
        blend, sequences = self._whole
        return self._segment(blend, sequences, blend.total + start, blend.total + end, shuffled)

    def _segment(
        self, blend: Blend, sequences: list[Sequence], start: int, end: int, shuffled: bool = True
    ) -> Segment:
        seed = (self._epoch, self._generation) if shuffled else None
        spans = zip(self._orderings, sequences, blend.before(start), blend.before(end), strict=True)
        return Segment(blend, start, end, [Stretch(*span, seed) for span in spans])

    def _keep_remainder(self, deal: Deal, taken: tuple[int, ...]) -> None:
        bounds = [*deal.bounds.tolist(), self._blend.total]  # the dropped tail is one more slot
        segments = [self._segment(self._blend, self._sequences, *pair) for pair in itertools.pairwise(bounds)]
        self.earlier.append(segments)
        if any(count > segment.size for segment, count in zip(segments, taken, strict=False)):
            raise ValueError("more was read than was dealt")
        consumed = [segment.consumed(count) for segment, count in zip(segments, (*taken, 0), strict=True)]
        remainders = [
            Remainder(
                [segment.stretches[source] for segment in segments], [each[source] for each in consumed]
            )
            for source in range(len(self._orderings))
        ]
        self._generation += 1
        self._sequences = list(remainders)
        self._blend = Blend([each.total for each in remainders], *self._orderings[0].seed, self._epoch)
