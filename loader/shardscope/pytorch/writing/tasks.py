"""What a worker does in a write. Each task reads its own part of the input, and fills one series from it."""

import contextlib
import functools
import itertools
import time
import zlib
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, cast

from shardscope.errors import ConfigurationError
from shardscope.formats.columnar.base import ColumnarFormat
from shardscope.pipeline.items import Item, SampleId, is_derived
from shardscope.pipeline.nodes.tree import Tree
from shardscope.pipeline.origins import input_of
from shardscope.pipeline.position.dealing import Dealt, Place
from shardscope.pipeline.run.deliveries import Assignment, Delivery, booked_as, reading
from shardscope.pipeline.run.partition import Partition
from shardscope.pipeline.spec.definition import Pipeline
from shardscope.pipeline.stages.context import Context
from shardscope.pipeline.stages.in_hand import InHand
from shardscope.pipeline.stages.mapping import Filter
from shardscope.pipeline.stages.subset import Subset
from shardscope.plan.deal import Layout
from shardscope.sources.joins.keys import key_maker
from shardscope.sources.schemas import schema_of
from shardscope.writing.encoders import Encoder, ParquetEncoder
from shardscope.writing.encoders.base import Chunk
from shardscope.writing.encoders.parquet import common_schema
from shardscope.writing.folder import Folder
from shardscope.writing.series import Limits, Output, Series
from shardscope.writing.shuffling import Pile, Shuffle
from shardscope_telemetry.emit import stages
from shardscope_telemetry.redact import public_url

_CHUNK_BYTES, _CHUNK_SAMPLES = 1 << 20, 2048
_CHUNKS_A_SHARD = 16  # at least, since a shard ends before the chunk that does not fit
_REPORT_SECONDS = 0.2
_CHECKED_STEPS = 5  # the first of a task, which hold up to 31 outputs


class Step(NamedTuple):
    chunk: Chunk | None
    place: Any  # after it, as JSON
    done: float  # about which share of the task


Steps = Generator[Step, None, None]


class Work(Protocol):
    @property
    def tasks(self) -> int: ...

    def steps(self, task: int, place: Any, context: Context) -> Steps:
        """The same from a place on, whatever came before. None is the task's start."""


class Report(NamedTuple):
    task: int
    done: float
    # In the first report on a task: the shard that it goes on with, and how many samples are known to kill.
    starts_at: tuple[int, int] | None = None


@dataclass(frozen=True)
class Writing:
    """Takes the place of a loader's `deliveries`. A worker's place is the tasks that it has left."""

    folder: Folder
    work: Work
    output: Output

    def __call__(
        self, tree: Tree, assignment: Assignment, _: object = None, in_hand: InHand | None = None
    ) -> Generator[Delivery, None, None]:
        for worker, place in assignment.places.items():
            tasks: Any = place
            if tasks and isinstance(self.work, Reading) and self.work.doubts_earlier_run:
                self._expect_same_outputs(self.work, tasks[0], in_hand, assignment)
            for at, task in enumerate(tasks):
                with reading(tree, 1, in_hand) as context:
                    context.fatal.update(assignment.fatal)
                    with contextlib.closing(self._run(task, context, tree.pipeline.name)) as reports:
                        for report, rows in reports:
                            yield Delivery(worker, tasks[at:], report, rows)
            yield Delivery(worker)

    def _expect_same_outputs(
        self, work: "Reading", task: int, in_hand: InHand | None, assignment: Assignment
    ) -> None:
        """A hash of the functions' code does not show a change within an object, such as a tokenizer."""
        record = self.folder.last_record(self.output.kind, task)
        if not (record and record.place and (check := record.place[4:])):
            return
        with reading(work.tree, 1, in_hand) as context, booked_as("parse", work.tree.pipeline.name):
            context.fatal.update(assignment.fatal)
            with contextlib.closing(work.steps(task, None, context)) as steps:
                again = [step.place[4:] for step in itertools.islice(steps, check[0])]
        if check not in again:
            raise ConfigurationError(
                f"The pipeline's functions now give other outputs than those in {public_url(self.folder.url)}"
                ". If they only add the time or draw from a random generator of their own, keep the shards "
                "with resume=True. After a change of tokenizer or model, start again with resume=False."
            )

    def _run(self, task: int, context: Context, name: str) -> Generator[tuple[Report, int], None, None]:
        rows, due = 0, time.monotonic() + _REPORT_SECONDS
        with Series(self.folder, self.output, task) as series:
            if not series.has_ended:
                yield Report(task, 0.0, (series.number, len(context.fatal))), 0
                with contextlib.closing(self.work.steps(task, series.place, context)) as steps:
                    while True:
                        with booked_as("parse", name):
                            if (step := next(steps, None)) is None:
                                series.end()
                                break
                            if step.chunk is not None:
                                with stages.timed("encode"):
                                    series.add(step.chunk, step.place)
                                rows += len(step.chunk)
                        done, step = step.done, None  # so that nothing holds the chunk while the next is made
                        if time.monotonic() > due:
                            yield Report(task, min(done, 0.99)), rows
                            rows, due = 0, time.monotonic() + _REPORT_SECONDS
        yield Report(task, 1.0), rows


@dataclass(frozen=True)
class Reading:
    """A task is a partition of the pipeline."""

    tree: Tree
    epoch: int
    tasks: int
    encoder: Encoder
    limits: Limits
    doubts_earlier_run: bool  # whose first outputs each worker then makes again, to compare them

    def steps(self, task: int, place: Any, context: Context) -> Steps:
        """Random draws depend on how many outputs are taken at a time, so that is part of the place.

        It ends with a check of the first outputs: in how many steps they came, and their hash.
        """
        root, layout = self.tree.root, Layout(1, self.tasks, 1, "keep")
        if place is None:
            cursor, given, count = Dealt(root, [root.whole(self.epoch)], layout).place(task).cursor, 0, 1
        else:
            cursor, (given, count, context.volume) = root.parsed(place[0]), place[1:4]
        check = place[4:] if place else [0, 0]
        share, encode = self.total_bytes(self.tree) / self.tasks, self._encoding(task)
        with contextlib.closing(Partition(self.tree, layout, Place(0, cursor), context)) as partition:
            while taken := partition.take(count):
                with stages.timed("encode"):
                    chunk = encode(taken.items, given) if taken.items else None
                given += len(taken.items)
                count = _next_count(self.limits, count, chunk, given)
                if check and check[0] < _CHECKED_STEPS:
                    parts = [] if chunk is None else self.encoder.dumps(chunk)
                    check = [check[0] + 1, zlib.crc32(b"".join(parts), check[1])]
                place = [partition.place.cursor, given, count, partition.volume, *check]
                yield Step(chunk, place, partition.volume / share)

    @staticmethod
    def total_bytes(tree: Tree) -> int:
        """About, of all records."""
        return sum(int(tree.order(*each).supply.memory().sum()) for each in tree.pipeline.sources()) or 1

    def _encoding(self, task: int) -> Callable[[list[Item], int], Chunk]:
        pipeline, encoder = self.tree.pipeline, self.encoder
        stored_schema = functools.lru_cache(1024)(
            lambda url: schema_of(input_of(pipeline, None, url).source, url)
        )
        keeps_types = isinstance(encoder, ParquetEncoder) and _gives_stored_rows(pipeline)

        def encode(items: list[Item], given: int) -> Chunk:
            def key_of(at: int) -> str:
                id = items[at][1]
                return f"{task:06}-{given + at:09}" if is_derived(id) else key_for(pipeline, id)

            samples = [sample for sample, _ in items]
            if keeps_types and isinstance(encoder, ParquetEncoder):  # Python's values have lost their widths
                schema = common_schema(
                    [stored_schema(url) for url in dict.fromkeys(id[1] for _, id in items)]
                )
                return cast(Chunk, encoder.encoded(samples, key_of, schema))
            return encoder.encoded(samples, key_of)

        return encode


@dataclass(frozen=True)
class Dividing:
    """A further pass of a shuffle. A task is a bucket."""

    shuffle: Shuffle
    piles: Sequence[Pile]

    @property
    def tasks(self) -> int:
        return len(self.piles)

    def steps(self, task: int, place: Any, context: Context) -> Steps:
        pile = self.piles[task]
        with contextlib.closing(self.shuffle.read(pile, place or 0)) as parts:
            for run, (chunk,) in parts:
                yield Step(chunk, run + 1, run / len(pile.runs))


@dataclass(frozen=True)
class Permuting:
    """The end of a shuffle. A task is some piles in a row."""

    shuffle: Shuffle
    piles: Sequence[Pile]
    tasks: int
    limits: Limits

    def steps(self, task: int, place: Any, context: Context) -> Steps:
        low, high = (len(self.piles) * each // self.tasks for each in (task, task + 1))
        first, at, given, count = place or (low, 0, 0, 1)
        chunk: Chunk | None
        for number in range(first, high):
            whole = self.shuffle.permuted(self.piles[number], number)
            while whole is not None and at < len(whole):
                chunk = whole.slice(at, count)
                at, given = at + len(chunk), given + len(chunk)
                count = _next_count(self.limits, count, chunk, given)
                yield Step(chunk, [number, at, given, count], (number + at / len(whole) - low) / (high - low))
            whole, chunk, at = None, None, 0


def key_for(pipeline: Pipeline, id: SampleId) -> str:
    """Of a stored sample."""
    source = input_of(pipeline, id[2] if len(id) > 2 else None, id[1]).source
    return key_maker(source)(id[0], id[1])


def _next_count(limits: Limits, count: int, chunk: Chunk | None, given: int) -> int:
    room = min(_CHUNK_BYTES, limits.bytes // _CHUNKS_A_SHARD)
    fitting = count if chunk is None else room * len(chunk) // max(chunk.nbytes, 1)
    to_fill = limits.samples - given % limits.samples if limits.samples else _CHUNK_SAMPLES
    return max(min(2 * count, fitting, to_fill, _CHUNK_SAMPLES), 1)


def _gives_stored_rows(pipeline: Pipeline) -> bool:
    return all(
        isinstance(stage, Filter | Subset) for each in pipeline.walk() for stage in each.stages
    ) and all(
        isinstance(each.source.format, ColumnarFormat)
        and not (each.transform or each.source.format.has_users_decoders)
        for each in pipeline.inputs
    )
