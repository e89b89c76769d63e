"""One pass of our DataLoader: how far it got, whether its lease ran out, and its receipt."""

import time
from collections.abc import Iterator

from shardscope.errors import ConfigurationError
from shardscope.plan import stable
from shardscope.plan.epoch import EpochPlan
from shardscope.plan.receipt import Receipt, portions_of
from shardscope.plan.sequence import Piece
from shardscope.plan.state import Progress
from shardscope.pytorch.batches import Delivery
from shardscope.pytorch.dataset import StreamingDataset
from shardscope_telemetry import catalogue
from shardscope_telemetry.emit import events


class PassRecord:
    def __init__(self, dataset: StreamingDataset, progress: Progress, rank: int) -> None:
        self.progress = progress
        self.rank = rank
        self.expired = self.ended = False
        self.epoch_choices = dataset._epoch_choices
        self.samples = 0
        self._recipe = recipe = dataset._recipe
        self._lease = dataset._lease
        self._plan = recipe.plan(progress) if recipe.indexed else None
        self._batches = self._plan.deal.batches(rank) if self._plan else recipe.batches_per_epoch

    def delivered_all(self) -> bool:
        return self._batches is not None and self.progress.batches >= self._batches

    def end_epoch(self, dataset: StreamingDataset) -> None:
        """Move on to the next, unless the user has chosen one since this pass began."""
        self.ended = True
        if self.epoch_choices == dataset._epoch_choices:
            dataset._advance_to(self.progress.epoch + 1)

    @property
    def outcome(self) -> str:
        return "completed" if self.delivered_all() else "expired" if self.expired else "stopped"

    def within_lease(self, deliveries: Iterator[Delivery]) -> Iterator[Delivery]:
        """Ends early if the lease expires, since its samples may then be someone else's."""
        if self._lease is None:
            yield from deliveries
            return
        lease, name = self._lease, self._recipe.name
        span = events.Span(
            catalogue.LEASE,
            events.epoch_of(name),
            dataset=name,
            lease=lease.id,
            peer=lease.peer,
            window=lease.window,
        )
        try:
            for delivery in deliveries:
                self.expired = time.time() >= lease.expires_at
                if self.expired:
                    return
                yield delivery
        finally:
            span.end(outcome=self.outcome, samples=self.samples)

    def receipt(self) -> Receipt:
        recipe, progress, lease = self._recipe, self.progress, self._lease
        if self._plan is None or len(recipe.ingredients) > 1:
            raise ConfigurationError(
                f"{recipe.name!r} is a mix or has no manifest, and a receipt needs one manifest."
            )
        read, unread = _pieces(self._plan, self.rank, progress.batches)
        # A lone reader's receipt goes back through its changes of layout; a rank's cannot.
        history = list(progress.history)
        while history and history[-1][0].ranks == progress.layout.ranks == 1:
            layout, batches = history.pop()
            read += _pieces(recipe.plan(Progress(progress.epoch, layout, history=history)), 0, batches)[0]
        manifest, skipped = recipe.ingredients[0].source.indexed, progress.skipped.get(str(self.rank), 0)
        portions = portions_of(manifest, read)
        passed, tokens = sum(each.samples for each in portions), sum(each.tokens for each in portions)
        whose = (recipe.identity(), progress.epoch, self.rank, progress.layout.ranks, len(history))
        return Receipt(
            view=recipe.view_id,
            reader=stable.digest(whose)[:32],
            lease=lease.id if lease else None,
            peer=lease.peer if lease else f"rank {self.rank}",
            epoch=progress.epoch,
            outcome=self.outcome,
            samples=passed - skipped,
            tokens=tokens * (passed - skipped) // max(passed, 1),
            skipped=skipped,
            microshards=portions,
            remaining=portions_of(manifest, unread),
        )


def _pieces(plan: EpochPlan, rank: int, batches: int) -> tuple[list[Piece], list[Piece]]:
    """What a rank has read after this many batches, and what it has not. What is dropped is rank 0's."""
    taken = plan.deal.taken(batches, with_padding=True).reshape(plan.deal.layout.ranks, -1)
    read, unread = list[Piece](), list(plan.dropped().stretches[0].unread(0)) if rank == 0 else []
    for worker, count in enumerate(taken[rank].tolist()):
        own, padding = (segment.stretches[0] for segment in plan.segments(rank, worker))
        read += [*own.read(min(count, own.size)), *padding.read(max(count - own.size, 0))]
        unread += own.unread(min(count, own.size))
    return read, unread
