"""Takes the advice that diagnose() gives, and measures how much of the waiting is left.

    python -m benchmarks.advice [--batches 100] [CASE ...]

Numbers are read from the advice itself. Exits with 1 if advice is missing, or cuts less than half.
Left out is advice that is not about waiting (memory, outage_seconds), or that says where to look (doctor,
the logs, another rank).
"""

import argparse
import bz2
import contextlib
import functools
import itertools
import multiprocessing
import os
import random
import re
import sys
import tempfile
import threading
import time
import urllib.request
import uuid
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple
from unittest import mock

import torch
import zstandard

import shardscope
from shardscope.testing import Faults, FaultStore, tar_bytes

BATCH = 4
CORES = sorted(os.sched_getaffinity(0))
COMPRESSORS = {"": bytes, ".bz2": bz2.compress, ".zst": zstandard.compress}
Trouble = Callable[[FaultStore, str], contextlib.AbstractContextManager[Any]]


@dataclass(frozen=True)
class Job:
    # The data
    shards: int | None = None  # by default one for every two batches
    sample_bytes: int = 1000
    compression: str = ""
    indexed: bool = False
    # What is around it
    faults: Faults = field(default_factory=Faults)
    trouble: Trouble = lambda *_: contextlib.nullcontext()
    cores: int | None = None
    # The dataset
    transform: Callable[[Any], Any] | None = None
    stage: Callable[[Any], Any] | None = None
    without: str | None = None  # the key of a sample
    read_ahead: shardscope.ReadAhead | None = None
    partitions: int | None = None
    cache: bool = False
    # The loop
    foreign: bool = False  # torch's loader over plain requests, under watch()
    workers: int = 1
    options: dict[str, Any] = field(default_factory=dict)  # the loader's
    epochs: int = 1
    step: float = 0.02


class Case(NamedTuple):
    before: Job
    advice: str  # a pattern
    taken: Callable[[re.Match[str]], dict[str, Any]]  # the fields of the job that change


def sleep(seconds: float, value: Any) -> Any:
    time.sleep(seconds)
    return value


def delay(seconds: float) -> Callable[[Any], Any]:
    return functools.partial(sleep, seconds)


def spin(seconds: float, _: Any = None) -> None:
    until = time.thread_time() + seconds
    while time.thread_time() < until:
        pass


def spinning(seconds: float) -> Callable[[Any], Any]:
    return functools.partial(spin, seconds)


def one_takes(seconds: float) -> Callable[[Any], Any]:
    return lambda sample: time.sleep(seconds * (sample["__key__"] == "80"))


def in_bursts(sample: Any) -> None:
    """On average it takes four fifths of a step. No batch is quick enough to travel with the next."""
    time.sleep(0.19 if int(sample["__key__"]) % (20 * BATCH) == 19 * BATCH else 0.0015)


def large(_: Any) -> torch.Tensor:
    return torch.zeros(1 << 20)


@contextlib.contextmanager
def throttling(store: FaultStore, _: str) -> Iterator[None]:
    """A store that refuses most requests of a client with more than five connections."""
    done = threading.Event()

    def control() -> None:
        while not done.wait(0.02):
            store.set_faults(Faults(latency=0.03, throttle=0.7 * (store.counts().open_connections > 5)))

    (controller := threading.Thread(target=control)).start()
    try:
        yield
    finally:
        done.set()
        controller.join()


def slow_object(store: FaultStore, prefix: str) -> contextlib.nullcontext[None]:
    store.script(f"{prefix}0010.tar", "hang", "hang")
    return contextlib.nullcontext()


@contextlib.contextmanager
def neighbours(*_: Any) -> Iterator[None]:
    others = [multiprocessing.Process(target=spin, args=(600,), daemon=True) for _ in range(4)]
    for each in others:
        each.start()
    try:
        yield
    finally:
        for each in others:
            each.kill()
            each.join()


def full_shared_memory(*_: Any) -> contextlib.AbstractContextManager[Any]:
    """Only root can mount a small /dev/shm, so writes to it are refused as a full one does."""
    return mock.patch("os.pwrite", side_effect=OSError(28, "No space left on device"))


def read_ahead(found: re.Match[str]) -> dict[str, Any]:
    return {"read_ahead": shardscope.ReadAhead(connections=int(found[1]))}


def workers(found: re.Match[str]) -> dict[str, Any]:
    return {"workers": int(found[1])}


CALM = {"trouble": Job().trouble}
PERSISTENT = {"persistent_workers": True}
FAR = Job(faults=Faults(latency=0.15), read_ahead=shardscope.ReadAhead(connections=1))
SLOW_START = {"worker_init_fn": delay(0.7)}
CASES = {
    "workers": Case(Job(transform=delay(0.017)), r"(\d+) workers would end", workers),
    "some-workers": Case(Job(transform=delay(0.02), shards=3), r"(\d+) workers would cut", workers),
    "idle-loop": Case(Job(transform=delay(0.01), step=0), r"(\d+) workers would be faster", workers),
    "prefetch": Case(
        Job(transform=in_bursts),
        r"prefetch_factor=(\d+)",
        lambda m: {"options": {"prefetch_factor": int(m[1])}},
    ),
    "partitions": Case(
        Job(transform=delay(0.017), indexed=True, partitions=1),
        r"a larger partitions=.* work for (\d+) workers",
        lambda m: {"partitions": int(m[1]), "workers": int(m[1])},
    ),
    "index": Case(
        Job(transform=delay(0.017), shards=1),
        r"shardscope index: there is work for (\d+) workers",
        lambda m: {"indexed": True, "workers": int(m[1])},
    ),
    "transform": Case(
        Job(transform=delay(0.01)), "a cheaper transform", lambda _: {"transform": delay(0.002)}
    ),
    "stage": Case(Job(stage=delay(0.01)), "a cheaper tokenize", lambda _: {"stage": delay(0.002)}),
    "collate": Case(
        Job(options={"collate_fn": delay(0.04)}), "a cheaper collate_fn", lambda _: {"options": {}}
    ),
    "zstd": Case(
        Job(compression=".bz2", sample_bytes=100_000, step=0.01),
        "zstd is far cheaper",
        lambda _: {"compression": ".zst"},
    ),
    "cores": Case(
        Job(transform=spinning(0.009), workers=4, cores=1), r"(\d+) cores for", lambda m: {"cores": int(m[1])}
    ),
    "neighbours": Case(
        Job(transform=spinning(0.003), cores=1, trouble=neighbours), "cores of its own", lambda _: CALM
    ),
    "connections": Case(FAR, r"connections=(\d+)", read_ahead),
    "cache": Case(replace(FAR, epochs=3), "cache_dir=", lambda _: {"cache": True}),
    "region": Case(FAR, "same region", lambda _: {"faults": Faults(latency=0.01)}),
    "throttled": Case(
        Job(trouble=throttling, read_ahead=shardscope.ReadAhead(connections=16)),
        r"fewer connections.*connections=(\d+)",
        read_ahead,
    ),
    "higher-limit": Case(Job(faults=Faults(throttle=0.6)), "a higher limit", lambda _: {"faults": Faults()}),
    "object": Case(Job(trouble=slow_object), r"0010\.tar is slow each time, write it anew", lambda _: CALM),
    "sample": Case(Job(transform=one_takes(2)), r"filter out sample (\S+)", lambda m: {"without": m[1]}),
    "limit": Case(
        Job(transform=one_takes(2)), "a limit on the work of", lambda _: {"transform": one_takes(0.1)}
    ),
    "shared-memory": Case(
        Job(transform=large, trouble=full_shared_memory, options={"collate_fn": list}),
        "a larger /dev/shm",
        lambda _: CALM,
    ),
    "persistent": Case(
        Job(options=SLOW_START, epochs=4),
        "persistent_workers=True",
        lambda _: {"options": SLOW_START | PERSISTENT},
    ),
    "start": Case(
        Job(options={"worker_init_fn": delay(2)}), "cheaper worker_init_fn", lambda _: {"options": {}}
    ),
    "foreign-reads": Case(
        Job(foreign=True, faults=Faults(latency=0.1)), "more reads at once", lambda _: {"workers": 4}
    ),
    "foreign-ours": Case(
        Job(foreign=True, faults=Faults(latency=0.1)),
        r"a shardscope\.StreamingDataset",
        lambda _: {"foreign": False},
    ),
    "foreign-cores": Case(
        Job(foreign=True, transform=spinning(0.008)), r"a worker for each core.* has (\d+) core", workers
    ),
}


class Foreign(torch.utils.data.IterableDataset):
    def __init__(self, urls: list[str], transform: Callable[[Any], Any] | None) -> None:
        self.urls, self.transform = urls, transform or len

    def __iter__(self) -> Iterator[Any]:
        worker = torch.utils.data.get_worker_info()
        for url in self.urls[worker.id :: worker.num_workers]:
            with urllib.request.urlopen(url) as reply:
                yield from map(self.transform, [reply.read()] * 2 * BATCH)


def write(store: FaultStore, job: Job, batches: int) -> str:
    prefix, shards = f"s3://bucket/{uuid.uuid4().hex}/", job.shards or batches // 2
    each, chance = batches * BATCH // shards, random.Random(0)
    for shard in range(shards):
        keys = range(shard * each, (shard + 1) * each)
        samples = ({"__key__": str(key), "bin": chance.randbytes(job.sample_bytes)} for key in keys)
        store.put(
            f"{prefix}{shard:04}.tar{job.compression}", COMPRESSORS[job.compression](tar_bytes(samples))
        )
    if job.indexed:
        shardscope.index(prefix, target_bytes=16 * job.sample_bytes)
    return prefix


def loader_for(job: Job, store: FaultStore, prefix: str, name: str, cache: str) -> Any:
    options = {"batch_size": BATCH, "num_workers": job.workers, "collate_fn": len} | job.options
    if job.foreign:
        urls = [url.replace("s3:/", store.endpoint) for url in store.urls(prefix)]
        return shardscope.watch(torch.utils.data.DataLoader(Foreign(urls, job.transform), **options), name)
    dataset = shardscope.StreamingDataset(
        prefix,
        name=name,
        read_ahead=job.read_ahead,
        cache_dir=cache if job.cache else None,
        transform=None if job.without else job.transform,
        partitions=job.partitions,
        retry=shardscope.Retry(timeout_seconds=2),
    )
    if job.without:
        dataset = dataset.filter(lambda sample: sample["__key__"] != job.without).map(job.transform)
    return shardscope.DataLoader(dataset.map(job.stage, name="tokenize") if job.stage else dataset, **options)


def train(job: Job, batches: int) -> Any:
    name = uuid.uuid4().hex
    with FaultStore() as store, tempfile.TemporaryDirectory() as cache:
        os.environ.update(store.env())
        prefix = write(store, job, batches)
        store.set_faults(job.faults)
        os.sched_setaffinity(0, CORES[: job.cores])
        loader = loader_for(job, store, prefix, name, cache)
        with job.trouble(store, prefix):
            for _ in itertools.chain.from_iterable([loader] * job.epochs):
                if job.step:
                    time.sleep(job.step)
        found = shardscope.diagnose(name)
        os.sched_setaffinity(0, CORES)
    return found


def tried(job: Job, batches: int) -> Any:
    """In a process of its own, since some of a verdict's figures are the whole rank's."""
    results, sender = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.Process(target=lambda: sender.send(replace(train(job, batches), mark=None)))
    child.start()
    sender.close()
    found = results.recv()
    child.join()
    return found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, default=100)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    arguments, failures = parser.parse_args(), 0
    multiprocessing.set_start_method("fork")
    os.environ.setdefault("SHARDSCOPE_LOG_LEVEL", "error")
    warnings.filterwarnings("ignore", "This DataLoader will create")
    print("| case | advice | cause | waiting before | after | cut |\n|---|---|---|---|---|---|")
    for name in arguments.cases:
        case = CASES[name]
        before = tried(case.before, arguments.batches)
        if not (found := re.search(case.advice, "\n".join(before.advice))):
            print(f"| {name} | not advised: {before.advice} | {before.cause} | | | |", flush=True)
            failures += 1
            continue
        after = tried(replace(case.before, **case.taken(found)), arguments.batches)
        cut = 1 - after.wait_seconds / before.wait_seconds
        failures += cut < 0.5
        waits = f"{before.wait_seconds:.2f} s | {after.wait_seconds:.2f} s"
        print(f"| {name} | {found[0]} | {before.cause} | {waits} | {cut:.0%} |", flush=True)
        if name == "workers":
            verdicts = (
                tried(replace(case.before, workers=count), arguments.batches) for count in range(1, 17)
            )
            enough = next((at for at, each in enumerate(verdicts, 1) if each.cause in ("none", "startup")), 0)
            failures += abs(before.workers_needed - enough) > 1
            print(f"| | workers_needed is {before.workers_needed}; by trial, {enough} | | | | |", flush=True)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
