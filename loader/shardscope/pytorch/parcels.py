"""Batches that are quick to make travel several to a message, since a message can cost more than they do."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Protocol, TypeVar

_MOST = 6
_PACKING_SECONDS = 0.005


class _FromWorker(Protocol):
    @property
    def worker(self) -> int: ...


T = TypeVar("T", bound=_FromWorker)


def packed(items: Iterable[T], rounds_taken: Callable[[], int]) -> Iterator[list[T]]:
    """In a worker. `rounds_taken` is about how many items the trainer has had from each worker."""
    parcel: list[T] = []
    began = time.perf_counter()
    try:
        for made, item in enumerate(items, 1):
            parcel.append(item)
            # A worker that is far ahead sends singly, or it would pile up behind a slower one.
            ahead = made - rounds_taken() > 3 * _MOST
            if ahead or len(parcel) == _MOST or time.perf_counter() - began > _PACKING_SECONDS:
                full, parcel = parcel, []
                yield full
                began = time.perf_counter()
    except Exception:
        if parcel:
            yield parcel
        raise
    if parcel:
        yield parcel


def unpacked(parcels: Iterator[list[T]], workers: int, first: int) -> Iterator[list[T]]:
    """In the trainer: one item from each worker in turn, starting with `first`, as if each came alone.

    Each list goes as far as it can without waiting for another parcel.
    """
    queues: list[deque[T]] = [deque() for _ in range(workers)]
    ended = [False] * workers
    turn, last_sender = first, first - 1
    while not all(ended) or any(queues):
        while not queues[turn] and not ended[turn]:
            parcel = next(parcels, None)
            # torch asks the workers in turn, and passes over only those that have ended.
            passed = workers if parcel is None else (parcel[0].worker - last_sender - 1) % workers
            for step in range(passed):
                ended[(last_sender + 1 + step) % workers] = True
            if parcel:
                last_sender = parcel[0].worker
                queues[last_sender] += parcel
        ready = []
        while queues[turn] or (ended[turn] and any(queues)):
            if queues[turn]:
                ready.append(queues[turn].popleft())
            turn = (turn + 1) % workers
        if ready:
            yield ready
        elif ended[turn]:
            turn = (turn + 1) % workers
