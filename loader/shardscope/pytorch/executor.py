"""Runs a loader's passes as torch's arguments say: in worker processes, or in the trainer's own."""

import contextlib
import multiprocessing
from collections.abc import Callable, Generator
from typing import Any

import torch
from torch.utils.data import DataLoader, default_collate, default_convert

from shardscope.pipeline import in_process
from shardscope.pipeline.collating import Collation
from shardscope.pipeline.definition import Pipeline
from shardscope.pipeline.deliveries import Assignment, Delivery, deliveries, keeps_users_seeds
from shardscope.plan import stable
from shardscope.pytorch.mover import BatchMover, PendingBatch
from shardscope.pytorch.settings_in_force import describe
from shardscope.workers.pool import Pool
from shardscope.workers.process import Setup
from shardscope_telemetry.emit import events


def seeds_batches(loader: DataLoader[Any], pipeline: Pipeline) -> bool:
    draws = pipeline.calls_user_code or loader.collate_fn not in (default_collate, default_convert)
    return draws and not (loader.generator is not None and keeps_users_seeds(pipeline))


class Executor:
    """Holds no reference to its loader, so that persistent workers end as soon as the loader is dropped."""

    def __init__(self) -> None:
        self._persistent: Pool | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Executor, ()

    def deliveries(
        self,
        loader: DataLoader[Any],
        pipeline: Pipeline,
        mover: BatchMover | None,
        assignment: Assignment,
        on_arrival: Callable[[Delivery], None] | None,
    ) -> Generator[Delivery, None, None]:
        describe(loader, pipeline, assignment.state.layout)
        collation = Collation(
            loader.collate_fn, default_collate, loader.batch_size is not None, pipeline.gives_batches
        )

        def arrived(delivery: Delivery) -> Delivery:
            if on_arrival:
                on_arrival(delivery)
            return (
                delivery._replace(batch=PendingBatch(delivery.batch))
                if mover and delivery.samples
                else delivery
            )

        if loader.num_workers:
            pool = self._pool(loader, pipeline, collation, assignment)
            yield from pool.run(
                assignment,
                arrived,
                loader.timeout,
                getattr(loader, "in_order", True),
                mover.stock.take if mover and mover.stock else None,
                mover.comes_next if mover and mover.device else None,
            )
            return
        with contextlib.closing(deliveries(pipeline, assignment, collation)) as made:
            # The user's own collate_fn may fill the same buffer for every batch.
            kept = in_process.keeping_generators(
                made, assignment.state.layout.batch_size, may_run_ahead=loader.collate_fn is default_collate
            )
            yield from map(arrived, kept if assignment.seeding else made)

    def _pool(
        self, loader: DataLoader[Any], pipeline: Pipeline, collation: Collation, assignment: Assignment
    ) -> Pool:
        workers = min(loader.num_workers, assignment.state.layout.workers)
        if (
            self._persistent
            and self._persistent.setup.workers == workers
            and self._persistent.setup.pipeline is pipeline  # a loaded state may have moved it to its commit
            and self._persistent.close.still_active()
        ):
            return self._persistent
        if workers < loader.num_workers:
            why = "partitions" if pipeline.partitions else "shards without a manifest"
            events.note_once(
                "warning",
                f"Only {workers} of the {loader.num_workers} workers start: this rank has no more {why}.",
                dataset=pipeline.name,
            )
        seed, prefetch = _base_seed(loader, pipeline, assignment), max(loader.prefetch_factor or 0, 1)
        setup = Setup(
            loader.dataset,
            pipeline,
            collation,
            loader.worker_init_fn,
            seed,
            workers,
            prefetch,
            loader.persistent_workers,
        )
        pool = Pool(loader.multiprocessing_context or multiprocessing.get_context(), setup)
        self._persistent = pool if loader.persistent_workers else None
        return pool


def _base_seed(loader: DataLoader[Any], pipeline: Pipeline, assignment: Assignment) -> int:
    """What `get_worker_info().seed` counts from: drawn as torch does, where the user may rely on that."""
    generator, state = loader.generator, assignment.state
    if generator is None and (loader.worker_init_fn is None or pipeline.has_stages or pipeline.partitions):
        return (
            stable.number("workers", [each.seed for each in pipeline.inputs], state.epoch, assignment.rank)
            >> 2
        )
    if generator is None and state.started:  # a resume takes nothing from the trainer's generator
        generator = torch.Generator().set_state(torch.get_rng_state())
    return int(torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator))
