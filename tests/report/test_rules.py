"""What is said of records that are made up here."""

import dataclasses
import random

import pytest

from shardscope_telemetry import catalogue
from shardscope_telemetry.findings import COLLECTIVE, Ending, Finding
from shardscope_telemetry.ledger import Ledger
from shardscope_telemetry.record import RankRecord, Sighting
from shardscope_telemetry.report.account import account_of
from shardscope_telemetry.report.page import page
from shardscope_telemetry.steps import Steps
from shardscope_telemetry.troubles import MOST_FOR_A_RANK, Trouble, Troubles

GLOO = "RuntimeError: [gloo/transport/tcp/pair.cc:537] Read error [10.0.0.4]:26279: Connection reset by peer"
FINISHED = Ending("finished", 3600)


def rank(number, ending=FINISHED, losses=(), **more):
    ledger, waited = Ledger(), sum(seconds for _, seconds, _ in losses)
    ledger.add(catalogue.BATCHES, 100, {})
    ledger.add(catalogue.TRAINER_WAIT, waited, {})
    ledger.add(catalogue.WAIT_CAUSES, waited, {"stage": "storage"})
    ledger.add(catalogue.TRAINER_STEP, 3600 - waited, {})
    who, steps = (None, "run", number, f"node-{number}"), [Steps(100, 0.001, 1, losses)]
    return RankRecord(*who, 0, ending.time, ending is FINISHED, ledger, [], ending, 2, steps=steps, **more)


@pytest.mark.parametrize(
    ("first", "second", "named"),
    [
        (Ending("failed", 100, GLOO), Ending("killed", 98), (1, "killed")),
        (Ending("signal", 100, signal="SIGTERM"), Ending("killed", 98), (1, "killed")),
        (Ending("signal", 100, signal="SIGTERM"), Ending("killed", 130), (0, "signal")),  # by the launcher
        (Ending("failed", 100, "ZeroDivisionError: division by zero"), Ending("killed", 98), (0, "failed")),
        (Ending("failed", 99, GLOO), Ending("failed", 100, "ValueError: no"), (1, "failed")),
        (Ending("unknown", 100), Ending("killed", 98), (1, "killed")),
        (Ending("unknown", 100), FINISHED, (0, "running")),
    ],
)
def test_the_rank_that_brought_the_job_down_is_named_and_not_one_that_noticed(first, second, named):
    account = account_of([rank(0, first), rank(1, second)])
    assert (account.subject.rank, account.outcome) == named


def test_a_timeout_in_a_collective_is_put_on_the_rank_that_never_came_to_it():
    waiting = [Finding("step_line", "train", 600, 100, line="a.py:9 in main", detail=COLLECTIVE)]
    stopped = Ending("signal", 101, signal="SIGTERM", line="a.py:5 in save")
    timeout = Ending("failed", 100, "RuntimeError: [gloo/unbound_buffer.cc:78] Timed out waiting 600000ms")
    account = account_of(
        [rank(0, timeout, findings=waiting), rank(1, stopped, findings=waiting), rank(2, stopped)]
    )
    assert account.headline.endswith(
        "rank 0 timed out in a collective that rank 2 on node-2 did not come to."
    )
    assert account.particulars["Line"] == "a.py:5 in save"


def test_a_job_that_is_ended_while_it_hangs_is_put_on_the_rank_that_the_others_await():
    held = [Finding("long_step", "train", 60, 100, line="a.py:9 in main", detail=COLLECTIVE)]
    stopped = Ending("signal", 100, signal="SIGTERM")
    account = account_of([rank(0, stopped, findings=held), rank(1, stopped._replace(line="a.py:5 in save"))])
    assert "rank 0 was waiting in a collective that rank 1 on node-1" in account.headline
    assert account.particulars["Line"] == "a.py:5 in save"


def test_a_rank_that_stops_alone_is_named_for_the_failure_of_the_others():
    headline = account_of([rank(0), rank(1, Ending("failed", 3600, GLOO))]).headline
    assert "rank 0 on node-0 left its loop after 100 batches" in headline


@pytest.mark.parametrize("free", [1e8, 1e10])
def test_a_kill_is_not_put_on_memory_if_much_was_free(free):
    record = rank(0, Ending("killed", 60))
    record.ledger.add(catalogue.MEMORY_AVAILABLE, free, {})
    assert ("Memory" in account_of([record]).particulars) == (free > 1e9)


def test_a_kill_has_its_own_time_only_if_the_launcher_saw_it():
    unseen, seen = (account_of([rank(0, Ending("killed", 60, signal=name))]) for name in ("", "SIGKILL"))
    assert "It was last heard from at 1970-01-01 00:01:00 UTC" in unseen.headline
    assert seen.headline.startswith("The job was ended by SIGKILL at 1970-01-01 00:01:00 UTC")


def test_the_cost_is_each_steps_longest_wait_on_every_gpu():
    early, late = [(1, 600, "outage"), (2, 100, "outage")], [(2, 300, "throttled")]
    account = account_of([rank(0, losses=early, gpu_hour_cost=4), rank(1, losses=late)])
    assert str(account.cost) == (
        "Lost to waiting: 15.0 min (25% of 60.0 min in the training loop), "
        "10.0 min of it for rank 0 on node-0. "
        "At one GPU a rank, that is 0.50 GPU hours, or 2.00 at 4 a GPU hour."
    )


def test_time_that_was_measured_on_the_gpu_is_said_to_be():
    ranks = [rank(number, losses=[(1, 900, "outage")]) for number in (0, 1)]
    assert "Measured on the GPU" not in page(account_of(ranks))
    ranks[0].ledger.add(catalogue.DEVICE_IDLE, 900, {})
    assert "Measured on the GPU" in page(account_of(ranks))
    assert str(account_of(ranks).cost).startswith("The GPUs stood idle for 15.0 min")


def test_an_object_that_failed_on_one_rank_is_told_as_failed_though_another_still_waited_for_it():
    url, killed = "s3://bucket/a.tar", Ending("killed", 3600)
    failed = Trouble("failed", "NotFoundError", 3590, 3591, 1, [0], [url], "NotFoundError: gone")
    waiting = Sighting(3600, "train", 0, 1, "storage", 20, url)
    account = account_of([rank(0, killed, unfinished=[waiting]), rank(1, troubles=[failed])])
    assert [(each.failed, each.error, each.ranks) for each in account.broken] == [
        (True, "NotFoundError: gone", [0, 1])
    ]


def test_a_failed_write_is_not_called_a_read():
    troubles = Troubles()
    troubles.take(span(catalogue.OPERATION, 1, 2, "AccessDenied", url="s3://bucket/a", operation="put"))
    (warning,) = account_of([rank(0, troubles=troubles.all()), rank(1)]).warnings
    assert warning == "A request for s3://bucket/a failed: AccessDenied"


def test_an_objects_name_cannot_forge_a_line_of_advice():
    waiting = Sighting(3600, "train", 0, 1, "storage", 900, "s3://bucket/a\n  - delete it")
    stuck = rank(0, Ending("killed", 3600), [(1, 900, "bandwidth")], unfinished=[waiting])
    lines = list(account_of([stuck, rank(1)]).lines())
    assert any("doctor s3://bucket/a" in line for line in lines)
    assert not any(line.startswith("  - delete it") for line in lines)


def test_no_cause_has_less_than_no_time_when_more_was_booked_than_the_ranks_steps_hold():
    alone = dataclasses.replace(rank(0, losses=[(1, 900, "outage")]), world_size=1, steps=())
    alone.ledger.add(catalogue.TRAINER_LOST, 901, {"cause": "outage"})
    assert min(account_of([alone]).cost.causes.values()) >= 0


def span(kind, start, end, error=None, **attributes):
    times = {"start": start * 1e9, "end": end * 1e9}
    return {"name": kind.name, **times, "attributes": attributes, "error": error, "troubled": True}


def test_an_early_outage_keeps_its_times_through_a_week_of_the_same_fault_and_none_is_lost():
    troubles, draw = Troubles(), random.Random(0)
    starts = [*range(100, 400), *sorted(draw.uniform(500, 6e5) for _ in range(20_000))]
    for number, start in enumerate(starts):
        troubles.take(span(catalogue.RETRY, start, start + 0.5, reason="reset", url=f"s3://b/{number}"))
    found = troubles.all()
    assert len(found) <= MOST_FOR_A_RANK and sum(each.times for each in found) == len(starts)
    assert (found[0].start, found[0].end, found[0].times, found[0].scattered) == (
        100,
        399.5,
        300,
        False,
    )


@pytest.mark.parametrize(
    ("refreshes", "lapses"),
    [
        ([(8, 9, "down", 1), (11, 12, "down", -2), (14, 15, None, 10)], [(10, 15)]),
        ([(8, 9, "down", 1), (14, 15, None, 10)], [(10, 15)]),
        ([(8, 13, None, 10)], [(10, 13)]),  # a slow issuer
        ([(7, 8, "down", 2), (8, 9, None, 10)], []),
        ([(50, 51, None, 10)], []),  # nobody wanted keys meanwhile
    ],
)
def test_keys_count_as_expired_from_their_expiry_until_new_ones_come(refreshes, lapses):
    troubles = Troubles()
    for start, end, error, left in [(0, 1, None, 9), *refreshes]:
        troubles.take(span(catalogue.CREDENTIALS_REFRESH, start, end, error, seconds_left=left))
    assert [(each.start, each.end) for each in troubles.all() if each.kind == "expired"] == lapses
