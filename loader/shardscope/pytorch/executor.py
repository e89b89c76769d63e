"""Runs a loader's passes as torch's arguments say: in worker processes, or in the trainer's own."""

import contextlib
import multiprocessing
from collections.abc import Generator, Iterator
from typing import Any

from torch.utils.data import DataLoader, default_collate, default_convert

from shardscope.pipeline.run import in_process
from shardscope.pipeline.run.collating import Collation
from shardscope.pipeline.run.deliveries import Assignment, Delivery, deliveries
from shardscope.pipeline.run.passes import Pass, Runner
from shardscope.plan import stable
from shardscope.pytorch import cuda
from shardscope.pytorch.deferred.packing import deferring_deliveries
from shardscope.pytorch.mover import BatchMover, checked_device
from shardscope.pytorch.settings_in_force import describe
from shardscope.workers.pool import Pool
from shardscope.workers.process import Make, Setup
from shardscope_telemetry.emit import events


class Executor:
    """Holds no reference to its loader, so that persistent workers end as soon as the loader is dropped."""

    def __init__(self) -> None:
        self._persistent: Pool | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Executor, ()

    @contextlib.contextmanager
    def runner(self, loader: DataLoader[Any], running: Pass, mover: BatchMover | None) -> Iterator[Runner]:
        tree, collate = running.start.tree, loader.collate_fn
        describe(loader, tree, running.job, running.start.steps)
        is_users = collate not in (default_collate, default_convert)
        collation = Collation(
            collate, default_collate, loader.batch_sampler is not None, tree.pipeline.gives_batches, is_users
        )
        make = deferring_deliveries if _can_decode(loader) else deliveries
        pool = self._pool(loader, running, collation, make) if loader.num_workers else None

        def arrived(delivery: Delivery) -> Delivery:
            if mover and delivery.rows:
                return delivery._replace(batch=mover.arrived(delivery.batch, tree.pipeline.name))
            return delivery

        def run(assignment: Assignment) -> Generator[Delivery, None, None]:
            if pool:
                yield from pool.run(
                    assignment,
                    arrived,
                    loader.timeout,
                    getattr(loader, "in_order", True),
                    mover.stock.take if mover and mover.stock else None,
                    mover.comes_next if mover and mover.device else None,
                )
                return
            with contextlib.closing(make(tree, assignment, collation)) as made:
                # The user's own collate_fn may fill the same buffer for every batch.
                kept = in_process.keeping_generators(made, assignment.layout.batch_size, not is_users)
                yield from map(arrived, kept if tree.root.draws or is_users else made)

        try:
            yield run
        finally:
            if pool and not loader.persistent_workers:
                pool.stop()

    def _pool(self, loader: DataLoader[Any], running: Pass, collation: Collation, make: Make) -> Pool:
        tree, job, kept = running.start.tree, running.job, self._persistent
        workers = min(loader.num_workers, len(job.partitions))
        # A loaded state has a tree of its own.
        is_alike = (
            kept
            and kept.setup.tree is tree
            and (kept.setup.workers, kept.setup.deliveries) == (workers, make)
        )
        if kept and is_alike and kept.close.still_active():
            return kept
        if workers < loader.num_workers:
            events.note_once(
                "warning",
                f"Only {workers} of the {loader.num_workers} workers start: the rank has no more partitions.",
                dataset=tree.pipeline.name,
            )
        setup = Setup(
            loader.dataset,
            tree,
            collation,
            loader.worker_init_fn,
            # What `get_worker_info().seed` counts from.
            stable.number(
                "workers", [each.seed for each in tree.pipeline.inputs], running.start.epoch, job.rank
            )
            >> 2,
            workers,
            max(loader.prefetch_factor or 0, 1),
            persistent=loader.persistent_workers or job.ranks > 1,  # which may have steps to fill
            deliveries=make,
        )
        pool = Pool(loader.multiprocessing_context or multiprocessing.get_context(), setup)
        self._persistent = pool if loader.persistent_workers else None
        return pool


def _can_decode(loader: DataLoader[Any]) -> bool:
    """Whether `images.deferred` may leave its work to the GPU. Samples that are not batched gain nothing."""
    device = cuda.device_at(checked_device(getattr(loader, "device", None)))
    return device is not None and loader.collate_fn is not default_convert and device.can_decode()
