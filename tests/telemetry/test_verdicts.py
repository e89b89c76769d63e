"""What is said of jobs that are simulated here, with their clock: hours and weeks of them."""

import re

import pytest

from shardscope import TransformError
from shardscope.storage.failures import DeniedError
from shardscope_telemetry import catalogue
from shardscope_telemetry.explain.facts import Facts
from shardscope_telemetry.explain.verdict import judge
from shardscope_telemetry.findings import Ending, Finding, Findings, ending_of
from shardscope_telemetry.ledger import Ledger
from shardscope_telemetry.loaders import LoaderSettings
from shardscope_telemetry.present import Past

HOUR, WEEK = 3600, 7 * 24 * 3600
AUGMENT = {"cause": "slow_stage", "activity": "transform", "name": "augment"}
OUTAGE = {"cause": "outage", "activity": "retry"}
STARTUP = {"cause": "startup", "activity": "startup"}
LATENCY = {"cause": "bandwidth", "activity": "first_byte", "source": "train"}


class Job:
    """It starts at midnight on 1 January 1970."""

    def __init__(self, **setup):
        self.now, self.ledger, self.past = 0.0, Ledger(), Past(0.0)
        self.findings = []  # as the marks of its past have them
        self.setup = LoaderSettings(
            **{"workers": 2, "budget_bytes": 224 << 20, "range_bytes": 8 << 20} | setup
        )

    def run(self, seconds, share=0.001, part=AUGMENT, step=1):
        """Long stretches pass in long ticks, but for their last two minutes."""
        end = self.now + seconds
        while (left := end - self.now) > 0:
            tick = max((left - 120) / 8, min(left, 2))
            self.add(catalogue.TRAINER_STEP, tick * (1 - share))
            self.add(catalogue.BATCHES, tick / step)
            self.add(catalogue.WORK_SECONDS, tick * (self.setup.workers if share > 0.02 else 1), **part)
            for metric in (catalogue.TRAINER_WAIT, catalogue.TRAINER_LOST, catalogue.LOST_PARTS):
                self.add(metric, tick * share, **part)
            self.now += tick
            self.past.add(self.now, self.ledger.copy(), None, self.findings)
        return self

    def add(self, metric, value, **labels):
        self.ledger.add_summary(metric, value, 0, {"dataset": "train", **labels})
        return self

    def verdict(self, is_running=True, findings=()):
        present = self.past.present(self.now, self.ledger, None, findings)
        facts = Facts(findings, {"train": self.setup}, time=self.now, present=present, is_running=is_running)
        return judge(self.ledger, facts)


@pytest.mark.parametrize("age", [540, 5 * HOUR, 3 * WEEK])
@pytest.mark.parametrize("lasted", [20, 600, 12 * HOUR])
def test_a_job_that_has_turned_slow_is_told_so_and_since_when(age, lasted):
    found = Job().run(age).run(lasted, 0.5).verdict()
    (spell,) = found.spells
    assert (found.cause, found.workers_needed, spell.until) == ("slow_stage", 4, None)
    assert spell.since == pytest.approx(age, abs=2)
    assert found.verdict.startswith("Waiting on augment")
    assert "It began at" in found.verdict or lasted > age


def test_a_loss_that_has_grown_is_dated_from_its_growth():
    found = Job().run(WEEK, 0.1).run(HOUR, 0.6).verdict()
    assert re.match(
        r"Waiting on augment 60% of the last minute. It began at .* \(60.0 min ago", found.verdict
    )
    assert found.leading == found.recent != found.whole


@pytest.mark.parametrize("age", [100, WEEK])
def test_an_outage_is_said_to_be_over_and_then_leaves_the_verdict(age):
    job = Job().run(age).run(90, 1, OUTAGE)
    assert job.verdict().verdict.startswith("Waiting on a storage outage 100%")
    just_after = job.run(20).verdict()
    assert "That is over: it cost 90.0 s" in just_after.verdict and not just_after.advice
    later = job.run(180).verdict()
    assert (later.cause, later.advice) == ("none", ())
    spell = next(each for each in later.spells if each.cause == "outage")
    assert (spell.since, spell.until) == pytest.approx((age, age + 90), abs=2)


def test_once_a_loss_is_over_the_verdict_turns_to_the_steps():
    found = Job().run(20).run(30, 1, OUTAGE).run(20).verdict(findings=lines_seen("step_line", 40))
    assert re.search("That is over.*The steps' time went to a.py:0", found.verdict)


def test_a_loop_that_loses_more_than_the_loader_leads_the_verdict():
    found = Job().run(100, 0.1).run(30, 0.1, step=3).verdict(findings=lines_seen("step_line", 40))
    assert re.match("Steps have slowed.*a.py:0.*Waiting on augment 10%", found.verdict)
    assert found.advice[0].startswith("the loop's own time") and "workers would" in found.advice[1]


@pytest.mark.parametrize("share", [0.05, 0.5])
def test_a_small_loss_is_told_beside_the_lines_that_take_the_rest_of_the_time(share):
    found = Job().run(100, share).verdict(findings=lines_seen("step_line", 40))
    assert ("The steps' time went to a.py:0" in found.verdict) == (share < 0.1)


def test_cheaper_code_is_advised_where_it_fills_the_cores_and_their_number_is_told():
    found = Job().run(100, 0.75).add(catalogue.CORES, 2).add(catalogue.WORKER_CPU, 200).verdict()
    (cheaper,) = found.advice
    assert cheaper.startswith("a cheaper augment") and "8 cores for this rank, with 8 workers" in str(found)


@pytest.mark.parametrize("queued", [0, 60])
def test_more_workers_are_not_advised_where_they_already_queue_for_a_core(queued):
    job = Job().run(100, 0.5).add(catalogue.CORES, 2).add(catalogue.WORKER_CPU, 100)
    assert ("workers would" in str(job.add(catalogue.WORKER_QUEUED, queued).verdict())) == (not queued)


@pytest.mark.parametrize("part", [AUGMENT, LATENCY, LATENCY | {"activity": "body"}, OUTAGE, STARTUP])
def test_advice_is_the_best_change_and_at_most_one_more_with_a_forecast(part):
    job = Job(passes=3, connections=2).run(100, 0.6, part)
    _, *more = (
        job.add(catalogue.STREAMS, 1000).add(catalogue.READ_BYTES, 1e5, source="store").verdict().advice
    )
    assert len(more) <= 1 and all("should leave" in each for each in more)


@pytest.mark.parametrize(("late", "is_named"), [(3, True), (50, False)])
def test_an_object_is_not_blamed_for_more_late_answers_than_it_has_reads(late, is_named):
    job = Job(object_bytes=4000).run(100, 0.5, {"cause": "slow_object", "activity": "first_byte"})
    for seconds in [2] * late + [0.02] * 200:
        job.ledger.add(catalogue.FIRST_BYTE, seconds, {"dataset": "train"})
    job.add(catalogue.STREAMS, 250).add(catalogue.READ_BYTES, 1e6, source="store")
    said = str(
        job.verdict(findings=[Finding("slow_object", "", 15, job.now, url=f"s3://b/{at}") for at in range(3)])
    )
    assert ("s3://b/1" in said) == is_named != ("load balancer" in said)


def test_a_loss_that_has_just_stopped_is_not_said_to_go_on():
    job = Job().run(20).run(10, 1, OUTAGE)
    assert "The waiting is now 100%" in job.verdict().verdict
    said = job.run(4).verdict().verdict
    assert "let up in the last 4.0 s" in said and "waiting is now" not in said


def test_a_finished_job_is_judged_on_all_of_its_time():
    found = Job().run(100).run(90, 1, OUTAGE).run(300).verdict(is_running=False)
    assert found.cause == "outage" and "from 00:01:40 UTC until 00:03:10 UTC" in found.verdict


def test_a_loss_that_keeps_coming_back_is_not_over_in_between():
    job = Job(passes=40)
    for _ in range(40):
        job.run(20, 1, STARTUP).run(280)
    found = job.verdict()
    assert found.verdict.startswith("Waiting on worker start-up 7%")
    assert found.advice[0].startswith("persistent_workers=True")


@pytest.mark.parametrize(("share", "cause"), [(0.02, "none"), (0.035, "slow_stage")])
def test_a_steady_loss_gets_its_cause_and_advice_from_three_percent(share, cause):
    found = Job().run(HOUR, share).verdict()
    assert (found.cause, bool(found.advice)) == (cause, cause != "none")


def test_a_start_of_a_few_percent_is_no_steady_loss():
    assert Job().run(2, 1, STARTUP).run(40).verdict().cause == "none"


def test_the_verdict_is_the_largest_item_of_the_breakdown():
    job = Job().run(10, 0.8, LATENCY).run(10, 0.7, {"cause": "throttled", "activity": "throttled"})
    found = job.run(10, 0.9, {"cause": "cpu", "activity": "run_queue"}).verdict(is_running=False)
    assert found.cause == found.leading.cause == "cpu"
    assert found.whole.lost == pytest.approx(found.wait_seconds)


@pytest.mark.parametrize(("partitions", "needed"), [(None, 5), (8, 8), (12, 6), (4, None)])
def test_the_workers_needed_count_whole_partitions(partitions, needed):
    assert Job(partitions=partitions).run(100, 5 / 9).verdict().workers_needed == needed


def test_advice_says_what_waiting_it_should_leave():
    advice = Job().run(100, 0.75).verdict().advice
    assert re.fullmatch(r"8 workers would end the waiting; .*about 0% waiting\)", advice[0])
    assert re.fullmatch(r"a cheaper augment.*at half the cost \(should leave about 50% waiting\)", advice[1])


def test_a_write_is_not_advised_to_write():
    advised = [Job(writes=writes).run(100, 0.75).verdict().advice[1] for writes in (False, True)]
    assert ["dataset.write()" in each for each in advised] == [True, False]


@pytest.mark.parametrize(("connections", "advised"), [(0, []), (4, ["16"])])
def test_a_far_store_calls_for_connections_only_where_the_user_has_set_them(connections, advised):
    job = Job(connections=connections).run(100, 0.5, LATENCY)
    job.add(catalogue.STREAMS, 1000).add(catalogue.READ_BYTES, 1e5, source="store")
    advice = " ".join(job.verdict().advice)
    assert re.findall(r"connections=(\w+)", advice) == advised and "shardscope pack" in advice


def test_slow_transfers_on_many_connections_call_for_a_measurement_and_not_for_more():
    job = Job(budget_bytes=14 << 20, window_bytes=8 << 20).run(100, 0.5, LATENCY | {"activity": "body"})
    job.add(catalogue.STREAMS, 1000).add(catalogue.READ_BYTES, 1000 << 17, source="store")
    (reads,) = job.verdict().advice
    assert reads.startswith("shardscope doctor") and "ReadAhead" not in reads


@pytest.mark.parametrize("size", [1e8, 1e10])
def test_slow_transfers_of_one_huge_object_are_told_so(size):
    job = Job(object_bytes=size).run(100, 0.5, LATENCY | {"activity": "body"})
    job.add(catalogue.STREAMS, 100).add(catalogue.READ_BYTES, 1e8, source="store")
    assert ("one or two objects" in job.verdict().verdict) == (size > 1e9)


def test_a_loop_that_is_stuck_on_a_failing_request_is_told_the_failure():
    job = Job().run(100)
    stuck = Finding("stepping", "train", 20, job.now, line="a.py:5 in save, calling shardscope's push")
    failure = Finding("failure", "", 0, job.now - 1, detail="HTTP 507 XMinioStorageFull")
    assert "HTTP 507" in job.verdict(findings=[stuck, failure]).verdict
    assert "HTTP 507" not in str(job.verdict(findings=[stuck, failure._replace(time=job.now - 30)]))


@pytest.mark.parametrize("quickest", [0.02, 0.6])
def test_a_store_that_is_busy_is_told_from_one_that_is_far(quickest):
    job = Job(object_bytes=1e8, window_bytes=1 << 26).run(100, 0.5, LATENCY)
    for seconds in [quickest] * 5 + [0.9] * 95:
        job.ledger.add(catalogue.FIRST_BYTE, seconds, {"dataset": "train"})
    job.add(catalogue.ATTEMPTS, 100, operation="get").add(catalogue.STREAMS, 100)
    said = str(job.add(catalogue.READ_BYTES, 5e7, source="store").verdict())
    assert ("is busy" in said) == (quickest < 0.1) != ("same region" in said)
    assert "preshuffled=True" in said


def test_a_loop_that_takes_many_batches_at_once_is_told_how_many_to_make_ahead():
    job = Job(prefetch=2)
    for step in range(3200):
        job.ledger.add(catalogue.TRAINER_STEP, 0.8 if step % 32 == 0 else 1e-5, {"dataset": "train"})
    for metric in (catalogue.TRAINER_WAIT, catalogue.TRAINER_LOST, catalogue.LOST_PARTS):
        job.add(metric, 40, **AUGMENT)
    found = job.add(catalogue.BATCHES, 3200).add(catalogue.WORK_SECONDS, 90, **AUGMENT).verdict()
    assert found.advice == ("prefetch_factor=16, or one larger batch for each step",)


@pytest.mark.parametrize("is_first", [False, True])
def test_a_hang_in_a_workers_first_call_is_not_put_on_its_sample(is_first):
    job = Job().run(100, 0.5, {"cause": "hang", "activity": "transform"})
    stall = Finding("stall", "train", 50, job.now, 0, "s3://bucket/7.tar", "0042", "a.py:0 in f")
    said = str(job.verdict(findings=[stall, *lines_seen("first_call", 49 * is_first)]))
    assert ("0042" in said) != is_first == ("by fork" in said)


@pytest.mark.parametrize(("seconds", "is_named"), [(40, True), (2, False)])
def test_an_object_is_named_only_if_it_explains_the_time(seconds, is_named):
    job = Job().run(100, 0.5, {"cause": "slow_object", "activity": "body"})
    found = job.verdict(findings=[Finding("slow_object", "", seconds, job.now, url="s3://bucket/7.tar")])
    assert ("7.tar" in str(found)) == is_named


def test_a_timeout_of_the_loader_is_no_hang_unless_a_worker_was_stuck():
    job, brief = (
        Job().run(100, 0.3),
        Finding("slow_sample", "train", 0.3, 100, 1, "s3://bucket/7.tar", "0042"),
    )
    ending = Ending("failed", 100, "RuntimeError: DataLoader timed out after 2 seconds", "hang")
    found = judge(job.ledger, Facts([brief], {"train": job.setup}, ending))
    assert found.advice[0].startswith("a longer timeout=") and "0042" not in str(found)


def test_a_denial_after_many_batches_is_put_on_what_has_changed():
    ending = ending_of(DeniedError("Access to s3://bucket/7.tar was denied"), 100)
    found = judge(Job().run(100).ledger, Facts(ending=ending))
    assert found.cause == "credentials" and "100 batches before it was refused" in found.verdict


@pytest.mark.parametrize("passes", [1, 4])
def test_an_error_in_a_later_pass_is_not_put_on_its_sample_alone(passes):
    ending = ending_of(TransformError("Sample '7' of s3://bucket/7.tar failed in the stage 'crop'"), 100)
    job = Job(passes=passes).run(100)
    found = judge(job.ledger, Facts(setups={"train": job.setup}, ending=ending))
    assert ("pass 4 over the data" in found.verdict) == (passes > 1)


def test_a_stages_name_stays_text():
    assert "Waiting on a\\x1b[2J 50%" in Job().run(100, 0.5, AUGMENT | {"name": "a\x1b[2J"}).verdict().verdict


def lines_seen(kind, *seconds):
    return [Finding(kind, "train", each, 100, line=f"a.py:{at} in f") for at, each in enumerate(seconds)]


def test_a_lines_share_is_of_all_that_was_sampled_however_many_lines_there_are():
    kept = Findings()
    for each in lines_seen("hot_line", 300, *[1] * 700):
        kept.add(each)
    assert len(kept.all()) < 100 and len(kept.greatest()) < 10
    for findings in (kept.all(), kept.greatest()):
        assert "lines: a.py:0 in f (30%)." in Job().run(100, 0.5).verdict(findings=findings).verdict


def in_state(state, **setup):
    return Job(**setup).run(100, 0.5).add(catalogue.CODE_SECONDS, 100, state=state, **AUGMENT)


def test_workers_that_take_turns_at_a_lock_are_not_told_to_be_more():
    found = in_state("blocked", workers=4).verdict(findings=lines_seen("hot_line", 75, 25))
    assert "blocked, not running, for 100% of its time, at a.py:0" in found.verdict
    assert found.workers_needed is None and not re.search("workers would|cheaper", str(found))


def test_workers_that_are_blocked_side_by_side_may_be_more():
    advice = in_state("blocked", workers=4).verdict(findings=lines_seen("hot_line", 100)).advice
    assert re.match("8 workers would.*but not if workers take turns", advice[1])


def test_code_that_lacks_the_gil_is_not_told_to_be_cheaper():
    found = in_state("gil").verdict()
    assert "holds the GIL" in found.verdict and not re.search("workers would|cheaper", str(found))


@pytest.mark.parametrize("persistent", [False, True])
def test_a_cost_at_each_workers_start_calls_for_persistent_workers(persistent):
    findings = lines_seen("hot_line", 100) + lines_seen("first_call", 95)
    found = in_state("running", passes=4, persistent=persistent).verdict(findings=findings)
    assert "each worker's first call" in found.verdict
    assert found.advice[0].startswith("persistent_workers=True") != persistent


def test_a_short_job_that_turned_bad_says_since_when_and_forecasts_nothing_worse():
    found = Job().run(8).run(12, 0.8).verdict()
    assert re.search(r"48% of the time. It began at 00:00:08.*is now 80%", found.verdict)
    assert all(int(each) < 48 for each in re.findall(r"leave about (\d+)%", str(found)))
    assert "points off the present 80%" in found.advice[-1]


@pytest.mark.parametrize("reads_all", [False, True])
@pytest.mark.parametrize("given", [4e9, 2e10])
def test_columns_are_named_where_all_are_fetched_and_few_reach_the_trainer(reads_all, given):
    job = Job(reads_all_columns=reads_all).run(100, 0.5, LATENCY | {"activity": "body"})
    job.add(catalogue.READ_BYTES, 2e10, source="store").add(catalogue.BATCH_BYTES, given, kind="arrays")
    assert job.verdict().advice[0].startswith("columns=") == (reads_all and given < 1e10)


@pytest.mark.parametrize("passes", [1, 2])
def test_a_cache_is_advised_only_once_the_data_is_read_again(passes):
    assert ("cache_dir=" in str(Job(passes=passes).run(100, 0.5, LATENCY).verdict())) == (passes > 1)


@pytest.mark.parametrize(("passes", "cause"), [(1, "none"), (3, "slow_stage")])
def test_a_short_wait_for_the_only_first_batch_is_no_steady_loss(passes, cause):
    job = Job(passes=passes).run(1.5, 1).run(4)
    found = judge(job.run(4).ledger, Facts([Finding("first_batch", "train", 1.5, 2)], {"train": job.setup}))
    assert found.cause == cause and ("on its first batch" in found.verdict) == (passes == 1)


@pytest.mark.parametrize("failed", [0, 2])
def test_keys_that_are_refused_early_are_told_from_refreshes_that_fail(failed):
    job = Job().run(100, 0.5, {"cause": "credentials", "activity": "credentials"})
    job.add(catalogue.RETRIES, 12, reason="auth").add(
        catalogue.CREDENTIAL_REFRESHES, failed, outcome="rejected"
    )
    found = job.verdict()
    assert ("before any stated expiry" in found.verdict) == (not failed)
    assert ("failed refresh" in " ".join(found.advice)) == bool(failed)
