"""The command, its JSON and its trace. `test_page.py` has what takes a browser."""

import json
import shutil
from collections import Counter, defaultdict

import pytest

from tests.support import REPOSITORY
from tests.support.cli import run_cli
from tests.telemetry.jobs import job

GOLDEN = REPOSITORY / "tests/golden/run-record-v1"


@pytest.fixture
def golden(tmp_path):
    return shutil.copytree(GOLDEN, tmp_path / "record")


def slices_by_track(trace):
    """By the names of their process and thread. None may overlap on a thread."""
    events, tracks, free_at = json.loads(trace.read_text())["traceEvents"], defaultdict(list), {}
    names = {each.get("tid", each["pid"]): each["args"]["name"] for each in events if each["ph"] == "M"}
    for each in sorted((each for each in events if each["ph"] == "X"), key=lambda each: each["ts"]):
        assert each["ts"] >= free_at.get(each["tid"], 0)
        free_at[each["tid"]] = each["ts"] + each["dur"]
        tracks[names[each["pid"]], names[each["tid"]]].append(each)
    return tracks


def test_a_record_of_the_release_gives_its_verdict_and_every_span(report):
    result, _, trace = report(GOLDEN)
    assert (result["run"], result["ranks"], result["bottleneck"]) == ("golden", [0, 1], "storage")
    assert (result["outcome"], result["cost"]["rank"], result["cost"]["at_least"]) == ("unknown", 1, True)
    assert Counter(each["kind"] for each in result["troubles"] for _ in range(each["times"])) == {
        "retry": 2,
        "reconnect": 1,
    }
    lines = sum(len(path.read_text().splitlines()) for path in GOLDEN.glob("*/*.jsonl"))
    assert sum(map(len, slices_by_track(trace).values())) == lines


def test_a_record_of_the_release_tells_of_a_pass_that_failed(golden, report):
    notable = golden / "rank-0/notable.jsonl"
    spans = [json.loads(line) for line in notable.read_text().splitlines()]
    epoch = next(each for each in spans if each["name"] == "shardscope.epoch")
    epoch |= {"error": "TransformError", "troubled": True}
    notable.write_text("".join(json.dumps(each) + "\n" for each in spans))
    ending = report(golden).result["ending"]
    assert (ending["outcome"], ending["error"], ending["rank"]) == ("failed", "TransformError", 0)


def test_the_trace_has_steps_batches_and_stages(tmp_path, report):
    code = """
        shardscope.observe(record=sys.argv[1], batches_per_step=2)
        def batches():
            for _ in range(6):
                with stages.waiting_for_storage("s3://bucket/a.tar", "train"):
                    time.sleep(0.4)
                events.add(catalogue.PIPELINE_SECONDS, 0.1, dataset="train", name="tokenize")
                yield
        for _ in trainer.timed_pass(batches(), "train", 0):
            time.sleep(0.1)
        """
    job(code, tmp_path)
    trace = report(tmp_path).trace
    tracks = slices_by_track(trace)
    batches, steps = tracks["rank 0", "batches of train"], tracks["rank 0", "steps of train"]
    assert [(each["name"], each["args"]["batch"]) for each in batches] == [
        (name, number) for number in range(6) for name in ("wait", "batch")
    ]
    assert all(each["dur"] >= {"wait": 399_000, "batch": 99_000}[each["name"]] for each in batches)
    assert [each["ts"] for each in steps] == [each["ts"] for each in batches[::4]]
    stay = tracks["rank 0 main", "stages (sampled)"][0]
    assert (stay["name"], stay["args"]["url"]) == ("storage", "s3://bucket/a.tar")
    assert '"stage tokenize"' in trace.read_text()


def test_the_traces_steps_follow_a_frameworks_accumulation_which_starts_anew_with_each_epoch(
    tmp_path, report
):
    code = """
        shardscope.observe(record=sys.argv[1])
        for epoch in range(2):
            list(trainer.timed_pass(range(3), "train", epoch, batches_per_step=2))
        """
    job(code, tmp_path)
    batches = slices_by_track(report(tmp_path).trace)["rank 0", "batches of train"]
    steps = {each["args"]["batch"]: each["args"]["step"] for each in batches}
    assert steps == dict(enumerate([0, 0, 1, 2, 2, 3]))


def test_the_terminal_says_first_that_the_job_failed_when_and_on_what(tmp_path):
    done = run_cli("report", GOLDEN.with_name("run-record-v2"), "-o", tmp_path / "page")
    first, error, *where = done.stdout.splitlines()[:4]
    assert first == "The job failed at 2026-12-26 12:19:44 UTC, after 1.3 s."
    assert "ZeroDivisionError" in error and where == ["  Sample: 00100", "  Shard: /data/train/012.tar"]


def test_one_damaged_rank_is_told_and_the_rest_are_shown(golden, report):
    (golden / "rank-0/totals.json").write_text("{")
    result = report(golden).result
    assert (result["ranks"], result["missing_ranks"]) == ([1], [0]) and "rank-0" in result["remarks"][0]
    assert run_cli("report", golden / "rank-0").status == 6


def test_a_missing_record_an_unknown_run_and_a_newer_version_each_say_what_to_do(golden, tmp_path):
    missing, unknown = run_cli("report", tmp_path / "nothing"), run_cli("report", golden, "--run", "other")
    assert missing.status == 3 and "observe(record=DIR)" in missing.stderr
    assert unknown.status == 3 and "It has: golden" in unknown.stderr
    totals = golden / "rank-0/totals.json"
    totals.write_text(json.dumps(json.loads(totals.read_text()) | {"version": 99}))
    newer = run_cli("report", golden)
    assert newer.status == 2 and "version 99" in newer.stderr and "Upgrade" in newer.stderr


def test_two_launches_under_one_name_are_two_runs(tmp_path, report):
    for ranks in ((0, 1), (1, 0)):
        for rank in ranks:
            job("stream()", env={"SHARDSCOPE_RECORD": tmp_path, "SHARDSCOPE_RUN": "same", "RANK": rank})
    for arguments, other in (([], "same~1"), (["--run", "same~1"], "same")):
        result, _, trace = report(tmp_path, *arguments)
        assert result["ranks"] == [0, 1] and result["remarks"][0].endswith(f"--run: {other}.")
        assert sum(map(len, slices_by_track(trace).values())) == 2
