import pytest

from shardscope_telemetry.explain.recorded import judge_run
from shardscope_telemetry.findings import Ending
from shardscope_telemetry.ledger import Ledger
from shardscope_telemetry.record import RankRecord

GLOO = "RuntimeError: [gloo/transport/tcp/pair.cc:537] Read error [10.0.0.4]:26279: Connection reset by peer"


def rank(number, ending):
    return RankRecord(None, "run", number, f"node-{number}", 0, ending.time, False, Ledger(), [], ending)


@pytest.mark.parametrize(
    ("survivor", "last_heard", "named"),
    [
        (Ending("failed", 100, GLOO), 98, True),
        (Ending("signal", 100, signal="SIGTERM"), 98, True),
        (Ending("signal", 100, signal="SIGTERM"), 130, False),  # the launcher had to kill it afterwards
        (Ending("failed", 100, "ZeroDivisionError: division by zero"), 98, False),
        (Ending("unknown", 100), 98, False),  # still running
    ],
)
def test_a_report_names_the_rank_that_was_killed_and_not_the_one_that_noticed(survivor, last_heard, named):
    _, found = judge_run([rank(0, survivor), rank(1, Ending("unknown", last_heard))])
    assert found.verdict.startswith("Rank 1 on node-1 fell silent first") == named
