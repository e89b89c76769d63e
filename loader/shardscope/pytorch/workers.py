"""The torch loader inside ours, which runs `Batches` in the workers."""

import contextlib
import itertools
import time
from collections.abc import Generator, Iterator
from typing import Any

import torch.utils.data

from shardscope.errors import ConfigurationError
from shardscope.formats.numbered import unchanged
from shardscope.plan.state import Progress
from shardscope.pytorch.batches import Batches, Delivery, Orders
from shardscope.pytorch.inbox import Inbox

_PASSED_ON = (
    "num_workers",
    "pin_memory",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
    "generator",
    "prefetch_factor",
    "persistent_workers",
    "pin_memory_device",
    "in_order",
)


class Workers:
    def __init__(self) -> None:
        self._persistent: torch.utils.data.DataLoader[Any] | None = None
        self._inbox: Inbox | None = None
        self._starts = 0

    def deliveries(self, loader: Any, progress: Progress, rank: int) -> Generator[Delivery, None, None]:
        """What is left of a pass. The caller moves `progress` on with each delivery."""
        while True:
            with self._started(loader, progress, rank) as deliveries:
                start = self._starts
                for delivery in deliveries:
                    yield delivery
                    if start != self._starts and loader.persistent_workers:
                        break  # another pass has had the workers since, so resume them from `progress`
                else:
                    return
            if not getattr(loader, "in_order", True):
                raise ConfigurationError(
                    "Another pass over this loader took its persistent workers, and with in_order=False "
                    "this one cannot be picked up again. Give the other pass a loader of its own."
                )

    @contextlib.contextmanager
    def _started(self, loader: Any, progress: Progress, rank: int) -> Iterator[Iterator[Delivery]]:
        self._starts += 1
        if self._inbox and loader.persistent_workers:
            self._inbox.close()  # of a pass that was left open
            if self._inbox.still_receiving:  # and would take this pass's messages
                self._persistent = None
        inner = _inner_loader(loader) if self._persistent is None else self._persistent
        self._persistent = inner if loader.persistent_workers else None
        assert isinstance(inner.dataset, Batches)
        inner.dataset.post(Orders(progress, rank, time.time()))
        messages = iter(inner)
        lists = inner.dataset.unpack(messages, progress, getattr(loader, "in_order", True))
        inbox = self._inbox = Inbox.around(messages, lists)
        try:
            yield itertools.chain.from_iterable(inbox or lists)
        finally:
            if inbox:
                inbox.close()
            if loader.num_workers and not loader.persistent_workers:
                # Now, rather than whenever the garbage collector gets past a traceback.
                messages._shutdown_workers()  # type: ignore[attr-defined]


def _inner_loader(loader: Any) -> torch.utils.data.DataLoader[Any]:
    batches = Batches(loader.dataset, loader.collate_fn, loader.batch_size is not None, loader.num_workers)
    options = {name: getattr(loader, name) for name in _PASSED_ON if hasattr(loader, name)}
    return torch.utils.data.DataLoader(batches, batch_size=None, collate_fn=unchanged, **options)
