"""Follows the advice of diagnose() to the letter, and holds the waiting that is left against what it said.

    python -m benchmarks.advice [--quick] [--batches 60] [CASE ...]

Numbers are read from the advice itself. Exits with 1 if advice is missing, makes the waiting worse, or is off
by more than 10 points. Left out is advice that is not about waiting (memory, outage_seconds), or that says
where to look (doctor, the logs, another rank).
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
import socket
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
from shardscope.cache.cache import CacheAccess
from shardscope.testing import Faults, FaultStore, tar_bytes

BATCH = 4
MOST_OFF, NOISE = 0.10, 0.02
QUICK = ["workers", "stage"]
CORES = sorted(os.sched_getaffinity(0))
COMPRESSORS = {"": bytes, ".bz2": bz2.compress, ".zst": zstandard.compress}
Trouble = Callable[[FaultStore, str], contextlib.AbstractContextManager[Any]]


@dataclass(frozen=True)
class Job:
    # The data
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
    kept: int = 1  # a filter keeps one in this many of the stored samples
    without: str | None = None  # the key of a sample
    read_ahead: shardscope.ReadAhead | None = None
    partitions: int | None = None
    cache: bool = False
    # The loop
    foreign: bool = False  # torch's loader over plain requests, under watch()
    workers: int = 1
    options: dict[str, Any] = field(default_factory=dict)  # the loader's
    epochs: int = 1
    unmeasured_epochs: int = 0
    counts_start: bool = False  # in so short a job, it would outweigh what most advice is about
    step: float = 0.02
    launches: int = 1  # times in a step that the trainer needs the GIL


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
    return torch.zeros(1 << 21)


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


def slow_cache_disk(*_: Any) -> contextlib.AbstractContextManager[Any]:
    read, disk = CacheAccess.read, multiprocessing.Lock()

    def slowly(*arguments: Any) -> Any:
        with disk:
            return sleep(0.1, read(*arguments))

    return mock.patch.object(CacheAccess, "read", slowly)


def slow_name_server(*_: Any) -> contextlib.AbstractContextManager[Any]:
    look_up = socket.getaddrinfo
    return mock.patch("socket.getaddrinfo", lambda *arguments: sleep(1.5, look_up(*arguments)))


def many_objects(_: Any) -> Any:
    return [{"box": [n, n]} for n in range(4000)]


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

    def refuse(*_: Any) -> None:  # a Mock would keep every batch that it is called with
        raise OSError(28, "No space left on device")

    return mock.patch("os.pwrite", refuse)


def read_ahead(found: re.Match[str]) -> dict[str, Any]:
    return {"read_ahead": shardscope.ReadAhead(connections=int(found[1]))}


def workers(found: re.Match[str]) -> dict[str, Any]:
    return {"workers": int(found[1])}


CALM = {"trouble": Job().trouble}
PERSISTENT = {"persistent_workers": True}
FAR = Job(faults=Faults(latency=0.15), read_ahead=shardscope.ReadAhead(connections=1))
SLOW_LINES = Job(faults=Faults(rate=1e5), sample_bytes=10_000, step=0.005, counts_start=True)
SLOW_START = {"worker_init_fn": delay(0.7)}
CASES = {
    "workers": Case(Job(transform=delay(0.017)), r"(\d+) workers would", workers),
    "some-workers": Case(Job(transform=delay(0.02), partitions=3), r"(\d+) workers would cut", workers),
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
    "transform": Case(
        Job(transform=delay(0.02)),
        "shorter waits in the transform.*half",
        lambda _: {"transform": delay(0.01)},
    ),
    "stage": Case(
        Job(stage=delay(0.01)), "shorter waits in tokenize.*half", lambda _: {"stage": delay(0.005)}
    ),
    "collate": Case(
        Job(options={"collate_fn": delay(0.06)}),
        "shorter waits in collation.*half",
        lambda _: {"options": {"collate_fn": delay(0.03)}},
    ),
    "receiving": Case(
        Job(transform=many_objects, workers=2, options={"collate_fn": list}, step=0.04, launches=40),
        "a few arrays or tensors",
        lambda _: {"transform": lambda _: torch.zeros(4000, 2)},
    ),
    "filter": Case(
        Job(kept=8, faults=Faults(latency=0.1), read_ahead=shardscope.ReadAhead(connections=4)),
        "train on what it keeps",
        lambda _: {"kept": 1},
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
        Job(transform=spinning(0.003), cores=1, trouble=neighbours),
        "cores for the workers alone",
        lambda _: CALM,
    ),
    "connections": Case(FAR, r"connections=(\d+)", read_ahead),
    "slow-lines": Case(
        replace(SLOW_LINES, read_ahead=shardscope.ReadAhead(connections=8)), r"connections=(\d+)", read_ahead
    ),
    "cache": Case(
        replace(SLOW_LINES, epochs=2, step=0.02),
        "cache_dir=",
        lambda _: {"cache": True, "unmeasured_epochs": 1},
    ),
    "cache-disk": Case(
        Job(cache=True, trouble=slow_cache_disk, counts_start=True), "on a faster disk", lambda _: CALM
    ),
    "name-server": Case(
        Job(trouble=slow_name_server, counts_start=True), "a quicker name server", lambda _: CALM
    ),
    "region": Case(
        replace(FAR, sample_bytes=40_000), "same region", lambda _: {"faults": Faults(latency=0.01)}
    ),
    "throttled": Case(
        Job(trouble=throttling, read_ahead=shardscope.ReadAhead(connections=16), counts_start=True),
        r"fewer connections.*connections=(\d+)",
        read_ahead,
    ),
    "higher-limit": Case(
        Job(faults=Faults(throttle=0.6), counts_start=True), "a higher limit", lambda _: {"faults": Faults()}
    ),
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
        Job(options=SLOW_START, epochs=4, counts_start=True),
        "persistent_workers=True",
        lambda _: {"options": SLOW_START | PERSISTENT},
    ),
    "start": Case(
        Job(options={"worker_init_fn": delay(2)}, counts_start=True),
        "cheaper worker_init_fn",
        lambda _: {"options": {}},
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
    prefix, shards = f"s3://bucket/{uuid.uuid4().hex}/", batches // 2 * job.kept
    each, chance = 2 * BATCH, random.Random(0)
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
    if job.kept > 1:
        dataset = dataset.filter(lambda sample: int(sample["__key__"]) % job.kept == 0)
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
        for _ in range(job.unmeasured_epochs):
            list(loader)
        earlier = shardscope.diagnose(name)
        with job.trouble(store, prefix):
            for number, _ in enumerate(itertools.chain.from_iterable([loader] * job.epochs)):
                if number == job.workers and not job.counts_start:
                    earlier = shardscope.diagnose(name)
                for _ in range(job.launches if job.step else 0):
                    time.sleep(job.step / job.launches)
        found = shardscope.diagnose(name, since=earlier)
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
    parser.add_argument("--batches", type=int, default=60)
    parser.add_argument("--quick", action="store_true", help="two cases, to show that it works")
    parser.add_argument("cases", nargs="*", default=list(CASES))
    arguments, failures = parser.parse_args(), 0
    multiprocessing.set_start_method("fork")
    os.environ.setdefault("SHARDSCOPE_LOG_LEVEL", "error")
    warnings.filterwarnings("ignore", "This DataLoader will create")
    print("| case | advice | cause | waiting before | said | after | |\n|---|---|---|---|---|---|---|")
    for name in QUICK if arguments.quick else arguments.cases:
        case = CASES[name]
        before = tried(case.before, arguments.batches)
        if not (found := next(filter(None, (re.search(case.advice, line) for line in before.advice)), None)):
            print(f"| {name} | not advised: {before.advice} | {before.cause} | | | | failed |", flush=True)
            failures += 1
            continue
        left = tried(replace(case.before, **case.taken(found)), arguments.batches).waiting_share
        said = re.search(r"should leave about (\d+)%", found.string)
        is_off = bool(said and abs(left - int(said[1]) / 100) > MOST_OFF)
        failures += (failed := is_off or left > before.waiting_share + NOISE)
        shares = f"{before.waiting_share:.0%} | {f'{said[1]}%' if said else ''} | {left:.0%}"
        print(f"| {name} | {found[0]} | {before.cause} | {shares} | {'failed' * failed} |", flush=True)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
