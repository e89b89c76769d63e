"""Saves a pipeline's state, and checks that a saved one is whole and of the same dataset."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from shardscope.errors import ConfigurationError
from shardscope.pipeline import layouts, resharding, revisions, reweighting
from shardscope.pipeline.cursors import partition_cursor
from shardscope.pipeline.dataset import Dataset
from shardscope.pipeline.definition import Pipeline
from shardscope.pipeline.deliveries import context_for
from shardscope.pipeline.partitions import open_partition
from shardscope.plan import stable
from shardscope.plan.deal import Layout
from shardscope.plan.state import PassState
from shardscope.plan.state_format import NEWEST, PARTS_LOST, Checkpoint, damage_named, differences, expect

_LAYOUTS_CHECKED = 5  # only the latest of a state's layouts, since each costs a plan
_AGAIN = "Build the dataset as it was when the state was saved, or start without the state."


def to_document(
    pipeline: Pipeline, state: PassState, extra_identity: Mapping[str, str] = {}
) -> dict[str, Any]:
    version = NEWEST if pipeline.in_blocks or pipeline.partitions else 1
    identity = pipeline.identity() | dict(extra_identity)
    return Checkpoint(
        version,
        identity,
        (state,),
        _fingerprints(pipeline),
        reweighting.sources_of(pipeline),
        revisions.commits_of(pipeline),
    ).to_document()


def from_document(dataset: Dataset, document: object, extra_identity: Mapping[str, str] = {}) -> Checkpoint:
    """The checkpoint, if it is of this dataset. One on the hub moves to the checkpoint's commits."""
    saved = Checkpoint.from_document(document)
    pipeline = revisions.as_saved(dataset.pipeline, saved.commits)
    saved = _checked(pipeline, saved, extra_identity)
    dataset.pipeline = pipeline
    has_read = any(state.started or state.epoch for state in saved.states)
    if has_read and revisions.commits_of(pipeline).keys() <= saved.commits.keys():
        revisions.mark_settled(pipeline)  # the ranks agreed before they read
    return saved


def _checked(pipeline: Pipeline, saved: Checkpoint, extra_identity: Mapping[str, str]) -> Checkpoint:
    identity = pipeline.identity() | dict(extra_identity)
    if saved.identity != identity:
        changes = differences(saved.identity, identity)
        hint = _why_read_differently(pipeline) if saved.identity.get("view") != identity.get("view") else ""
        raise ConfigurationError(f"This state is from another dataset: {changes}. {_AGAIN} {hint}".strip())
    with damage_named():
        saved = reweighting.adapted(pipeline, saved)
    for key, now in _fingerprints(pipeline).items() if saved.fingerprints else ():
        if saved.fingerprints.get(key, now) != now:
            raise ConfigurationError(
                f"This state is from other data: the files of {_parts(pipeline)[key].name!r} have the same "
                f"names and sizes as when it was saved, but other content. {_AGAIN}"
            )
    return saved


def _why_read_differently(pipeline: Pipeline) -> str:
    """Empty, unless an earlier release misread these shards and so gave them another view."""
    sources = (each.source for each in pipeline.inputs)
    reasons = (each.format.misread_before(each.manifest.shards) for each in sources if each.manifest)
    return next(filter(None, reasons), "")


def resume(pipeline: Pipeline, saved: Checkpoint, layout: Layout, rank: int) -> PassState:
    """The state from which this rank goes on."""
    with damage_named():
        for each in saved.states:
            _check_counts(pipeline, each)
        state = resharding.state_for(pipeline, saved.states, layout, rank)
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
        expect(not state.cursors)
        spare = 1 if pipeline.partitions else 0  # rank 0 stands for all, and another may have one step more
        counts = list(enumerate([*state.history, (state.layout, state.batches)]))
        for at, (layout, batches) in counts[-_LAYOUTS_CHECKED:]:
            then = PassState(state.epoch, layout, history=state.history[:at])
            expect(batches <= (layouts.steps(pipeline, then, 0) or 0) + spare)
        return
    expect(state.cursors.keys() <= set(map(str, range(state.layout.workers))))
    if pipeline.in_blocks:
        given = sum(partition_cursor(cursor).batches for cursor in state.cursors.values())
    else:
        given = sum(-(-samples // state.layout.batch_size) for _, samples, *_ in state.cursors.values())
        expect(not state.history)
    # With fixed partitions, cursors outlive a change of layout.
    expect(given >= state.batches if pipeline.partitions else given == state.batches, PARTS_LOST)
