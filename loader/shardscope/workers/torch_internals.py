"""All that we need of torch's private parts. A test fails when one of them moves."""

import contextvars
import functools
import random
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import dataloader
from torch.utils.data._utils import collate, fetch, pin_memory, worker

from shardscope.decoding.media import deferral
from shardscope.pipeline import epochs
from shardscope.workers.handover import empty_tensor

_fetching_from = contextvars.ContextVar[Any]("fetching_from", default=None)


def become_worker(number: int, workers: int, base_seed: int, dataset: Any) -> None:
    """What torch's own workers do first. `get_worker_info()` has no public way to be set."""
    seed = base_seed + number
    torch.set_num_threads(1)
    random.seed(seed)
    torch.manual_seed(seed)
    np.random.seed(worker._generate_state(base_seed, number))  # type: ignore[no-untyped-call]
    worker._worker_info = worker.WorkerInfo(id=number, num_workers=workers, seed=seed, dataset=dataset)
    if collate.default_collate_fn_map[torch.Tensor] is collate.collate_tensor_fn:
        collate.default_collate_fn_map[torch.Tensor] = _stacked


def _stacked(batch: list[torch.Tensor], *, collate_fn_map: Any = None) -> torch.Tensor:
    """In a worker, torch would stack each field into a new piece of shared memory, with a descriptor."""
    first = batch[0]
    if first.is_nested or first.layout != torch.strided:
        return collate.collate_tensor_fn(batch, collate_fn_map=collate_fn_map)  # type: ignore[no-any-return]
    large = first.nbytes * len(batch) >= 1 << 20 and first.is_cpu and not first.is_quantized
    if large and all(each.dtype == first.dtype and not each.requires_grad for each in batch):
        return torch.stack(batch, out=empty_tensor((len(batch), *first.shape), first.dtype))
    return torch.stack(batch)


def collate_deferred_images() -> None:
    """Teaches `default_collate`. It goes by a field's first value, which may be a plain array."""
    collate.default_collate_fn_map[deferral.Deferred] = _arrays_or_deferred
    if collate.default_collate_fn_map[np.ndarray] is collate.collate_numpy_array_fn:
        collate.default_collate_fn_map[np.ndarray] = _arrays_or_deferred


def _arrays_or_deferred(batch: list[Any], *, collate_fn_map: Any = None) -> Any:
    if deferral.Deferred not in map(type, batch):
        return collate.collate_numpy_array_fn(batch, collate_fn_map=collate_fn_map)
    if not deferral.can_stack(batch):
        raise RuntimeError("each image in a batch must have the same shape and type")
    return deferral.stacked(batch, is_collated=True)


class _WithNews(NamedTuple):
    """A worker's batch, and the epochs that it has begun since its last."""

    batch: Any
    epochs: dict[int, int]


@functools.cache
def follow_torchs_loaders() -> None:
    """Tells datasets when a pass of torch's or torchdata's loader begins, and when it is more than a look.

    All workers and ranks must agree on both, or they would divide different epochs. Only the trainer's
    process can judge that without regard to timing, and torch has no hook there.
    """
    for kind, name, around in (
        (dataloader._BaseDataLoaderIter, "__init__", _start),
        (dataloader._BaseDataLoaderIter, "_reset", _reset),
        (dataloader._BaseDataLoaderIter, "__next__", _next),
        (fetch._IterableDatasetFetcher, "__init__", _enter_pass),
        (fetch._IterableDatasetFetcher, "fetch", _fetch),
    ):
        setattr(kind, name, _wrapped(getattr(kind, name), around))


def _wrapped(plain: Callable[..., Any], around: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(plain)
    def method(*arguments: Any, **options: Any) -> Any:
        return around(plain, *arguments, **options)

    return method


def _start(plain: Callable[..., None], iterator: Any, loader: Any) -> None:
    """A subclass starts its workers after this, and then calls `_reset`."""
    plain(iterator, loader)
    if isinstance(iterator._dataset, torch.utils.data.IterableDataset):
        iterator._shardscope_begun = {}
        if iterator._num_workers:
            iterator._shardscope_announcement = epochs.Announcement()
            epochs.starting.set(iterator._shardscope_announcement)


def _reset(plain: Callable[..., None], iterator: Any, loader: Any, first_iter: bool = False) -> None:
    """A subclass tells persistent workers of the new pass after this."""
    plain(iterator, loader, first_iter)
    epochs.starting.set(None)
    if not first_iter and hasattr(iterator, "_shardscope_announcement"):
        iterator._shardscope_begun.clear()
        iterator._shardscope_announcement.renew()


def _next(plain: Callable[..., Any], iterator: Any) -> Any:
    if (begun := getattr(iterator, "_shardscope_begun", None)) is None:
        return plain(iterator)
    outer = epochs.fetching_for.set(begun)
    try:
        batch = plain(iterator)
    except StopIteration:
        _use_up(iterator)
        raise
    finally:
        epochs.fetching_for.reset(outer)
    if isinstance(batch, _WithNews):
        iterator._shardscope_announcement.receive(batch.epochs, begun)
        batch = batch.batch
    if iterator._num_yielded > 1:
        _use_up(iterator)
    return batch


def _use_up(iterator: Any) -> None:
    epochs.use_up(iterator._shardscope_begun)
    if iterator._num_workers:
        iterator._shardscope_announcement.was_a_loop = True


def _enter_pass(plain: Callable[..., None], fetcher: Any, dataset: Any, *rest: Any, **options: Any) -> None:
    if epochs.followed and _is_the_workers(dataset):
        epochs.followed.enter_pass()
    _reading(dataset, plain, fetcher, dataset, *rest, **options)


def _fetch(plain: Callable[..., Any], fetcher: Any, *rest: Any, **options: Any) -> Any:
    batch, followed = _reading(fetcher.dataset, plain, fetcher, *rest, **options), epochs.followed
    if followed and followed.unsent and _is_the_workers(fetcher.dataset):
        batch, followed.unsent = _WithNews(batch, followed.unsent), {}
    return batch


def _reading(dataset: Any, function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    outer = _fetching_from.set(dataset)
    try:
        return function(*arguments, **options)
    finally:
        _fetching_from.reset(outer)


def loaders_dataset() -> Any:
    """What the loader that is reading here was given, if there is one."""
    given = _fetching_from.get()
    return getattr(worker.get_worker_info(), "dataset", None) if given is None else given


def _is_the_workers(dataset: Any) -> bool:
    """A wrapper may run a further loader within the worker."""
    return getattr(worker.get_worker_info(), "dataset", None) is dataset


def pinner() -> Callable[[Any], Any] | None:
    """What pins a batch as torch's own loader does. A tensor that is pinned already stays as it is."""
    if not torch.accelerator.is_available() or str(torch.accelerator.current_accelerator()) == "mps":
        warnings.warn("pin_memory=True has no effect, since no accelerator here can use it.", stacklevel=2)
        return None
    return pin_memory.pin_memory
