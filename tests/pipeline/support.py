"""Datasets of numbers, and whole jobs of several ranks run in one process."""

import itertools
import json

import shardscope
from shardscope import DataLoader


def write_numbers(folder, counts, first=0, indexed=True):
    """JSON Lines shards whose samples are the numbers from `first` on."""
    folder.mkdir(parents=True, exist_ok=True)
    for shard, count in enumerate(counts):
        (folder / f"{shard:03}.jsonl").write_text("".join(f"{n}\n" for n in range(first, first + count)))
        first += count
    if indexed:
        shardscope.index(folder, target_bytes=60)
    return folder


def loader_of(dataset, batch_size=3, workers=0, state=None, **options):
    loader = DataLoader(dataset, batch_size, num_workers=workers, **{"collate_fn": list} | options)
    if state is not None:
        loader.load_state_dict(state)
    return loader


def stored(loader):
    return json.loads(json.dumps(loader.state_dict()))


def take(loader, count):
    return list(itertools.islice(loader, count))


def flat(lists):
    return [item for each in lists for item in each]


def interleaved(ranks):
    """The job's batches, from each rank's."""
    return [batch for step in zip(*ranks, strict=True) for batch in step]


def with_states(loader, limit=None):
    """The batches, and the state before each and after the last."""
    batches, states = [], [stored(loader)]
    for batch in itertools.islice(loader, limit):
        batches.append(batch)
        states.append(stored(loader))
    return batches, states
