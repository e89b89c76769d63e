"""`DataLoader`: torch's, with our own workers, waiting time, an epoch that advances, and a state."""

import contextlib
import copy
import inspect
import itertools
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any

import torch.utils.data

from shardscope import checks
from shardscope.errors import ConfigurationError, ShardscopeError
from shardscope.integrations import accelerate, accumulation, distributed_checkpoint, lightning, transformers
from shardscope.integrations.weights import InWeights
from shardscope.pipeline.dataset import Dataset
from shardscope.pipeline.origins import Origin
from shardscope.pipeline.position.company import must_vote
from shardscope.pipeline.position.position import Position
from shardscope.pipeline.position.receipts import receipt_of
from shardscope.pipeline.run import audit
from shardscope.pipeline.run.deliveries import Delivery
from shardscope.pipeline.run.passes import Pass, Progress
from shardscope.pipeline.run.tracker import Tracker
from shardscope.plan.receipt import Receipt
from shardscope.pytorch import commits, cuda, groups, probes
from shardscope.pytorch.choice import Choice, streamed_in
from shardscope.pytorch.dataset import StreamingDataset, core_of, runs_as_it_is
from shardscope.pytorch.executor import Executor
from shardscope.pytorch.exiting import closed_at_exit
from shardscope.pytorch.mover import BatchMover, PendingBatch, checked_device
from shardscope_telemetry.emit import trainer, watched

_TORCHS_ARGUMENTS = inspect.signature(torch.utils.data.DataLoader)


class _Batches(Iterator[Any]):
    """Unlike a bare generator, it does not pretend after an error that the epoch is over."""

    def __init__(self, batches: Generator[Any, None, None]) -> None:
        self._batches = batches
        self._failure: str | None = None
        self.close = batches.close

    def __next__(self) -> Any:
        if self._failure:
            raise ShardscopeError(
                f"This pass ended with {self._failure}, short of the epoch's end. To go on from there, call "
                "loader.load_state_dict(loader.state_dict()) and loop again: on every rank, unless counts "
                'are known. on_error="skip" leaves out bad samples.'
            )
        try:
            return next(self._batches)
        except StopIteration:
            raise
        except BaseException as error:
            self._failure = type(error).__name__
            raise


class _EpochSampler(torch.utils.data.Sampler[None]):
    """For `loader.sampler.set_epoch(n)`, which Lightning and most loops written for DDP call."""

    def __init__(self, set_epoch: Callable[[int], None]) -> None:
        self._set_epoch = set_epoch

    def __iter__(self) -> Iterator[None]:
        return itertools.repeat(None)

    def set_epoch(self, epoch: int) -> None:
        if not lightning.is_fabric_calling():
            self._set_epoch(epoch)


class DataLoader(torch.utils.data.DataLoader[Any]):
    """torch's `DataLoader`, with exact resume, equal steps on all ranks, and timing for `diagnose()`.

    The epoch advances by itself, and a worker that dies is replaced. `len(loader)` is this rank's number of
    steps, where counts are known. Over anything but a `StreamingDataset` or a `Subset` of one, it only adds
    the timing and `device`.

    A `sampler` or `batch_sampler` replaces the dataset's own order. It is run to its end as an epoch starts,
    with the global generators seeded from the dataset's `seed` and the epoch. The ranks divide what it gives,
    unless it has a `rank` and `num_replicas` of its own.

    Args:
        dataset: What to load.
        *args: torch's, from `batch_size` on. `batch_size` is for each rank.
        process_group: The ranks that share the dataset: by default all. With tensor or pipeline parallelism,
            pass the data-parallel group.
        device: Where the batches' tensors arrive, such as "cuda", which is the GPU that is current when a
            pass starts. With workers, the next batch is copied to a GPU during the step. Tensors move at any
            depth of mappings, lists, tuples and objects; strings, numbers and NumPy arrays stay. It holds one
            batch ahead on the device, and about `num_workers * prefetch_factor` in pinned memory.
        **kwargs: torch's, such as `num_workers`, `collate_fn` and `drop_last`. Give `shuffle=True` to the
            `StreamingDataset`, and to the loader only over a `Subset`. `timeout` also limits the wait for
            other ranks. With `in_order=False` there is no state to resume from.
    """

    def __init__(
        self,
        dataset: torch.utils.data.Dataset[Any],
        *args: Any,
        process_group: Any = None,
        device: torch.device | str | int | None = None,
        **kwargs: Any,
    ) -> None:
        given = _TORCHS_ARGUMENTS.bind(dataset, *args, **kwargs).arguments
        shuffle, sampler, batch_sampler = map(given.get, ("shuffle", "sampler", "batch_sampler"))
        streamed, has_sampler = streamed_in(dataset), sampler is not None or batch_sampler is not None
        if streamed is dataset and shuffle and not has_sampler:
            raise ConfigurationError("Pass shuffle=True to the StreamingDataset, not to the DataLoader.")
        core = None if streamed is None else core_of(streamed)
        chosen = core and core.splitting.batch_size
        if chosen and not args and batch_sampler is None:
            kwargs.setdefault("batch_size", chosen)
        # torch takes samplers only for what is not iterable.
        super().__init__(torch.utils.data.Dataset() if core and has_sampler else dataset, *args, **kwargs)
        vars(self)["dataset"] = vars(self)["dataset"] if core is None else dataset
        if chosen and self.batch_size not in (chosen, None):
            raise ConfigurationError(
                f"The dataset has batch_size={chosen} and the loader {self.batch_size}. "
                "Give it to just the loader."
            )
        if core:
            commits.compare(core)
        self.process_group, self.device = process_group, checked_device(device)
        self._tracker: Tracker | None = None
        self._executor, self._plain_passes = Executor(), 0
        self._accelerated: accelerate.Accelerated | None = None
        self._in_weights: InWeights | None = None
        self._choice, batching = None, (self.batch_size or 1, self.drop_last)
        if core and (has_sampler or streamed is not dataset):
            self._choice = Choice(dataset, bool(shuffle), sampler, batch_sampler)
            core, batching = self._choice.core, self._choice.batching or batching
        if core and runs_as_it_is(streamed):
            self._tracker = Tracker(core, 1, *batching)
            with trainer.preparing(core.pipeline.name, "open"):
                self._tracked().upcoming()  # refuses now a layout that cannot work

    def __len__(self) -> int:
        if self._tracker is None:
            return super().__len__()
        return self._tracker.steps_in_an_epoch()

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        if core := self._core():
            commits.settle(core)
        if self._tracker is None:
            return self._plain_pass()
        tracker = self._tracked()
        lightning.join_the_trainer()
        tracker.holds_a_batch = lightning.prefetch_probe()
        if not tracker.resuming and (epoch := lightning.epoch()) is not None:
            tracker.dataset.epochs.choose(epoch)
        upcoming, job = tracker.upcoming(), tracker.job
        transformers.refuse_inexact_evaluation(self, upcoming, job)
        if must_vote(upcoming, job) and not self._group():
            raise groups.lack_of_group(upcoming.tree.pipeline.name, job.ranks, self.process_group)
        return _Batches(closed_at_exit(self._pass(tracker)))

    def set_epoch(self, epoch: int) -> None:
        """Choose the order of the next pass. `loader.sampler.set_epoch(epoch)` does the same.

        Args:
            epoch: Its number, from 0, the same on every rank. A loaded state is kept if it is of this epoch.
        """
        tracker = self._tracker
        if tracker and tracker.holds_a_batch() and tracker.latest and tracker.latest.start.epoch == epoch:
            return  # Lightning names the epoch after it has fetched the first batch
        if self._choice:
            self._choice.set_epoch(epoch)
        elif hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(epoch)
        elif hasattr(self.sampler, "set_epoch"):
            self.sampler.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """What the whole job has received so far, as a dict that JSON can hold. Save rank 0's.

        Call it after the optimizer's step. Batches that workers have ready don't count, and it holds no
        samples or keys. Ranks with neither a process group nor known counts each save their own: see
        `merge_states`.
        """
        is_accumulating = self._accelerated is not None and accelerate.is_accumulating()
        place = self._in_weights.place(is_accumulating) if self._in_weights else None
        state = distributed_checkpoint.state_for_caller(self._tracked(), place, self._group() is not None)
        if state["batches"]:
            self._refuse_timing_order()
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass yield what was left of a state's epoch. Every rank calls it.

        Args:
            state: What `state_dict()` gave, on any number of ranks and workers and with any batch size. One
                of other data, or with another seed or shuffle setting, is refused with the difference named.
        """
        tracker = self._tracked()
        tracker.load(distributed_checkpoint.plain_state(tracker, state))

    def seek(self, batches: int) -> None:
        """Make the next pass start at a given step of this epoch. Every rank calls it.

        If all counts are known, it reads nothing. Otherwise it prepares the batches up to that step, from the
        loaded state or, if the step lies before that, from the epoch's start.

        Args:
            batches: How many batches this rank is taken to have received in this epoch.
        """
        self._refuse_timing_order()

        def run(start: Position) -> tuple[Pass, Generator[Delivery, None, None]]:
            passing = Pass(start, self._tracked().job, self._group())
            return passing, self._deliveries(passing, None)

        with trainer.preparing(self._tracked().dataset.pipeline.name, "seek"):
            self._tracked().seek(checks.whole_number("batches", batches), run)

    def origins(self) -> list[list[Origin]]:
        """For each row of the latest batch, a list with the `Origin` of each sample that it was made of."""
        latest, progress = self._latest_batch("origins")
        return latest.origins(progress)

    def delivered(self, since: Mapping[str, Any], until: Mapping[str, Any]) -> list[Origin]:
        """The samples that all ranks received between two states, each once. It needs no other rank.

        It reads that stretch of the data again, and runs the stages that change the count. So build the
        dataset as the job had it then. Epochs that ended in between are taken to have been read whole.

        Args:
            since: A `state_dict()` of the job.
            until: A later one.
        """
        self._refuse_timing_order()
        tracker = self._tracked()
        return audit.delivered(
            tracker, *(distributed_checkpoint.plain_state(tracker, each) for each in (since, until))
        )

    def repeats(self) -> torch.Tensor:
        """A boolean tensor that marks the rows of the latest batch that only fill the step.

        They repeat other samples, so that all ranks take the same steps. Leave them out of your metrics.
        """
        _, progress = self._latest_batch("repeats")
        return torch.arange(progress.rows) >= progress.rows - progress.repeats

    def receipt(self) -> Receipt:
        """A `leases.Receipt` of what the trainer has received in the latest pass, ended or not.

        There is none for a mix, with `partitions` or `batches_per_epoch`, or after a stage that changes the
        count.
        """
        if (latest := self._tracker.latest if self._tracker else None) is None:
            raise ConfigurationError("There is no receipt before the first pass over the loader.")
        self._refuse_timing_order()
        return receipt_of(latest.position(latest.progress, False), latest.job, latest.outcome)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_iterator": None, "_in_weights": None, "_tracker": copy.copy(self._tracker)}

    @property
    def tracker(self) -> Tracker | None:
        """For our integrations. None unless the loader knows its place."""
        return self._tracker and self._tracked()

    @property
    def sampler(self) -> Any:
        # Made when asked for, since a cycle would keep persistent workers alive after the loader.
        if isinstance(self.dataset, StreamingDataset) and not self._choice:
            return _EpochSampler(self.set_epoch)
        return vars(self)["sampler"]

    @sampler.setter
    def sampler(self, sampler: Any) -> None:
        vars(self)["sampler"] = sampler

    @property
    def drop_last(self) -> bool:
        """Accelerate reads this when it builds a loader of its own from the parts of ours."""
        if streamed_in(self.dataset) is not None:
            accelerate.refuse_rebuilt_loader()
        return bool(vars(self)["drop_last"])

    @drop_last.setter
    def drop_last(self, drop_last: bool) -> None:
        vars(self)["drop_last"] = drop_last

    @property
    def _is_accelerate_prepared(self) -> bool:
        """Accelerate's `prepare` asks this, and on a yes does not split the data again."""
        self._accelerated = accelerate.Accelerated.as_caller_asks(self, self._core()) or self._accelerated
        return self._core() is not None

    @_is_accelerate_prepared.setter
    def _is_accelerate_prepared(self, _: bool) -> None:
        pass

    def _core(self) -> Dataset | None:
        if self._choice:
            return self._choice.core
        return core_of(self.dataset) if isinstance(self.dataset, StreamingDataset) else None

    def _tracked(self) -> Tracker:
        if self._tracker is None:
            raise ConfigurationError(
                "Only a loader directly over a StreamingDataset or a mix knows its place. Use transform= or "
                "stages such as filter() instead of a wrapper or an __iter__ of your own."
            )
        self._tracker.workers = max(self.num_workers, 1)  # which torch lets users change
        if self._choice and (epoch := self._choice.chosen_epoch()) is not None:
            latest = self._tracker.latest
            if not (
                lightning.is_fabric_calling() or (latest and latest.is_open and latest.start.epoch == epoch)
            ):
                self._choice.core.epochs.choose(epoch)
        return self._tracker

    def _refuse_timing_order(self) -> None:
        if not getattr(self, "in_order", True):
            raise ConfigurationError(
                "With in_order=False the order depends on timing, so it cannot be recorded."
            )

    def _latest_batch(self, method: str) -> tuple[Pass, Progress]:
        tracker = self._tracked()
        if tracker.latest is None or not tracker.latest.rows:
            raise ConfigurationError(
                f"{method}() tells of the latest batch, and this pass has given none yet."
            )
        return tracker.latest, tracker.received()

    def _group(self) -> groups.Group | None:
        return groups.group_for(self._tracked().job.ranks, self.process_group, self.timeout)

    def _pass(self, tracker: Tracker) -> Generator[Any, None, None]:
        if self._choice:
            self._choice.refuse_changed_subset()
        # Only now, since Lightning calls iter() and may then move to the next epoch.
        if self._choice and tracker.resuming and (fitting := lightning.epoch() or 0) > tracker.dataset.epoch:
            self.set_epoch(fitting)  # which Lightning tells only a sampler that has `set_epoch`
        running = self._tracked().begin(self._group())
        name, epoch = running.pipeline.name, running.start.epoch
        mover = BatchMover(checked_device(self.device), self.pin_memory, from_workers=self.num_workers > 0)
        batches = self._batches(tracker, running, mover if mover.has_work else None)
        timed = trainer.timed_pass(
            batches,
            name,
            epoch,
            running.delivered_all,
            self.num_workers,
            cuda.DeviceFinder(mover.device),
            accumulation.batches_per_step(),
        )
        self._in_weights = InWeights(tracker, self._in_weights)
        with self._in_weights.following():
            yield from self._through_accelerate(timed, running)

    def _through_accelerate(self, batches: Iterator[Any], running: Pass | None) -> Iterator[Any]:
        return self._accelerated.batches(batches, running, self._in_weights) if self._accelerated else batches

    def _deliveries(self, running: Pass, mover: BatchMover | None) -> Generator[Delivery, None, None]:
        with self._executor.runner(self, running, mover) as run:
            yield from running.batches(run, mover.hand_over if mover else None)

    def _batches(self, tracker: Tracker, running: Pass, mover: BatchMover | None) -> Iterator[Any]:
        choices = tracker.dataset.epochs.choices
        with contextlib.closing(self._deliveries(running, mover)) as deliveries:
            for delivery in deliveries:
                tracker.follow(running, choices)
                if delivery.rows:
                    trainer.delivered(running.pipeline.name, delivery.rows)
                    yield delivery.batch
        if running.has_ended:
            tracker.end(running, choices)

    def _plain_pass(self) -> Iterator[Any]:
        core = self._core()
        mover = BatchMover(checked_device(self.device), pin_memory=False, from_workers=self.num_workers > 0)

        def batches() -> Iterator[Any]:
            # torch pins them, if it is asked to.
            made = probes.probed_pass(self, name, super(DataLoader, self).__iter__)
            yield from (mover.hand_over(PendingBatch(each)) for each in made) if mover.has_work else made
            self._plain_passes += 1
            if core:
                core.epochs.move_to(core.epoch + 1)

        name = core.pipeline.name if core else type(self.dataset).__name__
        timed = trainer.timed_pass(
            watched.classified(batches(), name),
            name,
            self._plain_passes,
            workers=self.num_workers,
            device=cuda.DeviceFinder(mover.device),
            batches_per_step=accumulation.batches_per_step(),
        )
        return self._through_accelerate(timed, None)
