"""A worker's pass as single samples, for loaders other than ours."""

import contextlib
import dataclasses
import time
from collections.abc import Generator
from typing import Any

from shardscope.errors import ConfigurationError
from shardscope.pipeline import deliveries, layouts, seeding
from shardscope.pipeline.block_sizes import run_size
from shardscope.pipeline.definition import Pipeline
from shardscope.plan.state import PassState
from shardscope_telemetry.emit import events

# Samples are made several at once, so a state has a cursor and, under this key, the samples given since.
BEYOND = "beyond"
_MOST_AT_ONCE = 64
_QUICK_SECONDS = 0.002


class SamplePass:
    def __init__(
        self, pipeline: Pipeline, state: PassState, worker: tuple[int, int] | None, batch_size: int | None
    ) -> None:
        """`worker` is this worker's number and how many there are; None in the trainer's own process."""
        self._pipeline, self._start, self._batch_size, self._alone = pipeline, state, batch_size, not worker
        self._cursors, self._turn = dict(state.cursors), state.next_worker
        (number, workers), layout = worker or (0, 1), state.layout
        if layout.ranks > 1 and layouts.needs_agreement(pipeline, layout):
            raise ConfigurationError(
                f"The ranks must agree on when an epoch of {pipeline.name!r} ends, which only "
                'shardscope.DataLoader can do. Use that, or batches_per_epoch=, repeat() or uneven="keep".'
            )
        if pipeline.partitions and workers < layout.workers and layout.workers % workers:
            raise ConfigurationError(
                f"This loader takes its {workers} workers in turn, so they must divide this rank's "
                f"{layout.workers} partitions. Change num_workers, or use shardscope.DataLoader."
            )
        if pipeline.partitions and layout.workers > 1 and not pipeline.gives_batches:
            events.note_once(
                "warning",
                "Only shardscope.DataLoader keeps the batches of partitions= the same everywhere. Another "
                "loader needs batch_size= on the dataset, and even then joins short last batches.",
                dataset=pipeline.name,
            )
        self._partitions = [each for each in state.turns if each % workers == number]

    def state(self) -> PassState:
        return dataclasses.replace(self._start, cursors=dict(self._cursors), next_worker=self._turn)

    def samples(self) -> Generator[Any, None, None]:
        pipeline, start, cursors = self._pipeline, self._start, self._cursors
        seeds = pipeline.has_stages or bool(pipeline.partitions)  # otherwise the loader's own seeds hold
        keeping = seeding.generators_kept if seeds and self._alone else contextlib.nullcontext
        # Cheap samples are made more and more at once, unless that count would alter draws or stand-ins.
        count_matters = not pipeline.in_blocks and (seeds or any(each.skip for each in pipeline.inputs))
        grows = not (self._batch_size or count_matters or pipeline.partitions or pipeline.batches_per_epoch)
        count = self._batch_size or (
            run_size(pipeline) if count_matters and seeds and not pipeline.partitions else 1
        )
        given_before = cursors.get(BEYOND, 0)
        starts = {each: cursors.get(str(each)) for each in self._partitions}
        if layouts.needs_agreement(pipeline, start.layout):
            # There is one rank, and nothing here would tell a partition that pads when to stop.
            start = dataclasses.replace(start, layout=dataclasses.replace(start.layout, uneven="keep"))
        assignment = deliveries.Assignment(start, start.rank or 0, starts, seeds, time.time())
        context = deliveries.context_for(pipeline, len(starts) or 1, seeds)
        with deliveries.opened(pipeline, assignment, context) as partitions:
            while partitions:
                number, partition = partitions[0]
                cursor, began = partition.cursor, time.perf_counter()
                with keeping():
                    taken = (
                        None
                        if self._has_had_its_steps(number, cursor)
                        else deliveries.take(pipeline, partition, count)
                    )
                if taken is None:
                    partitions.popleft()
                    continue
                if grows:
                    quick = time.perf_counter() - began < _QUICK_SECONDS
                    count = min(2 * count, _MOST_AT_ONCE) if quick else max(count // 2, 1)
                if pipeline.partitions:
                    self._turn = number
                for at in range(given_before, len(taken.items)):
                    cursors[str(number)], cursors[BEYOND] = cursor, at + 1
                    yield taken.items[at][0]
                given_before = max(given_before - len(taken.items), 0)
                if len(starts) > 1:
                    cursors[str(number)], cursors[BEYOND] = partition.cursor, 0
                    partitions.rotate(-1)
                    self._turn = partitions[0][0]

    def _has_had_its_steps(self, partition: int, cursor: Any) -> bool:
        quota, partitions = self._pipeline.batches_per_epoch, self._start.layout.workers
        return bool(quota and self._pipeline.in_blocks and cursor.batches * partitions + partition >= quota)
