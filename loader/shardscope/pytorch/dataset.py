"""`StreamingDataset` and its stages."""

import inspect
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Unpack

from numpy.typing import NDArray
from torch.utils.data import ChainDataset, IterableDataset, get_worker_info

from shardscope import checks
from shardscope.errors import ConfigurationError
from shardscope.integrations import accelerate, callers, datasets, transformers
from shardscope.pipeline import choosing, column, lookup
from shardscope.pipeline.building import deriving, opening
from shardscope.pipeline.dataset import Dataset, Splitting
from shardscope.pipeline.run.sample_pass import ForeignWorker, SamplePass, samples_in_an_epoch
from shardscope.pipeline.spec import subsets
from shardscope.pipeline.spec.definition import BLOCK_BYTES, SHUFFLE_BYTES, Pipeline
from shardscope.pipeline.stages.base import Stage
from shardscope.pipeline.stages.bucketing import Bucket
from shardscope.pipeline.stages.decoding import Decode
from shardscope.pipeline.stages.mapping import Filter, FlatMap, Map, MapBatches
from shardscope.pipeline.stages.packing import Pack
from shardscope.pipeline.stages.subclass import GetItem, at_hand
from shardscope.plan.lease import Lease
from shardscope.plan.view import View
from shardscope.pytorch import commits
from shardscope.pytorch.exiting import closed_at_exit
from shardscope.pytorch.writing import job, session
from shardscope.sources.finding import listing
from shardscope.sources.finding.discovery import ManifestChoice
from shardscope.sources.source import DatasetOptions
from shardscope.storage import urls
from shardscope.stream.settings import Options
from shardscope.workers import torch_internals
from shardscope.writing.leading import WriteResult, target
from shardscope.writing.series import SHARD_BYTES, Limits
from shardscope_telemetry.process import pickling_for_child

torch_internals.follow_torchs_loaders()


class StreamingDataset(IterableDataset[Any]):
    """Samples streamed from files on disk or in a store, divided among the job's ranks and workers.

    The shards are listed here, once. Order depends only on the data, the seed, `shuffle_bytes`, the epoch,
    and the numbers of ranks, workers and samples in a batch. Each stage, such as `map`, returns a new
    dataset.

    Where counts are known, `len(dataset)` is the number of samples of all ranks together, and `dataset[i]` is
    the sample at a position, after `transform` and stages. A slice or a list gives a list. After `filter`,
    `flat_map`, `pack` or `bucket` there is no length, unless `batches_per_epoch` is given; `len` then counts
    one rank's samples.

    Args:
        source: A folder or prefix such as "s3://bucket/train/", a file, a glob in which only `**` crosses a
            `/`, a pattern such as "shard-{000..099}.tar", or a list of these.
        shuffle: Give each epoch a new random order.
        seed: Chooses that order, and seeds what your functions draw from `random`, NumPy and torch.
        transform: A function of one sample, run in the workers after decoding and before any stage. Its
            exception becomes a `TransformError` that names the sample and shard.
        batch_size: The loader's batch size. Only loaders other than ours need it, for equal steps and for
            `partitions`.
        manifest: The manifest's location, or `False` to ignore it. By default, the one beside the data.
        uneven: What happens when the ranks' shares differ. With "pad", a rank that has run out repeats
            samples until the last has, and `loader.repeats()` marks them. With "drop", the epoch ends when
            the first rank runs out. With "keep", each sample comes once, and the ranks' steps may differ. The
            default is "pad" with several ranks or `partitions`, and otherwise "keep".
        batches_per_epoch: Fixes each rank's steps in an epoch. The data is repeated as needed, and each epoch
            goes on where the last stopped.
        rank: This process's place among those that split the data, from 0. By default, the job's rank. With
            tensor or pipeline parallelism, pass the data-parallel rank.
        world_size: How many split the data. By default, all ranks. With 1, this process reads all of it.
        cache_dir: A folder on a local disk that keeps what was fetched, for later epochs and jobs. Any number
            of workers, ranks and jobs may share it.
        cache_bytes: The size that the cache may reach, such as "100GB". Give the same to all that share the
            folder. By default it grows until 5% of the disk is free, or 20 GiB if that is less.
        on_error: "raise", or "skip" to log, count and leave out samples that are damaged or fail in your
            functions. A missing or replaced object, an outage and a lack of keys are never skipped.
        name: The `dataset` label of its metrics, and its name in a mix. By default, the folder's name.
        shuffle_bytes: The size of the window within which each worker permutes samples. A larger one mixes
            better, and delays the first batch. The sources of a mix, and partitions, divide it among them,
            down to 4 MiB each.
        preprocessing_hash: Any text that stands for your code. A state or lease made with another is refused.
        tokenizer_hash: The same, for your tokenizer.
        lease: Read only the samples of this `leases.Lease`, whatever the process's rank.
        block_bytes: The size of the stored input that `flat_map`, `pack` and `bucket` work on at a time. More
            wastes less on padding, and less resumes sooner.
        partitions: Deal the data this many ways whatever the job's size, so that any number of ranks that
            divides it gets the same batches. A rank uses at most `partitions / world_size` workers. By
            default, each worker of each rank is one partition.
        preshuffled: The data is stored in random order, so a shuffle may read it in ranges of 8 MiB, with far
            fewer requests. By default, as the manifest says.
        **options: The format options, such as `format`, `decode` and `columns`, and the store options, such
            as `credentials`, `endpoint_url` and `retry`.

    Variables:
        RANK, WORLD_SIZE, LOCAL_RANK: This process's place in the job, as torchrun sets it. `rank=` and
            `world_size=` come first, and then `torch.distributed`. Without any of these, the variables of
            Open MPI, Slurm's `srun` or PMI are read, in that order.
        TMPDIR: Where samples wait that do not fit in `ReadAhead.budget_bytes`. It should be a disk.
    """

    _pass: SamplePass | None = None
    _restored: Mapping[str, Any] | None = None

    def __init__(
        self,
        source: listing.Locations,
        *,
        shuffle: bool = False,
        seed: int = 0,
        transform: Callable[[Any], Any] | None = None,
        batch_size: int | None = None,
        manifest: ManifestChoice = None,
        uneven: str | None = None,
        batches_per_epoch: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        cache_dir: urls.Location | None = None,
        cache_bytes: int | str | None = None,
        on_error: str = "raise",
        name: str | None = None,
        shuffle_bytes: int | str = SHUFFLE_BYTES,
        preprocessing_hash: str | None = None,
        tokenizer_hash: str | None = None,
        lease: Lease | None = None,
        block_bytes: int | str = BLOCK_BYTES,
        partitions: int | None = None,
        preshuffled: bool | None = None,
        **options: Unpack[DatasetOptions],
    ) -> None:
        self._core = opening.open_dataset(
            opening.Finding(source, manifest, cache_dir, cache_bytes, name, options),
            opening.Reading(shuffle, seed, shuffle_bytes, transform, on_error, lease, preshuffled),
            (preprocessing_hash, tokenizer_hash),
            Splitting(batch_size, uneven, rank, world_size),
            deriving.pipeline_settings(batches_per_epoch, block_bytes, partitions),
        )
        if self._prepares_items():
            self._core = deriving.with_stage(self._core, GetItem("__getitem__", self))
        commits.compare(self._core)

    @property
    def name(self) -> str:
        """The `dataset` label of its metrics."""
        return self._core.pipeline.name

    @property
    def epoch(self) -> int:
        """The epoch of the next pass, from 0. It advances by itself after a full pass."""
        return self._core.epoch

    @property
    def view(self) -> View:
        """The `leases.View` that leases are planned from. Only a plain dataset with known counts has one."""
        input = self._core.pipeline.input
        if input is None or input.view is None:
            raise ConfigurationError(
                f"{self.name!r} is a mix or a join, or has no manifest. Use a plain dataset, after "
                "`shardscope index`."
            )
        if self._core.pipeline.is_part_of_a_split or input.chosen is not None or input.bans:
            raise ConfigurationError(
                f"{self.name!r} is a part of a dataset, and leases would cover the other parts too. "
                "Write the part out as a dataset of its own."
            )
        return input.view

    def set_epoch(self, epoch: int) -> None:
        """Choose the order of the next pass. Otherwise each pass takes the next epoch's.

        Args:
            epoch: Its number, from 0. Give the same on every rank.
        """
        self._core.epochs.choose(epoch)

    def map(self, fn: Callable[[Any], Any], *, name: str | None = None) -> "StreamingDataset":
        """Each sample becomes `fn(sample)`. The dataset keeps its length.

        Args:
            fn: A function of one sample, run in the workers. It may change between a checkpoint and a resume.
            name: The stage's name in errors, metrics and `diagnose()`. By default, the function's.
        """
        return self._with(Map(self._named(fn, name, "map"), fn))

    def filter(self, fn: Callable[[Any], Any], *, name: str | None = None) -> "StreamingDataset":
        """Only the samples for which `fn(sample)` is true. The dataset then has no length.

        Args:
            fn: A function of one sample, run in the workers. It may change between a checkpoint and a resume.
            name: As for `map`.
        """
        return self._with(Filter(self._named(fn, name, "filter"), fn))

    def flat_map(self, fn: Callable[[Any], Iterable[Any]], *, name: str | None = None) -> "StreamingDataset":
        """Each sample becomes any number of samples. The dataset then has no length.

        In a shuffled dataset, the outputs of up to 64 inputs at a time are mixed.

        Args:
            fn: Returns or yields the outputs of one sample. A resume calls it again on the latest inputs, and
                is refused if it then gives other outputs.
            name: As for `map`.
        """
        return self._with(FlatMap(self._named(fn, name, "flat_map"), fn))

    def map_batches(
        self,
        fn: Callable[[list[Any]], Sequence[Any] | Mapping[str, Any]],
        size: int = 256,
        *,
        name: str | None = None,
    ) -> "StreamingDataset":
        """Like `map`, for a function that is quicker on many samples at once, such as a tokenizer.

        Args:
            fn: Gets a list of samples, and returns a list of the same length. It may return a dict of such
                lists or arrays instead, and each result is then a dict. If it fails, each sample is tried
                alone, as a shallow copy, to find those at fault. If none is, the list's error is raised.
            size: The most samples in one call, whatever the loader's batch size.
            name: As for `map`.
        """
        return self._with(
            MapBatches(self._named(fn, name, "map_batches"), fn, checks.whole_number("size", size, 1))
        )

    def decode(self, *, name: str | None = None) -> "StreamingDataset":
        """What `decode=True` does, as a stage, so that a filter before it saves decoding what it drops.

        Args:
            name: As for `map`. By default "decode".
        """
        return self._with(Decode(self._named(StreamingDataset.decode, name, "decode")))

    def pack(
        self,
        length: int,
        field: str = "input_ids",
        eos: int | None = None,
        pad: int = 0,
        split: bool = True,
        keep: Mapping[str, float] | None = None,
        *,
        truncate: bool = False,
        name: str | None = None,
    ) -> "StreamingDataset":
        """Join tokenized documents into sequences of one length. The dataset then has no length of its own.

        A document is an array or list of tokens, or a dict that holds one. Each document, or part of one, is
        a segment of a sequence. A sequence is a dict of `int64` arrays:

        - under the name of `field`, the tokens and then the padding;
        - `position_ids`, from 0 in each segment, and 0 on padding;
        - `segment_ids`, from 1, and 0 on padding;
        - `labels`: the sample's own `labels`, or else its tokens. They are -100 on padding, on each segment's
          first token, and where the sample's `completion_mask`, `assistant_masks` or `loss_mask` is 0.

        Tokens whose `attention_mask` is 0 are left out. Any other mask, such as `special_tokens_mask`, is an
        error unless `keep` names it. All other fields are dropped.

        Args:
            length: The tokens in a sequence.
            field: The field that holds a document's tokens.
            eos: A token to add after each document. It is masked and weighted as the token before it is.
            pad: The token that fills the rest of a sequence.
            split: True cuts a document wherever a sequence ends, and goes on with it in the next. False cuts
                only documents that are longer than `length`, and pads a little more.
            keep: Other fields with a value for each token, and what to pad each with, as in
                `{"weights": 0.0}`. They are packed as `float64` if that is a float, and else as `int64`.
            truncate: Keep only the first `length` tokens of each document. Otherwise no token is lost.
            name: As for `map`. By default "pack".
        """
        name = self._named(StreamingDataset.pack, name, "pack")
        return self._with(Pack.checked(name, length, field, eos, pad, split, keep, truncate))

    def bucket(
        self,
        size: Callable[[Any], float],
        max_size: float,
        key: Callable[[Any], Hashable] | None = None,
        max_count: int | None = None,
        *,
        name: str | None = None,
    ) -> "StreamingDataset":
        """Make batches of samples of similar size, in a shuffled order. It must be the last stage.

        Leave the loader's `batch_size` at 1: its `collate_fn` gets each batch's samples. Under torch's own
        loader, pass `batch_size=None`.

        Args:
            size: A function that gives a sample's size in any unit, such as its seconds or tokens.
            max_size: The most that a batch's count times its largest size may be. A larger sample is an
                error.
            key: A function of a sample, such as its aspect ratio. A batch holds samples of one key only.
            max_count: The most samples in a batch.
            name: As for `map`. By default "bucket".
        """
        name = self._named(StreamingDataset.bucket, name, "bucket")
        return self._with(Bucket.checked(name, size, max_size, key, max_count))

    def write(
        self,
        url: urls.Location,
        format: str = "tar",
        shuffle: bool = False,
        *,
        seed: int = 0,
        dtype: Any = None,
        shard_bytes: int | str = SHARD_BYTES,
        shard_samples: int | None = None,
        overwrite: bool = False,
        resume: bool | None = None,
        num_workers: int | None = None,
        multiprocessing_context: Any = None,
        process_group: Any = None,
        **options: Unpack[Options],
    ) -> WriteResult:
        """Store each output once, as a new dataset with its manifest. Every rank of the job must call it.

        It returns a `WriteResult` when the dataset is whole. Killed and run again, on any ranks, it keeps its
        shards.

        Args:
            url: A folder of its own, outside the source's, on disk or in any store but HTTP and the hub.
            format: "tar" for dicts of fields by extension, "parquet" for dicts of columns, or "tokens" for
                Megatron's files, from lists or arrays of tokens or from dicts with "input_ids".
            shuffle: Store a true permutation of all the outputs. That takes as much space again in `url`
                until it ends.
            seed: Chooses that permutation, together with the number of workers that the write began with.
            dtype: The type of the tokens: by default "int32", and "uint16" takes half the room.
            shard_bytes: The size of a shard before compression, up to 5 GB. A worker holds two in memory,
                and four in a shuffle.
            shard_samples: The most samples in a shard.
            overwrite: Replace a dataset that is there, or the part of another write.
            resume: By default an interrupted write goes on, unless its functions' code or their first outputs
                have changed. True goes on even then, and accepts a write that has finished. False starts
                again.
            num_workers: Processes on each rank: by default one for each core, as far as memory allows. 0 runs
                the pipeline in this process, as one that uses a GPU must.
            multiprocessing_context: How to start them, as for `DataLoader`.
            process_group: The ranks that share the dataset: by default all.
            **options: The store options for `url`. In a bucket that the dataset is read from, its own apply
                too.
        """
        checks.one_of("shuffle", shuffle, (True, False))
        request = job.Request(
            target(url, options),
            session.encoder_for(format, dtype),
            Limits.checked(shard_bytes, shard_samples),
            checks.whole_number("seed", seed) if shuffle else None,
            overwrite,
            resume,
            None if num_workers is None else checks.whole_number("num_workers", num_workers),
            multiprocessing_context,
            process_group,
            options,
        )
        return job.write(self, core_of(self, "write()"), request)

    def repeat(self) -> "StreamingDataset":
        """The data again and again, with no end. A shuffled dataset gets a new order for each lap."""
        return DerivedDataset(deriving.repeated(core_of(self, "repeat()")))

    def split(
        self, shares: Mapping[str, float], seed: int = 0, by: str = "sample"
    ) -> dict[str, "StreamingDataset"]:
        """Fixed parts with no sample in common, by name. Each keeps the dataset's settings and stages.

        Args:
            shares: Each part's share, as in `{"train": 0.99, "validation": 0.01}`. They must add up to 1.
            seed: Chooses the parts. The dataset's own seed and shuffle have no effect on them.
            by: "sample" decides by a hash of the shard's file name and the sample's key or row, so the parts
                survive a copy, a new index and added shards. Each part then reads all the data, and has no
                length. With "microshard" each part fetches only its share and has a length, but the parts
                need a manifest and change with it. An empty one is then refused.
        """
        core = core_of(self, "split()")
        parts = subsets.split(core.pipeline, shares, seed, by)
        return {
            name: DerivedDataset(Dataset(part, core.splitting, core.epoch)) for name, part in parts.items()
        }

    def select(self, which: Iterable[Any]) -> "StreamingDataset":
        """A dataset of just these samples, which has a length and fetches little else. It needs counts.

        They come in the given order and as often as given, unless the dataset is shuffled.

        Args:
            which: Positions, a truth value for each sample, keys, or origins. A key stands for every sample
                that has it. One that is not there is an error.
        """
        return self._over(choosing.selected(core_of(self, "select()").pipeline, which))

    def exclude(self, which: Iterable[Any]) -> "StreamingDataset":
        """The same dataset or mix without these samples. It may be added, or grow, when a state is loaded.

        They are left out as they are read, before any stage. Like `filter`, it leaves the dataset without a
        length. Positions, as in a sampler, go on counting the excluded samples too.

        Args:
            which: As for `select`, but a key need not be there. A mix takes keys and origins.
        """
        return self._over(choosing.excluding(core_of(self, "exclude()").pipeline, which))

    def column(self, name: str) -> NDArray[Any]:
        """One small field of every sample, by position: decoded, but before `transform` and stages.

        Parquet and Arrow fetch just that column, and indexed tars have fields of up to 64 bytes beside their
        manifest. Other data is read through. The result is kept in memory, and in any `cache_dir`.

        Args:
            name: The field, such as "cls" or "__key__". A sample that lacks it gets `None`. In a join,
                "scores/quality" is the field "quality" of the part "scores".
        """
        return column.column(self._core.pipeline, name)

    def get(self, where: int | str | Sequence[Any], shard: str | None = None) -> Any:
        """Fetch one sample as it is before `transform` and stages, to look at it.

        Args:
            where: An `Origin`, a position in stored order from 0, or a key, such as the "line 12" that an
                error names. A key is found by scanning. In a mix, pass an origin or `shard`.
            shard: The shard to look in. A position then counts from that shard's start.
        """
        return lookup.get(self._core.pipeline, where, shard)

    def get_item(self, index: Any) -> Any:
        """What `dataset[index]` gives for one position. Loops run a subclass's override of either.

        Args:
            index: The position in stored order, from 0.
        """
        if (found := at_hand.get({})) and (id(self), index) in found:
            return found.pop((id(self), index))
        return lookup.items(self._core.pipeline, [index], self)[0]

    def __getitem__(self, index: Any) -> Any:
        """The sample at a position, after `transform` and stages. A slice or a list gives a list."""
        if isinstance(index, slice):
            index = range(lookup.with_positions(self._core.pipeline, "dataset[i]").size)[index]
        if not (isinstance(index, list | range) or getattr(index, "ndim", 0) > 0):
            return self.get_item(index)
        return [*map(self.get_item, index)] if self._prepares_items() else self.__getitems__(index)

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        """Fetches them side by side, for torch's own loader over a `Subset`."""
        return lookup.items(self._core.pipeline, indices)

    def __len__(self) -> int:
        """The samples of all ranks together, or under `batches_per_epoch` those of one."""
        # Samplers and `random_split` need them all. torch's loader counts its batches from this rank's.
        return samples_in_an_epoch(self._core, of_rank=callers.is_torchs_loader_asking())

    def __iter__(self) -> Iterator[Any]:
        self._refuse_wrapper_out_of_step()
        commits.settle(self._core)
        restored, self._restored = self._restored, None
        self._pass = self._new_pass(restored)
        return closed_at_exit(self._pass.begin())

    def state_dict(self) -> dict[str, Any]:
        """This worker's place, for torchdata's `StatefulDataLoader`. With ours, use `loader.state_dict()`."""
        return dict(self._restored or (self._pass or self._new_pass(None)).state())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from a worker's place. `StatefulDataLoader` calls this for you.

        Args:
            state: What `state_dict()` gave, with the same rank, workers and batch size.
        """
        restored = self._new_pass(state)
        self._restored = restored.state()
        restored.restore_epoch()

    def __getstate__(self) -> dict[str, Any]:
        if pickling_for_child():
            self._refuse_wrong_use()
        return {**vars(self), "_pass": None}

    def __repr__(self) -> str:
        kind = "StreamingDataset" if isinstance(self, DerivedDataset) else type(self).__name__
        return f"<{kind} {self.name!r}: {self._core.pipeline.summary()}>"

    def _named(self, function: object, name: str | None, kind: str) -> str:
        return deriving.stage_name(function, name, kind, self._core)

    def _with(self, stage: Stage) -> "StreamingDataset":
        return DerivedDataset(deriving.with_stage(core_of(self, f"{stage.kind}()"), stage))

    def _over(self, pipeline: Pipeline) -> "StreamingDataset":
        return DerivedDataset(Dataset(pipeline, self._core.splitting, self.epoch))

    def _prepares_items(self) -> bool:
        own = type(self)
        return (own.__getitem__, own.get_item) != (StreamingDataset.__getitem__, StreamingDataset.get_item)

    def _new_pass(self, state: Mapping[str, Any] | None) -> SamplePass:
        self._refuse_wrong_use()
        worker = ForeignWorker()
        if info := get_worker_info():
            worker = ForeignWorker(info.id, info.num_workers, is_a_process=True)
        return SamplePass(self._core, worker, state)

    def _refuse_wrong_use(self) -> None:
        transformers.refuse_resume_without_length(self.__len__)
        if info := get_worker_info():
            datasets.refuse_stopped_workers(info.num_workers)
        if self._core.placement()[1] > 1:
            accelerate.refuse_second_split(self)

    def _refuse_wrapper_out_of_step(self) -> None:
        """A wrapper that drops or adds samples would leave one rank waiting for the others at the end."""
        core = self._core
        has_no_end = core.pipeline.endless and not core.pipeline.batches_per_epoch
        if core.splitting.uneven or has_no_end or core.placement()[1] == 1:
            return
        frame = inspect.currentframe()
        caller = frame and frame.f_back and frame.f_back.f_back
        by_caller = caller.f_locals.get("self") if caller else None
        for outer in _wrappers(by_caller, self) + _wrappers(torch_internals.loaders_dataset(), self):
            raise ConfigurationError(
                f"{type(outer).__name__} iterates over {self.name!r} by itself, so the ranks may take "
                "unequal steps and hang. Use the dataset's filter(), map(), flat_map(), pack() or bucket() "
                'instead. Or pass uneven="pad" to the dataset if the wrapper keeps the number of samples, '
                'and uneven="keep" if the steps may differ or never end.'
            )


class DerivedDataset(StreamingDataset):
    """A mix, or a dataset with one more stage: its sources have been found already."""

    def __init__(self, core: Dataset) -> None:
        self._core = core


def _wrappers(outer: object, dataset: StreamingDataset) -> list[object]:
    """Those that may change how many of the dataset's samples `outer` gives."""
    if type(outer) is ChainDataset:
        parts = outer.datasets if isinstance(outer.datasets, Sequence) else ()
        return (
            [] if _chains(outer, dataset) else [each for part in parts for each in _wrappers(part, dataset)]
        )
    is_trusted = runs_as_it_is(outer) or type(outer).__module__.partition(".")[0] in (
        "accelerate",
        "torchdata",
    )
    return [outer] if isinstance(outer, IterableDataset) and not is_trusted else []


def _chains(outer: object, dataset: StreamingDataset) -> bool:
    if type(outer) is ChainDataset and isinstance(outer.datasets, Sequence):
        return any(_chains(part, dataset) for part in outer.datasets)
    return outer is dataset


def runs_as_it_is(dataset: object) -> bool:
    """Whether a loader may run the dataset's pipeline rather than call its `__iter__`."""
    return isinstance(dataset, StreamingDataset) and type(dataset).__iter__ is StreamingDataset.__iter__


def core_of(dataset: StreamingDataset, needed_by: str | None = None) -> Dataset:
    if needed_by and not runs_as_it_is(dataset):
        raise ConfigurationError(
            f"{dataset.name!r} has its own __iter__, which {needed_by} would leave out. Use stages instead."
        )
    return dataset._core
