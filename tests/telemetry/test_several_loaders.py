"""Waiting and its causes when loaders are zipped, wrapped, mixed or left early."""

import functools
import itertools
import time
import uuid

import pytest

import shardscope
from shardscope import DataLoader, StreamingDataset, diagnose, stats, watch
from shardscope.testing import Faults
from tests.support.shards import number_of, write_shards
from tests.telemetry.jobs import job
from tests.telemetry.test_diagnosis import delayed


@pytest.fixture
def dataset(tmp_path):
    folder = write_shards(tmp_path, [8, 8])

    def make(seconds=0):
        transform = functools.partial(delayed, seconds)
        return StreamingDataset(folder, name=uuid.uuid4().hex, transform=transform)

    return make


def slow(count, seconds):
    return (delayed(seconds, number) for number in range(count))


def test_zipped_loaders_count_each_moment_once_and_share_the_step():
    names = [uuid.uuid4().hex for _ in range(3)]
    before, began = stats(), time.perf_counter()
    for _ in zip(*(watch(slow(5, 0.04), name) for name in names), strict=True):
        time.sleep(0.06)
    wall, spent = time.perf_counter() - began, stats() - before
    assert spent.wait_seconds >= 0.6 and spent.step_seconds >= 0.299
    assert spent.wait_seconds + spent.step_seconds <= wall
    assert all(stats(name).step_seconds >= 0.099 for name in names)


def test_a_validation_loops_waiting_is_not_the_training_step():
    before, began = stats(), time.perf_counter()
    for _ in watch(range(2), "training"):
        list(watch(slow(3, 0.1), "validation"))
    wall, spent = time.perf_counter() - began, stats() - before
    assert spent.wait_seconds >= 0.6 and spent.wait_seconds + spent.step_seconds <= wall


def test_the_step_before_a_break_counts(dataset):
    data = dataset()
    for _ in DataLoader(data, 4):
        time.sleep(0.2)
        break
    assert stats(data.name).step_seconds >= 0.2


@pytest.mark.parametrize("name", [None, "outer"])
def test_slow_code_around_our_loader_is_waiting_and_is_named(dataset, name):
    data, earlier = dataset(), diagnose()
    name = f"{name}-{data.name}" if name else data.name
    list(watch((delayed(0.15, batch) for batch in DataLoader(data, 4)), name))
    for found in (diagnose(name), diagnose(since=earlier)):
        assert found.bottleneck == "transform" and found.wait_seconds >= 0.6
    assert (stats(name).batches, stats(name).samples) == (4, 16)


def test_batches_after_those_of_our_loader_are_timed_too(dataset):
    data = dataset()
    list(watch(itertools.chain(DataLoader(data, 4), slow(3, 0.1)), data.name))
    assert stats(data.name).batches == 7 and stats(data.name).wait_seconds >= 0.3


def test_each_loaders_waiting_is_put_down_to_its_own_stages(dataset):
    plain, transformed = dataset(), dataset(0.05)
    collating = DataLoader(plain, 4, collate_fn=functools.partial(delayed, 0.15))
    list(zip(collating, DataLoader(transformed, 4, collate_fn=len), strict=True))
    assert (diagnose(plain.name).bottleneck, diagnose(transformed.name).bottleneck) == (
        "collate",
        "transform",
    )


def test_a_mix_has_the_numbers_of_its_datasets(store):
    url, name = write_shards(store, [8, 8]), uuid.uuid4().hex
    parts = [StreamingDataset(url, transform=number_of, name=f"{name}-{n}") for n in range(2)]
    store.set_faults(Faults(latency=0.5))
    before = store.counts()
    received = sum(map(len, DataLoader(shardscope.mix(dict.fromkeys(parts, 1), name=name), 4)))
    assert stats(name).samples == received > stats(parts[0].name).samples > 0
    assert 0 < stats(name).bytes_read <= (store.counts() - before).bytes_sent
    assert diagnose(name).bottleneck == "storage"


def test_a_long_first_wait_without_workers_is_not_start_up():
    name = uuid.uuid4().hex
    list(watch(itertools.chain(slow(1, 0.6), range(9)), name))
    assert diagnose(name).bottleneck == "storage"


def test_a_watched_iterator_can_be_read_by_hand():
    name = uuid.uuid4().hex
    batches = watch(iter(range(5)), name)
    assert [next(batches), next(batches)] == [0, 1]
    assert stats(name).batches == 2
    assert not hasattr(watch(range(5), name), "__next__")


def test_a_pass_left_open_at_exit_prints_nothing():
    assert not job("import torch; batches = shardscope.watch(iter(range(5))); next(batches)").stderr
