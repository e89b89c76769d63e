"""One partition's records, with a manifest and without."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any, Protocol

import numpy as np

from shardscope.errors import CorruptDataError
from shardscope.pipeline.context import Context
from shardscope.pipeline.definition import Pipeline, Share
from shardscope.pipeline.indexed_feed import indexed_feed
from shardscope.pipeline.mixing import Mix
from shardscope.pipeline.scan_feed import ScanOrder, scan_feed
from shardscope.plan import stable
from shardscope.plan.blend import Blend, whole_weights
from shardscope.plan.epoch import EpochPlan, Segment
from shardscope.plan.sequence import Window
from shardscope.plan.state_format import in_range
from shardscope_telemetry.emit import events


class Reader(Protocol):
    """Does no I/O before the first `take`. Built again from its `cursor`, it goes on where it stood."""

    @property
    def cursor(self) -> Any: ...

    @property
    def seed_position(self) -> int:
        """The cursor as one number, from which random draws are seeded."""

    @property
    def share_read(self) -> float: ...

    def take(self, count: int) -> tuple[list[int] | None, list[Any]]:
        """Which input each record is of, in a mix, and the records. Fewer than `count` only at the end."""

    def locations(self, input: int, count: int) -> Iterable[tuple[int, int] | None]:
        """The microshard of each of an input's next records, and its index there, if those are known."""

    def close(self) -> None: ...


def plan_of(pipeline: Pipeline, share: Share, context: Context) -> EpochPlan:
    key = (pipeline, share._replace(rank=0, worker=0))
    if (plan := context.plans.get(key)) is None:
        plan = context.plans[key] = pipeline.plan(share)
    return plan


class IndexedReader:
    """The records of a segment of the plan. Its cursor is the number of them that it has passed."""

    def __init__(
        self, pipeline: Pipeline, segment: Segment, cursor: int, context: Context, count_laps: bool = False
    ) -> None:
        self.cursor = in_range(cursor, most=segment.size)
        self._size = segment.size
        self._feeds = [
            indexed_feed(each.source, stretch.windows(taken), context.memory, count_laps)
            for each, stretch, taken in zip(
                pipeline.inputs, segment.stretches, segment.consumed(cursor), strict=True
            )
        ]
        each = zip(segment.stretches, segment.consumed(cursor), strict=True)
        self._locations = [
            itertools.chain.from_iterable(map(_locations_in, s.windows(taken))) for s, taken in each
        ]
        self._mix = Mix(self._feeds, segment.blend.source_at, segment.start + self.cursor)

    @property
    def seed_position(self) -> int:
        return self.cursor

    @property
    def share_read(self) -> float:
        return self.cursor / max(self._size, 1)

    def take(self, count: int) -> tuple[list[int] | None, list[Any]]:
        count = min(count, self._size - self.cursor)
        self.cursor += count
        return (None, self._feeds[0].take(count)) if len(self._feeds) == 1 else self._mix.take(count)

    def locations(self, input: int, count: int) -> Iterable[tuple[int, int] | None]:
        return itertools.islice(self._locations[input], count)

    def close(self) -> None:
        for feed in self._feeds:
            feed.close()


def _locations_in(window: Window) -> Iterator[tuple[int, int]]:
    """Worked out from the plan, so that records need not carry them through the shuffle."""
    pieces = window.pieces
    if window.seed is None:  # often a single sample, for which NumPy is slow and lets go of the GIL
        located = (zip(itertools.repeat(piece.microshard), map(int, piece.indices)) for piece in pieces)
        return itertools.islice(itertools.chain.from_iterable(located), window.skip, None)
    numbers = np.repeat([piece.microshard for piece in pieces], [len(piece.indices) for piece in pieces])
    indices = np.concatenate([np.fromiter(piece.indices, np.int32, len(piece.indices)) for piece in pieces])
    order = stable.permutation(window.size, *window.seed)[window.skip :]
    return zip(numbers[order].data, indices[order].data, strict=True)


def blend_of(pipeline: Pipeline, share: Share) -> Blend:
    """Of a finite mix whose sizes are not known, which each partition makes for itself."""
    return Blend(whole_weights(pipeline.weights), pipeline.seed, share.epoch, share.rank, share.worker)


def scan_orders(pipeline: Pipeline, share: Share, cycle: bool) -> list[ScanOrder]:
    """A worker's shards of each input. As many workers read as the smallest input has shards for the rank."""
    shards = [pipeline.shards_of_rank(input, share) for input in range(len(pipeline.inputs))]
    workers = min(share.layout.workers, *map(len, shards))
    return [
        ScanOrder(
            of_rank[share.worker :: workers] if share.worker < workers else [],
            (*pipeline.seed_of(input), share.epoch, share.rank, share.worker),
            pipeline.window_bytes(input, share.sharers),
            cycle or (pipeline.until == "all" and len(shards) > 1),
        )
        for input, of_rank in enumerate(shards)
    ]


class ScanReader:
    """The records of whole shards. Its cursor is its position in the blend, and each input's place."""

    def __init__(
        self, pipeline: Pipeline, share: Share, cursor: Any, context: Context, endless: bool = False
    ) -> None:
        self._pipeline, self._orders = pipeline, scan_orders(pipeline, share, endless)
        sources = [each.source for each in pipeline.inputs]
        position, places = cursor or (0, [None] * len(sources))
        self._fresh = cursor is None
        for source, order, place in zip(sources, self._orders, places, strict=True) if cursor else ():
            order.check(source, place)
        self._feeds = [
            scan_feed(source, order, context.memory, place)
            for source, order, place in zip(sources, self._orders, places, strict=True)
        ]
        self._blend = blend_of(pipeline, share)
        until = "all" if self._orders[0].cycle and not endless else "first"
        self._mix = Mix(
            self._feeds, self._blend.source_at, in_range(position), until, [each.name for each in sources]
        )

    @property
    def cursor(self) -> Any:
        return self._mix.position, [(feed.window_start, feed.consumed) for feed in self._feeds]

    @property
    def seed_position(self) -> int:
        return stable.number(self.cursor)

    @property
    def laps(self) -> int:
        return min(abs(feed.lap) for feed in self._feeds)

    @property
    def share_read(self) -> float:
        each = zip(self._pipeline.inputs, self._orders, self._feeds, strict=True)
        shares = [order.share_read(input.source, feed.window_start) for input, order, feed in each]
        return min(shares) if self._pipeline.until == "all" else max(shares)

    def take(self, count: int) -> tuple[list[int] | None, list[Any]]:
        single = len(self._feeds) == 1 and not self._orders[0].cycle
        sources, records = (None, self._feeds[0].take(count)) if single else self._mix.take(count)
        if len(records) < count and self._orders[0].shards:
            self._say_if_empty(nothing_came=self._fresh and not records)
        self._fresh = False
        return sources, records

    def locations(self, input: int, count: int) -> Iterable[tuple[int, int] | None]:
        return itertools.repeat(None, count)

    def close(self) -> None:
        for feed in self._feeds:
            feed.close()

    def _say_if_empty(self, nothing_came: bool) -> None:
        ran_out = self._blend.source_at(self._mix.position)
        source, order = self._pipeline.inputs[ran_out].source, self._orders[ran_out]
        if order.cycle and not self._feeds[ran_out].lap:
            raise CorruptDataError(f"The shards of {source.name!r} hold no samples. Check its source.")
        if nothing_came:
            url = source.files[order.shards[0]].url
            events.note_once("warning", "A worker's shards hold no samples.", dataset=source.name, url=url)
