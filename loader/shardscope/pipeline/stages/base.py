"""What a stage provides. It is a pure function of one block's items: no buffer outlives the block."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

from shardscope.errors import ShardscopeError, TransformError
from shardscope.pipeline.calls import Caller
from shardscope.pipeline.items import Item

Chunks = Iterator[list[Item]]


@dataclass(frozen=True)
class Stage:
    name: str  # in telemetry and errors

    kind: ClassVar[str]
    keeps_count: ClassVar[bool] = False
    gives_batches: ClassVar[bool] = False
    error: ClassVar[type[ShardscopeError]] = TransformError

    def run(self, chunks: Chunks, call: Caller, was_full: Callable[[], bool]) -> Chunks:
        """Draws on `chunks` only as far as it must, and gives `Skipped` for an item that failed.

        After the last chunk, `was_full` says whether the block ended before the data did.
        """
        raise NotImplementedError

    def settings(self) -> list[Any]:
        """What a state records of it: its kind and its numbers."""
        return [self.kind]

    @property
    def wanted_at_once(self) -> int:
        return 1

    @property
    def output_bytes(self) -> int | None:
        """About the stored bytes behind each output, if the stage decides that."""
        return None


def rechunked(chunks: Chunks, size: int) -> Chunks:
    """Lists of `size` items; the last may be shorter."""
    waiting: list[Item] = []
    for chunk in chunks:
        waiting += chunk
        whole = len(waiting) - len(waiting) % size
        ready, waiting = waiting[:whole], waiting[whole:]
        yield from (ready[start : start + size] for start in range(0, whole, size))
    if waiting:
        yield waiting
