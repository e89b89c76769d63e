"""How a pipeline is split between ranks and partitions, and how many steps that gives."""

import dataclasses
from collections.abc import Sequence

from shardscope.errors import ConfigurationError
from shardscope.pipeline.definition import Input, Pipeline, Share
from shardscope.plan.deal import Layout
from shardscope.plan.state import PassState


def layout_for(
    pipeline: Pipeline, ranks: int, workers: int, batch_size: int, uneven: str | None, drop_last: bool
) -> Layout:
    """Refuses at the start what would otherwise hang a job or leave a rank without data."""
    name, fixed = pipeline.name, pipeline.partitions
    if fixed and fixed % ranks:
        raise ConfigurationError(
            f"{name!r} has partitions={fixed}, which the {ranks} ranks do not divide. Use a number of ranks "
            "that does, or start a new run with other partitions."
        )
    if pipeline.gives_batches and batch_size > 1:
        raise ConfigurationError(
            f"bucket() makes the batches of {name!r}. Leave out batch_size={batch_size}."
        )
    chosen = "keep" if pipeline.endless else uneven or ("drop" if (fixed or ranks) > 1 else "keep")
    layout = Layout(ranks, fixed // ranks if fixed else workers, batch_size, chosen, drop_last)
    if pipeline.shares_state:
        whole = share_of(pipeline, PassState(0, dataclasses.replace(layout, drop_last=False)), 0, 0)
        if (fixed or ranks) > 1 and not pipeline.plan(whole).deal.per_rank.any():
            raise ConfigurationError(
                f"{name!r} has fewer samples than the {fixed or ranks} {'partitions' if fixed else 'ranks'}. "
                'Use uneven="pad".'
            )
        return layout
    if lacks_counts(pipeline, ranks, uneven):
        raise ConfigurationError(
            f"{name!r} has no manifest, so its {ranks} ranks could take different numbers of steps "
            "and hang the job. Run `shardscope index` on it, or pass batches_per_epoch=, or pass "
            'uneven="keep" if uneven steps are fine.'
        )
    shards = min((len(each.source.files) for each in _scanned(pipeline)), default=None)
    # Whether a rank without shards is acceptable: it then simply has no batches.
    may_idle = chosen == "keep" and not (
        pipeline.batches_per_epoch or len(pipeline.parts) > 1 or pipeline.endless
    )
    if shards is not None and shards < (fixed or ranks) and (fixed or not may_idle):
        what = "partition" if fixed else "rank"
        raise ConfigurationError(
            f"Without a manifest each {what} needs shards of its own, and {name!r} has {shards} for "
            f"{fixed or ranks} {what}s. Run `shardscope index` on it."
        )
    if pipeline.in_blocks and not fixed and shards is not None:
        # Further workers would have nothing to read, and so would end the epoch or repeat the others' shards.
        return dataclasses.replace(
            layout, workers=min(workers, max(-(-shards // ranks) if may_idle else shards // ranks, 1))
        )
    return layout


def lacks_counts(pipeline: Pipeline, ranks: int, uneven: str | None) -> bool:
    """Whether nothing would keep the ranks' steps equal."""
    return (
        ranks > 1
        and uneven != "keep"
        and not (pipeline.indexed or pipeline.in_blocks or pipeline.batches_per_epoch)
    )


def _scanned(pipeline: Pipeline) -> list[Input]:
    """The inputs of which whole shards are dealt. A flat mix uses the manifests of all or of none."""
    if pipeline.flat:
        return [] if pipeline.indexed else list(pipeline.inputs)
    return [each for part in pipeline.parts for each in _scanned(part)]


def needs_agreement(pipeline: Pipeline, layout: Layout) -> bool:
    """Whether the epoch's end is found only on the way, and must be the same for all partitions."""
    several = layout.ranks * layout.workers > 1
    return pipeline.in_blocks and several and layout.uneven != "keep" and not pipeline.batches_per_epoch


def share_of(pipeline: Pipeline, state: PassState, rank: int, partition: int) -> Share:
    def dealt(layout: Layout) -> Layout:
        """Stages make batches of the outputs, so the inputs are simply split evenly."""
        return Layout(layout.ranks, layout.workers, 1, "keep") if pipeline.in_blocks else layout

    if pipeline.partitions:  # each is dealt to as if it were a rank
        layout = dataclasses.replace(state.layout, ranks=pipeline.partitions, workers=1)
        return Share(state.epoch, dealt(layout), partition * state.layout.ranks + rank, 0)
    taken: Sequence[int | tuple[int, ...]] = (
        state.opened if pipeline.in_blocks else [batches for _, batches in state.history]
    )
    history = tuple((dealt(layout), each) for (layout, _), each in zip(state.history, taken, strict=True))
    return Share(state.epoch, dealt(state.layout), rank, partition, history)


def batches_dealt(pipeline: Pipeline, state: PassState) -> int:
    """The job's batches that the partitions of this layout have given, if all ranks are in step."""
    return state.job_batches if pipeline.partitions else state.batches * state.layout.ranks


def batches_of_partition(pipeline: Pipeline, state: PassState, rank: int, partition: int) -> int:
    """Batch k of the job comes from the job's partition k mod P."""
    ranks, count = state.layout.ranks, state.layout.ranks * state.layout.workers
    return (batches_dealt(pipeline, state) - (partition * ranks + rank) + count - 1) // count


def next_partition(pipeline: Pipeline, state: PassState, rank: int) -> int:
    return -(-(batches_dealt(pipeline, state) - rank) // state.layout.ranks) % state.layout.workers


def steps(pipeline: Pipeline, state: PassState, rank: int) -> int | None:
    """The batches that a rank takes under this layout, if that is known ahead."""
    layout = state.layout
    if pipeline.shares_state:
        deal = pipeline.plan(share_of(pipeline, state, rank, 0)).deal
        if not pipeline.partitions:
            return deal.batches(rank)
        start = dataclasses.replace(state, batches=0)
        if layout.uneven != "keep":
            return max(deal.batches(0) * pipeline.partitions - start.job_batches, 0) // layout.ranks
        return sum(
            max(deal.batches(at * layout.ranks + rank) - batches_of_partition(pipeline, start, rank, at), 0)
            for at in range(layout.workers)
        )
    if not pipeline.batches_per_epoch:
        return None
    first = state.history[0][0] if state.history else layout
    left = pipeline.batches_per_epoch * first.ranks * first.batch_size
    left -= sum(batches * earlier.ranks * earlier.batch_size for earlier, batches in state.history)
    return max(-(-left // (layout.ranks * layout.batch_size)), 0)


def samples_of_rank(pipeline: Pipeline, layout: Layout, rank: int) -> int:
    """In a whole epoch, of a pipeline with `batches_per_epoch` or whose ranks share a state."""
    if pipeline.batches_per_epoch:
        return pipeline.batches_per_epoch * layout.batch_size
    per_rank = pipeline.plan(share_of(pipeline, PassState(0, layout), rank, 0)).deal.per_rank
    return int(per_rank[rank :: layout.ranks].sum())
