"""Real jobs that end badly or do little, beyond those of the incident suite.

python -m tests.report.endings FOLDER [NAME ...]
"""

import contextlib
import itertools
import json
import multiprocessing
import signal
import sys
import threading
import time
from pathlib import Path

import boto3  # noqa: F401 - once, and not in each job
import torch

import shardscope
from shardscope import DataLoader, StreamingDataset, watch
from shardscope.testing import Faults, FaultStore
from shardscope_telemetry.record import find_records, read_record
from tests.support import wait_until
from tests.support.shards import write_shards

VICTIM = "s3://bucket/train/005.tar"


def dataset(store, **options):
    options |= {"endpoint_url": store.endpoint, "region": "us-east-1", "credentials": store.issuer}
    read_ahead = shardscope.ReadAhead(budget_bytes=1 << 14, connections=1)
    return StreamingDataset("s3://bucket/train/", name="train", read_ahead=read_ahead, **options)


def batches(data, workers=1):
    context = "fork" if workers else None
    return DataLoader(data, 4, num_workers=workers, collate_fn=list, multiprocessing_context=context)


def once_recorded(folder, condition, signal_number):
    def send():
        wait_until(lambda: condition(read_record(find_records(folder)[0])), 120, interval=0.2)
        signal.pthread_kill(threading.main_thread().ident, signal_number)

    threading.Thread(target=send, daemon=True).start()


def step_raises(store, folder):
    for number, _ in enumerate(batches(dataset(store))):
        if number == 5:
            raise FloatingPointError("The loss is NaN.")


def refused(store, folder):
    list(batches(dataset(store, format="parquet")))


def killed(store, folder):
    once_recorded(folder, lambda record: record.points[-1].batches, signal.SIGKILL)
    for _ in batches(dataset(store), workers=0):
        time.sleep(1)


def deleted(store, folder):
    data = dataset(store)
    store.delete("s3://bucket/train/011.tar")
    list(batches(data))


def hangs(store, folder, url=VICTIM, stopped_by=signal.SIGINT):
    data = dataset(store, watchdog=False)
    store.script(url, *["hang"] * 9)
    once_recorded(folder, lambda record: any(each.url == url for each in record.unfinished), stopped_by)
    list(batches(data))


def first_hangs(store, folder):
    hangs(store, folder, "s3://bucket/train/000.tar", signal.SIGTERM)


def keys_expire(store, folder):
    """Notes when the store last answered before the keys ran out, and first after."""
    store.set_faults(Faults(key_lifetime=2))
    down = False
    for _ in batches(dataset(store).repeat(), workers=0):
        if not down:
            down, began = True, time.monotonic()
            store.set_faults(Faults(key_lifetime=2, issuer="down"))
            threading.Timer(4, store.set_faults, [Faults(key_lifetime=60)]).start()
        if shardscope.stats().credential_refreshes > 1 and time.monotonic() > began + 4:
            break
        time.sleep(0.05)
    times = sorted(each.time for each in store.requests())
    gap = max(itertools.pairwise(times), key=lambda pair: pair[1] - pair[0])
    (folder / "gap.json").write_text(json.dumps(gap))


def crash(sample):
    if sample["__key__"] == "00042":
        raise KeyError("label")
    return sample


def torch_crashes(store, folder):
    data = dataset(store, transform=crash)
    list(torch.utils.data.DataLoader(data, 4, num_workers=1, collate_fn=list, multiprocessing_context="fork"))


def caught(store, folder):
    with contextlib.suppress(shardscope.TransformError):
        list(batches(dataset(store, transform=crash)))
    list(batches(dataset(store)))


def exits(store, folder):
    list(batches(dataset(store), workers=0))
    sys.exit(3)


def keys_nearly_expire(store, folder):
    store.set_faults(Faults(key_lifetime=50))
    list(batches(data := dataset(store, refresh=shardscope.Refresh(fraction=0.02)), workers=0))
    store.set_faults(Faults(key_lifetime=50, issuer="down"))
    wait_until(lambda: shardscope.stats().credential_refresh_failures)
    refreshes = shardscope.stats().credential_refreshes
    store.set_faults(Faults(key_lifetime=3600))
    wait_until(lambda: shardscope.stats().credential_refreshes > refreshes)
    list(batches(data, workers=0))


def sifted(store, folder):
    """Of 96 samples, 12 are bad and 24 others are filtered out. Two whole epochs, and one batch."""

    def check(sample):
        return sample | {"number": int(sample["__key__"]), "ratio": 1 / (int(sample["__key__"]) % 8)}

    options = {"endpoint_url": store.endpoint, "region": "us-east-1", "credentials": store.issuer}
    shardscope.index("s3://bucket/train/", **options)
    data = dataset(store, transform=check, on_error="skip").filter(lambda sample: sample["number"] % 4 != 1)
    loader = DataLoader(
        data, 5, num_workers=2, collate_fn=list, persistent_workers=True, multiprocessing_context="fork"
    )
    for _ in range(2):
        list(loader)
    next(iter(loader))


def idle():
    pass


def brief():
    list(watch(time.sleep(0.004) for _ in range(3)))


def watched():
    for _ in watch(range(5)):
        time.sleep(1)


WITH_STORE = (step_raises, refused, killed, deleted, hangs, first_hangs, keys_expire)
WITH_STORE += (torch_crashes, caught, exits, keys_nearly_expire, sifted)
JOBS = {each.__name__: each for each in (*WITH_STORE, idle, brief, watched)}


def run(folder):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a job started in the background ignores it
    shardscope.observe(record=folder, run="job", gpu_hour_cost=2.5)
    if (job := JOBS[folder.name]) not in WITH_STORE:
        return job()
    with FaultStore(Faults(key_lifetime=3600)) as store:
        write_shards(store, [8] * 12, 700)
        job(store, folder)


if __name__ == "__main__":
    fork = multiprocessing.get_context("fork")
    jobs = [fork.Process(target=run, args=(Path(sys.argv[1], name),)) for name in sys.argv[2:] or JOBS]
    for each in jobs:
        each.start()
    for each in jobs:
        each.join()
