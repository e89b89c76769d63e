"""Saves a pipeline's state, and resumes from one: on the same layout or, where it can, on another."""

import dataclasses
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from shardscope.errors import ConfigurationError
from shardscope.pipeline import layouts, revisions, reweighting
from shardscope.pipeline.cursors import LapCursor, PartitionCursor, block_cursor, lap_cursor, partition_cursor
from shardscope.pipeline.dataset import Dataset
from shardscope.pipeline.definition import Pipeline
from shardscope.pipeline.deliveries import context_for
from shardscope.pipeline.partitions import carried_by, open_partition
from shardscope.plan import stable
from shardscope.plan.deal import Layout
from shardscope.plan.state import OpenBlock, PassState
from shardscope.plan.state_format import NEWEST, PARTS_LOST, Checkpoint, damage_named, differences, expect

_LAYOUTS_CHECKED = 4  # the latest of the history; each costs a plan
_AGAIN = "Build the dataset as it was when the state was saved, or start without the state."
_MERGE = "Save the state of every rank, and load shardscope.merge_states(states)."


def to_document(pipeline: Pipeline, state: PassState, scope: Mapping[str, str] = {}) -> dict[str, Any]:
    version = NEWEST if pipeline.in_blocks or pipeline.partitions else 1
    identity = pipeline.identity() | dict(scope)
    return Checkpoint(
        version,
        identity,
        (state,),
        _fingerprints(pipeline),
        reweighting.sources_of(pipeline),
        revisions.commits_of(pipeline),
    ).to_document()


def from_document(dataset: Dataset, document: object, scope: Mapping[str, str] = {}) -> Checkpoint:
    """The checkpoint, if it is of this dataset. One on the hub moves to the checkpoint's commits."""
    saved = Checkpoint.from_document(document)
    pipeline = revisions.as_saved(dataset.pipeline, saved.commits)
    saved = _checked(pipeline, saved, scope)
    dataset.pipeline = pipeline
    has_read = any(state.started or state.epoch for state in saved.states)
    if has_read and revisions.commits_of(pipeline).keys() <= saved.commits.keys():
        revisions.mark_settled(pipeline)  # the ranks agreed before they read
    return saved


def _checked(pipeline: Pipeline, saved: Checkpoint, scope: Mapping[str, str]) -> Checkpoint:
    identity = pipeline.identity() | dict(scope)
    if saved.identity != identity:
        sources = (
            [each.source for each in pipeline.inputs]
            if saved.identity.get("view") != identity.get("view")
            else []
        )
        reasons = (each.format.misread_before(each.manifest.shards) for each in sources if each.manifest)
        reason = next(filter(None, reasons), "")
        changes = differences(saved.identity, identity)
        raise ConfigurationError(f"This state is from another dataset: {changes}. {_AGAIN} {reason}".strip())
    with damage_named():
        saved = reweighting.adapted(pipeline, saved)
    for key, now in _fingerprints(pipeline).items() if saved.fingerprints else ():
        if saved.fingerprints.get(key, now) != now:
            raise ConfigurationError(
                f"This state is from other data: the files of {_parts(pipeline)[key].name!r} have the same "
                f"names and sizes as when it was saved, but other content. {_AGAIN}"
            )
    return saved


def resume(pipeline: Pipeline, saved: Checkpoint, layout: Layout, rank: int) -> PassState:
    """The state from which this rank goes on."""
    with damage_named():
        for each in saved.states:
            _check_counts(pipeline, each)
        state = _moved(pipeline, saved.states, layout, rank)
        check_cursors(pipeline, state, rank)
    return state


def check_cursors(pipeline: Pipeline, state: PassState, rank: int) -> None:
    """Opening a partition costs no I/O, and fails on a cursor that it can never have had."""
    context = context_for(pipeline, 1, seeding=False)
    for partition in range(state.layout.workers):
        if (cursor := state.cursors.get(str(partition))) is not None or not partition:
            open_partition(pipeline, state, rank, partition, cursor, context).close()


def _parts(pipeline: Pipeline) -> dict[str, Pipeline]:
    if pipeline.until == "forever":
        return {part.name: part for part in pipeline.parts}
    return {str(number): part for number, part in enumerate(pipeline.parts or (pipeline,))}


def _fingerprints(pipeline: Pipeline) -> dict[str, str]:
    """Of each part, where that is known for all of its inputs. A source fetches its own only once."""
    parts = _parts(pipeline)

    def of(part: Pipeline) -> list[str | None]:
        return [each.source.fingerprint() for each in part.inputs]

    with ThreadPoolExecutor(8, "shardscope-fingerprint") as pool:
        found = zip(parts, (pool.map if len(parts) > 2 else map)(of, parts.values()), strict=True)
        return {key: stable.digest(each)[:12] for key, each in found if all(each)}


def _check_counts(pipeline: Pipeline, state: PassState) -> None:
    expect((state.rank is None) == pipeline.shares_state)
    if pipeline.shares_state:
        for at, (layout, batches) in enumerate(
            state.history[-_LAYOUTS_CHECKED:], max(len(state.history) - _LAYOUTS_CHECKED, 0)
        ):
            earlier = PassState(state.epoch, layout, history=state.history[:at])
            expect(batches <= (layouts.steps(pipeline, earlier, 0) or 0) + bool(pipeline.partitions))
        expect(
            not state.cursors
            and state.batches <= (layouts.steps(pipeline, state, 0) or 0) + bool(pipeline.partitions)
        )
        return
    expect(state.cursors.keys() <= set(map(str, range(state.layout.workers))))
    if pipeline.in_blocks:
        given = sum(partition_cursor(cursor).batches for cursor in state.cursors.values())
    else:
        given = sum(-(-samples // state.layout.batch_size) for _, samples, *_ in state.cursors.values())
        expect(not state.history)
    # With fixed partitions, cursors outlive a change of layout.
    expect(given >= state.batches if pipeline.partitions else given == state.batches, PARTS_LOST)


def _moved(pipeline: Pipeline, states: tuple[PassState, ...], layout: Layout, rank: int) -> PassState:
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

    changes = differences({**vars(first.layout), "rank": first.rank}, {**vars(layout), "rank": rank})
    movable = pipeline.partitions or (pipeline.flat and pipeline.indexed)
    if first.layout != layout and not movable:
        way_out = (
            "Without a manifest the layout must stay the same. `shardscope index` lifts that limit"
            if pipeline.flat
            else "This mix keeps its layout. partitions= lifts that limit"
        )
        hint = " A source without a manifest allows only as many workers as it has shards." * (
            pipeline.in_blocks and not pipeline.indexed and layout.workers < first.layout.workers
        )
        raise ConfigurationError(
            f"This state does not fit this loader: {changes}.{hint} {way_out} for later runs."
        )
    if len(states) < first.layout.ranks:
        why = "with these stages" if pipeline.in_blocks else "without a manifest (see `shardscope index`)"
        raise ConfigurationError(
            f"This state does not fit this loader: {changes}. It holds only its own rank's place, since "
            f"{why} no rank knows where the others stand. {_MERGE}"
        )
    # A rank that has gone on to the next epoch has finished this one.
    states = tuple(state if state.epoch == first.epoch else _finished(first, state) for state in states)
    moved = dataclasses.replace(first, batches=max(state.batches for state in states)).move(layout, rank)
    return (_regrouped if pipeline.partitions else _dealt_again)(pipeline, states, moved)


def _expect_same_batches(was: Layout, now: Layout) -> None:
    if changes := differences(*(vars(each) | {"ranks": 0, "workers": 0} for each in (was, now))):
        raise ConfigurationError(
            f"This state does not fit this loader: {changes}. With partitions=, that is part of the order. "
            "Keep it, and hold the global batch by accumulating gradients."
        )


def _finished(first: PassState, ahead: PassState) -> PassState:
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
        inherited = carried_by(first, rank, partition)
        laps = partition_cursor(states[rank].cursors.get(str(partition))).laps
        lap, at, _ = lap_cursor(laps, first_lap=-len(inherited))
        block = block_cursor(at or (0,))
        if lap < 0:
            carried += [inherited[lap]._replace(delivered=block.delivered) if at else inherited[lap]]
            carried += inherited[lap:][1:]
        elif lap == 0 and block.delivered:
            carried.append(OpenBlock(len(first.history), number, block.start, block.delivered))
        end = block.start + (block.size if block.delivered else 0)
        opened.append(0 if lap < 0 else size if lap else min(end, size))
    return dataclasses.replace(moved, opened=(*first.opened, tuple(opened)), carried=tuple(carried))
