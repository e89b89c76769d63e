"""The verdict's logic, as functions of numbers."""

import random

import pytest

from shardscope_telemetry import steps
from shardscope_telemetry.collect.causes import Read, is_slow_object
from shardscope_telemetry.collect.growth import MemoryHistory, Reading
from shardscope_telemetry.collect.outages import Outages

LONG = Read("a", 10, 12, is_done=False)


def reads(began, seconds, count=20, **more):
    return [Read(f"{began}-{number}", began, began + seconds, **more) for number in range(count)]


@pytest.mark.parametrize(
    ("others", "is_to_blame"),
    [
        (reads(11, 0.02), True),
        (reads(11, 0.02) + reads(10, 2, 1, is_done=False), True),
        (reads(9, 2), False),  # all are as slow
        (reads(1, 0.02), False),  # nothing shows that the store still works
        (reads(9.99, 0.02, 8) + reads(10.1, 1.9, 15, is_done=False), False),  # an outage has begun
        (reads(11, 0.02) + reads(10.5, 0.1, 10, was_retried=True), False),
        ([], False),
    ],
)
def test_an_object_is_blamed_only_if_the_reads_beside_it_went_well(others, is_to_blame):
    assert is_slow_object("a", [LONG, *others]) == is_to_blame


@pytest.mark.parametrize("order", [1, -1])
def test_an_object_is_judged_from_when_its_read_began_though_it_was_awaited_later(order):
    assert is_slow_object("a", [LONG, Read("a", 11, 12, is_done=False), *reads(10, 0.05)][::order])


def test_a_quick_retry_does_not_make_an_object_slow():
    assert not is_slow_object("a", [Read("a", 10, 10.1, was_retried=True), *reads(10, 0.05)])


@pytest.mark.parametrize(
    ("halts", "done", "named"),
    [
        (
            [(9, "trainer", "all_reduce"), (9, "hang", ""), (9, "trainer", "all_reduce")],
            [5, 4, 5],
            (1, "hang"),
        ),
        ([(9, "trainer", "save"), (9, "trainer", "all_reduce")], [4, 5], (0, "trainer")),
        (
            [(9, "trainer", "barrier"), (9, "trainer", "barrier"), (9, "trainer", "save")],
            [5] * 3,
            (2, "trainer"),
        ),
        ([(9, "trainer", "all_reduce"), None], [5, 4], (1, "trainer")),  # it is frozen, and says nothing
        ([(9, "trainer", "evaluate")] * 3, [5] * 3, (None, "trainer")),
    ],
)
def test_a_job_that_stands_still_names_the_rank_that_differs(halts, done, named):
    members = {
        rank: steps.Member("", "", 100, [steps.Steps(count, 0.001, 1, [])], halt=halt)
        for rank, (halt, count) in enumerate(zip(halts, done, strict=True))
    }
    assert steps.job_loss(members).halt[::2] == named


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
            log.add([(step, seconds / 2, "bandwidth")] * 2)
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


@pytest.mark.parametrize(
    ("seconds", "is_outage"),
    [
        ([(0, True), (60, True), (16, False), (16, False)], True),
        ([(60, True), (16, False), (16, False), (3, True), (0, True)], True),  # reads still pause after it
        ([(60, True), (16, False), (16, False), (3, True), (2, True)], False),  # some fail anew
        ([(40, True)] * 6 + [(2, False), (1, False)], False),  # the unluckiest of many are left
        ([(0, True), (1, False), (0, False), (0, False)], False),  # one failure and a long pause
    ],
)
def test_an_outage_is_told_from_requests_of_which_some_fail(seconds, is_outage):
    outages = Outages()
    for at, (failures, has_bytes) in enumerate(seconds):
        outages.take(at + 1, failures, has_bytes)
    assert outages.explains_pauses(len(seconds)) == is_outage
