"""A worker's share of an epoch without a manifest: whole shards."""

import itertools
from collections import Counter
from collections.abc import Iterator
from typing import Any

from shardscope.errors import CorruptDataError
from shardscope.plan.blend import Blend
from shardscope.plan.sizing import apportion
from shardscope.plan.state import Progress
from shardscope.pytorch.readers.base import ENDLESS, Reader
from shardscope.pytorch.recipe import Recipe
from shardscope.pytorch.scan_feed import ScanOrder, scan_feed

_WEIGHT_SCALE = 1 << 30


class ScanReader(Reader):
    """Its cursor is the records read, the samples given, and each source's place."""

    def __init__(self, recipe: Recipe, progress: Progress, rank: int, worker: int, cursor: Any) -> None:
        super().__init__(recipe)
        layout, sources = progress.layout, range(len(recipe.ingredients))
        shards = [recipe.shards_of_rank(source, progress.epoch, rank, layout.ranks) for source in sources]
        workers = min(layout.workers, *map(len, shards))  # the others would have nothing to read
        self._limit = ENDLESS if worker < workers else 0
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
