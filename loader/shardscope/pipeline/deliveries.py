"""What one process does in a pass: it takes a batch from each of its partitions in turn."""

import contextlib
import time
from collections import deque
from collections.abc import Generator, Mapping
from typing import Any, NamedTuple

from shardscope.pipeline import layouts
from shardscope.pipeline.calls import Caller
from shardscope.pipeline.collating import Collation
from shardscope.pipeline.context import Context
from shardscope.pipeline.definition import Pipeline
from shardscope.pipeline.in_hand import InHand
from shardscope.pipeline.items import Item, SampleId
from shardscope.pipeline.memory import Memory
from shardscope.pipeline.partitions import Partition, Taken, open_partition
from shardscope.plan.state import PassState
from shardscope_telemetry import catalogue
from shardscope_telemetry.emit import events, stages

_GAP_DROPS_BATCH = (
    "A skipped sample left a batch short, so drop_last=True dropped its good samples too, and this rank's "
    'state counts one batch more than the trainer got. Pass uneven="drop", which fills such gaps.'
)


class Assignment(NamedTuple):
    state: PassState  # at the start of the pass
    rank: int
    cursors: Mapping[int, Any]  # of the partitions to run, in turn; None for one that the counts place
    seeding: bool
    began: float
    fatal: Mapping[tuple[SampleId, bool], str] = {}


class Delivery(NamedTuple):
    """A batch, or with no cursor the news that its partition has ended."""

    partition: int
    cursor: Any = None  # after it
    batch: Any = None
    samples: int = 0  # 0 when all were skipped: the place moves on, but the trainer gets nothing
    skipped: int = 0
    repeats: int = 0
    share_read: float = 1.0
    ids: Any = ()  # of its samples; from a worker, still pickled


def keeps_users_seeds(pipeline: Pipeline) -> bool:
    """For a user who has passed `generator=`, or a `worker_init_fn` that seeds."""
    if pipeline.has_stages or pipeline.partitions:
        return False
    events.note_once(
        "warning",
        "generator= or worker_init_fn seeds the workers, so their random draws will not be the same after a "
        "resume. Leave that out, and the loader seeds each batch from the dataset's seed=.",
        dataset=pipeline.name,
    )
    return True


def context_for(pipeline: Pipeline, partitions: int, seeding: bool, in_hand: InHand | None = None) -> Context:
    budget = min(each.source.client.read_ahead.budget_bytes for each in pipeline.inputs)
    memory = Memory(budget, _window_bytes(pipeline) * partitions, len(pipeline.inputs) * partitions)
    return Context(memory, seeding, len(pipeline.inputs) > 1, in_hand or InHand())


def _window_bytes(pipeline: Pipeline) -> int:
    if pipeline.input:
        return pipeline.input.window_bytes or 0
    total = sum(map(_window_bytes, pipeline.parts))
    return total if pipeline.until == "forever" else total // len(pipeline.parts)


@contextlib.contextmanager
def opened(
    pipeline: Pipeline, assignment: Assignment, context: Context
) -> Generator[deque[tuple[int, Partition]], None, None]:
    with contextlib.ExitStack() as stack:
        for each in pipeline.inputs:
            stack.callback(each.source.close_idle)
        partitions = deque[tuple[int, Partition]]()
        for number, cursor in assignment.cursors.items():
            partition = open_partition(pipeline, assignment.state, assignment.rank, number, cursor, context)
            partitions.append((number, stack.enter_context(contextlib.closing(partition))))
        yield partitions


def take(pipeline: Pipeline, partition: Partition, count: int) -> Taken | None:
    clock = stages.clock()
    interrupted = clock.switch("parse", pipeline.name)
    try:
        return partition.take(count)
    finally:
        clock.switch(interrupted)


def deliveries(
    pipeline: Pipeline, assignment: Assignment, collation: Collation, in_hand: InHand | None = None
) -> Generator[Delivery, None, None]:
    layout, name = assignment.state.layout, pipeline.name
    context = context_for(pipeline, len(assignment.cursors), assignment.seeding, in_hand)
    context.fatal.update(assignment.fatal)
    call = Caller(context, name, "failed in collate_fn", lambda _: False)

    def collated(items: list[Item]) -> Any:
        clock = stages.clock()
        interrupted = clock.switch("collate", name)
        try:
            return collation(items, call) if items else None
        finally:
            clock.switch(interrupted)

    def delivery(number: int, partition: Partition) -> Delivery:
        if (taken := take(pipeline, partition, layout.batch_size)) is None:
            return Delivery(number)
        items = taken.items
        if layout.drop_last and len(items) < layout.batch_size:
            events.add(catalogue.SAMPLES_SKIPPED, len(items), dataset=name, reason="uneven")
            if pipeline.in_blocks:
                return Delivery(number)
            if taken.skipped:
                events.note_once("warning", _GAP_DROPS_BATCH, dataset=name)
            items = []
        size = len(items[0][0]) if collation.whole else 0
        counts = (size, 0, size * taken.repeats) if size else (len(items), taken.skipped, taken.repeats)
        share = partition.share_read if agreeing else 0.0
        return Delivery(number, partition.cursor, collated(items), *counts, share, [id for _, id in items])

    agreeing = layouts.needs_agreement(pipeline, layout)
    with opened(pipeline, assignment, context) as partitions:
        waited = max(time.time() - assignment.began, 0)
        events.add(catalogue.STAGE_SECONDS, waited, dataset=name, stage="startup")
        while partitions:
            made = [delivery(*partitions[0])]
            if made[0].cursor is None:
                partitions.popleft()[1].close()
            else:
                partitions.rotate(-1)
            yield made.pop()  # so that this frame does not hold the batch while the next is made
