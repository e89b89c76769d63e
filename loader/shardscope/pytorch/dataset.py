"""`StreamingDataset`."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, Unpack

import torch
from torch.utils.data import IterableDataset, get_worker_info

from shardscope import checks
from shardscope.cache.cache import CacheAccess
from shardscope.errors import ConfigurationError, NotFoundError
from shardscope.plan import stable
from shardscope.plan.deal import Layout
from shardscope.plan.lease import Lease, selection_of
from shardscope.plan.manifest import view_id
from shardscope.plan.state import Progress
from shardscope.plan.view import View
from shardscope.pytorch import frameworks
from shardscope.pytorch.readers import open_reader
from shardscope.pytorch.recipe import Recipe
from shardscope.pytorch.sample_pass import SamplePass
from shardscope.pytorch.samples import Ingredient
from shardscope.sources import listing
from shardscope.sources.discovery import ManifestChoice
from shardscope.sources.source import DatasetOptions, Source, split_options
from shardscope.storage import urls
from shardscope.stream.client import Client
from shardscope_telemetry import identity
from shardscope_telemetry.emit import events
from shardscope_telemetry.process import pickling_for_child
from shardscope_telemetry.redact import printable, public_url


class StreamingDataset(IterableDataset[Any]):
    """Samples streamed from a prefix, folder, file, glob, `{000..099}` pattern, or a list of them.

    The shards are listed here, once. Order depends only on the data, the seed, the epoch, and the numbers
    of ranks, workers and samples in a batch. docs/quickstart.md describes every argument.
    """

    _epoch: torch.Tensor
    _pass: SamplePass | None
    _restored: Progress | None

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
        shuffle_bytes: int | str = "128MiB",
        preprocessing_hash: str | None = None,
        tokenizer_hash: str | None = None,
        lease: Lease | None = None,
        **options: Unpack[DatasetOptions],
    ) -> None:
        checks.one_of("shuffle", shuffle, (True, False))
        checks.one_of("on_error", on_error, ("raise", "skip"))
        seed, window_bytes = (
            checks.whole_number("seed", seed),
            checks.byte_size("shuffle_bytes", shuffle_bytes),
        )
        if transform is not None and not callable(transform):
            raise ConfigurationError(f"transform must be a function of one sample, not {transform!r}.")
        if cache_bytes is not None and cache_dir is None:
            raise ConfigurationError("cache_bytes= limits a cache. Pass cache_dir= too.")
        if lease is not None:
            if not isinstance(lease, Lease):
                raise ConfigurationError(
                    f"lease must be a shardscope.leases.Lease, not {type(lease).__name__}."
                )
            if (rank, world_size, batches_per_epoch, seed) != (None, None, None, 0) or uneven not in (
                None,
                "keep",
            ):
                raise ConfigurationError(
                    "A lease is read whole by one peer, in its own order. Leave out seed=, rank=, "
                    "world_size=, uneven= and batches_per_epoch=."
                )
            rank, world_size, seed = 0, 1, stable.number(lease.id) >> 32
        self._configure(batch_size, uneven, batches_per_epoch, rank, world_size)

        locations = listing.expand(source)
        name = printable(_default_name(locations) if name is None else str(name))
        events.announce(name)
        reading, access = split_options(options)
        client = Client(access, name)
        cache = None if cache_dir is None else CacheAccess(cache_dir, cache_bytes)
        found = Source(client, locations, manifest, reading, cache, lease.manifest if lease else None)
        if lease and found.manifest is None:
            raise NotFoundError(
                f"A lease needs the manifest that it was planned from, and {name!r} has none."
            )
        if found.manifest is not None and not found.manifest.samples:
            raise NotFoundError(f"{public_url(locations[0])} holds no samples.")

        content = (
            found.manifest.id
            if found.manifest
            else stable.digest([(public_url(f.url), f.size) for f in found.files])
        )
        self._view = View(found.manifest, preprocessing_hash, tokenizer_hash) if found.manifest else None
        self._lease = lease
        self._use(
            Recipe(
                name,
                view_id(content, preprocessing_hash, tokenizer_hash),
                (Ingredient(found, transform, on_error == "skip", seed, window_bytes if shuffle else None),),
                batches_per_epoch=batches_per_epoch and int(batches_per_epoch),
                selection=selection_of(lease, found.indexed, self.view.id) if lease else None,
                lease_id=lease.id if lease else None,
            )
        )

    @property
    def name(self) -> str:
        """The `dataset` label of its metrics."""
        return self._recipe.name

    @property
    def epoch(self) -> int:
        return int(self._epoch)

    @property
    def view(self) -> View:
        """The manifest with the preprocessing and tokenizer hashes: what leases are planned from."""
        if self._view is None:
            raise ConfigurationError(
                f"{self.name!r} is a mix, or has no manifest. Run `shardscope index` on a plain dataset."
            )
        return self._view

    def set_epoch(self, epoch: int) -> None:
        """Choose the order of the next pass. shardscope's DataLoader does this by itself."""
        self._epoch.fill_(checks.whole_number("epoch", epoch))
        self._epoch_choices += 1

    def __len__(self) -> int:
        """This rank's samples in an epoch."""
        return self._samples_of_rank(self._batch_size)

    def __iter__(self) -> Iterator[Any]:
        info = get_worker_info()
        rank, layout = self._layout(info.num_workers if info else 1, self._batch_size)
        worker, restored, self._restored = info.id if info else 0, self._restored, None
        if restored and (restored.rank, restored.layout) != (rank, layout):
            raise ConfigurationError(
                "A dataset's own state fits only the same rank, workers and batch size. "
                "shardscope.DataLoader can resume under others."
            )
        progress = restored or Progress(self.epoch, layout, rank=rank)
        reader = open_reader(self._recipe, progress, rank, worker)
        self._pass = SamplePass(progress, worker, reader, self._batch_size)
        return self._pass.samples()

    def state_dict(self) -> dict[str, Any]:
        """This worker's place, for torchdata's StatefulDataLoader. Ours has a `state_dict` of its own."""
        if self._restored:
            progress = self._restored
        elif self._pass:
            progress = self._pass.progress()
        else:
            info = get_worker_info()
            rank, layout = self._layout(info.num_workers if info else 1, self._batch_size)
            progress = Progress(self.epoch, layout, rank=rank)
        return progress.to_document(self._recipe.identity() | {"scope": "one worker"})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._restored = Progress.from_document(state, self._recipe.identity() | {"scope": "one worker"})

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker has no process group to ask.
        return {
            **vars(self),
            "_pass": None,
            "_place": self._placement() if pickling_for_child() else self._place,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        # A plain pickle gives a copy, which workers of its own must be able to see.
        if not self._epoch.is_shared():  # type: ignore[no-untyped-call]
            self._epoch = shared_zeros(1, torch.int64).fill_(self.epoch)
        events.announce(self.name)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r}>"

    def _configure(
        self,
        batch_size: int | None,
        uneven: str | None,
        batches: int | None,
        rank: int | None,
        world_size: int | None,
    ) -> None:
        checks.one_of("uneven", uneven, ("drop", "pad", "keep", None))
        for name, value in (
            ("batch_size", batch_size),
            ("batches_per_epoch", batches),
            ("world_size", world_size),
        ):
            if value is not None:
                checks.whole_number(name, value, 1)
        self._batch_size, self._uneven = batch_size and int(batch_size), uneven
        self._place = (
            None if rank is None else checks.whole_number("rank", rank),
            world_size and int(world_size),
        )
        # In shared memory, because a plain attribute never reaches persistent workers.
        self._epoch = shared_zeros(1, torch.int64)
        self._epoch_choices = 0
        self._pass = None
        self._restored = None

    def _advance_to(self, epoch: int) -> None:
        """A loader's own move, which unlike the user's choice does not overrule other loaders' places."""
        choices = self._epoch_choices
        self.set_epoch(epoch)
        self._epoch_choices = choices

    def _use(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._layout(1, self._batch_size or 1)

    def _placement(self) -> tuple[int, int]:
        """Asked anew for each pass: frameworks build datasets before they start the process group."""
        found, (rank, ranks) = identity.placement(), self._place
        if ranks == 1 and rank is None:
            return 0, 1
        rank, ranks = found.rank if rank is None else rank, ranks or found.world_size
        if rank >= ranks:
            raise ConfigurationError(
                f"The rank is {rank} but the world size is {ranks}. Pass both rank= and world_size=."
            )
        if ranks > 1:
            frameworks.refuse_second_split(self)
        return rank, ranks

    def _layout(self, workers: int, batch_size: int | None, drop_last: bool = False) -> tuple[int, Layout]:
        if batch_size is None and self._recipe.batches_per_epoch:
            raise ConfigurationError(
                "batches_per_epoch= needs the batch size. "
                "Pass batch_size= to the dataset, or use shardscope.DataLoader."
            )
        rank, ranks = self._placement()
        layout = Layout(
            ranks, workers, batch_size or 1, self._uneven or ("drop" if ranks > 1 else "keep"), drop_last
        )
        self._recipe.check(layout, self._uneven)
        return rank, layout

    def _samples_of_rank(self, batch_size: int | None, drop_last: bool = False) -> int:
        recipe = self._recipe
        if recipe.batches_per_epoch and batch_size:
            return recipe.batches_per_epoch * batch_size
        if recipe.batches_per_epoch or not recipe.indexed:
            raise TypeError(
                f"{self.name!r} has no length. Run `shardscope index` on it, or give it both "
                "batches_per_epoch= and a batch size."
            )
        rank, layout = self._layout(1, batch_size, drop_last)
        return int(recipe.deal(layout).per_rank[rank])


def shared_zeros(size: int, dtype: torch.dtype) -> torch.Tensor:
    """Memory that workers share with the main process under every start method, and that pickles."""
    with torch.inference_mode(False):  # or one made during evaluation could not be changed after it
        return torch.zeros(size, dtype=dtype, device="cpu").share_memory_()  # type: ignore[no-untyped-call,no-any-return]


def _default_name(locations: list[str]) -> str:
    first = locations[0]
    if pattern := urls.glob(first):
        first = urls.parent(pattern[0])
    elif listing.has_shard_suffix(first) or len(locations) > 1:
        first = urls.parent(first)
    return urls.base_name(first) or "data"
