"""Where users find the mixin for transformers' `Trainer`. Importing this imports transformers."""

from typing import Any

from shardscope.integrations.transformers_trainer import TrainerMixin
from shardscope.pipeline.dataset import Dataset
from shardscope.pytorch.dataset import DerivedDataset, StreamingDataset, core_of
from shardscope.pytorch.loader import DataLoader

__all__ = ["ShardscopeMixin"]


class ShardscopeMixin(TrainerMixin):
    """Lets a trainer take a StreamingDataset: `class MyTrainer(ShardscopeMixin, Trainer)`."""

    @staticmethod
    def core_of(dataset: Any) -> Dataset | None:
        return core_of(dataset, "the trainer") if isinstance(dataset, StreamingDataset) else None

    @staticmethod
    def loader_over(dataset: StreamingDataset, core: Dataset, **options: Any) -> DataLoader:
        return DataLoader(dataset if core is core_of(dataset) else DerivedDataset(core), **options)
