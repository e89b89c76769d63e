"""A late range races a duplicate."""

import random
import uuid

import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardscope
from shardscope import StreamingDataset, Watchdog
from shardscope.stream import rules
from shardscope.testing import Faults, tar_bytes
from shardscope_telemetry import catalogue
from shardscope_telemetry.emit import runtime
from tests.support import wait_until

MIB = 1 << 20
PAYLOADS = [random.Random(number).randbytes(5 * MIB) for number in range(8)]


def duplicates(dataset, outcome):
    ledger = runtime.runtime.get().rank.snapshot().ledger
    return ledger.total(catalogue.DUPLICATES, dataset=dataset.name, outcome=outcome)


@pytest.fixture(params=["no manifest", "manifest"])
def url(request, store):
    url = f"s3://bucket-{uuid.uuid4().hex}/"
    for number, payload in enumerate(PAYLOADS):
        store.put(f"{url}{number}.tar", tar_bytes([{"__key__": str(number), "bin": payload}]))
    if request.param == "manifest":
        shardscope.index(url)
    store.set_faults(Faults(slow_rate=1e6))
    return url


def test_a_stalled_range_is_raced_without_waiting_for_a_timeout(store, url, monkeypatch):
    monkeypatch.setattr(rules, "verdict", lambda *_: None)  # or the watchdog might get there first
    dataset = StreamingDataset(url, name=uuid.uuid4().hex)
    store.script(f"{url}4.tar", "stall", after=1000)
    assert [sample["bin"] for sample in dataset] == PAYLOADS
    wait_until(lambda: duplicates(dataset, "won") + duplicates(dataset, "lost") >= 1)
    spent = shardscope.stats(dataset.name)
    assert (spent.samples, spent.streams_failed, spent.retries) == (8, 0, 0)


@pytest.mark.parametrize("options", [{"watchdog": Watchdog(enabled=False)}, {"cache_dir": True}], ids=str)
def test_nothing_is_duplicated_without_the_watchdog_or_with_a_cache(store, url, tmp_path, options):
    options = {"cache_dir": tmp_path} if "cache_dir" in options else options
    dataset = StreamingDataset(url, name=uuid.uuid4().hex, **options)
    store.script(f"{url}4.tar", "slow", after=4 * MIB)
    assert [sample["bin"] for sample in dataset] == PAYLOADS
    assert duplicates(dataset, "won") == duplicates(dataset, "lost") == 0


def test_lateness_is_judged_against_enough_ranges_of_like_size():
    done = [(8 * MIB, 0.2)] * 3
    assert rules.is_late(8 * MIB, 0.3, done)
    assert not rules.is_late(8 * MIB, 0.22, done)
    assert not rules.is_late(8 * MIB, 9, done[:2])
    assert not rules.is_late(32 * MIB, 0.9, done)
    assert not rules.is_late(MIB, 9, done)


@given(st.lists(st.integers(4 * MIB, 64 * MIB), max_size=300))
def test_duplicates_add_about_a_tenth_even_if_every_range_is_late(sizes):
    consumed = duplicated = 0
    for size in sizes:
        duplicated += size * rules.may_duplicate(size, 0, duplicated, consumed, 240 * MIB)
        consumed += size
    assert duplicated <= 40 * MIB + consumed / 10
