"""One rank's part in `dataset.write()`: it takes every so-many'th task, and runs those in its workers."""

import collections
import contextlib
import dataclasses
import math
import multiprocessing
import time
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import Any, cast

from rich import progress
from rich.console import Console

from shardscope.errors import ConfigurationError
from shardscope.pipeline.dataset import Dataset
from shardscope.pipeline.nodes.tree import Tree
from shardscope.pipeline.run import in_process
from shardscope.pipeline.run.deliveries import Assignment, Delivery
from shardscope.pipeline.stages.base import SpanStage
from shardscope.plan.deal import Layout
from shardscope.pytorch import commits
from shardscope.pytorch.settings_in_force import settings_of
from shardscope.pytorch.writing import session
from shardscope.pytorch.writing.tasks import Dividing, Permuting, Reading, Work, Writing
from shardscope.pytorch.writing.team import Team
from shardscope.stream.settings import Options
from shardscope.workers.deaths import WorkerDiedError
from shardscope.workers.pool import Pool
from shardscope.workers.process import Setup
from shardscope.writing.encoders import Encoder
from shardscope.writing.folder import Folder
from shardscope.writing.leading import WriteResult
from shardscope.writing.series import Limits, Output
from shardscope.writing.shuffling import Shuffle
from shardscope_telemetry import identity, machine
from shardscope_telemetry.emit import trainer

_SHARDS_A_TASK = 8  # about, since the last of each is short
_SHARDS_HELD = 4  # by a worker, at the height of a shuffle
_WORKER_BYTES = 256 << 20  # besides those
_REPORTS_AHEAD = 8
_MOST_STARTS = 8  # of a task from one place


@dataclass(frozen=True)
class Request:
    """The arguments of `write`."""

    url: str
    encoder: Encoder
    limits: Limits
    seed: int | None  # of the shuffle, if there is one
    overwrite: bool
    resume: bool | None
    num_workers: int | None
    multiprocessing_context: Any
    process_group: Any
    options: Options


def write(dataset: Any, core: Dataset, request: Request) -> WriteResult:
    commits.compare(core)
    tree, (rank, ranks), limits = core.tree, core.placement(), request.limits
    pipeline, client = tree.pipeline, session.client_for(tree.pipeline, request.url, request.options)
    with session.Session(client, request.url, rank, ranks, request.process_group) as together:
        session.refuse_unless_writable(pipeline, request.url)
        if pipeline.gives_batches:
            raise ConfigurationError("bucket() makes batches, which cannot be written. Apply it as you read.")
        total, workers = Reading.total_bytes(tree), request.num_workers
        workers = _fitting_workers(min(limits.bytes, total)) if workers is None else workers
        at_once = max(workers, 1) * ranks
        tasks = pipeline.partitions or at_once * math.ceil(total / (at_once * _task_bytes(limits)))
        sizes = {"shard_bytes": limits.bytes, "shard_samples": limits.samples}
        plan = session.plan_of(
            tree, core.epoch, request.encoder, **sizes, **{"the shuffle's seed": request.seed}
        )
        folder = together.begin(dataclasses.replace(plan, tasks=tasks), request.overwrite, request.resume)
        if isinstance(folder, WriteResult):
            return folder
        runner, tasks = _Runner(dataset, tree, folder, together.team, workers, request), folder.plan.tasks
        doubts = request.resume is None and plan.code is not None and together.is_resumed
        work: Work = Reading(tree, core.epoch, tasks, request.encoder, limits, doubts)
        if request.seed is not None:
            work = _scattered(
                runner, work, Shuffle(folder, request.encoder, limits.bytes, request.seed), limits
            )
        runner.run("Writing", work, Output(request.encoder.draft, limits, "shard-{series:06}-{number:06}"))
        return together.finish(
            folder, request.encoder.name, request.seed is not None or _stays_shuffled(tree)
        )


@dataclass(frozen=True)
class _Runner:
    dataset: Any  # the user's, for `get_worker_info()`
    tree: Tree
    folder: Folder
    team: Team
    workers: int
    request: Request

    def run(self, title: str, work: Work, output: Output) -> None:
        own, name = range(self.team.rank, work.tasks, self.team.size), self.tree.pipeline.name
        workers = min(self.workers, len(own))
        trainer.describe(
            name, settings_of(self.tree, workers, None, False, _REPORTS_AHEAD)._replace(writes=True)
        )
        done, starts, samples = dict[int, float](), collections.Counter[object](), 0
        reports = self._reports(Writing(self.folder, work, output), own, workers)
        with _bar(is_shown=not self.team.rank) as bar, contextlib.closing(reports):
            line = bar.add_task(title, total=len(own), samples=0)
            for delivery in trainer.timed_pass(reports, name, 0, workers=workers):
                task, done[task], starts_at = delivery.batch
                if starts_at is not None:
                    starts[task, starts_at] += 1
                    if starts[task, starts_at] > _MOST_STARTS:
                        raise WorkerDiedError(
                            f"A worker has died {_MOST_STARTS} times before it could store its next shard. "
                            "If memory ran out, lower num_workers=. num_workers=0 shows most other causes."
                        )
                trainer.delivered(name, delivery.rows)
                samples += delivery.rows
                bar.update(line, completed=sum(done.values()), samples=samples, refresh=True)

    def _reports(self, writing: Writing, tasks: range, workers: int) -> Generator[Delivery, None, None]:
        count = max(workers, 1)
        places: Any = {worker: tasks[worker::count] for worker in range(count)}
        assignment = Assignment(Layout(1, count, 1, "keep"), places, time.time())
        with contextlib.ExitStack() as stack:
            made: Iterator[Delivery]
            if workers:
                context = self.request.multiprocessing_context
                context = context if hasattr(context, "Process") else multiprocessing.get_context(context)
                no_collation = cast(Any, None)
                setup = Setup(
                    self.dataset, self.tree, no_collation, None, 0, workers, _REPORTS_AHEAD, False, writing
                )
                stack.callback((pool := Pool(context, setup)).stop)
                made = pool.run(assignment, lambda each: each, 0, in_order=False)
            else:
                made = in_process.keeping_generators(writing(self.tree, assignment), 1, may_run_ahead=False)
            stack.enter_context(contextlib.closing(cast(Any, made)))
            yield from (each for each in made if each.place is not None)


def _scattered(runner: _Runner, work: Work, shuffle: Shuffle, limits: Limits) -> Work:
    """Runs the passes that are left, and gives the work that turns their piles into shards."""
    tasks, passes = runner.folder.plan.tasks, runner.team.meet(lambda _: shuffle.passes_done())
    while True:
        if passes:
            piles, do_fit = shuffle.piles(passes, tasks)
            if do_fit:
                return Permuting(shuffle, piles, tasks, limits)
            work = Dividing(shuffle, piles)
        runner.run("Shuffling", work, shuffle.output(passes))
        runner.team.meet(lambda _: shuffle.end_pass(passes))  # noqa: B023 (it is called at once)
        passes += 1


def _task_bytes(limits: Limits) -> int:
    return _SHARDS_A_TASK * max(limits.bytes, 32 << 20)


def _fitting_workers(shard_bytes: int) -> int:
    memory = machine.available_memory() / identity.ranks_on_host()
    return max(int(min(machine.cores(), memory / (_WORKER_BYTES + _SHARDS_HELD * shard_bytes))), 1)


def _stays_shuffled(tree: Tree) -> bool:
    pipeline = tree.pipeline
    clumps = any(isinstance(each, SpanStage) and not each.keeps_count for each in pipeline.stages)
    return bool(pipeline.input and pipeline.input.is_preshuffled and not clumps)


def _bar(is_shown: bool) -> progress.Progress:
    """It has no thread and takes over no stream, since workers are forked under it."""
    console = Console(stderr=True)
    return progress.Progress(
        progress.TextColumn("{task.description}"),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TextColumn("{task.fields[samples]:,} samples"),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
        console=console,
        auto_refresh=False,
        redirect_stdout=False,
        redirect_stderr=False,
        disable=not (is_shown and (console.is_terminal or console.is_jupyter)),
    )
