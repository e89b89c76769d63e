"""A torch sampler as the engine needs it: one order for the whole job, which can be drawn again."""

import base64
import contextlib
import copy
import itertools
import operator
import random
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import DistributedSampler, Sampler

from shardscope.errors import ConfigurationError
from shardscope.pipeline import lookup
from shardscope.pipeline.spec.definition import Input
from shardscope.pipeline.stages import seeding
from shardscope.plan import stable
from shardscope.plan.sampling import Sampled
from shardscope_telemetry.emit import stages, trainer
from shardscope_telemetry.process import pickling_for_child

_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
# A sampler without a length is taken to be endless beyond this many indices, or as many laps if that is more.
_MOST_INDICES, _MOST_LAPS = 10_000_000, 16
_LONGEST = 1 << 32


class _OurEpoch(int):
    """Tells an epoch that the loader gave a sampler from one that the user did."""


class TorchSampling:
    def __init__(self, sampler: Iterable[Any], gives_batches: bool, input: Input) -> None:
        self.gives_batches, self._sampler, self._input = gives_batches, sampler, input
        self._parts = list(_parts_of(sampler, depth=4))
        self._latest: tuple[int, list[Any], list[Any]] | None = (
            None  # an epoch, and generators around its draw
        )
        self.share = next(filter(None, map(_share_of, self._parts)), None)  # a rank, and how many there are
        # torch's own says what the whole job's order is. Any other is known only by this rank's share.
        self._is_torchs = type(sampler).__iter__ is DistributedSampler.__iter__
        self._copies = self.share[1] if self.share and not self._is_torchs else 1
        if self._copies > 1 and input.bans:
            raise ConfigurationError(
                f"{type(sampler).__name__} divides the data between ranks in a way of its own, and exclude() "
                "would make their shares unequal. Use select(), or a sampler for the whole job."
            )

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | ({"_sampler": (), "_parts": []} if pickling_for_child() else {})

    @property
    def drops_uneven(self) -> bool:
        return self._is_torchs and bool(getattr(self._sampler, "drop_last", False))

    @property
    def size(self) -> int | None:
        length = _length_of(self._for_the_job())
        return None if length is None or self._input.bans else length * self._copies

    def chosen_epoch(self) -> int | None:
        """The one that the user has given the sampler since this was last asked."""
        given = [each.epoch for each in self._with_epochs() if type(each.epoch) is not _OurEpoch]
        for each in self._with_epochs():
            each.epoch = _OurEpoch(each.epoch)
        return int(given[0]) if given else None

    def set_epoch(self, epoch: int) -> None:
        for each in self._parts:
            if hasattr(each, "set_epoch"):
                each.set_epoch(epoch)
        self.chosen_epoch()

    def draw(self, epoch: int) -> Sampled:
        before = self.generators(epoch)
        self._set_generators(before)
        if self._with_epochs():  # otherwise it cannot be told whether the user has given it another
            self.set_epoch(epoch)
        name = self._input.source.name
        with seeding.generators_kept(), trainer.preparing(name, "sampler"), stages.starting_up(name):
            seeding.seed(stable.number("sampler", self._input.seed), epoch)
            indices, bounds = self._listed()
        self._latest = epoch, before, self._states()
        indices = lookup.checked_indices(self._input, indices).astype(np.min_scalar_type(self._input.size))
        return Sampled(indices, bounds, self._copies)

    def generators(self, epoch: int) -> list[Any]:
        now, latest = self._states(), self._latest
        return latest[1] if latest and (latest[0], latest[2]) == (epoch, now) else now

    def restore(self, epoch: int, generators: list[Any]) -> None:
        if len(generators) != len(self._generators()):
            raise ConfigurationError(
                f"The sampler had {len(generators)} random generators of its own in this state, and "
                f"has {len(self._generators())}. Build it as it was, or start without the state."
            )
        self._set_generators(generators)
        self.set_epoch(epoch)
        self._latest = None

    @contextlib.contextmanager
    def kept(self) -> Iterator[None]:
        latest, states, epochs = self._latest, self._states(), [each.epoch for each in self._with_epochs()]
        try:
            yield
        finally:
            self._set_generators(states)
            self._latest = latest
            for epoch in epochs[:1]:
                self.set_epoch(int(epoch))

    def _for_the_job(self) -> Any:
        if not self._is_torchs:
            return self._sampler
        whole: Any = copy.copy(self._sampler)
        whole.rank, whole.num_replicas = 0, 1
        whole.num_samples = whole.total_size = len(whole.dataset)
        return whole

    def _listed(self) -> tuple[Any, Any]:
        sampler, sizes = self._for_the_job(), [0]
        length = _length_of(sampler)
        most = max(_MOST_INDICES, _MOST_LAPS * self._input.size) if length is None else _LONGEST

        def batches() -> Iterator[list[Any]]:
            for batch in filter(None, map(list, sampler)):
                sizes.append(len(batch))
                yield batch

        given = itertools.chain.from_iterable(batches()) if self.gives_batches else sampler
        is_endless = (length or 0) > _LONGEST
        try:
            indices = np.fromiter(
                map(operator.index, itertools.islice(given, 0 if is_endless else most + 1)), np.int64
            )
        except TypeError as error:
            wanted = "lists of whole numbers" if self.gives_batches else "whole numbers"
            error.add_note(
                f"{type(sampler).__name__} must give {wanted}, which are positions in the dataset."
            )
            raise
        if is_endless or len(indices) > most:
            raise ConfigurationError(
                f"{type(sampler).__name__} gives over {most:,} indices, and an epoch's are listed before it "
                "starts. Make it end, and loop over epochs."
            )
        return indices, np.cumsum(sizes) if self.gives_batches else None

    def _with_epochs(self) -> list[Any]:
        settable = (each for each in self._parts if hasattr(each, "set_epoch"))
        return [each for each in settable if isinstance(_attributes(each).get("epoch"), int | np.integer)]

    def _generators(self) -> list[Any]:
        found = (value for each in self._parts for value in _attributes(each).values())
        return [
            each for each in found if isinstance(each, _GENERATORS) and each is not torch.default_generator
        ]

    def _states(self) -> list[Any]:
        return list(map(_state_of, self._generators()))

    def _set_generators(self, states: list[Any]) -> None:
        for generator, state in zip(self._generators(), states, strict=True):
            if isinstance(generator, torch.Generator):
                generator.set_state(torch.tensor(list(base64.b64decode(state)), dtype=torch.uint8))
            elif isinstance(generator, random.Random):
                generator.setstate((state[0], tuple(state[1]), state[2]))
            elif isinstance(generator, np.random.RandomState):
                generator.set_state(state)
            else:
                generator.bit_generator.state = state


def _state_of(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return base64.b64encode(generator.get_state().numpy().tobytes()).decode()
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.RandomState):
        return _plain(generator.get_state(legacy=False))
    return _plain(generator.bit_generator.state)


def _plain(state: Any) -> Any:
    if isinstance(state, dict):
        return {name: _plain(each) for name, each in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state


def _attributes(sampler: object) -> dict[str, Any]:
    return getattr(sampler, "__dict__", {})


def _parts_of(sampler: object, depth: int) -> Iterator[Any]:
    """It, and the samplers that it wraps."""
    yield sampler
    for name, value in _attributes(sampler).items() if depth else ():
        if isinstance(value, Sampler) or (name.endswith("sampler") and isinstance(value, Iterable)):
            yield from _parts_of(value, depth - 1)


def _share_of(sampler: object) -> tuple[int, int] | None:
    rank = getattr(sampler, "rank", None)
    ranks = getattr(sampler, "num_replicas", None) or getattr(sampler, "world_size", None)
    return (rank, ranks) if isinstance(rank, int) and isinstance(ranks, int) else None


def _length_of(sampler: Any) -> int | None:
    try:
        return len(sampler)
    except (TypeError, NotImplementedError):
        return None
