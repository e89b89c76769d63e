"""The callback for PyTorch Lightning. No loader imports this file, since Lightning is optional."""

import dataclasses
import sys
from typing import TYPE_CHECKING, Any

import torch.distributed

from shardscope import checks
from shardscope.errors import ConfigurationError
from shardscope.integrations.callers import warn_of_unknown_version
from shardscope.integrations.figures import Figures
from shardscope.pipeline.tracker import Tracker
from shardscope.plan.state_format import KIND, merge_states
from shardscope_telemetry import settings

if TYPE_CHECKING:
    from lightning.pytorch import Callback, Trainer
else:
    # It is published under two names, and a trainer takes only the callbacks of its own.
    _uses_old_name = "pytorch_lightning" in sys.modules and "lightning.pytorch" not in sys.modules
    _package = "pytorch_lightning" if _uses_old_name else "lightning.pytorch"
    Callback = checks.optional_module(_package, "lightning", "ShardscopeCallback").Callback

__all__ = ["ShardscopeCallback"]

_STATES_BY_RANK = "shardscope_states_by_rank"


class ShardscopeCallback(Callback):
    """Sends rank 0's figures to the trainer's loggers, and completes what Lightning restores."""

    def __init__(self) -> None:
        self._figures = Figures()
        self._logged_step: int | None = None

    def on_train_start(self, trainer: "Trainer", *_: Any) -> None:
        self._figures = Figures()
        for tracker in _trackers(trainer):
            tracker.states_are_gathered = True
        _recount_batches(trainer)

    def on_train_batch_end(self, trainer: "Trainer", *_: Any) -> None:
        every = trainer.log_every_n_steps  # type: ignore[attr-defined]
        if every and trainer.global_step % every == 0:
            self._log(trainer)

    def on_train_epoch_end(self, trainer: "Trainer", *_: Any) -> None:
        self._log(trainer)

    def on_save_checkpoint(self, trainer: "Trainer", module: Any, checkpoint: dict[str, Any]) -> None:
        # Lightning stores rank 0's state alone, which may say nothing about the others.
        states = _loader_states(checkpoint)
        if not states and _trackers(trainer) and trainer.state.fn == "fit" and "loops" in checkpoint:
            warn_of_unknown_version("Lightning", "its checkpoints lack the loader's place")
        if trainer.world_size > 1 and any(map(_is_of_one_rank, states)):
            by_rank: list[Any] = [None] * trainer.world_size
            torch.distributed.all_gather_object(by_rank, states)
            for at, state in enumerate(states):
                # A dataset with world_size=1 is read whole by every rank.
                if _is_of_one_rank(state) and state["layout"]["ranks"] > 1:
                    states[at] = merge_states([each[at] for each in by_rank])
                elif _is_of_one_rank(state):
                    checkpoint[_STATES_BY_RANK] = by_rank

    def on_load_checkpoint(self, trainer: "Trainer", module: Any, checkpoint: dict[str, Any]) -> None:
        by_rank = checkpoint.get(_STATES_BY_RANK)
        if by_rank is None or trainer.state.fn != "fit":
            return
        if len(by_rank) != trainer.world_size:
            raise ConfigurationError(
                f"This checkpoint is of {len(by_rank)} ranks and the job has {trainer.world_size}. Without a "
                "manifest they must be the same. `shardscope index` lifts that limit for later runs."
            )
        _loader_states(checkpoint)[:] = by_rank[trainer.global_rank]

    def _log(self, trainer: "Trainer") -> None:
        wanted = trainer.is_global_zero and trainer.loggers and settings.enabled()
        if not wanted or trainer.global_step == self._logged_step:
            return
        figures, self._logged_step = self._figures.take(), trainer.global_step
        for logger in trainer.loggers:
            logger.log_metrics(figures, trainer.global_step)


def _recount_batches(trainer: "Trainer") -> None:
    """Lightning ends an epoch by its count of batches, which more ranks or a larger batch make too high."""
    loader: Any = trainer.train_dataloader
    tracker = getattr(loader, "tracker", None)
    if not isinstance(tracker, Tracker) or (left := tracker.steps_left_after_a_move()) is None:
        return
    if trainer.num_training_batches == len(loader):  # otherwise limit_train_batches decides
        try:
            counts = trainer.fit_loop.epoch_loop.batch_progress.current
        except AttributeError:
            warn_of_unknown_version("Lightning", "it may end this resumed epoch early")
            return
        shift = len(loader) - left - counts.ready
        for name, count in dataclasses.asdict(counts).items():
            setattr(counts, name, count + shift)


def _trackers(trainer: "Trainer") -> list[Tracker]:
    given: Any = trainer.train_dataloader
    loaders = (
        given.values() if isinstance(given, dict) else given if isinstance(given, list | tuple) else [given]
    )
    return [each.tracker for each in loaders if isinstance(getattr(each, "tracker", None), Tracker)]


def _loader_states(checkpoint: dict[str, Any]) -> list[Any]:
    fit_loop = checkpoint.get("loops", {}).get("fit_loop", {})
    states: list[Any] = fit_loop.get("state_dict", {}).get("combined_loader", [])
    return states


def _is_of_one_rank(state: Any) -> bool:
    return isinstance(state, dict) and state.get("shardscope") == KIND and state["rank"] is not None
