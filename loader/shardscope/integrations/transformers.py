"""Refuses the uses of a transformers `Trainer` that would go wrong without our mixin."""

from collections.abc import Callable

from shardscope.errors import ConfigurationError
from shardscope.integrations.callers import frames_of

USE_THE_MIXIN = (
    "Pass the dataset as train_dataset= or eval_dataset= to a trainer with our mixin, as in "
    "`class MyTrainer(shardscope.pytorch.transformers.ShardscopeMixin, Trainer)`. See docs/frameworks.md."
)


def is_trainer_calling() -> bool:
    return any(frames_of("transformers.trainer"))


def refuse_rebuilt_loader() -> None:
    """To skip batches, `Trainer` builds a loader of torch's from the parts of ours, with another order."""
    skipping = any(each.f_code.co_name == "skip_first_batches" for each in frames_of("accelerate"))
    if skipping and is_trainer_calling():
        raise ConfigurationError(f"Trainer would resume this loader at the wrong place. {USE_THE_MIXIN}")


def refuse_resume_without_length(length: Callable[[], int]) -> None:
    """Without a length, `Trainer` takes all steps so far to be of the first epoch."""
    frames = list(frames_of("transformers.trainer"))
    if any(frame.f_code.co_name == "evaluation_loop" for frame in frames):
        return
    for call in (frame.f_locals for frame in frames):
        if call.get("resume_from_checkpoint") and "self" in call and not call["self"].args.ignore_data_skip:
            try:
                length()
            except TypeError:
                raise ConfigurationError(
                    f"Trainer cannot find its place again in a dataset without a length. {USE_THE_MIXIN}"
                ) from None
