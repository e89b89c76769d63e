"""All that we need of torch's private parts. A test fails when one of them moves."""

import functools
import random
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils.data import dataloader
from torch.utils.data._utils import collate, pin_memory, worker

from shardscope.decoding.media import deferral
from shardscope.pipeline import epochs
from shardscope.workers.handover import empty_tensor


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


@functools.cache
def follow_torchs_loaders() -> None:
    """Tells datasets when a pass of torch's own loader, or torchdata's, has been more than a look.

    Ranks must agree on that, or they would divide different epochs. Workers cannot judge it, since how far
    they have read ahead is a matter of timing, and torch has no hook in the trainer's process.
    """
    plain = dataloader._BaseDataLoaderIter.__next__

    @functools.wraps(plain)
    def __next__(self: Any) -> Any:
        if not isinstance(self._dataset, torch.utils.data.IterableDataset):
            return plain(self)
        outer = epochs.fetching_for.set(self._base_seed)
        try:
            batch = plain(self)
        except StopIteration:
            _note_progress(self, has_ended=True)
            raise
        finally:
            epochs.fetching_for.reset(outer)
        _note_progress(self, has_ended=False)
        return batch

    dataloader._BaseDataLoaderIter.__next__ = __next__  # type: ignore[method-assign]


def _note_progress(iterator: Any, has_ended: bool) -> None:
    """What was lent is kept here, since a look within the loop borrows the same datasets."""
    lent = vars(iterator).setdefault("_shardscope_lent", {})
    if has_ended or not lent or iterator._num_yielded % 16 == 1:  # a wrapper may begin a dataset late
        lent |= epochs.lent_to(iterator._base_seed)
    if has_ended or iterator._num_yielded > 1:
        for each, arguments in lent.items():
            each.use_up(*arguments)


def pinner() -> Callable[[Any], Any] | None:
    """What pins a batch as torch's own loader does. A tensor that is pinned already stays as it is."""
    if not torch.accelerator.is_available() or str(torch.accelerator.current_accelerator()) == "mps":
        warnings.warn("pin_memory=True has no effect, since no accelerator here can use it.", stacklevel=2)
        return None
    return pin_memory.pin_memory
