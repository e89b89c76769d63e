"""A worker's pass as single samples, for loaders other than ours."""

import contextlib
from collections import deque
from collections.abc import Generator, Mapping
from typing import Any, NamedTuple

from shardscope.errors import ConfigurationError
from shardscope.pipeline.dataset import Dataset
from shardscope.pipeline.epochs import fetching_for
from shardscope.pipeline.items import Item, chunk_size
from shardscope.pipeline.position import states
from shardscope.pipeline.position.company import must_vote
from shardscope.pipeline.position.position import Position
from shardscope.pipeline.run.deliveries import booked_as, reading
from shardscope.pipeline.run.partition import Partition, stand_ins
from shardscope.pipeline.run.tracker import no_length
from shardscope.pipeline.stages import seeding
from shardscope.pipeline.stages.context import Context
from shardscope.plan.damage import damage_named, in_range
from shardscope.plan.deal import Job
from shardscope_telemetry import catalogue
from shardscope_telemetry.emit import events

_ONE_WORKER = {"scope": "one worker"}


class ForeignWorker(NamedTuple):
    number: int = 0
    of: int = 1
    is_a_process: bool = False  # of its own, rather than the trainer's


def samples_in_an_epoch(dataset: Dataset, of_rank: bool) -> int:
    """Those of the whole job, unless `of_rank` or the dataset's `batches_per_epoch=` says otherwise."""
    size, quota = dataset.splitting.batch_size, dataset.pipeline.batches_per_epoch
    if quota and (size or dataset.pipeline.gives_batches):
        return quota * (size or 1)
    if quota or dataset.tree.root.size is None:
        raise no_length(dataset)
    if not of_rank:
        return dataset.tree.root.size
    job = dataset.job(1, size)
    return Position.at_start(dataset.tree, 0, job).dealt.rows(job.rank, job.ranks)


class SamplePass:
    """Samples are made a chunk at a time, so its state is the places before a chunk and the samples since."""

    def __init__(self, dataset: Dataset, worker: ForeignWorker, state: Mapping[str, Any] | None) -> None:
        self._dataset, self._worker, size = dataset, worker, dataset.splitting.batch_size
        self._job = job = dataset.job(worker.of, size)
        self._partitions = job.partitions[worker.number :: worker.of]
        self._chunk, self._beyond = size or 1, 0
        if state is None:
            self._start = Position.at_start(dataset.tree, dataset.epoch, job)
        else:
            self._start = self._restored(state)
        self._is_restored, self._steps = state is not None, 0
        self._places = self._start.places_of(self._partitions)
        _refuse_what_needs_our_loader(self._start, job, worker.of)

    def state(self) -> dict[str, Any]:
        position = self._start.after(self._job, self._steps, self._places)
        return states.to_document(position, _ONE_WORKER, chunk=[self._chunk, self._beyond])

    def restore_epoch(self) -> None:
        self._dataset.epochs.restore(self._start.epoch, is_used=bool(self._start.steps or self._beyond))

    def begin(self) -> Generator[Any, None, None]:
        epochs = self._dataset.epochs
        epoch = self._start.epoch if self._is_restored else epochs.upcoming
        epochs.move_to(epoch)
        if epoch != self._start.epoch:
            self._start = Position.at_start(self._dataset.tree, epoch, self._job)
            self._places = self._start.places_of(self._partitions)
        return self._samples(epochs.choices)

    def _samples(self, choices: int) -> Generator[Any, None, None]:
        start, size, given = self._start, self._dataset.splitting.batch_size, 0
        has_loader = self._worker.is_a_process or fetching_for.get() is not None
        if has_loader:
            _refuse_partitions_without_batches(self._dataset, self._job)
            self._dataset.epochs.lend(start.epoch, choices)
        with reading(start.tree, len(self._places) or 1) as context, contextlib.ExitStack() as stack:
            turns = deque[tuple[int, Partition]]()
            for number, place in sorted(self._places.items(), key=lambda each: each[1].batches):
                turns.append((number, Partition(start.tree, start.layout, place, context)))
                stack.callback(turns[-1][1].close)
            while turns and self._has_steps_left():
                number, partition = turns[0]
                if (items := self._take(partition, context)) is None:
                    turns.popleft()
                    continue
                for at in range(self._beyond, len(items)):
                    self._beyond, given = at + 1, given + 1
                    if not has_loader and given == (size or 1) + 1:  # more than a look
                        self._dataset.epochs.use_up(start.epoch, choices)
                    yield items[at][0]
                self._places[number], self._beyond, self._steps = partition.place, 0, self._steps + 1
                if items and not size:
                    self._chunk = min(2 * self._chunk, chunk_size(items[-1]))
                turns.rotate(-1)
        self._dataset.epochs.use_up(start.epoch, choices)

    def _take(self, partition: Partition, context: Context) -> list[Item] | None:
        tree = self._start.tree
        keeping = contextlib.nullcontext if self._worker.is_a_process else seeding.generators_kept
        with keeping(), booked_as("parse", tree.pipeline.name):
            if taken := partition.take(self._chunk):
                items, repeats = taken.items, taken.repeats
            elif repeats := partition.lacks:
                items, partition.lacks = stand_ins(tree, partition.place.cursor.serial, 1, context), 0
            else:
                return None
        if repeats:
            events.add(catalogue.SAMPLES_REPEATED, repeats, dataset=tree.pipeline.name, reason="uneven")
        return items

    def _has_steps_left(self) -> bool:
        """The loader takes its workers in turn, from the first."""
        quota, worker = self._start.tree.pipeline.batches_per_epoch, self._worker
        return not quota or (self._start.steps + self._steps) * worker.of + worker.number < quota

    def _restored(self, state: Mapping[str, Any]) -> Position:
        position = states.from_document(self._dataset, state, self._job, _ONE_WORKER, self._partitions)
        if position.layout != self._job.layout or set(position.places or ()) != set(self._partitions):
            raise ConfigurationError(
                "A dataset's own state fits only the same rank, workers and batch size. "
                "shardscope.DataLoader can resume under others."
            )
        if "position" in state:
            with damage_named():
                chunk, beyond = states.fields_of(state)["chunk"]
                self._chunk, self._beyond = in_range(chunk, 1), in_range(beyond)
        return position


def _refuse_what_needs_our_loader(start: Position, job: Job, workers: int) -> None:
    pipeline, partitions = start.tree.pipeline, len(job.partitions)
    if must_vote(Position.at_start(start.tree, 0, job), job):
        raise ConfigurationError(
            f"The {job.ranks} ranks must agree on when an epoch of {pipeline.name!r} ends, which only "
            'shardscope.DataLoader can do. Use that, or batches_per_epoch=, repeat() or uneven="keep". A '
            "dataset with a manifest and no stage that changes the count needs none of these."
        )
    if workers < partitions and partitions % workers:
        raise ConfigurationError(
            f"This loader takes its {workers} workers in turn, so they must divide this rank's "
            f"{partitions} partitions. Change num_workers, or use shardscope.DataLoader."
        )


def _refuse_partitions_without_batches(dataset: Dataset, job: Job) -> None:
    pipeline = dataset.pipeline
    is_batched = dataset.splitting.batch_size or pipeline.gives_batches
    if pipeline.partitions and len(job.partitions) > 1 and not is_batched:
        raise ConfigurationError(
            f"{pipeline.name!r} has partitions=, and cannot keep its batches the same on any ranks and "
            "workers unless it knows their size. Use shardscope.DataLoader, or pass batch_size= to the "
            "dataset too."
        )
