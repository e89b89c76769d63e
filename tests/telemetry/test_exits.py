"""The record has the status that the process really exited with."""

import sys

import pytest

from shardscope_telemetry.record import find_records, read_record
from tests.support import run_python
from tests.telemetry.jobs import job, source

START = """
def main(status=None):
    list(trainer.timed_pass(range(2), "train", 0))
    return status
def bad_pass():
    list(trainer.timed_pass((1 / 0 for _ in range(2)), "train", 0))
"""
ZERO = "ZeroDivisionError: division by zero"


@pytest.mark.parametrize(
    ("code", "status", "error"),
    [
        ("sys.exit(main(3))", 3, "SystemExit: 3"),
        ("main(); raise SystemExit(-1)", 255, "SystemExit: -1"),
        ("main(); exit('the loss is NaN')", 1, "SystemExit: the loss is NaN"),
        ("main()\ntry: 1 / 0\nexcept Exception: sys.exit(2)", 2, ZERO),
        ("try: bad_pass()\nexcept Exception: pass\nsys.exit(4)", 4, ZERO),
        ("try: bad_pass()\nexcept Exception: pass", 0, ""),
        ("main()\ntry: sys.exit(5)\nexcept SystemExit as caught: caught.code += 1", 0, ""),
        ("main(); threading.Thread(target=sys.exit, args=[6]).start(); sys.exit()", 0, ""),
    ],
)
def test_a_job_failed_if_and_only_if_its_status_says_so(tmp_path, code, status, error):
    done = job(START + code, env={"SHARDSCOPE_RECORD": tmp_path}, check=False)
    ending = read_record(*find_records(tmp_path)).ending
    assert (done.returncode, ending.status, ending.error) == (status, status, error)
    assert ending.outcome == ("failed" if status else "finished")


def test_an_exit_that_cannot_be_seen_is_not_taken_for_a_success(tmp_path):
    code = "from sys import exit\nimport shardscope\nshardscope.observe()\nexit(1)"
    run_python(code, env={"SHARDSCOPE_RECORD": tmp_path}, check=False)
    expected = "unknown" if sys.version_info < (3, 12) else "failed"
    assert read_record(*find_records(tmp_path)).ending.outcome == expected


CHILDREN = """
def exit_in_handler():  # as torch.multiprocessing.spawn does
    try: 1 / 0
    except Exception: sys.exit(2)
def catch():
    try: 1 / 0
    except Exception: multiprocessing.current_process().name
ENDS = dict(crash=lambda: 1 / 0, exit=lambda: sys.exit("NaN"), handler=exit_in_handler, catch=catch)
def rank(name):
    shardscope.observe(record=f"{sys.argv[1]}/{name}")
    ENDS[name]()
if __name__ == "__main__":
    def run(name):
        child = multiprocessing.get_context(sys.argv[2]).Process(target=rank, args=[name])
        child.start()
        child.join()
    for name in ["crash", "exit", "handler"]:
        run(name)
    try: raise KeyError("the parent's own, which a fork inherits")
    except KeyError: run("catch")
"""


@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
def test_a_rank_that_multiprocessing_started_records_its_status_and_its_error(tmp_path, method):
    (tmp_path / "job.py").write_text(source(CHILDREN))
    run_python(tmp_path / "job.py", tmp_path, method)
    expected = {
        "crash": ("failed", 1, ZERO),
        "exit": ("failed", 1, "SystemExit: NaN"),
        "handler": ("failed", 2, ZERO),
        "catch": ("finished", 0, ""),
    }
    endings = {name: read_record(*find_records(tmp_path / name)).ending for name in expected}
    assert {name: (each.outcome, each.status, each.error) for name, each in endings.items()} == expected
