"""Sees into a torch `DataLoader`: counts its samples, and samples the lines that make them."""

import contextlib
import functools
import itertools
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from shardscope_telemetry import periods, stacks
from shardscope_telemetry.catalogue import SAMPLES
from shardscope_telemetry.emit import events, stages
from shardscope_telemetry.emit.runtime import runtime
from shardscope_telemetry.findings import Finding
from shardscope_telemetry.loaders import loaders

T = TypeVar("T")

# torch calls the dataset and the collation from this private module, in a worker or not.
_FETCHER = "torch/utils/data/_utils/fetch.py"
_OPTIONS = {
    "batch_size": "batch_size",
    "workers": "num_workers",
    "prefetch": "prefetch_factor",
    "persistent": "persistent_workers",
    "pin_memory": "pin_memory",
}


@contextlib.contextmanager
def probed(loader: object, dataset: str) -> Iterator[None]:
    """Around `iter(loader)`. The iterator keeps the probes, and the loader is left as it was."""
    fields = getattr(loader, "__dict__", {})
    own = {name: fields[name] for name in ("collate_fn", "worker_init_fn", "batch_sampler") if name in fields}
    if len(own) < 3 or isinstance(own["collate_fn"], _CountingCollate):
        yield
        return
    note_options(loader, dataset)
    fields["collate_fn"] = _CountingCollate(dataset, own["batch_sampler"] is not None, own["collate_fn"])
    fields["worker_init_fn"] = functools.partial(_start_worker, dataset, own["worker_init_fn"])
    try:
        yield
    finally:
        fields.update(own)


def note_options(loader: object, dataset: str) -> None:
    """For the record, so that two runs can be compared."""
    given = {name: getattr(loader, attribute, None) for name, attribute in _OPTIONS.items()}
    loaders.get().options[dataset] = {name: value for name, value in given.items() if isinstance(value, int)}


def probed_pass(loader: object, dataset: str, start: Callable[[], Iterator[T]]) -> Iterator[T]:
    """The batches of `start()`. Without workers they are made in this thread, so it is sampled too."""
    samplers, sampler = runtime.get().recorder.samplers, _sampler(dataset)
    samplers.append(sampler)
    try:
        with probed(loader, dataset):
            batches = start()
        for batch in batches:  # noqa: UP028 - `yield from` would close the user's generator with the pass
            yield batch
    finally:
        samplers.remove(sampler)


def _start_worker(dataset: str, start: Callable[[int], None] | None, worker: int) -> None:
    with contextlib.suppress(Exception):
        runtime.get().ensure_started().samplers.append(_sampler(dataset))
    if start:
        start(worker)


class _CountingCollate:
    def __init__(self, dataset: str, is_batched: bool, collate: Callable[[Any], Any]) -> None:
        self._dataset, self._is_batched, self._collate = dataset, is_batched, collate
        self._made = time.perf_counter()

    def __call__(self, samples: Any) -> Any:
        with contextlib.suppress(Exception):
            if not self._is_counted_already:
                events.add(SAMPLES, len(samples) if self._is_batched else 1, dataset=self._dataset)
        return self._collate(samples)

    @functools.cached_property
    def _is_counted_already(self) -> bool:
        """Whether a `StreamingDataset`, however it is wrapped, had a part in the first batch."""
        clock = stages.clock()
        return bool(clock.dataset) and clock.entered > self._made


def _is_look_up(frames: list[stacks.Frame]) -> bool:
    return any(function == "__getitem__" for _, _, function in frames)


def _sampler(dataset: str) -> Callable[[], None]:
    thread, clock, recorder = threading.get_ident(), stages.clock(), runtime.get().recorder

    def look() -> None:
        frames = stacks.of_thread(thread)
        called = list(itertools.takewhile(lambda frame: not frame[0].endswith(_FETCHER), frames))
        # Our own stages have their own sampler, and reads count only where the user's code asks for them.
        if 0 < len(called) < len(frames) and (
            not clock.stage or (clock.stage == "storage" and _is_look_up(called))
        ):
            where = stacks.sampled(called)._asdict()
            recorder.add_finding(
                Finding("hot_line", dataset, periods.LOOK, time.time(), detail=clock.stage, **where)
            )

    return look
