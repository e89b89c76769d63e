"""A job is held against its own past, its workers against each other, and a rank against the other ranks."""

import pytest

from shardscope_telemetry import catalogue
from shardscope_telemetry.explain.facts import Facts
from shardscope_telemetry.explain.verdict import judge
from shardscope_telemetry.findings import COLLECTIVE, Finding
from shardscope_telemetry.scrape import Status, status_in
from shardscope_telemetry.steps import JobLoss, Steps, Straggler, job_loss
from shardscope_telemetry.totals import member_of, with_traits
from shardscope_telemetry.wire import quick_json
from tests.telemetry.test_verdicts import AUGMENT, HOUR, LATENCY, STARTUP, WEEK, Job, lines_seen


def requests(job, count, latency):
    job.add(catalogue.ATTEMPTS, count, operation="get")
    return job.add(catalogue.REQUEST_SECONDS, count * latency, phase="first_byte")


@pytest.mark.parametrize("age", [100, WEEK])
def test_what_has_changed_with_the_waiting_is_told_with_what_it_was(age):
    job = requests(Job(), 1000, 0.02).add(catalogue.CACHE_LOOKUPS, 900, outcome="hit").run(age)
    job.run(10, 0.6, LATENCY)
    found = (
        requests(job, 50, 0.4)
        .add(catalogue.CACHE_LOOKUPS, 50, outcome="miss")
        .run(10, 0.6, LATENCY)
        .verdict()
    )
    assert (
        "What has changed: 400 ms to the first byte (was 20 ms), 0% cache hits (was 100%)." in found.verdict
    )


def test_a_store_that_was_always_far_has_not_changed():
    job = requests(Job(), 1000, 0.4).run(HOUR).run(10, 0.6, LATENCY)
    found = requests(job, 50, 0.45).run(10, 0.6, LATENCY).verdict()
    assert "450 ms to the first byte" in str(found) and "changed" not in str(found)


def test_the_hottest_lines_of_a_job_that_turned_slow_are_those_since():
    job, (old,) = Job(), lines_seen("hot_line", 5000)
    job.findings = [old]
    job.run(HOUR).run(4, 0.6)
    job.findings = [
        old._replace(value=5001, time=job.now),
        old._replace(value=30, time=job.now, line="b.py:7 in g"),
    ]
    assert "The hottest lines: b.py:7 in g (97%)." in job.run(16, 0.6).verdict(findings=job.findings).verdict


@pytest.mark.parametrize("age", [20, WEEK])
def test_steps_that_have_slowed_are_told_though_nothing_waits(age):
    found = Job().run(age).run(30, step=2.5).verdict()
    assert found.cause == "none" and "Steps have slowed from 999 ms to 2," in found.verdict


def test_quick_validation_does_not_make_training_seem_to_have_slowed():
    job = (
        Job()
        .run(100)
        .add(catalogue.BATCHES, 1000, dataset="val")
        .add(catalogue.TRAINER_STEP, 10, dataset="val")
    )
    assert "slowed" not in str(job.run(30).verdict())


def test_the_workers_of_two_loaders_are_not_held_against_each_other():
    loads = [("train", 90), ("val", 5)]
    busy = [Finding("busy", name, each, 100, worker) for name, each in loads for worker in range(2)]
    assert Job().run(100, 0.5).verdict(findings=busy).workers_needed == 4


def test_steps_after_a_pass_without_work_have_not_slowed():
    job = Job().run(100)
    for _ in range(1000):
        job.ledger.add(catalogue.TRAINER_STEP, 1e-6, {"dataset": "train"})
    assert "slowed" not in str(job.add(catalogue.BATCHES, 1000).run(100).verdict())


def test_one_long_step_is_no_slowdown():
    assert "slowed" not in str(Job().run(HOUR).run(2, step=20).run(30).verdict())


@pytest.mark.parametrize(
    ("loads", "is_named"), [((90, 20, 21, 19), True), ((90,), True), ((90, 70, 80, 60), False)]
)
def test_a_worker_that_sets_the_pace_is_named_and_no_more_are_advised(loads, is_named):
    busy = [Finding("busy", "train", each, 100, worker) for worker, each in enumerate(loads)]
    found = Job(workers=4).run(100, 0.5).verdict(findings=busy)
    assert ("the pace is that of worker 0" in found.verdict) == is_named
    assert ("workers would" in str(found)) != is_named


def verdicts_of(jobs, findings):
    members = {}
    for rank, job in enumerate(jobs):
        lost = job.ledger.total(catalogue.TRAINER_WAIT)
        member = member_of(f"node{rank}", job.ledger, [Steps(100, 0.001, 1, [(0, lost, "bandwidth")])])
        members[rank] = with_traits(member, job.ledger, findings[rank])
    return [
        judge(job.ledger, Facts(findings[rank], job=job_loss(members), rank=rank, world_size=len(jobs)))
        for rank, job in enumerate(jobs)
    ]


def test_every_rank_is_told_how_the_slowest_differs():
    jobs = [requests(Job(), 100, 0.01).run(100), requests(Job(), 100, 0.3).run(100, 0.5, LATENCY)]
    for found in (verdicts := verdicts_of([*jobs, jobs[0]], [()] * 3)):
        assert "Rank 1 differs from the rest: 300 ms to the first byte (others: 10 ms)." in found.verdict
    assert verdicts[1].advice[0].startswith("finding what differs on this rank")


@pytest.mark.parametrize(
    ("waits", "named"), [((60, 2, 58), ["other_rank", "trainer", "other_rank"]), ((60, 25, 58), ["none"] * 3)]
)
def test_a_rank_that_the_others_await_in_collectives_is_named_with_its_line(waits, named):
    findings = [
        [
            Finding("step_line", "train", each, 100, line="a.py:9 in main", detail=COLLECTIVE),
            Finding("step_line", "train", 100 - each, 100, line="a.py:5 in log"),
        ]
        for each in waits
    ]
    found = verdicts_of([Job().run(100)] * 3, findings)
    assert [each.cause for each in found] == named
    assert all(("Collectives take" in each.verdict) == (each.cause == "none") for each in found)
    assert all(
        ("rank 1 on node1" in e.verdict and "a.py:5 in log (98%)" in e.verdict) == (e.cause != "none")
        for e in found
    )


def test_one_rank_is_not_singled_out_where_several_wait_alike():
    jobs = [Job().run(100), Job().run(100, 0.45, LATENCY), Job().run(100, 0.5, LATENCY)]
    assert "as 2 ranks wait on storage, most of all rank 2" in verdicts_of(jobs, [()] * 3)[0].verdict


def test_a_status_without_the_token_names_no_sample_folder_or_line():
    job = JobLoss(10, {}, [], 2, None, Straggler(1, "node1", 0.5, "/private/a.py:3 in f"))
    findings = [
        Finding(kind, "train", 0, 0, detail="s3://private/a") for kind in ("bad_sample", "circumstance")
    ]
    status = Status(0, [], findings, job)
    assert status_in(quick_json.line(status.document())) == status
    assert b"private" not in quick_json.line(status.without_names().document())


def test_ranks_that_each_read_everything_are_not_told_to_store_what_their_filter_keeps():
    job = Job(ranks=1).run(100, 0.5, {"cause": "filter", "activity": "body", "name": "is_mine"})
    found = judge(job.ledger, Facts(setups={"train": job.setup}, world_size=3))
    assert "3 ranks but divides the dataset by 1" in found.verdict and "write" not in str(found)


def test_a_cache_that_nothing_goes_through_is_named():
    found = Job(cached=True, passes=5).run(100, 0.5, LATENCY).verdict()
    assert "Nothing goes through the cache" in found.verdict and "ETag" in found.advice[0]


def test_a_slow_first_batch_is_put_down_to_its_shuffle_window():
    job = Job(window_bytes=800_000_000).run(30, 1, LATENCY, step=30).run(60)
    found = job.verdict(False, [Finding("first_batch", "train", 30, 30)])
    assert "shuffle window of up to 800 MB" in found.verdict and "shuffle_bytes" in found.advice[0]


def test_short_passes_are_put_down_to_the_setting_that_ends_them_and_not_to_the_store():
    job = requests(Job(passes=9, pass_ended_by="batches_per_epoch=10"), 100, 0.3).run(100, 0.5, LATENCY)
    (change,) = job.verdict(findings=[Finding("first_batch", "train", 45, 100)]).advice
    assert change.startswith("another setting than batches_per_epoch=10")


def test_the_worker_that_happens_to_wait_for_a_busy_store_is_not_blamed():
    busy = [Finding("busy", "train", each, 100, worker) for worker, each in enumerate((90, 20))]
    assert "uneven" not in str(Job().run(100, 0.5, LATENCY).verdict(findings=busy))


def test_a_slow_first_batch_is_no_reason_for_more_workers():
    job = Job().run(30, 1, AUGMENT, step=30).run(60)
    found = job.verdict(False, [Finding("first_batch", "train", 30, 30)])
    assert "comes once a pass" in found.verdict and not found.advice and found.workers_needed is None


@pytest.mark.parametrize("workers", [4, 32])
def test_a_slow_start_is_put_on_the_number_of_workers_only_if_they_far_outnumber_the_cores(workers):
    job = Job(workers=workers).run(30, 1, STARTUP, step=30).run(60).add(catalogue.CORES, 2)
    assert job.verdict(False).advice[0].startswith("num_workers=2") == (workers == 32)


@pytest.mark.parametrize("latency", [0.02, 0.3])
def test_a_slow_build_is_put_on_a_store_that_is_slow_to_answer(latency):
    job = requests(Job(), 100, latency).run(30, 1, STARTUP | {"activity": "open"}, step=30).run(60)
    assert ("slow to answer" in job.verdict(False).verdict) == (latency > 0.1)


@pytest.mark.parametrize("given", [1e9, 1e10])
def test_reading_far_more_than_reaches_the_trainer_is_told(given):
    job = Job().run(100, 0.5, LATENCY | {"activity": "body"}).add(catalogue.READ_BYTES, 2e10, source="store")
    found = job.add(catalogue.BATCH_BYTES, given, kind="arrays").add(catalogue.SAMPLES, 1e5).verdict()
    assert ("reads 20 times" in found.verdict) == (given == 1e9) == found.advice[0].startswith("fewer bytes")


def test_a_slow_first_batch_after_a_resume_is_put_down_to_that():
    job = Job(steps_before=900).run(30, 1, AUGMENT, step=30).run(60)
    assert "a resume at step 900" in job.verdict(False, [Finding("first_batch", "train", 30, 30)]).verdict


def test_other_reads_that_take_the_link_are_told():
    job = Job().run(100, 0.5, LATENCY | {"activity": "body"}).add(catalogue.READ_BYTES, 1e8, source="store")
    found = job.add(catalogue.READ_BYTES, 3e8, source="store", dataset="").verdict()
    assert "300 MB with shardscope.open or the like, which is 75% of its traffic" in found.verdict


def test_samples_that_mostly_fail_lead_the_verdict_with_their_error():
    job = (
        Job()
        .run(100, 0.5)
        .add(catalogue.SAMPLES, 100)
        .add(catalogue.SAMPLES_SKIPPED, 600, reason="transform")
    )
    found = job.verdict(findings=[Finding("bad_sample", "train", 0, 100, detail="KeyError: 'label'")])
    assert "86% of the samples fail and are skipped. One error: KeyError: 'label'." in found.verdict
    assert len(found.advice) == 1 and found.workers_needed is None


@pytest.mark.parametrize(
    ("kind", "size", "advice"),
    [
        ("arrays", 2e8, "smaller batches in bytes"),
        ("objects", 2e7, "a few arrays"),
        ("objects", 300, "larger batch_size"),
    ],
)
def test_advice_on_receiving_goes_by_what_a_batch_is(kind, size, advice):
    job = Job().run(100, 0.5, {"cause": "receiving", "activity": "receive"})
    assert advice in job.add(catalogue.BATCH_BYTES, 100 * size, kind=kind).verdict().advice[0]


def test_the_headline_names_enough_parts_to_explain_its_cause():
    job = Job().run(10, 0.5)
    for activity in ("parse", "collate"):
        job.run(9, 0.5, AUGMENT | {"activity": activity, "name": ""})
    assert job.verdict(is_running=False).verdict.startswith("Waiting on augment and ")
