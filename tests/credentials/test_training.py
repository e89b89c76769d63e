"""Keys under a DataLoader's workers."""

import threading
import time
from dataclasses import replace

import pytest
import torch

import shardscope
from shardscope import CredentialsError, Refresh
from shardscope.testing import Faults, tar_bytes
from shardscope_telemetry.catalogue import CREDENTIAL_FAILING, STAGE_SECONDS
from tests.support import wait_until

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def fill(store, shards):
    keys = []
    for shard in range(shards):
        names = [f"{shard:02}-{sample}" for sample in range(8)]
        store.put(f"s3://bucket/train/{shard:02}.tar", tar_bytes({"__key__": n, "bin": b"x"} for n in names))
        keys += names
    return keys


def loader_for(store, workers, refresh=None, **options):
    dataset = shardscope.StreamingDataset("s3://bucket/train/", credentials=store.issuer, refresh=refresh)
    return shardscope.DataLoader(dataset, batch_size=4, num_workers=workers, **options)


def epoch(loader):
    return sorted(key for batch in loader for key in batch["__key__"])


def test_20_seconds_on_4_workers_with_4_second_keys_meet_no_rejected_request(store, seen):
    keys, before = fill(store, 8), shardscope.stats()
    store.set_faults(Faults(key_lifetime=4, latency=0.1))
    loader, end = loader_for(store, 4, persistent_workers=True), time.monotonic() + 20
    while time.monotonic() < end:
        assert epoch(loader) == keys
    assert store.counts().rejected == 0
    assert len({request.access_key for request in store.requests()}) >= 4 * 5
    wait_until(lambda: (shardscope.stats() - before).credential_refreshes == store.counts().keys_issued)
    assert {each.get("worker") for each in seen.attempts()} == {None, 0, 1, 2, 3}


@pytest.mark.parametrize("trouble", ["down", "hang", "reject"])
def test_an_issuer_outage_inside_the_grace_period_costs_no_sample_and_no_pause(store, seen, trouble):
    keys, healthy = fill(store, 4), Faults(key_lifetime=600, latency=0.02)
    store.set_faults(healthy)
    soon = Refresh(fraction=0.3 / 600, retry_seconds=1, timeout_seconds=1 if trouble == "hang" else 30)
    loader = loader_for(store, 2, soon, persistent_workers=True)
    assert epoch(loader) == keys
    blocked, before = seen.value(STAGE_SECONDS, stage="credentials"), shardscope.stats()

    store.set_faults(replace(healthy, issuer=trouble))
    while (shardscope.stats() - before).credential_refresh_failures < 3:
        assert epoch(loader) == keys
    assert seen.value(CREDENTIAL_FAILING) == 1
    store.set_faults(healthy)
    while seen.value(CREDENTIAL_FAILING):
        assert epoch(loader) == keys

    assert seen.value(STAGE_SECONDS, stage="credentials") == pytest.approx(blocked, abs=1e-3)
    assert store.counts().rejected == (shardscope.stats() - before).retries == 0


def test_32_workers_all_start_against_an_issuer_that_fails_above_4_calls_at_once(store):
    keys = fill(store, 32)
    store.set_faults(Faults(key_lifetime=600, issuer_latency=1.0, issuer_max_concurrent=4))
    loader = loader_for(store, 32)
    next(iter(shardscope.DataLoader(loader.dataset)))
    store.revoke_keys()  # or the workers would simply use the keys that they inherit
    assert epoch(loader) == keys
    counts = store.counts()
    assert counts.keys_issued == 1 + 32
    assert 0 < counts.issuer_failures < 32 * 8


def test_workers_cost_the_issuer_nothing_while_their_parents_keys_are_fresh(store):
    keys = fill(store, 4)
    store.set_faults(Faults(key_lifetime=600))
    loader = loader_for(store, 2)
    assert epoch(loader) == epoch(loader) == keys
    assert store.counts().issuer_calls == 1


def test_keys_that_run_out_in_a_worker_reach_the_trainer_as_a_credentials_error(store):
    fill(store, 2)
    store.set_faults(Faults(key_lifetime=600))
    loader = loader_for(store, 1, Refresh(expired_seconds=0.3))
    epoch(loader)
    store.set_faults(Faults(key_lifetime=600, issuer="down"))
    store.revoke_keys()
    with pytest.raises(CredentialsError, match=r"unavailable for \d+ s.*503"):
        epoch(loader)


def test_a_refresh_under_way_when_a_worker_ends_is_still_counted(store):
    fill(store, 1)
    before, slow_issuer = shardscope.stats(), Faults(key_lifetime=600, issuer_latency=0.15)
    store.set_faults(slow_issuer)

    def until_the_worker_asks(sample):
        wait_until(asked.is_set, interval=0.005)
        return sample

    def issuer():
        if torch.utils.data.get_worker_info():
            asked.set()
        return store.issuer()

    asked = threading.Event()
    dataset = shardscope.StreamingDataset(
        "s3://bucket/train/",
        credentials=issuer,
        refresh=Refresh(fraction=0.5 / 600),
        transform=until_the_worker_asks,
    )
    epoch(shardscope.DataLoader(dataset, batch_size=8, num_workers=1))
    del dataset
    wait_until(
        lambda: (shardscope.stats() - before).credential_refreshes == store.counts().issuer_calls, timeout=10
    )
