"""A worker's share of an epoch with a manifest: its own positions, then padding, with gaps filled."""

import contextlib
from collections import Counter
from typing import Any

from shardscope.plan.epoch import Segment
from shardscope.plan.state import Progress
from shardscope.pytorch.indexed_feed import indexed_feed
from shardscope.pytorch.readers.base import ENDLESS, Reader
from shardscope.pytorch.recipe import Recipe
from shardscope_telemetry import catalogue
from shardscope_telemetry.emit import events


class _SegmentFeed:
    """The records of a segment's positions, from each source as the blend says."""

    def __init__(self, recipe: Recipe, segment: Segment, consumed: int, count_laps: bool = False) -> None:
        self._segment = segment
        self._position = min(segment.start + consumed, segment.end)
        self._feeds = [
            indexed_feed(
                each.source,
                stretch.windows(taken),
                each.source.client.read_ahead.share(each.window_bytes, len(recipe.ingredients)),
                count_laps,
            )
            for each, stretch, taken in zip(
                recipe.ingredients, segment.stretches, segment.consumed(consumed), strict=True
            )
        ]

    def take(self, count: int) -> tuple[list[int] | None, list[Any]]:
        positions = range(self._position, min(self._position + count, self._segment.end))
        self._position = positions.stop
        if len(self._feeds) == 1:
            return None, self._feeds[0].take(len(positions))
        sources = [self._segment.blend.source_at(position) for position in positions]
        records = {source: iter(self._feeds[source].take(n)) for source, n in Counter(sources).items()}
        return sources, [next(records[source]) for source in sources]

    def close(self) -> None:
        for feed in self._feeds:
            feed.close()


class IndexedReader(Reader):
    """Its cursor is the number of positions that it has passed."""

    def __init__(
        self, recipe: Recipe, progress: Progress, rank: int, worker: int, cursor: int | None
    ) -> None:
        super().__init__(recipe)
        self._plan, layout = recipe.plan(progress), progress.layout
        if cursor is None:
            cursor = int(
                self._plan.deal.taken(progress.batches, with_padding=True)[rank * layout.workers + worker]
            )
        self._consumed = cursor
        own, padding = self._plan.segments(rank, worker)
        self._own_size = own.end - own.start
        self._size = self._own_size + padding.end - padding.start
        self._own = self._open(own, cursor, count_laps=True)
        self._padding = self._open(padding, max(cursor - self._own_size, 0))
        self._spares = self._open(self._plan.extra(own.start, ENDLESS, shuffled=False), 0)
        self._keeps_steps = layout.uneven != "keep" or recipe.batches_per_epoch is not None
        self._reports_dropped = (rank, worker) == (0, 0)

    @property
    def cursor(self) -> int:
        return self._consumed

    def _open(self, segment: Segment, consumed: int, count_laps: bool = False) -> _SegmentFeed:
        return self._feeds.enter_context(
            contextlib.closing(_SegmentFeed(self._recipe, segment, consumed, count_laps))
        )

    def _take(self, count: int) -> list[Any] | None:
        count = min(count, self._size - self._consumed)
        if count <= 0:
            return None
        own = min(count, max(self._own_size - self._consumed, 0))
        samples = self._made(*self._own.take(own)) if own else []
        if own < count:
            samples += self._made(*self._padding.take(count - own))
            self._repeated(count - own, "uneven")
        gaps = self.gaps = count - len(samples)
        least = 0
        if self._keeps_steps and gaps:
            self._repeated(gaps, "replacement")
            # Repeating from the same batch costs no fetch; only a batch with nothing left needs others.
            if samples:
                samples += [samples[at % len(samples)] for at in range(gaps)]
                events.add(catalogue.SAMPLES, gaps, dataset=self._recipe.name)
            least = count
        elif not samples and self._plan.deal.layout.ranks > 1:
            # A batch that vanished would put this rank's count ahead of the others', which share a state.
            self._repeated(1, "replacement")
            least = 1
        while len(samples) < least:
            samples += self._made(*self._spares.take(least - len(samples)))
        self._consumed += count
        if self._consumed == self._size and self._reports_dropped:
            events.add(
                catalogue.SAMPLES_SKIPPED, self._plan.deal.dropped, dataset=self._recipe.name, reason="uneven"
            )
        return samples
