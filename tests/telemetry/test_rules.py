"""The verdict's logic, as functions of numbers."""

import random

import pytest

from shardscope_telemetry import steps
from shardscope_telemetry.collect.causes import Read, Store, lacks_cores, storage_cause
from shardscope_telemetry.collect.growth import MemoryHistory, Reading
from shardscope_telemetry.explain.facts import Capacity
from shardscope_telemetry.loaders import LoaderSettings

QUICK = [Read(f"ok-{number}", 0.02, 1000, True) for number in range(20)]
STALE = [read._replace(recent=False) for read in QUICK]


@pytest.mark.parametrize(
    ("store", "cause"),
    [
        (Store(QUICK), "slow_object"),
        (Store([read._replace(seconds=2) for read in QUICK]), "bandwidth"),
        (Store(STALE, blocked={"b": 2, "c": 2}), "bandwidth"),
        (Store(QUICK, [("a", "throttled")]), "throttled"),
        (Store(QUICK, [("b", "throttled")]), "slow_object"),
        (Store(STALE, [("a", "stalled"), ("b", "server_error")]), "outage"),
        (Store(STALE, [("a", "auth")]), "credentials"),
    ],
)
def test_a_wait_for_the_store_is_told_by_what_other_reads_do(store, cause):
    assert storage_cause("a", 2, store) == cause


def test_workers_that_sleep_do_not_lack_cores_however_many_they_are():
    assert not lacks_cores(workers=8, cores=1, cpu=0.1, queued=0.1, busy=8)
    assert lacks_cores(workers=8, cores=1, cpu=1, queued=7, busy=8)


@pytest.mark.parametrize(("partitions", "needed"), [(None, 5), (8, 8), (12, 6), (4, None)])
def test_the_workers_needed_count_whole_partitions(partitions, needed):
    assert Capacity(4.5, 1, 16, LoaderSettings(workers=2, partitions=partitions)).workers_needed == needed


@pytest.mark.parametrize(
    ("memory", "read", "leaks"),
    [
        (lambda at: at * 1e6, lambda at: 0, True),
        (lambda at: at * 1e6, lambda at: at * 1e8, True),
        (lambda at: min(at, 100) * 1e7, lambda at: 0, False),
        (lambda at: at * 2e5, lambda at: at * 2e5, False),
        (lambda at: at % 7 * 1e8, lambda at: 0, False),
    ],
)
def test_a_leak_is_told_from_buffers_that_fill(memory, read, leaks):
    history = MemoryHistory()
    for at in range(1000):
        history.add(Reading(at, memory(at), read(at)))
    assert bool(history.leak(buffer_bytes=4e8)) == leaks


def test_a_long_jobs_lost_time_is_close_though_its_record_is_bounded():
    chance, logs, truth = random.Random(0), [steps.StepLog() for _ in range(4)], 0
    for step in range(40_000):
        waits = [5 if chance.random() < 0.001 else chance.random() * 0.02 for _ in logs]
        truth += max(waits)
        for log, seconds in zip(logs, waits, strict=True):
            log.add(step, seconds, "bandwidth")
    members = {rank: steps.Member("", "", 1e4, [log.steps()]) for rank, log in enumerate(logs)}
    assert steps.job_loss(members).lost == pytest.approx(truth, rel=0.02)
    assert all(len(log.steps().losses) <= steps.MAX_STEPS for log in logs)


def test_a_rank_that_enters_the_list_of_laggards_is_not_blamed_for_its_whole_past():
    def loss(seconds_of):
        worst = sorted(seconds_of.items(), key=lambda each: -each[1])[:8]
        laggards = [steps.Laggard(rank, "host", "hang", "parse", seconds) for rank, seconds in worst]
        return steps.JobLoss(1000, {"hang": sum(seconds_of.values())}, laggards, len(seconds_of))

    earlier = dict.fromkeys(range(8), 50) | {8: 49}
    recent = loss(earlier | {0: 70, 8: 52}).since(loss(earlier))
    assert [(each.rank, each.seconds) for each in recent.laggards[:2]] == [(0, 20), (8, 2)]
