"""Takes the advice that diagnose() gives, and measures how much of the waiting is left.

    python benchmarks/advice.py [--batches 100] [CASE ...]

Numbers are read from the advice itself. Exits with 1 if advice is missing, or cuts less than half.
"""

import argparse
import functools
import itertools
import os
import re
import sys
import tempfile
import time
import uuid
from collections.abc import Callable
from typing import Any, NamedTuple

import shardscope
from shardscope.testing import Faults, FaultStore, tar_bytes

BATCH, STEP, PREFIX = 4, 0.02, "s3://bucket/train/"
Options = dict[str, Any]


class Case(NamedTuple):
    before: Options
    advice: str  # a pattern
    taken: Callable[[re.Match[str]], Options]


def sleep(seconds: float, value: Any) -> Any:
    time.sleep(seconds)
    return value


def spin(sample: Any) -> None:
    until = time.thread_time() + 0.009
    while time.thread_time() < until:
        pass


def one_slow(sample: Any) -> None:
    time.sleep(2 * (sample["__key__"] == "10-0"))


def delay(seconds: float) -> Callable[[Any], Any]:
    return functools.partial(sleep, seconds)


def read_ahead(found: re.Match[str]) -> Options:
    return {"read_ahead": shardscope.ReadAhead(connections=int(found[1]))}


FAR = {"faults": Faults(latency=0.15), "read_ahead": shardscope.ReadAhead(connections=1)}
CASES = {
    "workers": Case(
        {"transform": delay(0.017)}, r"(\d+) workers would end", lambda m: {"workers": int(m[1])}
    ),
    "transform": Case(
        {"transform": delay(0.01)}, "a cheaper transform", lambda _: {"transform": delay(0.002)}
    ),
    "collate": Case({"collate_fn": delay(0.04)}, "a cheaper collate_fn", lambda _: {"collate_fn": len}),
    "cores": Case(
        {"transform": spin, "workers": 4, "cores": 1}, r"(\d+) cores for", lambda m: {"cores": int(m[1])}
    ),
    "connections": Case(FAR, r"connections=(\d+)", read_ahead),
    "cache": Case(FAR | {"epochs": 3}, "cache_dir=", lambda _: {"cache": True}),
    "region": Case(FAR, "same region", lambda _: {"faults": Faults(latency=0.01)}),
    "sample": Case({"transform": one_slow}, r"filter out sample (\S+)", lambda m: {"without": m[1]}),
    "persistent": Case(
        {"worker_init_fn": delay(0.7), "epochs": 4},
        "persistent_workers=True",
        lambda _: {"persistent_workers": True},
    ),
    "start": Case({"worker_init_fn": delay(2)}, "cheaper worker_init_fn", lambda _: {"worker_init_fn": None}),
}


def train(store: FaultStore, options: Options) -> Any:
    options, name, cores = dict(options), uuid.uuid4().hex, os.sched_getaffinity(0)
    store.set_faults(options.pop("faults", Faults()))
    os.sched_setaffinity(0, sorted(cores)[: options.pop("cores", None)])
    with tempfile.TemporaryDirectory() as cache:
        cache_dir = cache if options.pop("cache", False) else None
        dataset = shardscope.StreamingDataset(
            PREFIX,
            name=name,
            read_ahead=options.pop("read_ahead", None),
            cache_dir=cache_dir,
            transform=None if "without" in options else options.pop("transform", None),
        )
        if key := options.pop("without", None):
            dataset = dataset.filter(lambda sample: sample["__key__"] != key).map(options.pop("transform"))
        epochs, options["num_workers"] = options.pop("epochs", 1), options.pop("workers", 1)
        loader = shardscope.DataLoader(dataset, BATCH, **{"collate_fn": len, **options})
        for _ in itertools.chain.from_iterable([loader] * epochs):
            time.sleep(STEP)
    found = shardscope.diagnose(name)
    os.sched_setaffinity(0, cores)
    return found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, default=100)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    arguments, failures = parser.parse_args(), 0
    print("| advice | cause | waiting before | after | cut |\n|---|---|---|---|---|")
    with FaultStore() as store:
        os.environ.update(store.env())
        for shard in range(arguments.batches // 2):
            samples = ({"__key__": f"{shard}-{each}", "bin": bytes(1000)} for each in range(2 * BATCH))
            store.put(f"{PREFIX}{shard:04}.tar", tar_bytes(samples))
        for name in arguments.cases:
            case = CASES[name]
            before = train(store, case.before)
            if not (found := re.search(case.advice, "\n".join(before.advice))):
                print(f"| {name} | {before.cause} | not advised: {before.advice} | | |")
                failures += 1
                continue
            after = train(store, case.before | case.taken(found))
            cut = 1 - after.wait_seconds / before.wait_seconds
            failures += cut < 0.5
            waits = f"{before.wait_seconds:.2f} s | {after.wait_seconds:.2f} s"
            print(f"| {found[0]} | {before.cause} | {waits} | {cut:.0%} |")
            if name == "workers":
                tried = (
                    count
                    for count in range(1, 17)
                    if train(store, case.before | {"workers": count}).cause in ("none", "startup")
                )
                enough = next(tried, 0)
                failures += abs(before.workers_needed - enough) > 1
                print(f"| workers_needed is {before.workers_needed}; by trial, {enough} | | | | |")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
