"""The page in Chromium, on the records of real jobs that went wrong. One browser serves all of it."""

import json
import os
import re
import shutil
import socket
from datetime import datetime

import pytest

from benchmarks.report import generate
from shardscope_telemetry.record import find_records, read_record
from tests.incidents.records import staged
from tests.report.reading import FLAWS, tone
from tests.support import REPOSITORY, run_python, wait_until
from tests.support.browser import NARROW, WIDE
from tests.support.cli import run_cli
from tests.telemetry.jobs import job

HOSTILE = (
    's3://bucket/</title></style><img src=x onerror="document.body.remove()"><script>1</script>\x1b[2J.tar'
)
HOST = socket.gethostname()


@pytest.fixture(scope="module")
def incidents(tmp_path_factory):
    return staged(tmp_path_factory)


@pytest.fixture(scope="module")
def endings(tmp_path_factory):
    folder = tmp_path_factory.mktemp("endings")
    path = os.pathsep.join(filter(None, [str(REPOSITORY), os.environ.get("PYTHONPATH")]))
    run_python(REPOSITORY / "tests/report/endings.py", folder, env={"PYTHONPATH": path}, timeout=200)
    return folder


@pytest.fixture
def look(tab, report):
    """Opens a record's page, holds it to its layout at both widths, and gives the command's JSON."""

    def open_page(folder, *arguments):
        result, page, _ = report(folder, *arguments)
        tab.open(page, NARROW)
        assert tab.value(FLAWS) == []
        tab.resize(WIDE)
        assert tab.value(FLAWS) == []
        assert tab.text("h1 span") == result["headline"]
        return result

    return open_page


def sections(tab):
    return tab.each("section", "e.id")


def moment_in(text):
    return datetime.fromisoformat(re.search(r"at (\S+ \S+) UTC", text)[1] + "Z").timestamp()


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("outage", "a storage outage"),
        ("throttled", "storage that throttles requests"),
        ("slow_object", "a few slow reads from storage"),
        ("hang", "a hang"),
        ("slow_stage", "a slow stage"),
    ],
)
def test_waiting_is_drawn_by_cause_and_each_cause_has_a_hatching_of_its_own(
    incidents, look, tab, name, cause
):
    result = look(incidents / name)
    assert (result["outcome"], tone(tab)) == ("finished", "warn") and result["verdict"] in tab.text(
        "#verdict"
    )
    legend = dict(tab.each("#timeline .legend span", "[e.innerText, e.firstChild.className]"))
    assert legend[cause] in tab.each(".waiting .fill", "e.className")
    hatchings = tab.each("#timeline .legend i", "getComputedStyle(e).backgroundImage")
    assert len(set(hatchings)) == len(hatchings)


def test_a_failed_job_opens_with_when_and_its_error_sample_and_shard(incidents, look, tab):
    result = look(incidents / "transform_raises")
    assert result["headline"].startswith("The job failed at") and tone(tab) == "bad"
    assert moment_in(result["headline"]) == int(result["ending"]["time"])
    error, line, sample, shard = tab.each("#verdict dd")
    assert "staging.py:" in line
    assert "ZeroDivisionError" in error and (sample, shard[-7:]) == ("00100", "012.tar")


@pytest.mark.parametrize(
    ("name", "outcome", "words"),
    [
        ("step_raises", "failed", "FloatingPointError: The loss is NaN."),
        ("refused", "failed", "holds no parquet shards"),
        ("killed", "killed", "SIGKILL"),
    ],
)
def test_a_job_that_died_of_something_else_says_so_and_is_not_told_how_to_go_faster(
    endings, look, tab, name, outcome, words
):
    result = look(endings / name)
    assert (result["outcome"], tone(tab)) == (outcome, "bad") and words in tab.text("#verdict dl")
    assert result["headline"].startswith(f"The job {outcome}".replace("killed", "was killed"))
    assert "not the bottleneck" not in tab.text("main")
    assert [line for line in result["advice"] if "dmesg" not in line] == []


def test_the_exit_status_decides_and_an_error_that_was_caught_is_a_warning(endings, look, tab):
    assert look(endings / "exits")["headline"].endswith("with exit status 3.") and tone(tab) == "bad"
    assert tab.value("document.title").startswith("✕ Failed")
    assert look(endings / "caught")["outcome"] == "finished" and tone(tab) == "warn"
    assert re.match(r"An error ended one pass at .*Sample '00042'.*KeyError", tab.text("#verdict .warning"))
    assert tab.text("#events strong") == "Epoch failed"


def test_the_rank_that_exited_is_named_and_not_those_that_the_launcher_then_stopped(look, tab, tmp_path):
    code = """
        shardscope.observe(record=sys.argv[1], run="job")
        sys.exit("the loss is NaN") if os.environ["RANK"] == "2" else os.kill(os.getpid(), signal.SIGTERM)
        """
    for rank in (2, 0, 1, 3):
        job(code, tmp_path, env={"RANK": rank, "WORLD_SIZE": 4}, check=False)
    assert look(tmp_path)["outcome"] == "failed"
    assert tab.each("#verdict dd")[:2] == [f"2 on {HOST}", "SystemExit: the loss is NaN"]


def test_a_crash_in_a_worker_of_torchs_own_loader_has_its_error_line_sample_and_shard(endings, look, tab):
    look(endings / "torch_crashes")
    error, line, *where = tab.each("#verdict dd")
    assert error.startswith("TransformError: Sample '00042'") and "KeyError: 'label'" in error
    assert re.search(r"endings.py:\d+ in crash$", line) and where == ["00042", "s3://bucket/train/005.tar"]
    assert "Traceback" not in tab.text("main") and "\\n" not in tab.text("main")


def test_a_refresh_that_failed_for_a_while_tells_how_near_expiry_came(endings, look, tab):
    look(endings / "keys_nearly_expire")
    (record,) = map(read_record, find_records(endings / "keys_nearly_expire"))
    refreshes = [each for each in record.spans() if "seconds_left" in each.attributes]
    failed = [each for each in refreshes if each.error][-1]
    mended = next(each for each in refreshes if each.start >= failed.end)
    left = failed.end + failed.attributes["seconds_left"] - mended.end
    assert f"the keys came within {left:.1f} s of expiry" in tab.text("#verdict .warning")


def test_the_object_that_the_headline_blames_is_the_first_slow_one_and_leads_to_its_event(
    incidents, look, tab
):
    look(incidents / "slow_object")
    first = dict(tab.each("#objects tbody tr:first-child td", "[e.dataset.name, e.innerText]"))
    assert first["Object"] in tab.text("#verdict") and "timeout" in first["Cause"]
    tab.tap("#objects a")
    wait_until(lambda: first["Object"] in tab.text(":target"))
    assert tab.text(":target [data-name=Worker]") == first["Worker"]


def test_a_hang_that_outlasts_its_report_has_its_true_length(incidents, look, tab):
    result = look(incidents / "hang")
    (overdue,) = [each for each in result["troubles"] if each["kind"] == "stall"]
    causes = result["cost"]["causes"]
    lost = causes["hang"] + causes.get("slow_sample", 0)
    assert overdue["end"] - overdue["start"] == pytest.approx(lost, rel=0.15)
    assert "sample 00100 at" in tab.text("#events") and "hold_the_gil" in tab.text("#events")


def test_each_epoch_has_its_counts_and_every_bad_sample_is_listed(endings, look, tab):
    result = look(endings / "sifted")
    rows = tab.each("#samples tbody tr", "[...e.cells].map(cell => cell.innerText)")
    assert [[name, *counts] for name, _, *counts in rows[:2]] == [
        [f"Epoch {number} train", "60", "96", "24", "12", "0", "0"] for number in range(2)
    ]
    assert (rows[2][0], rows[2][2]) == ("Epoch 2 train, left early", "5")
    assert "skipped as bad" in tab.text("#verdict .warning") and tone(tab) == "warn"
    tab.tap("#samples summary")
    wait_until(lambda: tab.each("#more-bad-samples", "e.open") == [True])
    named = sorted(re.findall(r"Sample '(\d+)' of s3://bucket/train/", tab.text("#samples")))
    assert named == [f"{number:05}" for number in range(0, 96, 8)] and len(result["bad_samples"]) == 12


@pytest.mark.parametrize("name", ["hang", "slow_object", "throttled"])
def test_the_verdict_the_tile_and_the_bar_agree(incidents, look, tab, name):
    cost = look(incidents / name)["cost"]
    _, (cause, share), *_ = [each.rsplit(" ", 1) for each in tab.each("#verdict .legend span")]
    assert f" {share} of" in tab.text(".lead"), cause
    assert f"{cost['lost_seconds'] / cost['seconds']:.0%} of {cost['seconds']:.1f} s" in tab.text("#cost")
    assert all(tab.each("#timeline [role=img]", "e.querySelectorAll('.fill').length"))
    assert not re.search(r"\bURL\b", tab.text("#verdict"))


def test_a_killed_worker_is_an_event_though_the_job_went_on(incidents, look, tab):
    assert look(incidents / "worker_died")["outcome"] == "finished" and tone(tab) == "warn"
    rows = tab.each(
        "#events tbody tr", "[...e.cells].slice(1, 4).map(cell => cell.innerText.split('\\n')[0])"
    )
    assert [(rank, worker) for what, rank, worker in rows if what.startswith("Worker died: SIGKILL")] == [
        ("0", "1")
    ]


@pytest.mark.parametrize(
    ("name", "shard", "words"),
    [
        ("deleted", "011", "Failed: NotFoundError"),
        ("hangs", "005", "Unfinished"),
        ("first_hangs", "000", "Unfinished"),
    ],
)
def test_a_failed_or_unfinished_object_comes_first(endings, look, tab, name, shard, words):
    result, url = look(endings / name), f"s3://bucket/train/{shard}.tar"
    assert [each["url"] for each in result["broken_objects"]] == [url] and url in tab.text("#verdict")
    assert sections(tab)[:2] == ["verdict", "broken"] and tab.text("#broken td").startswith(f"{url}\n{words}")
    assert "more reads at once" not in tab.text("main")


def test_expired_keys_are_told_as_the_store_saw_them_and_no_shard_is_blamed(endings, look, tab):
    result = look(endings / "keys_expire")
    stopped, resumed = json.loads((endings / "keys_expire/gap.json").read_text())
    (lapse,) = [each for each in result["troubles"] if each["kind"] == "expired"]
    # Reads stop a little before the expiry, and on a busy machine are slow to start again.
    assert stopped < lapse["start"] < stopped + 1.5 and resumed - 1.5 < lapse["end"] < resumed
    told = tab.text("#verdict .warning")
    assert moment_in(told) == int(lapse["start"])
    assert told.endswith(f"reads stopped for {lapse['end'] - lapse['start']:.1f} s.")
    spans = read_record(*find_records(endings / "keys_expire")).spans()
    waiting = max(
        (each for each in spans if "url" in each.attributes), key=lambda each: each.end - each.start
    )
    assert f"{waiting.end - waiting.start:.1f} s" not in tab.each("#objects [data-name='Longest read']")
    assert "waited for keys" in tab.text("#objects")


def test_the_rank_behind_the_lost_time_is_named_and_missed_if_its_record_is_gone(
    incidents, look, tab, tmp_path
):
    assert look(incidents / "slow_rank")["cost"]["rank"] == 2
    assert f"Rank 2\non {HOST}" in tab.text("#verdict .tiles") and "4 ranks" in tab.text("header")

    for path in find_records(incidents / "slow_rank"):
        if read_record(path).rank != 2:
            shutil.copytree(path.parent, tmp_path / path.parent.name)
    result = look(tmp_path)
    assert (result["missing_ranks"], result["job_waiting_share"], tone(tab)) == ([2], None, "warn")
    assert "3 of 4 ranks" in tab.text("header") and "rank 2 has no readable record" in tab.text("#verdict")
    assert "not the bottleneck" not in tab.text("main")
    assert "3 of 4 ranks: rank 2" in run_cli("report", tmp_path).stdout


def test_ranks_that_wait_at_different_times_each_have_their_own_chart(incidents, look, tab):
    look(incidents / "ranks_in_turn")
    titles = re.findall(r"Rank (\d), waiting ([\d.]+)%", tab.text(".waiting p"))
    assert [rank for rank, _ in titles] == list("0123")
    for rank, percent in titles:
        timed = json.loads((incidents / f"ranks_in_turn/verdict-{rank}.json").read_text())
        assert float(percent) == pytest.approx(100 * sum(timed["waits"]) / timed["seconds"], abs=5)
    assert len(set(tab.each(".waiting .plot", "e.querySelector('i').style.clipPath"))) == 4


def height_at(polygon, place):
    corners = [(float(x), 100 - float(y)) for x, y in re.findall(r"([\d.]+)(?:%|px) ([\d.]+)%", polygon)]
    return next(height for x, height in reversed(corners) if x <= place)


def test_an_early_outage_outlives_its_spans_and_leads_to_the_timeline_by_key_and_touch(look, tab, tmp_path):
    code = """
        for _ in range(3):
            where = dict(dataset="train", url="s3://bucket/early.tar", reason="unreachable", cause="No route")
            events.Span(catalogue.RETRY, **where).end()
        for _ in trainer.timed_pass(range(9), "train", 0):
            time.sleep(0.3)
            for number in range(1000):
                stream(f"s3://bucket/{number}", retries=number % 10 == 0)
        """
    job(code, env={"SHARDSCOPE_RECORD": tmp_path, "SHARDSCOPE_RECORD_MAX_MB": 0.2})
    assert not any(b"early" in path.read_bytes() for path in tmp_path.glob("*/*.jsonl"))
    look(tmp_path)
    _, cause, *where = tab.each("#event-1 td")
    assert re.fullmatch(r"Retry: unreachable, 3 times in \d+ ms\nNo route", cause)
    assert where == ["0", "main", "s3://bucket/early.tar"]

    shown = (
        "[...document.querySelectorAll('.over a')].filter(e => e.checkVisibility({visibilityProperty: true}))"
    )
    while tab.value("document.activeElement.id") != "mark-1":
        tab.press("Tab")
        assert tab.value("document.activeElement.tagName") == "A"
    tab.press("Enter")
    wait_until(lambda: tab.each(":target", "e.id") == ["event-1"])
    tab.press("Tab")
    tab.press("Enter")
    wait_until(lambda: tab.value(f"{shown}.map(e => e.id)") == ["at-1"])

    tab.resize(NARROW)
    assert min(tab.each("#timeline .lane a, #events a", "Math.min(e.offsetWidth, e.offsetHeight)")) >= 24
    tab.tap("#link-2")
    wait_until(lambda: tab.value(f"{shown}.map(e => e.id)") == ["at-2"])
    tab.tap("#at-2 span")
    wait_until(lambda: tab.each(":target", "e.id") == ["event-2"])


@pytest.mark.parametrize(
    ("name", "verdict", "shown"),
    [
        ("idle", "No verdict: no batch", ["verdict"]),
        ("brief", "No verdict: only", ["verdict", "totals"]),
        ("watched", "Data is not the bottleneck", ["verdict", "timeline", "totals"]),
    ],
)
def test_there_is_no_empty_section_and_no_verdict_on_too_little(endings, look, tab, name, verdict, shown):
    result = look(endings / name)
    assert result["verdict"].startswith(verdict) and result["cause"] == "none" and sections(tab) == shown
    assert tone(tab) == ("plain" if verdict.startswith("No") else "good")


def test_a_week_of_many_ranks_has_its_cost_its_early_outage_and_its_stages(look, tab, tmp_path):
    result = look(generate(tmp_path, 20, span_bytes=1e4))
    lost = 0.12 * (7 * 86400 - 1500) + 1500 + 20
    assert result["cost"]["money"] == pytest.approx(lost * 20 / 3600 * 2.5, rel=0.01)
    hours, money = result["cost"]["gpu_hours"], result["cost"]["money"]
    assert tab.each("#verdict .tiles b") == ["20.5 h", "Rank 17", f"{hours:.2f}", f"{money:,.0f}"]
    assert [title[:7] for title in tab.each(".waiting p")[:2]] == ["Mean of", "Rank 17"]
    outlines = tab.each(".waiting .plot", "e.querySelector('i').style.clipPath")
    assert [height_at(each, 50) for each in outlines[1:]] == [12, 0, 0, 0]
    assert all(height_at(each, 100 * 3.2 / 168) > 30 for each in outlines)  # the outage, 3.2 hours in
    assert re.search(r"unreachable, 1,500 times in 25.0 min\n.*\n\t0-19\t", tab.text("#events"))
    assert tab.each("#stages td:first-child")[0] == "tokenize web" and "75.0%" in tab.text("#stages")
    figures = dict(tab.each("#totals .tiles div", "[e.lastChild.innerText, e.firstChild.innerText]"))
    assert (figures["padding"], figures["filtered out"]) == ("0.4%", "25%")
    assert int(figures["tokens a second"].replace(",", "")) == pytest.approx(20 * 4 * 4080, rel=0.01)


def test_a_record_of_the_release_has_a_page_that_claims_no_more_than_it_knows(look, tab):
    look(REPOSITORY / "tests/golden/run-record-v1")
    assert tab.text("h1 span").startswith("The job ended") and "Not known" in tab.text("#verdict dl")
    assert tab.each("#timeline .legend span") == [
        "something that is not timed"
    ] and "Retry: reset" in tab.text("#events")


def test_users_text_stays_text(look, tab, tmp_path):
    code = """
        stream(sys.argv[1], 1)
        events.add(catalogue.PIPELINE_SECONDS, 1, dataset=sys.argv[1], name=sys.argv[1])
        raise ValueError(sys.argv[1])
        """
    job(code, HOSTILE, env={"SHARDSCOPE_RECORD": tmp_path, "SHARDSCOPE_RUN": HOSTILE}, check=False)
    look(tmp_path)
    shown = HOSTILE.replace("\x1b", "\\x1b")
    assert all(shown in tab.text(part) for part in ("header", "#verdict", "#events", "#stages", "#objects"))
    assert not tab.each("img, script")
    printed = run_cli("report", tmp_path).stdout
    assert shown in printed and "\x1b" not in printed


@pytest.mark.parametrize("crashes", ["rank", "child"])
def test_a_native_crash_has_its_signal_and_line_unless_it_was_a_childs(look, tmp_path, crashes):
    code = """
        import mmap, resource, tempfile
        def touch():
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            (file := tempfile.TemporaryFile()).truncate(10_000)
            mapped = mmap.mmap(file.fileno(), 0)
            file.truncate(0)
            return mapped[9_000]
        shardscope.observe(record=sys.argv[1])
        if sys.argv[2] == "rank" or not os.fork():
            touch()
        os.wait()
        """
    job(code, tmp_path, crashes, check=False)
    ending = look(tmp_path)["ending"]
    assert (ending["outcome"], ending["signal"]) == {"rank": ("killed", "SIGBUS"), "child": ("finished", "")}[
        crashes
    ]
    assert ending["line"].endswith(" in touch") == (crashes == "rank")
