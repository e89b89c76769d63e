"""`DataLoader`: torch's, with waiting time, an epoch that advances by itself, and a state."""

import contextlib
import dataclasses
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any

import torch.utils.data

from shardscope.errors import ConfigurationError, ShardscopeError
from shardscope.plan.receipt import Receipt
from shardscope.plan.state import Progress
from shardscope.pytorch import frameworks, receipts
from shardscope.pytorch.dataset import StreamingDataset
from shardscope.pytorch.workers import Workers
from shardscope_telemetry.emit import trainer, watched


class _Pass(Iterator[Any]):
    """Unlike a bare generator, it does not pretend after an error that the epoch is over."""

    def __init__(self, batches: Generator[Any, None, None]) -> None:
        self._batches = batches
        self._failure: str | None = None
        self.close = batches.close

    def __next__(self) -> Any:
        if self._failure:
            raise ShardscopeError(
                f"This pass ended with {self._failure}, short of the epoch's end. To go on from there, call "
                'loader.load_state_dict(loader.state_dict()) and loop again. on_error="skip" leaves out '
                "bad samples."
            )
        try:
            return next(self._batches)
        except StopIteration:
            raise
        except BaseException as error:
            self._failure = type(error).__name__
            raise


class DataLoader(torch.utils.data.DataLoader[Any]):
    """Takes torch's arguments. Over anything but a StreamingDataset it only adds the timing."""

    def __init__(self, dataset: torch.utils.data.Dataset[Any], *args: Any, **kwargs: Any) -> None:
        if isinstance(dataset, StreamingDataset) and kwargs.get("shuffle"):
            raise ConfigurationError("Pass shuffle=True to the StreamingDataset, not to the DataLoader.")
        chosen = dataset._batch_size if isinstance(dataset, StreamingDataset) else None
        if chosen and not args:
            kwargs.setdefault("batch_size", chosen)
        super().__init__(dataset, *args, **kwargs)
        if chosen and self.batch_size not in (chosen, None):
            raise ConfigurationError(
                f"The dataset has batch_size={chosen} and the loader {self.batch_size}. "
                "Give it to just the loader."
            )
        self._passes = 0
        self._progress: Progress | None = None  # of the pass under way, left, or restored
        self._resuming = False
        self._epoch_choices = 0  # the dataset's count, when this loader last looked
        self._last_pass: receipts.PassRecord | None = None
        self._last_to_deliver: receipts.PassRecord | None = None
        self._workers = Workers()
        self._holds_a_batch: Callable[[], bool] | None = None  # asks Lightning
        self._before_last_batch: Progress | None = None
        self._accelerated: frameworks.Accelerated | None = None

    def __len__(self) -> int:
        if not self._streams:
            return super().__len__()
        size = self.batch_size or 1
        return -(-self._stream._samples_of_rank(size, self.drop_last) // size)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        if not self._streams:
            return self._plain_pass()
        self._holds_a_batch = frameworks.lightning_prefetch()
        if not self._resuming and (epoch := frameworks.lightning_epoch()) is not None:
            self._stream.set_epoch(epoch)
        return _Pass(self._pass(self._begin_pass()))

    def set_epoch(self, epoch: int) -> None:
        """Choose the order of the next pass. A loaded state is kept if it is of this epoch."""
        if self._prefetched() and self._progress and self._progress.epoch == epoch:
            return  # Lightning names the epoch after it has fetched the first batch
        if hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(epoch)
        elif hasattr(self.sampler, "set_epoch"):
            self.sampler.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """What the trainer has received so far, as JSON. Batches that workers have ready don't count."""
        identity = self._stream._recipe.identity()
        progress = self._restored_progress() or self._current_progress() or self._fresh_progress()
        if progress is self._progress and self._prefetched():
            progress = self._before_last_batch or progress
        if progress.batches:
            self._refuse_timing_order()
        return progress.to_document(identity)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The next pass yields what was left of the state's epoch."""
        progress = Progress.from_document(state, self._stream._recipe.identity())
        fresh = self._fresh_progress()
        progress.moved_to(fresh.layout, fresh.rank)  # refuses now what could not be resumed later
        self._stream.set_epoch(progress.epoch)
        self._progress, self._resuming, self._epoch_choices = progress, True, self._stream._epoch_choices
        self._last_pass = self._last_to_deliver = None

    def receipt(self) -> Receipt:
        """What the trainer has received in the latest pass, whether or not that has ended."""
        if self._last_pass is None:
            raise ConfigurationError("There is no receipt before the first pass over the loader.")
        self._refuse_timing_order()
        return self._last_pass.receipt()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_workers": Workers(), "_iterator": None, "_holds_a_batch": None}

    @property
    def sampler(self) -> Any:
        # Made when asked for, since a cycle would keep persistent workers alive after the loader.
        if isinstance(self.dataset, StreamingDataset):
            return frameworks.EpochSampler(self.set_epoch)
        return vars(self)["sampler"]

    @sampler.setter
    def sampler(self, sampler: Any) -> None:
        vars(self)["sampler"] = sampler

    @property
    def use_stateful_dataloader(self) -> bool:
        """Whether Accelerate's `save_state`, which has one file for all ranks, can keep our state."""
        return self._streams and (self._stream._recipe.indexed or self._stream._placement()[1] == 1)

    @property
    def _is_accelerate_prepared(self) -> bool:
        """Accelerate's `prepare` asks this, and on a yes does not split the data again."""
        self._accelerated = frameworks.Accelerated.as_caller_asks() or self._accelerated
        return isinstance(self.dataset, StreamingDataset)

    @_is_accelerate_prepared.setter
    def _is_accelerate_prepared(self, _: bool) -> None:
        pass

    @property
    def _streams(self) -> bool:
        return (
            isinstance(self.dataset, StreamingDataset)
            and type(self.dataset).__iter__ is StreamingDataset.__iter__
        )

    @property
    def _stream(self) -> StreamingDataset:
        if not (self._streams and isinstance(self.dataset, StreamingDataset)):
            raise ConfigurationError(
                "Only a loader directly over a StreamingDataset or a mix knows its place. "
                "Use transform= instead of a wrapper or an __iter__ of your own."
            )
        return self.dataset

    def _refuse_timing_order(self) -> None:
        if not getattr(self, "in_order", True):
            raise ConfigurationError(
                "With in_order=False the order depends on timing, so it cannot be recorded."
            )

    def _fresh_progress(self) -> Progress:
        dataset = self._stream
        rank, layout = dataset._layout(max(self.num_workers, 1), self.batch_size or 1, self.drop_last)
        return Progress(dataset.epoch, layout, rank=None if dataset._recipe.indexed else rank)

    def _restored_progress(self) -> Progress | None:
        """A loaded state that has not been run yet. It outlives a `set_epoch` to its own epoch."""
        if not (self._resuming and self._progress):
            return None
        if self._epoch_choices != self._stream._epoch_choices and self._progress.epoch != self._stream.epoch:
            return None
        fresh = self._fresh_progress()
        return self._progress.moved_to(fresh.layout, fresh.rank)

    def _current_progress(self) -> Progress | None:
        overruled = self._resuming or self._epoch_choices != self._stream._epoch_choices
        return None if overruled or (self._last_pass and self._last_pass.ended) else self._progress

    def _batches_left_after_a_move(self) -> int | None:
        """None unless a loaded state was begun under other ranks, workers or batch size."""
        progress = self._restored_progress() if self._streams else None
        if progress is None or not progress.history:
            return None
        dataset = self._stream
        return dataset._recipe.plan(progress).deal.batches(dataset._placement()[0]) - progress.batches

    def _prefetched(self) -> bool:
        return self._holds_a_batch is not None and self._holds_a_batch()

    def _begin_pass(self) -> receipts.PassRecord:
        dataset, progress = self._stream, self._restored_progress()
        self._resuming = progress is not None
        if progress is None:
            if self._current_progress() and self._last_pass and self._last_pass.delivered_all():
                self._last_pass.end_epoch(dataset)  # the trainer stopped asking after exactly len(self)
            progress = self._fresh_progress()
        elif progress.epoch != dataset.epoch:
            dataset._advance_to(progress.epoch)  # another loader over it has finished an epoch meanwhile
        record = receipts.PassRecord(dataset, progress, dataset._placement()[0])
        self._follow(record)
        return record

    def _follow(self, record: receipts.PassRecord) -> None:
        """Make this the pass that the state and the receipt are of."""
        self._last_pass, self._progress = record, record.progress
        self._epoch_choices = self.dataset._epoch_choices  # type: ignore[attr-defined]

    def _pass(self, record: receipts.PassRecord) -> Generator[Any, None, None]:
        # Restored at an epoch's last batch, Lightning calls iter() and only then moves to the next epoch.
        dataset = self._stream
        if record.progress.epoch != dataset.epoch:
            record = self._begin_pass()
        self._resuming = False
        self._follow(record)
        record.epoch_choices = dataset._epoch_choices
        batches = trainer.timed_pass(
            self._batches(record), dataset.name, record.progress.epoch, record.delivered_all, self.num_workers
        )
        yield from self._placed(batches, record.delivered_all)

    def _placed(self, batches: Iterator[Any], is_last: Callable[[], bool]) -> Iterator[Any]:
        return self._accelerated.batches(batches, is_last) if self._accelerated else batches

    def _batches(self, record: receipts.PassRecord) -> Iterator[Any]:
        progress = record.progress
        with contextlib.closing(self._workers.deliveries(self, progress, record.rank)) as deliveries:
            for batch, samples, skipped, worker, cursor in record.within_lease(deliveries):
                if not self._resuming:
                    self._follow(record)
                    self._last_to_deliver = record
                if self._holds_a_batch:
                    self._before_last_batch = dataclasses.replace(progress, cursors=dict(progress.cursors))
                progress.batches += 1
                if skipped:
                    progress.skipped[str(record.rank)] = progress.skipped.get(str(record.rank), 0) + skipped
                progress.next_worker = (worker + 1) % progress.layout.workers
                if cursor is not None:
                    progress.cursors[str(worker)] = cursor
                record.samples += samples
                if samples:
                    yield batch
        if self._resuming:
            return
        if record.expired:
            self._follow(self._last_to_deliver or record)  # an empty pass must not hide what was received
        else:
            self._follow(record)
            record.end_epoch(self._stream)

    def _plain_pass(self) -> Iterator[Any]:
        def batches() -> Iterator[Any]:
            yield from super(DataLoader, self).__iter__()
            self._passes += 1
            if isinstance(self.dataset, StreamingDataset):
                self.dataset._advance_to(self.dataset.epoch + 1)

        name = (
            self.dataset.name if isinstance(self.dataset, StreamingDataset) else type(self.dataset).__name__
        )
        timed = trainer.timed_pass(
            watched.classified(batches(), name), name, self._passes, workers=self.num_workers
        )
        return self._placed(timed, lambda: False)
