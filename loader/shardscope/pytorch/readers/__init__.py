"""One worker's share of an epoch, as samples."""

from shardscope.plan.state import Progress
from shardscope.pytorch.readers.base import Reader
from shardscope.pytorch.readers.indexed import IndexedReader
from shardscope.pytorch.readers.scan import ScanReader
from shardscope.pytorch.recipe import Recipe


def open_reader(recipe: Recipe, progress: Progress, rank: int, worker: int) -> Reader:
    cursor = progress.cursors.get(str(worker))
    return (IndexedReader if recipe.indexed else ScanReader)(recipe, progress, rank, worker, cursor)
