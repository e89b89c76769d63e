"""What Hugging Face Accelerate's own wrapper does for a loader, except for splitting the data."""

import json
import sys
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shardscope.errors import ConfigurationError
from shardscope.integrations import transformers
from shardscope.integrations.callers import frames_of, warn_of_unknown_version
from shardscope.pipeline.tracker import Tracker
from shardscope.plan.state_format import merge_states
from shardscope.storage.local import replacing

_SPLITTERS = {"IterableDatasetShard", "DataLoaderDispatcher"}
_prepared: "weakref.WeakKeyDictionary[Any, list[Tracker]]" = weakref.WeakKeyDictionary()


@dataclass(eq=False)
class _PassStatus:
    """What Accelerate's `accumulate` and `gather_for_metrics` ask of the loader that is being read."""

    end_of_dataloader: bool = False
    remainder: int = 0  # nothing to cut from the last batch


@dataclass(frozen=True)
class Accelerated:
    device: Any  # None with device_placement=False
    non_blocking: bool

    @classmethod
    def as_caller_asks(cls, tracker: Tracker | None) -> "Accelerated | None":
        """`prepare` has no hook, so this reads its arguments off the stack."""
        calls = [frame.f_locals for frame in frames_of("accelerate.accelerator")]
        call = next((each for each in calls if "device_placement" in each), None)
        if call is None:
            if calls:
                warn_of_unknown_version(
                    "Accelerate", "batches stay on the CPU, and save_state() may lack the loader's place"
                )
            return None
        accelerator, places = call["self"], call["device_placement"]
        places = accelerator.device_placement if places is None else places
        if tracker and tracker not in _prepared.setdefault(accelerator, []):
            _keep_states_of_ranks(accelerator, tracker, len(_prepared[accelerator]))
            _prepared[accelerator].append(tracker)
        return cls(accelerator.device if places else None, accelerator.non_blocking)

    def batches(self, batches: Iterator[Any], is_last: Callable[[], bool]) -> Iterator[Any]:
        gradients, status = sys.modules["accelerate.state"].GradientState(), _PassStatus()
        send = sys.modules["accelerate.utils"].send_to_device
        known = hasattr(gradients, "_add_dataloader")  # nothing public registers a loader
        if known:
            gradients._add_dataloader(status)
        else:
            warn_of_unknown_version("Accelerate", "accumulate() will not step at the end of an epoch")
        try:
            for batch in batches:
                status.end_of_dataloader = is_last()
                yield batch if self.device is None else send(batch, self.device, self.non_blocking)
        finally:
            if known:
                gradients._remove_dataloader(status)


def batches_per_step() -> int | None:
    state = sys.modules.get("accelerate.state")
    batches = int(state.GradientState().num_steps) if state and state.is_initialized() else 1
    return batches if batches > 1 else None


def has_one_state(tracker: Tracker) -> bool:
    """Whether `save_state`, which has one file for all ranks, can keep the loader's place by itself."""
    return tracker.dataset.pipeline.shares_state or tracker.dataset.placement()[1] == 1


def _keep_states_of_ranks(accelerator: Any, tracker: Tracker, number: int) -> None:
    """Each rank stores a file, and loading merges them. Gathering would hang a save on one rank alone."""
    tracker.states_are_gathered = True

    def save(models: Any, weights: Any, folder: str) -> None:
        if not tracker.dataset.pipeline.shares_state:
            state = tracker.save()
            with replacing(Path(folder, f"shardscope_state_{number}_rank_{state['rank']}.json")) as partial:
                Path(partial).write_text(json.dumps(state))

    def load(models: Any, folder: str) -> None:
        paths = sorted(
            Path(folder).glob(f"shardscope_state_{number}_rank_*.json"), key=lambda each: each.stat().st_mtime
        )
        states = [json.loads(path.read_text()) for path in paths]
        if states:
            layout = states[-1]["layout"]  # files of a larger job may be left in the folder
            states = [each for each in states if each["layout"] == layout]
            own = next((each for each in states if each["rank"] == tracker.dataset.placement()[0]), states[0])
            tracker.load(merge_states(states) if len(states) == layout["ranks"] else own)

    accelerator.register_save_state_pre_hook(save)
    accelerator.register_load_state_pre_hook(load)


def refuse_second_split(dataset: object) -> None:
    """Accelerate splits what torch's own DataLoader yields, and would drop the other ranks' shares unseen."""
    accelerate = sys.modules.get("accelerate.state")
    if accelerate is None:
        return
    active = accelerate.GradientState().active_dataloader if accelerate.is_initialized() else None
    wrapped = getattr(active, "dataset", None)
    # Inside a wrapper, such as the `datasets.IterableDataset` that SFTTrainer asks for, only the stack tells.
    callers = (type(frame.f_locals.get("self")).__name__ for frame in frames_of("accelerate.data_loader"))
    if dataset is wrapped or dataset is getattr(wrapped, "dataset", None) or _SPLITTERS.intersection(callers):
        if transformers.is_trainer_calling():
            raise ConfigurationError(
                f"Trainer would split this dataset between ranks a second time. {transformers.USE_THE_MIXIN}"
            )
        raise ConfigurationError(
            "Accelerate would split this dataset between ranks a second time. Use shardscope.DataLoader, "
            "or pass world_size=1 to the dataset to leave the splitting to Accelerate."
        )
