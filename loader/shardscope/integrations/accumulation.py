"""Gradient accumulation, as the framework that reads a loader has set it."""

from shardscope.integrations import accelerate, lightning, transformers


def batches_per_step() -> int | None:
    """For the pass that is starting. None if no framework is known to be reading."""
    for framework in (lightning, transformers, accelerate):  # a Trainer has an Accelerator that it overrules
        if isinstance(batches := framework.batches_per_step(), int):
            return max(batches, 1)
    return None
