"""What runs in the workers of our DataLoader: whole batches, each with the cursor that it leaves."""

import contextlib
import functools
import gc
import pickle
import time
from collections.abc import Callable, Generator, Iterator
from typing import Any, NamedTuple

import torch
from torch.utils.data import IterableDataset, get_worker_info

from shardscope.plan.state import Progress
from shardscope.pytorch import parcels
from shardscope.pytorch.dataset import StreamingDataset, shared_zeros
from shardscope.pytorch.readers import open_reader
from shardscope_telemetry import catalogue
from shardscope_telemetry.emit import events, stages


class Orders(NamedTuple):
    """What the workers must know about the pass that is starting."""

    progress: Progress
    rank: int
    began: float


class Delivery(NamedTuple):
    batch: Any
    samples: int  # 0 when all were skipped: the place moves on, but the trainer gets nothing
    skipped: int
    worker: int
    cursor: Any


class Batches(IterableDataset[list[Delivery]]):
    def __init__(
        self, dataset: StreamingDataset, collate: Callable[[Any], Any], batched: bool, workers: int
    ) -> None:
        self._dataset = dataset
        self._collate = collate
        self._batched = batched
        # Shared memory, since persistent workers got their copy of this object before the pass began.
        size = (16 << 10) * (4 + workers * len(dataset._recipe.ingredients))
        self._mailbox = shared_zeros(size, torch.uint8)
        self._rounds_taken = shared_zeros(1, torch.int64)

    def __getattr__(self, name: str) -> Any:
        # A worker_init_fn finds this object in get_worker_info().dataset, and expects the user's.
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._dataset, name)

    def post(self, orders: Orders) -> None:
        data = pickle.dumps(orders)
        self._rounds_taken.zero_()
        self._mailbox.numpy().data[: len(data)] = data

    def unpack(
        self, messages: Iterator[list[Delivery]], progress: Progress, in_order: bool
    ) -> Iterator[list[Delivery]]:
        """The trainer's end of a pass."""
        workers, rounds, count = progress.layout.workers, self._rounds_taken.numpy(), 0
        for ready in parcels.unpacked(messages, workers, progress.next_worker) if in_order else messages:
            count += len(ready)
            rounds[0] = count // workers
            yield ready

    def __iter__(self) -> Iterator[list[Delivery]]:
        with contextlib.closing(self._deliveries()) as deliveries:
            if get_worker_info():
                _tune_worker()
                yield from parcels.packed(deliveries, self._rounds_taken.numpy().item)
            else:
                yield from ([delivery] for delivery in deliveries)

    def _deliveries(self) -> Generator[Delivery, None, None]:
        progress, rank, began = pickle.loads(self._mailbox.numpy().data)
        recipe, layout, info = self._dataset._recipe, progress.layout, get_worker_info()
        # torch always asks its first worker first, so after a resume that one plays the next in turn.
        worker = ((info.id if info else 0) + progress.next_worker) % layout.workers
        clock = stages.clock()
        with contextlib.closing(open_reader(recipe, progress, rank, worker)) as reader:
            events.add(
                catalogue.STAGE_SECONDS, max(time.time() - began, 0), dataset=recipe.name, stage="startup"
            )
            while (samples := reader.take(layout.batch_size)) is not None:
                if layout.drop_last and len(samples) < layout.batch_size:
                    events.add(catalogue.SAMPLES_SKIPPED, len(samples), dataset=recipe.name, reason="uneven")
                    samples = []
                interrupted = clock.switch("collate", recipe.name)
                try:
                    batch = self._collate(samples if self._batched else samples[0]) if samples else None
                finally:
                    clock.switch(interrupted)
                yield Delivery(
                    batch, len(samples), reader.gaps, worker, None if recipe.indexed else reader.cursor
                )


@functools.cache
def _tune_worker() -> None:
    # A full collection would visit every object inherited from the trainer, and so copy its page.
    gc.freeze()
    # Once glibc has seen a block this large freed, it keeps a batch's memory for the next batch.
    bytes(16 << 20)
