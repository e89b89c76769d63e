"""One pass of a loader over one epoch, on the trainer's side: how far it got, and why it ended."""

import contextlib
import pickle
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from typing import Any, Protocol

from shardscope.pipeline import layouts
from shardscope.pipeline.definition import Pipeline
from shardscope.pipeline.deliveries import Assignment, Delivery
from shardscope.pipeline.origins import Origin, origins_of
from shardscope.pipeline.rounds import Ballot, Rounds, count_dropped, warn_of_share
from shardscope.plan.state import PassState
from shardscope_telemetry import catalogue
from shardscope_telemetry.emit import events


class Runner(Protocol):
    def __call__(
        self, assignment: Assignment, on_arrival: Callable[[Delivery], None] | None, /
    ) -> Generator[Delivery, None, None]:
        """Each partition's deliveries in turn. `on_arrival` may hear of them sooner, from another thread."""


class Pass:
    def __init__(self, pipeline: Pipeline, state: PassState, rank: int) -> None:
        self.pipeline, self.rank = pipeline, rank
        self.state = self.state_before = state  # after and before the latest batch
        self.steps = layouts.steps(pipeline, state, rank)
        self.samples = 0
        self._ids: tuple[Any, Any] = ((), ())  # of the latest batch, and of the one before
        self.expired = False  # its lease ran out
        self.lease = pipeline.input.lease if pipeline.input else None

    def delivered_all(self) -> bool:
        return self.steps is not None and self.state.batches >= self.steps

    @property
    def outcome(self) -> str:
        return "completed" if self.delivered_all() else "expired" if self.expired else "stopped"

    def origins(self, before_latest: bool) -> list[list[Origin]]:
        ids = self._ids[before_latest]
        return origins_of(self.pipeline, pickle.loads(ids) if isinstance(ids, bytes) else ids)

    def batches(
        self, run: Runner, seeding: bool, ballot: Ballot | None, hand_over: Callable[[Any], Any] | None = None
    ) -> Generator[Delivery, None, None]:
        """The state moves on as each is handed over, and not before, nor if `hand_over` fails."""
        pipeline, start, name = self.pipeline, self.state, self.pipeline.name
        _warn_of_quota(pipeline, start)
        cursors = {partition: start.cursors.get(str(partition)) for partition in start.turns}
        agreeing = layouts.needs_agreement(pipeline, start.layout)
        rounds = Rounds(start, layouts.batches_dealt(pipeline, start), ballot) if agreeing else None
        assignment, repeats = Assignment(start, self.rank, cursors, seeding, time.time()), 0
        with contextlib.closing(run(assignment, rounds.note if rounds else None)) as arriving:
            deliveries = rounds.agreed(arriving, name) if rounds else self._within_steps(arriving)
            for delivery in self._within_lease(deliveries) if self.lease else deliveries:
                if delivery.cursor is None:
                    continue
                if hand_over and delivery.samples:
                    delivery = delivery._replace(batch=hand_over(delivery.batch))
                self.state_before, self.state = (
                    self.state,
                    self.state.advance(delivery.partition, delivery.cursor),
                )
                if delivery.skipped:
                    self.state = self.state.skipping(self.rank, delivery.skipped)
                if delivery.repeats:
                    repeats += delivery.repeats
                    events.add(catalogue.SAMPLES_REPEATED, delivery.repeats, dataset=name, reason="uneven")
                self.samples += delivery.samples
                self._ids = (delivery.ids, self._ids[0]) if delivery.samples else self._ids
                yield delivery
        if len(pipeline.parts) > 1 and pipeline.until == "first" and not pipeline.endless:
            events.note_once(
                "info",
                "An epoch of this mix ends when one dataset does, and the next need not go on where the "
                'others stopped. To read each whole before any of it repeats, pass until="forever".',
                dataset=name,
            )
        if rounds:
            warn_of_share(name, "repeated", repeats, self.samples)
        if not (self.samples or start.started or self.expired):
            events.note("warning", f"This epoch has no batches. {self._why_empty()}", dataset=name)

    def _within_steps(self, deliveries: Iterator[Delivery]) -> Iterator[Delivery]:
        """Where partitions do not end by themselves at the epoch's last step."""
        pipeline = self.pipeline
        if self.steps is None or not (pipeline.in_blocks or pipeline.partitions):
            yield from deliveries
            return
        while not self.delivered_all() and (delivery := next(deliveries, None)):
            yield delivery
        if not pipeline.in_blocks:
            count_dropped(deque(), deliveries, self.samples, pipeline.name)

    def _within_lease(self, deliveries: Iterator[Delivery]) -> Iterator[Delivery]:
        """Ends early if the lease expires, since its samples may then be someone else's."""
        lease, name = self.lease, self.pipeline.name
        assert lease
        facts = {"dataset": name, "lease": lease.id, "peer": lease.peer, "window": lease.window}
        span = events.Span(catalogue.LEASE, events.epoch_of(name), None, **facts)
        try:
            for delivery in deliveries:
                self.expired = delivery.cursor is not None and time.time() >= lease.expires_at
                if self.expired:
                    return
                yield delivery
        finally:
            span.end(outcome=self.outcome, samples=self.samples)

    def _why_empty(self) -> str:
        pipeline, layout = self.pipeline, self.state.layout
        split_by = "partitions" if pipeline.partitions else "workers"
        reasons = {
            f'one partition has none, which ends the epoch for all (use fewer {split_by}, or uneven="pad")': (
                layouts.needs_agreement(pipeline, layout)
            ),
            "its stages keep no sample": not pipeline.keeps_count,
            "drop_last=True leaves out its one short batch": layout.drop_last,
            'every sample is bad, and on_error="skip" leaves them out': any(
                each.skip for each in pipeline.inputs
            ),
            "it has fewer shards or samples than there are ranks": layout.ranks > 1
            and layout.uneven == "keep",
            "its shards hold no samples (see what they hold with `shardscope show`)": not pipeline.indexed,
        }
        possible = [reason for reason, applies in reasons.items() if applies]
        return f"The cause: {', or '.join(possible) or 'it is empty'}."


def _warn_of_quota(pipeline: Pipeline, state: PassState) -> None:
    if pipeline.batches_per_epoch and pipeline.endless and state.epoch:
        events.note_once(
            "warning",
            "With batches_per_epoch=, each epoch starts an endless dataset anew, so samples repeat before "
            "all were read. To read each source whole first, leave it out and count steps.",
            dataset=pipeline.name,
        )
    if pipeline.batches_per_epoch and pipeline.partitions:
        events.note_once(
            "warning",
            "batches_per_epoch= counts one rank's batches, so in spite of partitions= the epochs end at "
            "other batches on another number of ranks. Leave it out to keep one order.",
            dataset=pipeline.name,
        )
