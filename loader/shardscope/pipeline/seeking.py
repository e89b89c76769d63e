"""The state after a given number of batches, worked out without reading where all counts are known."""

import dataclasses
from typing import Any

from shardscope.pipeline import layouts
from shardscope.pipeline.block_sizes import cut_of
from shardscope.pipeline.cursors import (
    BlockCursor,
    EndlessMixCursor,
    LapCursor,
    PartitionCursor,
    block_cursor,
    endless_mix_cursor,
    lap_cursor,
    partition_cursor,
)
from shardscope.pipeline.definition import Pipeline, Share
from shardscope.pipeline.streams import endless_blend, share_on_lap
from shardscope.plan.state import PassState


def batches_received(pipeline: Pipeline, state: PassState) -> int:
    """By one rank in this epoch. With fixed partitions, as if the job had always had today's ranks."""
    if pipeline.partitions:
        return state.job_batches // state.layout.ranks
    return state.batches + sum(batches for _, batches in state.history)


def is_counted(pipeline: Pipeline) -> bool:
    """Whether it is known ahead which record is behind each output."""
    if pipeline.shares_state:
        return True
    blended = all(each.flat or each.until == "forever" for each in pipeline.walk())
    return (
        pipeline.indexed
        and pipeline.keeps_count
        and blended
        and not any(each.skip for each in pipeline.inputs)
    )


def forward(pipeline: Pipeline, state: PassState, rank: int, batches: int) -> PassState:
    """For a pipeline that is counted."""
    layout, cursors = state.layout, dict(state.cursors)
    for turn, partition in enumerate(state.turns if state.rank is not None else ()):
        own = (batches - turn + layout.workers - 1) // layout.workers
        at = partition_cursor(cursors.get(str(partition)))
        share = layouts.share_of(pipeline, state, rank, partition)
        laps = _over_laps(pipeline, share, at.laps, own * layout.batch_size)
        cursors[str(partition)] = PartitionCursor(at.batches + own, laps)
    turn = (state.next_worker + batches) % layout.workers
    return dataclasses.replace(state, batches=state.batches + batches, cursors=cursors, next_worker=turn)


def _over_laps(pipeline: Pipeline, share: Share, cursor: Any, count: int) -> LapCursor:
    lap, block, to_pass = lap_cursor(cursor)
    count += to_pass
    while count:
        block, count = _within_lap(pipeline, share_on_lap(share, lap), block_cursor(block), count)
        lap += block is None
    return LapCursor(lap, block, 0)


def _within_lap(
    pipeline: Pipeline, share: Share, at: BlockCursor, count: int
) -> tuple[BlockCursor | None, int]:
    """The cursor after `count` more outputs; or if the lap ends first, how many are left to pass."""
    cut, count = cut_of(pipeline), count + at.delivered
    # Random draws are seeded by the block, so the cursor must name the block that reading would have.
    whole = count - count % (cut.size if cut else 1)
    if pipeline.flat:
        left = pipeline.plan(share).segments(share.rank, share.worker)[0].size - (at.start or 0)
        return (
            (None, count - left) if count > left else (BlockCursor((at.start or 0) + whole, count - whole), 0)
        )
    position, cursors, _ = endless_mix_cursor(at.start)
    blend = endless_blend(
        pipeline, share, {p.name: w for p, w in zip(pipeline.parts, pipeline.weights, strict=True)}
    )
    taken = blend.counts(position, position + whole)
    for part in pipeline.parts:
        if own := taken.get(part.name):
            cursors[part.name] = _over_laps(part, share._replace(sharers=1), cursors.get(part.name), own)
    return BlockCursor(EndlessMixCursor(position + whole, cursors, None), count - whole), 0
