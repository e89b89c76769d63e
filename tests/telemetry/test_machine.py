"""Cores and memory under cgroup limits, from files laid out as the kernel does."""

import os

import psutil
import pytest

from shardscope_telemetry import machine

GB = 1 << 30
V1 = "5:memory:/job/step\n4:cpu,cpuacct:/job/step\n3:cpuset:/other\n1:name=systemd:/\n"


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    """On a host with 64 cores and 100 GB free."""
    monkeypatch.setattr(machine, "CGROUPS", tmp_path / "cgroup")
    monkeypatch.setattr(machine, "OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    memory = psutil.virtual_memory()._replace(available=100 * GB)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)

    def lay_out(own, files):
        (tmp_path / "own").write_text(own)
        for name, text in files.items():
            path = tmp_path / "cgroup" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{text}\n")

    return lay_out


def quota_v1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": 100000}


@pytest.mark.parametrize(
    ("own", "files", "cores"),
    [
        ("0::/\n", {"cpu.max": "250000 100000"}, 2.5),
        ("0::/\n", {"cpu.max": "max 100000"}, 64),
        ("0::/\n", {"cpu.max": "12800000 100000"}, 64),
        ("0::/pod/app\n", {"pod/cpu.max": "400000 100000", "pod/app/cpu.max": "max 100000"}, 4),
        ("0::/pod/app\n", {"pod/other/cpu.max": "100000 100000"}, 64),
        (V1, quota_v1("cpu,cpuacct/job/step", 300000) | quota_v1("cpu,cpuacct/job", 800000), 3),
        (V1, quota_v1("cpu,cpuacct/job/step", -1), 64),
        (V1, quota_v1("cpu,cpuacct", 50000), 0.5),  # Docker shows a container's own group as the root
        ("", {}, 64),
    ],
)
def test_the_tightest_quota_limits_the_cores(cgroups, own, files, cores):
    cgroups(own, files)
    assert machine.cores() == cores


def test_the_ranks_on_a_host_share_its_quota_unless_each_is_pinned_to_less(cgroups, monkeypatch):
    cgroups("0::/\n", {"cpu.max": "3200000 100000"})
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    assert machine.cores() == 4
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(2 if pid == os.getpid() else 64))
    assert machine.cores() == 2


def memory_v2(folder, limit, used):
    stat = f"anon {used - GB}\ninactive_file {GB}"
    return {f"{folder}memory.max": limit, f"{folder}memory.current": used, f"{folder}memory.stat": stat}


def memory_v1(limit):
    values = {"limit_in_bytes": limit, "usage_in_bytes": 6 * GB, "stat": f"total_inactive_file {GB}"}
    return {f"memory/job/memory.{name}": value for name, value in values.items()}


@pytest.mark.parametrize(
    ("own", "files", "left"),
    [
        ("0::/\n", memory_v2("", 8 * GB, 6 * GB), 3),
        ("0::/\n", memory_v2("", "max", 6 * GB), 100),
        ("0::/pod/app\n", memory_v2("pod/", 16 * GB, 15 * GB) | memory_v2("pod/app/", 8 * GB, 2 * GB), 2),
        (V1, memory_v1(8 * GB), 3),
        (V1, memory_v1(9223372036854771712), 100),
    ],
)
def test_memory_runs_out_at_the_nearest_limit_and_the_page_cache_counts_as_free(cgroups, own, files, left):
    cgroups(own, files)
    assert machine.available_memory() == left * GB
