"""One worker's share of an epoch, as samples."""

import contextlib
import itertools
from collections import Counter
from collections.abc import Iterator
from typing import Any

from shardscope.errors import CorruptDataError
from shardscope.plan.blend import Blend
from shardscope.plan.epoch import Segment
from shardscope.plan.sizing import apportion
from shardscope.plan.state import Progress
from shardscope.pytorch.indexed_feed import indexed_feed
from shardscope.pytorch.recipe import Recipe
from shardscope.pytorch.samples import SampleMaker, Skipped
from shardscope.pytorch.scan_feed import ScanOrder, scan_feed
from shardscope.pytorch.windows import Feed
from shardscope_telemetry import catalogue, events, stages

_WEIGHT_SCALE = 1 << 30
_ENDLESS = 1 << 60


class Reader:
    """Does no I/O before the first `take`. Built again from its `cursor`, it goes on where it stood."""

    def __init__(self, recipe: Recipe) -> None:
        self.gaps = 0  # positions of the last `take` whose own sample was skipped
        self._recipe = recipe
        self._makers = [SampleMaker(each) for each in recipe.ingredients]
        self._given_by = [events.tally(catalogue.SAMPLES, dataset=maker.name) for maker in self._makers]
        self._feeds = contextlib.ExitStack()
        self.may_skip = any(each.skip for each in recipe.ingredients)

    @property
    def cursor(self) -> Any:
        raise NotImplementedError

    def take(self, count: int) -> list[Any] | None:
        """The next `count` samples, or fewer where skipped ones leave gaps; None after the end."""
        clock = stages.clock()
        interrupted = clock.switch("parse", self._recipe.name)
        try:
            samples = self._take(count)
            if samples is None:
                for maker in self._makers:
                    maker.fail_if_nearly_all_bad()
            return samples
        finally:
            clock.switch(interrupted)

    def close(self) -> None:
        self._feeds.close()
        for each in self._recipe.ingredients:
            each.source.client.close_idle()

    def _take(self, count: int) -> list[Any] | None:
        raise NotImplementedError

    def _opened(self, feed: Feed) -> Feed:
        self._feeds.callback(feed.close)
        return feed

    def _made(self, sources: list[int] | None, records: list[Any]) -> list[Any]:
        """The samples that are not skipped. `sources` says whose each record is, in a mix."""
        if sources is None:
            return self._counted(0, self._makers[0].make(records), drop=True)
        made = {}
        for source in sorted(set(sources)):
            own = [record for owner, record in zip(sources, records, strict=True) if owner == source]
            made[source] = iter(self._counted(source, self._makers[source].make(own), drop=False))
        return [sample for source in sources if (sample := next(made[source])).__class__ is not Skipped]

    def _counted(self, source: int, samples: list[Any], drop: bool) -> list[Any]:
        good = [each for each in samples if each.__class__ is not Skipped] if self.may_skip else samples
        self._given_by[source].add(len(good))
        return good if drop else samples

    def _repeated(self, count: int, reason: str, dataset: str | None = None) -> None:
        if count:
            events.add(catalogue.SAMPLES_REPEATED, count, dataset=dataset or self._recipe.name, reason=reason)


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
        self._spares = self._open(self._plan.extra(own.start, _ENDLESS, shuffled=False), 0)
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


class ScanReader(Reader):
    """Its cursor is the records read, the samples given, and each source's place."""

    def __init__(self, recipe: Recipe, progress: Progress, rank: int, worker: int, cursor: Any) -> None:
        super().__init__(recipe)
        layout, sources = progress.layout, range(len(recipe.ingredients))
        shards = [recipe.shards_of_rank(source, progress.epoch, rank, layout.ranks) for source in sources]
        workers = min(layout.workers, *map(len, shards))  # the others would have nothing to read
        self._limit = _ENDLESS if worker < workers else 0
        if recipe.batches_per_epoch and self._limit:
            files = recipe.ingredients[0].source.files
            sizes = [sum(files[shard].size or 1 for shard in shards[0][at::workers]) for at in range(workers)]
            if any(files[shard].size is None for shard in shards[0]):
                sizes = [len(shards[0][at::workers]) for at in range(workers)]
            self._limit = apportion(recipe.batches_per_epoch, sizes)[worker] * layout.batch_size
        position, given, places = cursor or (0, 0, [None] * len(sources))
        self._position, self._given = int(position), int(given)
        self._until_all = recipe.until == "all" and len(sources) > 1 and not recipe.batches_per_epoch
        self._sources = []
        for source, each in enumerate(recipe.ingredients):
            order = ScanOrder(
                shards[source][worker :: max(workers, 1)],
                (*recipe.seed_of(source), progress.epoch, rank, worker),
                recipe.window_bytes(source),
                cycle=bool(recipe.batches_per_epoch) or self._until_all,
            )
            self._sources.append(self._opened(scan_feed(each.source, order, places[source], len(sources))))
        weights = [max(round(weight / max(recipe.weights) * _WEIGHT_SCALE), 1) for weight in recipe.weights]
        self._blend = Blend(weights, recipe.seed, progress.epoch, rank, worker)

    @property
    def cursor(self) -> Any:
        return self._position, self._given, [(feed.label, feed.consumed) for feed in self._sources]

    def _take(self, count: int) -> list[Any] | None:
        count, samples = min(count, self._limit - self._given), list[Any]()
        while len(samples) < count:
            wanted = count - len(samples)
            sources, records = self._records(wanted)
            samples += self._made(sources, records)
            if len(records) < wanted:
                if self._recipe.batches_per_epoch:
                    raise CorruptDataError(
                        f"A worker's shards of {self._recipe.name!r} hold no samples. Remove them."
                    )
                break
            if (
                self._recipe.batches_per_epoch
                and not self._given + len(samples)
                and min(f.label.lap for f in self._sources) > 1
            ):
                raise CorruptDataError(
                    f"A worker's shards of {self._recipe.name!r} hold no good sample. Remove them."
                )
        self._given += len(samples)
        return samples or None

    def _records(self, count: int) -> tuple[list[int] | None, list[Any]]:
        if len(self._sources) == 1 and not self._recipe.batches_per_epoch:
            return None, self._sources[0].take(count)
        sources, records, repeats = [], [], Counter[int]()
        for source, record in itertools.islice(self._blended(), count):
            sources.append(source)
            records.append(record)
            repeats[source] += self._sources[source].label.lap > 0
        for source, repeated in repeats.items():
            self._repeated(repeated, "mix" if self._until_all else "uneven", self._makers[source].name)
        return sources, records

    def _blended(self) -> Iterator[tuple[int, Any]]:
        while True:
            source = self._blend.source_at(self._position)
            taken = self._sources[source].take(1)
            if not taken or (self._until_all and all(feed.label.lap for feed in self._sources)):
                return
            self._position += 1
            yield source, taken[0]


def open_reader(recipe: Recipe, progress: Progress, rank: int, worker: int) -> Reader:
    cursor = progress.cursors.get(str(worker))
    return (IndexedReader if recipe.indexed else ScanReader)(recipe, progress, rank, worker, cursor)
