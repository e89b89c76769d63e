"""What a pass has read and what it has left, as a receipt."""

from shardscope.errors import ConfigurationError
from shardscope.pipeline import layouts
from shardscope.pipeline.definition import Pipeline
from shardscope.pipeline.passes import Pass
from shardscope.plan import stable
from shardscope.plan.receipt import Receipt, portions_of
from shardscope.plan.sequence import Piece
from shardscope.plan.state import PassState


def receipt_of(done: Pass) -> Receipt:
    pipeline, state, rank, lease = done.pipeline, done.state, done.rank, done.lease
    if not pipeline.shares_state or len(pipeline.inputs) > 1 or pipeline.partitions:
        raise ConfigurationError(
            f"{pipeline.name!r} can give no receipt. That takes one dataset with a manifest: not a mix, and "
            "with neither partitions= nor a stage that changes the count."
        )
    read, unread = _pieces(pipeline, state, rank)
    # A lone reader's receipt goes back through its changes of layout; a rank's cannot.
    history = state.history
    while history and history[-1][0].ranks == state.layout.ranks == 1:
        (layout, batches), history = history[-1], history[:-1]
        read += _pieces(pipeline, PassState(state.epoch, layout, batches, history=history), 0)[0]
    manifest, skipped = pipeline.inputs[0].source.indexed, state.skipped.get(str(rank), 0)
    portions = portions_of(manifest, read)
    passed, tokens = sum(each.samples for each in portions), sum(each.tokens for each in portions)
    whose = (pipeline.identity(), state.epoch, rank, state.layout.ranks, len(history))
    return Receipt(
        view=pipeline.view_id,
        reader=stable.digest(whose)[:32],
        lease=lease.id if lease else None,
        peer=lease.peer if lease else f"rank {rank}",
        epoch=state.epoch,
        outcome=done.outcome,
        samples=passed - skipped,
        tokens=tokens * (passed - skipped) // max(passed, 1),
        skipped=skipped,
        microshards=portions,
        remaining=portions_of(manifest, unread),
    )


def _pieces(pipeline: Pipeline, state: PassState, rank: int) -> tuple[list[Piece], list[Piece]]:
    """What a rank has read under this layout, and what it has not. What is dropped is rank 0's."""
    plan = pipeline.plan(layouts.share_of(pipeline, state, rank, 0))
    taken = plan.deal.taken(state.batches, with_padding=True).reshape(state.layout.ranks, -1)
    read, unread = list[Piece](), list(plan.dropped().stretches[0].unread(0)) if rank == 0 else []
    for worker, count in enumerate(taken[rank].tolist()):
        own, padding = (segment.stretches[0] for segment in plan.segments(rank, worker))
        read += [*own.read(min(count, own.size)), *padding.read(max(count - own.size, 0))]
        unread += own.unread(min(count, own.size))
    return read, unread
