import json
import re
import shutil
import subprocess
import sys
from html.parser import HTMLParser

import pytest

from tests.support import REPOSITORY, tool
from tests.telemetry.jobs import job

GOLDEN = REPOSITORY / "tests/golden/run-record-v1"
HOSTILE = (
    's3://bucket/</title></svg><img src=x onerror="document.body.remove()"><script>1</script>\x1b[2J.tar'
)


def report(*arguments):
    command = [sys.executable, "-m", "shardscope", "report", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True)


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.elements, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, name, attributes):
        self.elements.append((name, dict(attributes)))

    def handle_data(self, text):
        self.text += text + "\n"

    def count(self, name, kind):
        return sum(each == name and attributes.get("class") == kind for each, attributes in self.elements)


def in_browser(path):
    """The page as Chromium has built it, with no network to reach."""
    options = ["--headless", "--no-sandbox", "--disable-gpu", "--disable-background-networking", "--dump-dom"]
    options += [f"--user-data-dir={path.parent / 'profile'}", "--host-resolver-rules=MAP * ~NOTFOUND"]
    done = subprocess.run(
        [tool("chromium"), *options, path.as_uri()], capture_output=True, text=True, timeout=120
    )
    return Page(done.stdout)


@pytest.fixture
def golden(tmp_path):
    return shutil.copytree(GOLDEN, tmp_path / "record")


def test_the_page_leads_with_the_slowest_ranks_verdict_and_draws_every_event(golden):
    result = json.loads(report(golden, "--json").stdout)
    assert (result["run"], result["ranks"], result["bottleneck"]) == ("golden", [0, 1], "storage")

    page = in_browser(golden / "report.html")
    sections = [attributes["id"] for name, attributes in page.elements if name == "section"]
    assert sections == ["verdict", "throughput", "waiting", "timeline", "objects", "counts", "ranks"]
    assert re.search(r"Waiting on storage 6\d% of the time", page.text) and "On rank 1" in page.text
    assert "tokens a second" not in page.text
    bars = {kind: page.count("rect", kind) for kind in ("stream", "recovered", "cache", "lease", "tree")}
    assert bars == {"stream": 2, "recovered": 2, "cache": 1, "lease": 1, "tree": 1}
    assert [page.count("path", f"mark {kind}") for kind in ("retry", "reconnect", "refresh")] == [2, 1, 2]
    assert not any({"src", "href"} & attributes.keys() for _, attributes in page.elements)


def test_a_key_that_looks_like_html_or_an_escape_stays_text(tmp_path):
    job("stream(sys.argv[1], 1)", HOSTILE, env={"SHARDSCOPE_RECORD": tmp_path, "SHARDSCOPE_RUN": HOSTILE})
    job("stream()", env={"SHARDSCOPE_RECORD": tmp_path})
    assert "\\x1b[2J" in report(tmp_path, "-o", tmp_path / "other.html").stdout
    assert report(tmp_path, "--run", HOSTILE).returncode == 0
    page = in_browser(tmp_path / "report.html")
    assert not {"img", "script"} & {name for name, _ in page.elements}
    assert HOSTILE.replace("\x1b", "\\x1b") in page.text.splitlines()


def test_the_trace_has_every_span_and_none_overlap_on_a_track(golden, tmp_path):
    report(golden, "--trace", tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    slices = [event for event in events if event["ph"] == "X"]
    assert len(slices) == sum(len(path.read_text().splitlines()) for path in golden.glob("*/*.jsonl"))
    free_at = {}
    for event in sorted(slices, key=lambda event: event["ts"]):
        assert event["ts"] >= free_at.get(event["tid"], 0)
        free_at[event["tid"]] = event["ts"] + event["dur"]
    assert "rank 1 main" in {event["args"]["name"] for event in events if event["ph"] == "M"}


def test_a_job_that_did_nothing_still_has_a_page(tmp_path):
    job("shardscope.observe(record=sys.argv[1])", tmp_path)
    assert "No verdict" in report(tmp_path).stdout
    assert "None was read" in (tmp_path / "report.html").read_text()


def test_one_damaged_rank_is_told_and_the_rest_are_shown(golden):
    (golden / "rank-0/totals.json").write_text("{")
    result = json.loads(report(golden, "--json").stdout)
    assert result["ranks"] == [1] and "rank-0" in result["remarks"][0]
    assert report(golden / "rank-0").returncode == 6


def test_a_missing_record_an_unknown_run_and_a_newer_version_each_say_what_to_do(golden, tmp_path):
    missing, unknown = report(tmp_path / "nothing"), report(golden, "--run", "other")
    assert missing.returncode == 3 and "observe(record=DIR)" in missing.stderr
    assert unknown.returncode == 3 and "It has: golden" in unknown.stderr
    totals = golden / "rank-0/totals.json"
    totals.write_text(json.dumps(json.loads(totals.read_text()) | {"version": 99}))
    newer = report(golden)
    assert newer.returncode == 2 and "version 99" in newer.stderr and "Upgrade" in newer.stderr


def test_two_launches_under_one_name_are_two_runs(tmp_path):
    for ranks in ((0, 1), (1, 0)):
        for rank in ranks:
            job("stream()", env={"SHARDSCOPE_RECORD": tmp_path, "SHARDSCOPE_RUN": "same", "RANK": rank})
    for arguments, other in (([], "same~1"), (["--run", "same~1"], "same")):
        result = json.loads(report(tmp_path, "--json", "--trace", tmp_path / "trace", *arguments).stdout)
        assert result["ranks"] == [0, 1] and result["remarks"][0].endswith(f"--run: {other}.")
        assert (
            sum(each["ph"] == "X" for each in json.loads((tmp_path / "trace").read_text())["traceEvents"])
            == 2
        )


def test_stages_and_packing_are_shown_for_all_ranks_and_a_stages_name_stays_text(tmp_path):
    code = """
        for name, seconds, taken, given in ((sys.argv[1], 1, 1000, 250), ("tokenize", 6, 250, 250)):
            events.add(catalogue.PIPELINE_SECONDS, seconds, dataset="web", name=name)
            events.add(catalogue.PIPELINE_ITEMS, taken, dataset="web", name=name, direction="in")
            events.add(catalogue.PIPELINE_ITEMS, given, dataset="web", name=name, direction="out")
        events.add(catalogue.SAMPLES_FILTERED, 750, dataset="web")
        events.add(catalogue.PACKED_TOKENS, 98_000, dataset="web", kind="real")
        events.add(catalogue.PACKED_TOKENS, 2_000, dataset="web", kind="padding")
        events.add(catalogue.TRAINER_STEP, 10, dataset="web")
        events.Span(catalogue.WORKER_RESTART, dataset="web", reason="signal").end()
        """
    for rank in (0, 1):
        job(code, HOSTILE, env={"SHARDSCOPE_RECORD": tmp_path, "SHARDSCOPE_RUN": "lm", "RANK": rank})
    assert report(tmp_path).returncode == 0
    page = Page((tmp_path / "report.html").read_text())
    text = "|".join(filter(None, map(str.strip, page.text.splitlines())))
    shown = HOSTILE.replace("\x1b", "\\x1b")
    assert f"tokenize|web|12.0 s|500|500|100.0%|{shown}|web|2.0 s|2,000|500|25.0%" in text
    assert "19,600|tokens a second|2.0%|padding" in text
    assert "Samples filtered|1,500|Worker restarts|signal: 2" in text
    assert page.count("path", "mark restart") == 2
    assert not {"img", "script"} & {name for name, _ in page.elements}
