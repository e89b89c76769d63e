"""Jobs over the data of orders-v1/, whose states are stored in states/. Any release can run them.

Every sample becomes a number that no other has, so what a job delivers is a list of numbers.
"""

import functools
import itertools
import json
import re
from collections.abc import Callable
from dataclasses import dataclass

import shardscope
from shardscope import leases, mix

SOURCES = ("tar", "tgz", "jsonl", "parquet", "npy")
APART = 1000  # the numbers of two sources


def numbered(first, has_bad_samples, sample):
    number = int(sample["cls" if "cls" in sample else "n"] if isinstance(sample, dict) else sample[0])
    if has_bad_samples and number % 7 == 3:
        raise ValueError("a bad sample")
    return first + number


def source(name, **options):
    options = {"shuffle_bytes": 9000 if name in ("tar", "tgz") else 2000, "seed": 3} | options
    options |= {"sequence_length": 2} if name == "npy" else {}
    transform = functools.partial(numbered, APART * (SOURCES.index(name) + 1), "on_error" in options)
    return shardscope.StreamingDataset(f"s3://bucket/{name}/", transform=transform, name=name, **options)


def number_of_file(sample):
    """0 for a README and the like."""
    return int(re.sub(r"\D", "", sample["__key__"].partition("~")[0]) or 0)


def folder(name, glob=""):
    """One of `folders.py`, read with the job's options."""
    loose = {"format": "files", "transform": number_of_file}
    own = {"transform": functools.partial(numbered, APART, False)} if "stale" in name else loose
    return lambda read: shardscope.StreamingDataset(
        f"s3://bucket/{name}/{glob}", name=name, **read.keywords | own
    )


def is_wanted(number):
    return number % 3 != 0


def doubled(number):
    return [number, number + 100]


def packed(dataset, **options):
    tokens = dataset.map(lambda number: [number + 100 * at for at in range(number % 3 + 1)])
    return tokens.pack(5, **options).map(lambda pack: pack["input_ids"].tolist())


def bucketed(dataset):
    return dataset.bucket(lambda number: number % 5 + 1, 9)


def leased(_):
    planner, view = leases.LeasePlanner(duration_seconds=1e11), leases.view("s3://bucket/tar/")
    for window in (0, 1):
        lease = planner.lease(view, run="golden", window=window, peer="b", now=0, peers={"a": 5, "b": 25})
    return source("tar", lease=lease, shuffle=True, seed=0)


def joined(read, other="tar"):
    return shardscope.join({"a": read("tar"), "b": read(other)}).map(lambda sample: sample["b"])


def numbers_in(value):
    """Without the zeros that fill a pack."""
    if isinstance(value, list | tuple):
        return [number for each in value for number in numbers_in(each)]
    return [int(value)] if value else []


@dataclass(frozen=True)
class Job:
    build: Callable  # takes `source`, with `options` and the rank filled in
    options: dict
    layouts: tuple = ((1, 0, 3),)  # ranks, workers and batch size; the state is saved on the last
    steps: int = 2  # on each
    epoch: int = 0
    at_first: Callable | None = None  # builds the dataset of the first layout
    at_last: Callable | None = None  # builds the one that loads the state
    by_torchdata: bool = False  # under its StatefulDataLoader, which keeps a state for each worker

    def loader(self, layout, rank, state=None, build=None):
        ranks, workers, batch_size = layout
        own = self.options | {"rank": rank, "world_size": ranks}
        dataset = (build or self.at_last or self.build)(functools.partial(source, **own))
        if self.by_torchdata:
            from torchdata.stateful_dataloader import StatefulDataLoader as Loader
        else:
            Loader = shardscope.DataLoader
        loader = Loader(dataset, batch_size, num_workers=workers, collate_fn=list)
        if state is None:
            dataset.set_epoch(self.epoch)
        else:
            loader.load_state_dict(state)
        return loader


def job(build, *layouts, steps=2, epoch=0, at_first=None, at_last=None, by_torchdata=False, **options):
    build = build if callable(build) else lambda read, name=build: read(name)
    return Job(build, options, layouts or Job.layouts, steps, epoch, at_first, at_last, by_torchdata)


def saved(job, states=None, only_rank=None):
    """The numbers delivered, each rank's state, and each rank's batches after that.

    Of a job that goes on for ever, that is only the next few. `states` are those to start from.
    """
    delivered = []
    for at, layout in enumerate(job.layouts):
        build = job.at_first if job.at_first and not at else job.build
        state = states and shardscope.merge_states(states)
        states, rest = [], []
        for rank in range(layout[0]) if only_rank is None else [only_rank]:
            loader = job.loader(layout, rank, state, build)
            batches = iter(loader)
            delivered += numbers_in(list(itertools.islice(batches, job.steps)))
            states.append(json.loads(json.dumps(loader.state_dict())))
            if at + 1 == len(job.layouts):
                rest.append(list(map(numbers_in, itertools.islice(batches, 200))))
    is_endless = any(len(each) == 200 for each in rest)
    return {
        "delivered": delivered,
        "states": states,
        "rest": [each[:6] for each in rest] if is_endless else rest,
    }


def pair(read, until, **options):
    return mix({read("tar"): 2, read("jsonl"): 1}, 5, until=until, **options)


def endless(weights, **options):
    def build(read):
        parts = {read(name, partitions=None): weight for name, weight in weights.items()}
        return mix(parts, 5, until="forever", partitions=read.keywords.get("partitions"), **options)

    return build


def nested(read, until):
    return mix({pair(read, "first"): 3, read("parquet"): 1}, 6, until=until)


def filtered(read):
    return read("jsonl").filter(is_wanted)


WORKERS, RANKS, BOTH = (1, 2, 3), (3, 0, 2), (2, 2, 2)
SHUFFLED, SCANNED, KEEP = {"shuffle": True}, {"manifest": False}, {"uneven": "keep"}
BLOCKS, SKIP = {"block_bytes": 2500}, {"on_error": "skip"}
THREE, TWO = endless({"tar": 2, "jsonl": 1, "npy": 1}), endless({"tar": 1, "jsonl": 3})

# Each sample that is left comes once, and no other.
EXACT = {
    **{f"{name} in order": job(name, RANKS) for name in SOURCES},
    **{f"{name} shuffled": job(name, RANKS, epoch=2, **SHUFFLED) for name in SOURCES},
    **{f"{name} without a manifest": job(name, steps=5, **SCANNED) for name in SOURCES[:3]},
    "workers": job("tar", BOTH, steps=3, **SHUFFLED),
    "workers without a manifest": job("jsonl", BOTH, steps=5, **SCANNED, **KEEP),
    "a rank without shards": job("tar", (6, 0, 2), **SCANNED, **KEEP),
    "pad": job("parquet", (4, 0, 5), uneven="pad", **SHUFFLED),
    "keep": job("parquet", RANKS, **KEEP, **SHUFFLED),
    "three layouts": job("tar", RANKS, (1, 0, 5), (2, 0, 3), **SHUFFLED),
    "at the start": job("tar", RANKS, steps=0, epoch=3, **SHUFFLED),
    "at the last step": job("tar", (2, 0, 23), steps=1, **SHUFFLED),
    "after the end": job("tar", (2, 0, 23), steps=2, **SHUFFLED),
    "map": job(lambda read: read("tgz").map(abs), RANKS, **SHUFFLED),
    "map_batches": job(lambda read: read("tar").map_batches(list, 5), RANKS, **SHUFFLED),
    "map_batches without a manifest": job(lambda read: read("tar").map_batches(list, 20), steps=6, **SCANNED),
    "skip": job("tar", RANKS, **SKIP, **SHUFFLED),
    "skip without a manifest": job("jsonl", steps=5, **SKIP, **SCANNED),
    "split by microshard": job(
        lambda read: read("tar").split({"a": 0.7, "b": 0.3}, by="microshard")["a"], RANKS, **SHUFFLED
    ),
    "lease": job(leased),
    "join": job(joined, RANKS, **SHUFFLED),
    "join without a manifest": job(joined, steps=6, **SCANNED),
    "join of compressed shards": job(lambda read: joined(read, "tgz"), steps=6),
    "partitions": job("parquet", (4, 0, 2), (2, 0, 2), steps=3, partitions=4, **SHUFFLED),
    "partitions without a manifest": job("jsonl", (2, 0, 2), steps=3, partitions=2, **SCANNED, **KEEP),
    "mix until the first": job(lambda read: pair(read, "first"), RANKS, (2, 0, 3), epoch=1, **SHUFFLED),
    "mix until the first, in order": job(lambda read: pair(read, "first"), epoch=1),
    "mix until all": job(lambda read: pair(read, "all"), RANKS, **SHUFFLED),
    "nested mix": job(lambda read: nested(read, "first").map(abs), (2, 0, 3), **KEEP, **SHUFFLED),
    "nested mix until all": job(lambda read: nested(read, "all"), **SHUFFLED),
    "torchdata": job("tar", by_torchdata=True, **SHUFFLED),
    "torchdata, a worker not begun": job("tar", WORKERS, steps=1, by_torchdata=True, **SHUFFLED),
    "torchdata, a worker without a partition": job(
        "tar", WORKERS, by_torchdata=True, partitions=1, batch_size=3, **SHUFFLED
    ),
    "torchdata, pad": job("npy", (3, 0, 1), by_torchdata=True, uneven="pad", **SHUFFLED),
    "torchdata without a manifest": job("jsonl", WORKERS, steps=5, by_torchdata=True, **SCANNED),
    "torchdata, partitions": job("tar", steps=4, by_torchdata=True, partitions=2, batch_size=3, **SHUFFLED),
}

# What was open comes again.
REPEATING = {
    "tar shuffled without a manifest": job("tar", steps=7, **SHUFFLED, **SCANNED),
    "tgz shuffled without a manifest": job("tgz", steps=7, **SHUFFLED, **SCANNED),
    "jsonl shuffled without a manifest": job("jsonl", steps=7, shuffle_bytes=200, **SHUFFLED, **SCANNED),
    "ranks shuffled without a manifest": job("tar", (2, 0, 2), steps=7, **SHUFFLED, **SCANNED, **KEEP),
    "filter": job(filtered, RANKS, steps=4, **BLOCKS, **KEEP, **SHUFFLED),
    "filter, drop": job(filtered, WORKERS, steps=5, uneven="drop", **BLOCKS, **SHUFFLED),
    "filter, pad": job(filtered, steps=9, partitions=3, uneven="pad", **BLOCKS, **SHUFFLED),
    "filter without a manifest": job(filtered, steps=6, **BLOCKS, **SCANNED),
    "filter, three layouts": job(filtered, RANKS, (2, 0, 1), (1, 0, 1), **BLOCKS, **KEEP, **SHUFFLED),
    "filter, a rank has ended": job(filtered, (5, 0, 3), steps=3, **BLOCKS, **KEEP, **SCANNED),
    "filter under torchdata": job(filtered, WORKERS, steps=5, by_torchdata=True, **BLOCKS, **SHUFFLED),
    "flat_map": job(lambda read: read("parquet").flat_map(doubled), (2, 0, 5), steps=6, **BLOCKS, **KEEP),
    "pack": job(lambda read: packed(read("jsonl")), (2, 0, 2), (1, 0, 3), **BLOCKS, **KEEP, **SHUFFLED),
    "pack whole documents": job(lambda read: packed(read("npy"), split=False), **BLOCKS, **SHUFFLED),
    "bucket": job(lambda read: bucketed(read("jsonl")), (2, 0, 1), steps=6, **BLOCKS, **KEEP, **SHUFFLED),
    "split": job(lambda read: read("tar").split({"a": 0.7, "b": 0.3})["a"], RANKS, **BLOCKS, **KEEP),
    "filter after a mix": job(
        lambda read: pair(read, "first", block_bytes=9000).filter(is_wanted), steps=5, **SHUFFLED
    ),
}

# Mixes whose sizes are not known ahead, so that a source may repeat, or go on in the next epoch.
OPEN_ENDED = {
    "mix until the first without a manifest": job(lambda read: pair(read, "first"), **SCANNED),
    "mix until all without a manifest": job(lambda read: pair(read, "all"), (2, 0, 3), **SCANNED, **KEEP),
    "mix of a filter": job(lambda read: mix({filtered(read): 1, read("npy"): 2}, until="all"), **SHUFFLED),
    "mix of counted and not": job(
        lambda read: mix({read("tar", **SCANNED).filter(is_wanted): 1, read("parquet"): 1})
    ),
}

# Each source goes on exactly where it stood.
ENDLESS = {
    "repeat": job(lambda read: read("tar").repeat(), RANKS, **SHUFFLED),
    "repeat, later laps": job(lambda read: read("npy").repeat().map(abs), (3, 0, 5), steps=8, **SHUFFLED),
    "repeat without a manifest": job(
        lambda read: read("jsonl").repeat(), (2, 0, 7), steps=5, **SCANNED, **KEEP
    ),
    "endless mix": job(THREE, (2, 0, 3), steps=4, **SHUFFLED),
    "endless mix, partitions": job(endless({"tar": 2, "npy": 1}), (4, 0, 2), (2, 0, 2), partitions=4),
    "map after an endless mix": job(lambda read: THREE(read).map(abs), steps=5, **SHUFFLED),
    "weights were changed": job(
        lambda read: TWO(read).map(abs),
        *[(1, 0, 4)] * 2,
        at_first=lambda read: endless({"tar": 5, "jsonl": 1})(read).map(abs),
        **SHUFFLED,
    ),
    "weights change now": job(lambda read: THREE(read).map(abs), steps=5, at_last=TWO, **SHUFFLED),
    "a source was retired": job(TWO, *[(1, 0, 4)] * 2, at_first=THREE, at_last=THREE, **SHUFFLED),
    "a source is new": job(TWO, at_last=THREE, **SHUFFLED),
    "batches_per_epoch": job("tar", RANKS, (2, 0, 3), batches_per_epoch=6, epoch=1, **SHUFFLED),
    "batches_per_epoch without a manifest": job("jsonl", (2, 0, 3), batches_per_epoch=6, **SCANNED),
    "batches_per_epoch, partitions": job("npy", (2, 0, 3), batches_per_epoch=6, partitions=2, **SHUFFLED),
    "batches_per_epoch under torchdata": job(
        "tar", WORKERS, steps=3, by_torchdata=True, batches_per_epoch=7, batch_size=3, **SHUFFLED
    ),
}

# The same, but what was open comes again.
ENDLESS_REPEATING = {
    "repeat of a filter": job(lambda read: filtered(read).repeat(), (2, 0, 3), steps=3, **BLOCKS, **SHUFFLED),
    "pack after an endless mix": job(
        lambda read: packed(endless({"jsonl": 2, "npy": 1}, block_bytes=2500)(read)), steps=3, **SHUFFLED
    ),
    "filter after an endless mix, weights were changed": job(
        lambda read: TWO(read).filter(is_wanted),
        *[(1, 0, 4)] * 2,
        at_first=lambda read: endless({"tar": 5, "jsonl": 1})(read).filter(is_wanted),
    ),
    "filter in a long block": job(lambda read: read("jsonl").repeat().filter(is_wanted), steps=60),
    "filter, batches_per_epoch": job(filtered, (2, 0, 3), batches_per_epoch=5, **BLOCKS, **SHUFFLED),
}

# Whose ranks agree on the epoch's end through a process group.
GROUPED = {
    "ranks with a filter": job(filtered, (2, 0, 2), steps=3, **BLOCKS, **SHUFFLED),
    "ranks that pack, and pad": job(lambda read: packed(read("jsonl")), (2, 0, 1), uneven="pad", **BLOCKS),
}

# Over folders of which today's rules make other samples or labels.
README = folder("readme")
FOLDERS = {
    "a README": job(README, RANKS, (2, 0, 3), epoch=1, **SHUFFLED),
    "a README, in order": job(README),
    "a README, at the start": job(README, RANKS, steps=0, epoch=3, **SHUFFLED),
    "a README, at the last step": job(README, (1, 0, 50), steps=1, **SHUFFLED),
    "a README, after the end": job(README, (1, 0, 50), **SHUFFLED),
    "a README, torchdata": job(README, by_torchdata=True, **SHUFFLED),
    "a README, filter": job(lambda read: README(read).filter(bool), (2, 0, 3), **KEEP, **SHUFFLED),
    "metadata.csv": job(folder("described"), RANKS, **SHUFFLED),
    "a split that lacks a class": job(folder("pets/val"), RANKS, **SHUFFLED),
    "_metadata": job(folder("stale-parquet"), RANKS, steps=3, **SHUFFLED),
    "state.json": job(folder("stale-arrow"), RANKS, steps=3, **SHUFFLED),
}
OVER_FOLDERS = {
    "a README, endless mix": job(
        lambda read: mix({README(read): 2, read("tar"): 1}, until="forever"), steps=5, **SHUFFLED
    ),
    "a README, split": job(
        lambda read: README(read).split({"a": 0.7, "b": 0.3}, by="microshard")["a"], **SHUFFLED
    ),
}

JOBS = FOLDERS | OVER_FOLDERS | EXACT | REPEATING | OPEN_ENDED | ENDLESS | ENDLESS_REPEATING | GROUPED
