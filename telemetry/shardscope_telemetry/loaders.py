"""What a rank knows of its loaders, by the name of their dataset."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from shardscope_telemetry.process import PerProcess


class LoaderSettings(NamedTuple):
    """The settings in force, which advice is computed from."""

    workers: int = 0
    unused_workers: int = 0  # of `num_workers`, for want of partitions
    ranks: int = 0  # that divide the dataset
    partitions: int | None = None  # this rank's, where the user has fixed their number
    persistent: bool = False
    prefetch: int = 0
    connections: int = 0  # 0 where read-ahead tunes itself, and so needs no advice but a larger budget
    budget_bytes: int = 0
    range_bytes: int = 0
    window_bytes: int = 0
    cached: bool = False
    outage_seconds: float = 0.0
    slow_to_decompress: bool = False
    reads_all_columns: bool = False  # of Parquet, which can leave some in the store
    stored_samples: int | None = None  # of all its sources, where they are counted
    chosen_sample_bytes: float = 0.0  # their mean as stored, where a sampler, selection or join picks them
    split_share: float = 1.0  # of the samples that it reads, those that `split(by="sample")` gives it
    object_bytes: float = 0.0  # the mean of some
    # The settings for reading that are not the defaults, by argument, as in "Retry(backoff_seconds=8)".
    changed: Mapping[str, str] = {}
    readers_a_shard: float = 0.0  # on all ranks, where each must read a shard from its start
    steps_may_differ: bool = False  # between ranks, as with uneven="keep"
    steps_before: int = 0  # of the latest pass, if it resumed
    passes: int = 1  # so far
    writes: bool = False  # the samples go to `dataset.write()`, and to no trainer
    # A stage that takes in many batches' samples before it gives any, and the argument that says how many.
    gathering: Sequence[str] = ()
    pass_ended_by: str = ""  # the setting that ends a pass before all the data has come


class Loaders:
    def __init__(self) -> None:
        self.workers: dict[str, int] = {}
        self.setups: dict[str, LoaderSettings] = {}
        self.options: dict[str, dict[str, int | bool]] = {}  # the arguments that torch's loaders share
        self.builds = Counter[int]()  # by a hash of the source
        self.parts = defaultdict[str, set[str]](set)  # a mix's datasets, or the loaders inside a watched one

    def family(self, dataset: str) -> set[str]:
        """The name, and those of all that it draws on."""
        found, pending = set[str](), {dataset}
        while pending:
            found |= pending
            pending = set[str]().union(*(self.parts.get(name, ()) for name in pending)) - found
        return found


loaders = PerProcess(Loaders)
