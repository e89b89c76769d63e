"""Fits saved states to a loader's layout, which may have other ranks, workers or batch size than theirs."""

import dataclasses

import numpy as np

from shardscope.errors import ConfigurationError
from shardscope.pipeline import layouts
from shardscope.pipeline.cursors import LapCursor, PartitionCursor, block_cursor, lap_cursor, partition_cursor
from shardscope.pipeline.definition import Pipeline
from shardscope.plan.deal import Layout
from shardscope.plan.state import OpenBlock, PassState
from shardscope.plan.state_format import differences


def state_for(pipeline: Pipeline, states: tuple[PassState, ...], layout: Layout, rank: int) -> PassState:
    """This rank's state under `layout`. `states` holds one rank's, or those of all."""
    first = min(states, key=lambda state: state.epoch)
    if not any(state.started for state in states):
        return PassState(first.epoch, layout, rank=None if pipeline.shares_state else rank)
    if pipeline.partitions:
        _expect_same_batches(first.layout, layout)
    if pipeline.shares_state:
        state = first if first.layout == layout else first.move(layout, None)
        if pipeline.partitions and layout.uneven == "pad" and state.job_batches % layout.ranks:
            raise ConfigurationError(
                f"This state was saved after {state.job_batches} batches of the job, so {layout.ranks} ranks "
                "could not end the epoch together. Resume from a step that is a multiple of that."
            )
        return dataclasses.replace(state, next_worker=layouts.next_partition(pipeline, state, rank))
    if first.layout == layout and (own := next((state for state in states if state.rank == rank), None)):
        return own

    _expect_movable(pipeline, first, len(states), layout, rank)
    # A rank that has gone on to the next epoch has finished this one.
    states = tuple(state if state.epoch == first.epoch else _finished(first, state) for state in states)
    moved = dataclasses.replace(first, batches=max(state.batches for state in states)).move(layout, rank)
    return (_regrouped if pipeline.partitions else _dealt_again)(pipeline, states, moved)


def _expect_movable(
    pipeline: Pipeline, saved: PassState, ranks_saved: int, layout: Layout, rank: int
) -> None:
    changes = differences({**vars(saved.layout), "rank": saved.rank}, {**vars(layout), "rank": rank})
    misfit = f"This state does not fit this loader: {changes}."
    if saved.layout != layout and not (pipeline.partitions or (pipeline.flat and pipeline.indexed)):
        if pipeline.in_blocks and not pipeline.indexed and layout.workers < saved.layout.workers:
            misfit += " A source without a manifest allows only as many workers as it has shards."
        way_out = (
            "Without a manifest the layout must stay the same. `shardscope index`"
            if pipeline.flat
            else f"This {'endless dataset' if pipeline.endless else 'mix'} keeps its layout. partitions="
        )
        raise ConfigurationError(f"{misfit} {way_out} lifts that limit for later runs.")
    if ranks_saved < saved.layout.ranks:
        why = "for this dataset" if pipeline.in_blocks else "without a manifest (see `shardscope index`)"
        raise ConfigurationError(
            f"{misfit} It holds only its own rank's place, since {why} no rank knows where the others "
            "stand. Save the state of every rank, and load shardscope.merge_states(states)."
        )


def _expect_same_batches(was: Layout, now: Layout) -> None:
    if changes := differences(*(vars(each) | {"ranks": 0, "workers": 0} for each in (was, now))):
        raise ConfigurationError(
            f"This state does not fit this loader: {changes}. With partitions=, that is part of the order. "
            "Keep it, and hold the global batch by accumulating gradients."
        )


def _finished(first: PassState, ahead: PassState) -> PassState:
    """The state in which the rank that is `ahead` ended the epoch of `first`."""
    at_the_end = PartitionCursor(0, LapCursor(lap=1, block=None, to_pass=0))
    cursors = {str(partition): at_the_end for partition in range(first.layout.workers)}
    return dataclasses.replace(first, rank=ahead.rank, batches=1, cursors=cursors)


def _regrouped(pipeline: Pipeline, states: tuple[PassState, ...], moved: PassState) -> PassState:
    """The same partitions, among other ranks."""
    cursors, ranks = {}, moved.layout.ranks
    for own in range(moved.layout.workers):
        earlier, rank = divmod(own * ranks + (moved.rank or 0), len(states))
        if (cursor := states[rank].cursors.get(str(earlier))) is not None:
            cursors[str(own)] = cursor
    turn = layouts.next_partition(pipeline, moved, moved.rank or 0)
    return dataclasses.replace(moved, cursors=cursors, next_worker=turn)


def _dealt_again(pipeline: Pipeline, states: tuple[PassState, ...], moved: PassState) -> PassState:
    """What no partition had opened makes a new sequence, and each open block goes whole to one partition."""
    first = states[0]
    if len(moved.history) == len(first.history):  # nothing was taken under that layout
        return moved
    sizes = np.diff(pipeline.plan(layouts.share_of(pipeline, first, 0, 0)).deal.bounds).tolist()
    opened, carried = list[int](), list[OpenBlock]()
    for number, size in enumerate(sizes):
        rank, partition = divmod(number, first.layout.workers)
        inherited = first.carried_by(rank, partition)
        laps = partition_cursor(states[rank].cursors.get(str(partition))).laps
        lap, at, _ = lap_cursor(laps, first_lap=-len(inherited))
        block = block_cursor(at or (0,))
        if lap < 0:  # it was still replaying the blocks that an earlier change gave it
            current, *unopened = inherited[lap:]
            carried += [current._replace(delivered=block.delivered) if at else current, *unopened]
        elif lap == 0 and block.delivered:
            carried.append(OpenBlock(len(first.history), number, block.start, block.delivered))
        end = block.start + (block.size if block.delivered else 0)
        opened.append(0 if lap < 0 else size if lap else min(end, size))
    return dataclasses.replace(moved, opened=(*first.opened, tuple(opened)), carried=tuple(carried))
