"""A delay in each thing that is timed, in a real job, is named for what it is."""

import os
import socket
import time
import uuid

import pytest
import torch

import shardscope
from shardscope import DataLoader, StreamingDataset
from shardscope.cache.cache import CacheAccess
from shardscope.testing import Faults
from tests.support.shards import write_shards
from tests.telemetry.jobs import job, told


@pytest.fixture
def name():
    return uuid.uuid4().hex


def slowed(call, seconds):
    return lambda *arguments: (time.sleep(seconds), call(*arguments))[1]


def verdict_on(dataset, **options):
    built = shardscope.diagnose(dataset.name)
    list(DataLoader(dataset, 8, collate_fn=len, **options))
    return shardscope.diagnose(dataset.name, since=built)


def test_a_slow_cache_disk_is_not_blamed_on_the_store(store, name, tmp_path, monkeypatch):
    dataset = StreamingDataset(write_shards(store, [8] * 4), name=name, cache_dir=tmp_path)
    list(DataLoader(dataset, 8, collate_fn=len))
    monkeypatch.setattr(CacheAccess, "read", slowed(CacheAccess.read, 0.6))
    found = verdict_on(dataset)
    assert found.cause == "cache_disk" and "faster disk" in found.advice[0], str(found)


def test_a_slow_spill_disk_is_not_called_parsing(name, tmp_path, monkeypatch):
    small = shardscope.ReadAhead(budget_bytes=1 << 16)
    dataset = StreamingDataset(
        write_shards(tmp_path, [8] * 4, 20_000), name=name, shuffle=True, read_ahead=small
    )
    monkeypatch.setattr(os, "pwrite", slowed(os.pwrite, 0.15))
    found = verdict_on(dataset)
    assert found.cause == "spill_disk" and "budget_bytes" in found.advice[0], str(found)


def test_a_slow_name_server_is_told_from_a_slow_store(store, name, monkeypatch):
    dataset = StreamingDataset(write_shards(store, [8]), name=name)
    monkeypatch.setattr(socket, "getaddrinfo", slowed(socket.getaddrinfo, 1.5))
    found = verdict_on(dataset, num_workers=1, multiprocessing_context="fork")
    assert next(part for part in found.whole.parts if part.stage == "storage").activity == "lookup", str(
        found
    )


def test_a_filter_that_drops_nearly_all_is_named(store, name):
    def is_wanted(sample):
        return int(sample["__key__"]) % 16 == 0

    one_by_one = shardscope.ReadAhead(connections=1)
    dataset = StreamingDataset(write_shards(store, [16] * 24), name=name, read_ahead=one_by_one)
    store.set_faults(Faults(latency=0.1))
    found = verdict_on(dataset.filter(is_wanted))
    assert found.cause == "filter" and "is_wanted drops 9" in found.verdict, str(found)


def test_the_slow_source_of_a_mix_is_named(store, name, tmp_path):
    far, near = (
        StreamingDataset(write_shards(where, [8]), name=f"{name}-{kind}")
        for kind, where in {"far": store, "near": tmp_path}.items()
    )
    store.set_faults(Faults(latency=1))
    assert f"storage for {name}-far" in verdict_on(shardscope.mix({far: 1, near: 1}, name=name)).verdict


def test_building_a_dataset_counts_as_waiting(store, name):
    url = write_shards(store, [8])
    store.set_faults(Faults(latency=1))
    StreamingDataset(url, name=name)
    found = shardscope.diagnose(name)
    assert found.cause == "startup" and "building the dataset" in found.verdict and found.wait_seconds >= 1


def test_samples_that_have_all_turned_slow_are_not_blamed_one_by_one(name, tmp_path):
    def augment(sample):
        time.sleep(0.45 * (int(sample["__key__"]) >= 400))

    dataset = StreamingDataset(write_shards(tmp_path, [405]), name=name).map(augment)
    found = verdict_on(dataset)
    assert found.verdict.startswith("Waiting on augment"), str(found)


def test_a_trainer_that_has_stopped_asking_is_told_where_it_is():
    code = """
        trainer._LEAST_LONG_STEP = 0.2
        verdicts = []
        def look():
            until(lambda: verdicts.append(shardscope.diagnose()) or verdicts[-1].cause == "trainer")
        def save_checkpoint():
            (looking := threading.Thread(target=look)).start()
            looking.join()
        for step in trainer.timed_pass(range(4), "train", 0):
            if step == 3:
                save_checkpoint()
        tell(verdicts[-1].verdict)
        """
    assert "in save_checkpoint" in told(job(code))


@pytest.mark.skipif(
    not hasattr(time, "pthread_getcpuclockid"), reason="only Linux tells another thread's CPU time"
)
@pytest.mark.parametrize("needs_the_gil", [True, False])
def test_unpickling_counts_as_waiting_only_if_the_step_needed_the_gil(needs_the_gil):
    code = """
        import pickle
        data, go, done = pickle.dumps([[n] for n in range(500_000)]), threading.Event(), threading.Event()
        def receive():
            go.wait()
            time.sleep(0.1)
            with stages.timed("receive", "train"), trainer.unpickling(len(data)):
                batch = pickle.loads(data)
            done.set()
        threading.Thread(target=receive).start()
        for _ in trainer.timed_pass([1], "train", 0):
            go.set()
            while not done.wait(0.001 if sys.argv[1] == "True" else None):
                pass
        tell(shardscope.diagnose().whole.causes.get("receiving", 0))
        """
    assert (told(job(code, str(needs_the_gil))) > 0) == needs_the_gil


def test_a_scrape_does_not_touch_the_caches_disk(tmp_path):
    code = """
        url, readers = shardscope.observe(0), set()
        shardscope.StreamingDataset(sys.argv[1], cache_dir=sys.argv[2])
        def hang(event, arguments):
            if event == "open" and str(arguments[0]).startswith(sys.argv[2]):
                readers.add(threading.current_thread())
                threading.Event().wait()
        sys.addaudithook(hang)
        until(lambda: page(url) and readers)
        tell("shardscope_cache_bytes{" in page(url))
        """
    assert told(job(code, write_shards(tmp_path / "data", [8]), tmp_path / "cache"))


def test_slices_of_a_tensor_spill_without_the_rest_of_it(tmp_path, monkeypatch):
    written, pwrite = [], os.pwrite
    monkeypatch.setattr(os, "pwrite", lambda *given: (written.append(len(given[1])), pwrite(*given))[1])
    small = shardscope.ReadAhead(budget_bytes=1 << 16)
    dataset = StreamingDataset(write_shards(tmp_path, [4]), shuffle=True, read_ahead=small)
    slices = list(dataset.flat_map(lambda _: torch.arange(64_000).split(1000)))
    assert sorted(each.tolist() for each in slices) == sorted(torch.arange(64_000).view(64, -1).tolist() * 4)
    assert 0 < sum(written) < 2 * 4 * 64_000 * 8
