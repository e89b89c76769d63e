"""Pinned memory that a batch's large tensors are received into, so that pinning them costs no copy."""

import threading
from collections import deque
from collections.abc import Sequence

import torch


def allocate(size: int) -> torch.Tensor:
    """torch's allocator uses a buffer again once it is dropped and the device has read it."""
    return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)


class PinnedStock:
    """The threads that receive batches take from it. Only the trainer's allocates, since that calls CUDA.

    Each batch that the trainer takes makes way for one more, so the stock is never larger than the prefetch.
    """

    def __init__(self) -> None:
        self._spare: list[torch.Tensor] = []  # oldest first
        self._owed: deque[list[int]] = deque()  # the sizes that each batch took or lacked
        self._lock = threading.Lock()

    def take(self, sizes: Sequence[int]) -> list[torch.Tensor | None]:
        """For one batch: bytes of each size, or None where the stock has no such buffer."""
        with self._lock:
            found = [self._fitting(size) for size in sizes]
            self._owed.append(
                [size if each is None else len(each) for size, each in zip(sizes, found, strict=True)]
            )
            del self._spare[: sum(each is None for each in found)]  # of sizes that are no longer wanted
        return [None if each is None else each[:size] for size, each in zip(sizes, found, strict=True)]

    def refill(self) -> None:
        """Allocate again what the oldest batch took or lacked."""
        fresh = [allocate(size) for size in self._owed.popleft()] if self._owed else []
        with self._lock:
            self._spare += fresh

    def _fitting(self, size: int) -> torch.Tensor | None:
        fits = ((each.numel(), at) for at, each in enumerate(self._spare) if size <= each.numel() <= 4 * size)
        best = min(fits, default=None)
        return None if best is None else self._spare.pop(best[1])
