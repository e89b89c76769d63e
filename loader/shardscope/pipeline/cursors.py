"""The cursors of a pipeline with blocks. A state stores each as a list, so the fields are its format.

PartitionCursor
    LapCursor
        BlockCursor
            the cursor of the block's inputs: a reader's, or a mix's, which holds a LapCursor for each part
"""

from collections.abc import Mapping
from typing import Any, NamedTuple


class PartitionCursor(NamedTuple):
    batches: int  # that the partition has given
    laps: Any  # a LapCursor; None at the start


class LapCursor(NamedTuple):
    lap: int  # below 0 in the blocks carried over from an earlier layout; above 0 when the data repeats
    block: Any  # a BlockCursor; None at the lap's start
    to_pass: int  # outputs from there that have been delivered already


class BlockCursor(NamedTuple):
    start: Any = None  # the inputs' cursor
    delivered: int = 0
    drawn: int = 0  # the inputs that the stages had taken by then
    size: int = 0  # with `run`, how this block was cut; 0 if it has not been opened
    run: int = 0


class EarlierWeights(NamedTuple):
    weights: Mapping[str, float]
    until: int  # the position in the blend from which the present weights apply


class EndlessMixCursor(NamedTuple):
    position: int  # in the blend
    sources: dict[str, Any]  # a LapCursor by name, also for a source that has been removed
    earlier: Any  # EarlierWeights, while a block that was mixed by them is replayed; else None


def partition_cursor(stored: Any) -> PartitionCursor:
    return PartitionCursor(*stored or (0, None))


def lap_cursor(stored: Any, first_lap: int = 0) -> LapCursor:
    return LapCursor(*stored or (first_lap, None, 0))


def block_cursor(stored: Any) -> BlockCursor:
    return BlockCursor(*stored or ())


def endless_mix_cursor(stored: Any) -> EndlessMixCursor:
    position, sources, earlier = stored or (0, {}, None)
    return EndlessMixCursor(position, dict(sources), earlier and EarlierWeights(*earlier))
