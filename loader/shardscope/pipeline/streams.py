"""Opens one partition of any pipeline as a stream of its outputs. A mix draws on its parts' streams."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from shardscope.errors import ConfigurationError
from shardscope.pipeline import seeding
from shardscope.pipeline.block_sizes import cut_of, run_size
from shardscope.pipeline.blocks import Blocks, Inputs, Stream
from shardscope.pipeline.calls import Skipped
from shardscope.pipeline.context import Context
from shardscope.pipeline.cursors import (
    EndlessMixCursor,
    LapCursor,
    block_cursor,
    endless_mix_cursor,
    lap_cursor,
)
from shardscope.pipeline.definition import Pipeline, Share
from shardscope.pipeline.items import Item
from shardscope.pipeline.mixing import Mix
from shardscope.pipeline.readers import IndexedReader, Reader, ScanReader, blend_of, plan_of
from shardscope.pipeline.samples import SampleMaker, runners_of
from shardscope.pipeline.stages.base import Chunks, rechunked
from shardscope.plan import stable
from shardscope.plan.blend import EndlessBlend
from shardscope.plan.state import OpenBlock
from shardscope.plan.state_format import in_range
from shardscope_telemetry import catalogue
from shardscope_telemetry.emit import events

_LAPS_AN_EPOCH = 1 << 24  # a further lap is planned as an epoch of its own, numbered this far apart
_PASSED_AT_ONCE = 64  # outputs that a resume passes over
_SPARE_EMPTY_LAPS = 8  # a random filter may keep nothing of a tiny dataset now and then


def scope_of(pipeline: Pipeline, share: Share) -> int:
    """What random draws are seeded from, besides their position in the partition."""
    # A source is known by its size: that is the same for a copy elsewhere, and mostly not for other data.
    sources_may_change = pipeline.until == "forever" and not pipeline.is_repeat
    sources = [(each.seed, each.stored_bytes) for each in (() if sources_may_change else pipeline.inputs)]
    place = share.epoch, len(share.history), share.rank, share.worker
    return stable.number("draws", pipeline.seed, sources, *place, *share.known_as)


def share_on_lap(share: Share, lap: int) -> Share:
    """Each further lap reads the next partition's share, so that nobody keeps a small or empty one."""
    if lap <= 0:
        return share
    layout = share.layout
    rank, worker = divmod(
        (share.rank * layout.workers + share.worker + lap) % (layout.ranks * layout.workers), layout.workers
    )
    return share._replace(
        epoch=(share.epoch + 1) * _LAPS_AN_EPOCH + lap, rank=rank, worker=worker, history=()
    )


class Samples:
    """A reader's records as items, with `Skipped` in place of the bad ones."""

    def __init__(self, reader: Reader, maker: SampleMaker, scope: int | None) -> None:
        self.reader, self._maker, self._scope = reader, maker, scope

    @property
    def cursor(self) -> Any:
        return self.reader.cursor

    @property
    def seed_position(self) -> int:
        return self.reader.seed_position

    @property
    def share_read(self) -> float:
        return self.reader.share_read

    def take(self, count: int) -> list[Item]:
        if self._scope is not None:
            seeding.seed(self._scope, self.seed_position)
        return self._maker.take(self.reader, count)

    def close(self) -> None:
        self.reader.close()


def open_stream(
    pipeline: Pipeline, share: Share, cursor: Any, context: Context, carried: OpenBlock | None = None
) -> Stream:
    at = block_cursor(cursor or (carried and (carried.start, carried.delivered)))
    inputs: Inputs
    maker = SampleMaker(pipeline, context, without_stages=True) if pipeline.flat else None
    if carried:
        rank, worker = divmod(carried.partition, share.history[carried.generation][0].workers)
        scope = scope_of(
            pipeline, share._replace(history=share.history[: carried.generation], rank=rank, worker=worker)
        )
    else:
        scope = scope_of(pipeline, share)
    if maker is None:
        inputs = (_EndlessMix if pipeline.until == "forever" else _FiniteMix)(
            pipeline, share, at.start, context
        )
    else:
        reader = _reader(pipeline, share, at.start, context, carried)
        inputs = Samples(reader, maker, scope if context.seeding and pipeline.calls_user_code else None)
    runners, first = runners_of(pipeline, context), pipeline.first_recorded_stage
    changes_count = first < len(runners)
    given = context.tally(catalogue.SAMPLES, dataset=pipeline.name) if pipeline.input and runners else None

    def process(chunks: Chunks, seed_position: int, was_full: Callable[[], bool]) -> Chunks:
        if maker and maker.may_skip:
            chunks = ([item for item in chunk if item[0].__class__ is not Skipped] for chunk in chunks)
        for number, runner in enumerate(runners):
            # Counted from the first recorded stage, so that those before it can change and alter no draw.
            if number == first and pipeline.flat:
                chunks = rechunked(chunks, run_size(pipeline))
            chunks = runner.run(chunks, stable.number(scope, seed_position, number - first), was_full)
        for chunk in chunks:
            if given:
                given.add(len(chunk))
            yield chunk
        if maker and not was_full():
            maker.fail_if_nearly_all_bad()

    return Blocks(
        inputs,
        at,
        functools.cache(lambda: cut_of(pipeline)),
        process,
        not changes_count,
        last=carried is not None,
    )


def _reader(
    pipeline: Pipeline, share: Share, cursor: Any, context: Context, carried: OpenBlock | None
) -> Reader:
    if not pipeline.indexed:
        return ScanReader(pipeline, share, cursor, context)
    plan = plan_of(pipeline, share, context)
    if carried:
        return IndexedReader(pipeline, plan.earlier[carried.generation][carried.partition], cursor, context)
    return IndexedReader(pipeline, plan.segments(share.rank, share.worker)[0], cursor or 0, context, True)


class Laps:
    """The `carried` blocks, a partition's own stream and then, if `endless`, further laps over the data."""

    def __init__(
        self,
        pipeline: Pipeline,
        share: Share,
        cursor: Any,
        context: Context,
        endless: bool,
        carried: tuple[OpenBlock, ...] = (),
    ) -> None:
        lap, self._cursor, to_pass = lap_cursor(cursor, first_lap=-len(carried))
        self.lap, self._to_pass = in_range(lap, -len(carried)), in_range(to_pass)
        self.repeats = 0  # outputs given from further laps
        self._pipeline, self._share, self._context = pipeline, share, context
        self._endless, self._carried = endless, carried
        self._empty_laps = 0
        self._stream = self._open() if self._cursor else None  # which checks the cursor

    @property
    def cursor(self) -> LapCursor:
        return LapCursor(self.lap, self._stream.cursor if self._stream else self._cursor, self._to_pass)

    @property
    def share_read(self) -> float:
        return 1.0 if self.lap > 0 else self._stream.share_read if self._stream and not self.lap else 0.0

    def take(self, count: int) -> list[Item]:
        while self._to_pass:
            passed = min(self._to_pass, _PASSED_AT_ONCE)
            self._take(passed)
            self._to_pass -= passed
        return self._take(count)

    def close(self) -> None:
        if self._stream:
            self._stream.close()

    def _take(self, count: int) -> list[Item]:
        taken: list[Item] = []
        while (wanted := count - len(taken)) and (self._endless or self.lap <= 0):
            self._stream = self._stream or self._open()
            items = self._stream.take(wanted)
            taken += items
            self.repeats += len(items) * (self.lap > 0)
            if items:
                self._empty_laps = 0
            if len(items) < wanted:
                self._next_lap()
        return taken

    def _open(self) -> Stream:
        carried = self._carried[self.lap] if self.lap < 0 else None
        return open_stream(
            self._pipeline, share_on_lap(self._share, self.lap), self._cursor, self._context, carried
        )

    def _next_lap(self) -> None:
        self.close()
        self.lap, self._cursor, self._stream = self.lap + 1, None, None
        self._empty_laps += self.lap > 0
        layout = self._share.layout
        if self._empty_laps > layout.ranks * layout.workers + _SPARE_EMPTY_LAPS:
            raise ConfigurationError(
                f"{self._pipeline.name!r} should start over, but gives nothing: its shards are empty, or "
                "its stages keep none of their samples. Check its source and its filters."
            )


class _FiniteMix:
    """Its cursor is its position in the blend, and each part's cursor."""

    def __init__(self, pipeline: Pipeline, share: Share, cursor: Any, context: Context) -> None:
        position, cursors = cursor or (0, [None] * len(pipeline.parts))
        self._until_all = pipeline.until == "all" and len(pipeline.parts) > 1
        shared = share._replace(sharers=share.sharers * len(pipeline.parts))
        self._parts = [
            Laps(part, shared, at, context, self._until_all)
            for part, at in zip(pipeline.parts, cursors, strict=True)
        ]
        names = [part.name for part in pipeline.parts]
        until = "all" if self._until_all else "first"
        self._mix = Mix(self._parts, blend_of(pipeline, share).source_at, in_range(position), until, names)

    @property
    def cursor(self) -> Any:
        return self._mix.position, [part.cursor for part in self._parts]

    @property
    def seed_position(self) -> int:
        return self._mix.position

    @property
    def share_read(self) -> float:
        return (min if self._until_all else max)(part.share_read for part in self._parts)

    def take(self, count: int) -> list[Item]:
        return self._mix.take(count)[1]

    def close(self) -> None:
        for part in self._parts:
            part.close()


def endless_blend(pipeline: Pipeline, share: Share, weights: Mapping[str, float]) -> EndlessBlend:
    return EndlessBlend(weights, pipeline.seed, share.epoch, share.rank, share.worker)


def _share_of_source(mix: Pipeline, share: Share, name: str) -> Share:
    """Its order depends on nothing about the other sources, and its name sets its draws apart from theirs."""
    return share._replace(sharers=1, known_as=share.known_as if mix.is_repeat else (*share.known_as, name))


class _EndlessMix:
    share_read = 0.0

    def __init__(self, pipeline: Pipeline, share: Share, cursor: Any, context: Context) -> None:
        position, cursors, self._earlier = endless_mix_cursor(cursor)
        self._cursors, self._names = cursors, [part.name for part in pipeline.parts]
        self._parts = [
            Laps(part, _share_of_source(pipeline, share, part.name), cursors.get(part.name), context, True)
            for part in pipeline.parts
        ]
        self._laps = [part.lap for part in self._parts]
        self._lap_share = 1 / (share.layout.ranks * share.layout.workers)  # of the job's lap, in one of ours
        now = endless_blend(pipeline, share, dict(zip(self._names, pipeline.weights, strict=True)))
        until, before = (
            (self._earlier.until, endless_blend(pipeline, share, self._earlier.weights))
            if self._earlier
            else (0, now)
        )
        numbers = {name: number for number, name in enumerate(self._names)}
        self._mix = Mix(
            self._parts, lambda at: numbers[(before if at < until else now).source_at(at)], in_range(position)
        )

    @property
    def cursor(self) -> EndlessMixCursor:
        applies = self._earlier and self._mix.position < self._earlier.until
        return EndlessMixCursor(self._mix.position, dict(self._cursors), self._earlier if applies else None)

    @property
    def seed_position(self) -> int:
        return self._mix.position

    def take(self, count: int) -> list[Item]:
        sources, items = self._mix.take(count)
        for source in set(sources):
            part, name = self._parts[source], self._names[source]
            self._cursors[name] = part.cursor
            if laps := part.lap - self._laps[source]:
                events.add(catalogue.SOURCE_LAPS, laps * self._lap_share, dataset=name)
                self._laps[source] = part.lap
        return items

    def close(self) -> None:
        for part in self._parts:
            part.close()
