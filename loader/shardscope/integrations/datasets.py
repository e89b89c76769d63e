"""A StreamingDataset inside Hugging Face's `datasets.IterableDataset`, which TRL's trainers ask for."""

from shardscope.errors import ConfigurationError
from shardscope.integrations import transformers
from shardscope.integrations.callers import frames_of


def refuse_stopped_workers(workers: int) -> None:
    """It stops the workers for which it has no shard, and their shares of ours would be lost unseen."""
    for frame in frames_of("datasets.iterable_dataset"):
        if frame.f_code.co_name == "_iter_pytorch" and frame.f_locals["self"].num_shards < workers:
            raise ConfigurationError(
                f"datasets.IterableDataset runs only some of the {workers} workers, so part of this dataset "
                f"would not be read. Give it to a loader directly. {transformers.USE_THE_MIXIN}"
            )
