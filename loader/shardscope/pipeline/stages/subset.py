"""One part of a dataset that is split by sample."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import xxhash

from shardscope.pipeline.calls import Caller
from shardscope.pipeline.items import SampleId
from shardscope.pipeline.stages.base import Chunks, Stage


@dataclass(frozen=True)
class Subset(Stage):
    """The other parts' samples are left out before they are decoded, so `run` has nothing to do."""

    kind = "split"
    seed: int
    low: float
    high: float

    def holds(self, id: SampleId) -> bool:
        """By the shard's file name and the sample's key or row, which no index, copy or new shard changes."""
        name = f"{id[1].rpartition('/')[2]}/{id[0]}".encode(errors="surrogateescape")
        return self.low <= (xxhash.xxh3_64_intdigest(name, self.seed) >> 11) / (1 << 53) < self.high

    def settings(self) -> list[Any]:
        return [self.kind, self.seed, self.low, self.high]

    def run(self, chunks: Chunks, call: Caller, was_full: Callable[[], bool]) -> Chunks:
        return chunks
