from concurrent.futures import ThreadPoolExecutor, wait

import boto3
import pytest
import torch

import shardscope
from shardscope.testing import Faults
from shardscope_telemetry import reference
from tests.support import REPOSITORY
from tests.telemetry.jobs import job, told


def test_an_interval_equals_what_the_store_did(store):
    store.put("s3://bucket/a", b"x" * 300_000)
    store.script("s3://bucket/a", "throttle", "truncate", after=1000)
    before = shardscope.stats()
    shardscope.open("s3://bucket/a").read()
    interval, served = shardscope.stats() - before, store.counts()
    assert (interval.attempts, interval.bytes_read) == (served.requests, served.bytes_sent)
    assert (interval.retries, interval.operations, interval.operations_retried) == (2, 1, 1)


class OneStreamASample(torch.utils.data.Dataset):
    def __len__(self):
        return 100

    def __getitem__(self, index):
        if not hasattr(self, "client"):
            self.client = boto3.client("s3")
        with shardscope.RetryingStream(self.client, "bucket", str(index)) as stream:
            return len(stream.read())


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize("workers", [0, 4])
def test_every_fifth_of_100_streams_failing_once_is_exactly_20_retries(store, workers):
    for index in range(100):
        store.put(f"s3://bucket/{index}", bytes(1000))
        if index % 5 == 0:
            store.script(f"s3://bucket/{index}", "truncate", after=500)
    before = shardscope.stats()
    assert sum(torch.utils.data.DataLoader(OneStreamASample(), num_workers=workers)) == 100_000
    interval = shardscope.stats() - before
    assert (interval.retries, interval.streams, interval.attempts) == (20, 100, store.counts().requests)


def test_throughput_is_told_once_and_is_empty_when_nothing_was_read(store):
    store.put("s3://bucket/a", b"x" * 300_000)
    earliest = shardscope.stats()
    shardscope.collect_throughput_stats()
    shardscope.open("s3://bucket/a").read()
    collected = shardscope.collect_throughput_stats()
    assert collected.keys() == {"MBps", "watchdog_reconnects"}
    assert collected["MBps"] >= 0.3 / (shardscope.stats() - earliest).seconds
    assert shardscope.collect_throughput_stats() == {}


def test_stats_feed_wandb_and_tensorboard(tmp_path):
    code = """
        import wandb
        from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
        from torch.utils.tensorboard import SummaryWriter

        run, writer = wandb.init(mode="offline", dir="."), SummaryWriter("board")
        stream(retries=3, size=10**6)
        numbers = shardscope.stats().as_dict() | shardscope.collect_throughput_stats()
        run.log(numbers)
        for name, value in numbers.items():
            writer.add_scalar(name, value, 1)
        writer.close()
        board = EventAccumulator("board").Reload()
        logged = [run.summary["retries"], board.Scalars("retries")[0].value, run.summary["MBps"] > 0]
        run.finish()
        tell(logged)
        """
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HOME": tmp_path}
    assert told(job(code, cwd=tmp_path, env=offline)) == [3, 3, True]


def test_the_metrics_page_of_the_docs_is_the_catalogue():
    assert (REPOSITORY / "docs/metrics.md").read_text() == reference.markdown(), (
        "Run: python -m shardscope_telemetry.reference > docs/metrics.md"
    )


def test_bytes_from_a_slow_store_are_counted_as_they_come(store):
    store.put("s3://bucket/slow", bytes(300_000))
    store.set_faults(Faults(rate=100e3))
    before, seen = shardscope.stats(), set()
    with ThreadPoolExecutor() as threads:
        reading = threads.submit(lambda: shardscope.open("s3://bucket/slow").read())
        while not wait([reading], 0.1).done:
            seen.add((shardscope.stats() - before).bytes_read)
    assert len(seen - {0, 300_000}) >= 2
    assert (shardscope.stats() - before).bytes_read == 300_000
