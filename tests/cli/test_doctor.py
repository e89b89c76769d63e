import json

import pytest

import shardscope
from shardscope.testing import Faults
from tests.support.cli import run_cli
from tests.support.shards import write_shards

PREFIX = "s3://bucket/train/"


@pytest.fixture
def shards(store):
    for number in range(2):
        store.put(f"{PREFIX}{number}.tar", bytes(2 << 20))
    return store


def run(*arguments):
    return run_cli("doctor", *arguments)


def doctor(*arguments):
    done = run(*arguments, "--json")
    result = json.loads(done.stdout)
    assert done.status == (0 if result["ok"] else 1) and not done.stderr
    return {each["check"]: each for each in result["checks"]}


def test_a_healthy_store_passes_every_check_and_nothing_is_written(shards):
    found = doctor(PREFIX.rstrip("/"))
    assert list(found) == ["credentials", "listing", "ranges", "latency", "throughput"]
    assert [found[name]["status"] for name in ("credentials", "listing", "ranges")] == ["ok"] * 3
    assert found["listing"]["detail"].startswith("2 objects, 4.2 MB")
    assert shards.counts().puts == shards.counts().deletes == 0


def test_a_far_slow_flaky_store_without_ranges_gets_a_fix_for_each(shards):
    shards.set_faults(Faults(latency=0.25, rate=5e5, ignore_range=True))
    shards.script(f"{PREFIX}0.tar", "throttle")
    found = doctor(f"{PREFIX}*.tar")
    for check in ("ranges", "latency", "throughput", "reliability"):
        assert found[check]["status"] == "warn" and found[check]["fix"]
    assert float(found["throughput"]["detail"].split()[0]) <= 0.55


def test_short_lived_keys_are_a_warning(shards, monkeypatch):
    shards.set_faults(Faults(key_lifetime=90))
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", shards.issuer_url)
    found = doctor(f"{PREFIX}{{0..1}}.tar")["credentials"]
    assert found["status"] == "warn" and "expire in" in found["detail"]


def test_without_keys_it_fails_and_anonymous_reading_is_the_way_out(shards, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    found = doctor(PREFIX)["credentials"]
    assert found["status"] == "fail" and "--anonymous" in found["fix"]
    assert doctor(PREFIX, "--anonymous")["listing"]["status"] == "ok"


def test_an_empty_prefix_and_a_store_that_is_down_fail_at_listing(shards):
    assert "spelling" in doctor("s3://bucket/trian/")["listing"]["fix"]
    shards.outage(True)
    assert "the store is up" in doctor(PREFIX)["listing"]["fix"]


def test_paths_and_signed_urls_work_and_the_signature_is_not_shown(shards, tmp_path):
    (tmp_path / "a.tar").write_bytes(b"x")
    assert "Training can read from here" in run(tmp_path).stdout
    for name, status in (("0.tar", 0), ("missing.tar", 1)):
        done = run(f"{shards.endpoint}/bucket/train/{name}?X-Amz-Signature=planted")
        assert done.status == status and "planted" not in done.stdout + done.stderr


def test_it_finds_whatever_a_dataset_would(store):
    shardscope.index(write_shards(store, [1, 1, 1]))
    for url in (f"{PREFIX}00", f"{store.endpoint}/bucket/train/"):
        assert doctor(url)["listing"]["detail"].startswith("3 objects")


def test_a_folder_without_shards_is_a_warning_and_a_gap_in_a_pattern_a_failure(shards):
    shards.put("s3://bucket/pictures/cat.png", b"x")
    found = doctor("s3://bucket/pictures/")["listing"]
    assert found["status"] == "warn" and "shardscope pack" in found["fix"]
    found = doctor(f"{PREFIX}{{0..2}}.tar")["listing"]
    assert found["status"] == "fail" and "2.tar" in found["detail"]


def test_refused_keys_come_with_a_fix(shards):
    shards.script(f"{PREFIX}0.tar", *[403] * 20)
    failed = [each for each in doctor(f"{PREFIX}0.tar").values() if each["status"] == "fail"]
    assert "Use keys that may" in failed[0]["fix"]
