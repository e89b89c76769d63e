"""A dataset without torch: its pipeline, its place in the job, and its epoch."""

import ctypes
import dataclasses
import multiprocessing
from dataclasses import dataclass
from typing import Any

from shardscope import checks
from shardscope.errors import ConfigurationError
from shardscope.pipeline import layouts
from shardscope.pipeline.definition import Pipeline
from shardscope.plan.deal import Layout
from shardscope_telemetry import identity
from shardscope_telemetry.emit import events
from shardscope_telemetry.process import pickling_for_child


@dataclass(frozen=True)
class Splitting:
    """What the user said about batches and ranks."""

    batch_size: int | None = None
    uneven: str | None = None
    rank: int | None = None
    world_size: int | None = None

    def __post_init__(self) -> None:
        checks.one_of("uneven", self.uneven, ("drop", "pad", "keep", None))
        for name, least in (("batch_size", 1), ("rank", 0), ("world_size", 1)):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, checks.whole_number(name, getattr(self, name), least))


class Dataset:
    def __init__(self, pipeline: Pipeline, splitting: Splitting, epoch: int = 0) -> None:
        self.pipeline, self.splitting = pipeline, splitting
        self.epoch_choices = 0  # how often the user has chosen an epoch, which overrules a loader's place
        self._epoch = _shared(epoch)
        events.announce(pipeline.name)
        # Stages or an endless mix may yet make up for a missing manifest, so the loader has the last word.
        ranks, uneven = self.placement()[1], splitting.uneven
        may_change = uneven or not splitting.world_size or identity.placement().world_size > 1
        if not (may_change and layouts.lacks_counts(pipeline, ranks, uneven)):
            self.layout(1, splitting.batch_size or 1)

    @property
    def epoch(self) -> int:
        return int(self._epoch.value)

    def move_to(self, epoch: int) -> None:
        """A loader's own move, which leaves other loaders' places alone."""
        self._epoch.value = epoch

    def choose(self, epoch: int) -> None:
        self.move_to(checks.whole_number("epoch", epoch))
        self.epoch_choices += 1

    def placement(self) -> tuple[int, int]:
        """Asked anew for each pass: frameworks build datasets before they start the process group."""
        found, rank, ranks = identity.placement(), self.splitting.rank, self.splitting.world_size
        if ranks == 1 and rank is None:
            return 0, 1
        rank, ranks = found.rank if rank is None else rank, ranks or found.world_size
        if rank >= ranks:
            raise ConfigurationError(
                f"The rank is {rank} but the world size is {ranks}. Pass both rank= and world_size=."
            )
        return rank, ranks

    def layout(self, workers: int, batch_size: int | None, drop_last: bool = False) -> tuple[int, Layout]:
        """This rank, and the job's layout."""
        if batch_size is None and self.pipeline.batches_per_epoch and not self.pipeline.gives_batches:
            raise ConfigurationError(
                "batches_per_epoch= needs the batch size. "
                "Pass batch_size= to the dataset, or use shardscope.DataLoader."
            )
        (rank, ranks), uneven = self.placement(), self.splitting.uneven
        return rank, layouts.layout_for(self.pipeline, ranks, workers, batch_size or 1, uneven, drop_last)

    def length(self, batch_size: int | None, drop_last: bool = False) -> int:
        """This rank's samples in an epoch. A TypeError is how Python says that there is no length."""
        pipeline = self.pipeline
        known = (
            bool(batch_size or pipeline.gives_batches)
            if pipeline.batches_per_epoch
            else pipeline.shares_state
        )
        if not known:
            advice = "give it both batches_per_epoch= and a batch size"
            if pipeline.in_blocks:
                raise TypeError(f"{pipeline.name!r} has no length that is known ahead. To fix one, {advice}.")
            raise TypeError(f"{pipeline.name!r} has no length. Run `shardscope index` on it, or {advice}.")
        rank, layout = self.layout(1, batch_size, drop_last)
        return layouts.samples_of_rank(pipeline, layout, rank)

    def __getstate__(self) -> dict[str, Any]:
        if not pickling_for_child():  # a copy, which workers of its own must be able to see
            return {**vars(self), "_epoch": self.epoch}
        rank, ranks = self.placement()  # a spawned worker has no process group to ask
        return {**vars(self), "splitting": dataclasses.replace(self.splitting, rank=rank, world_size=ranks)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if isinstance(state["_epoch"], int):
            self._epoch = _shared(state["_epoch"])
        events.announce(self.pipeline.name)


def _shared(epoch: int) -> Any:
    """In shared memory, because a plain attribute never reaches torch's persistent workers."""
    return multiprocessing.RawValue(ctypes.c_int64, epoch)
