"""What the page, the terminal and `--json` all say first: how the job ended, and what its waiting cost."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from shardscope_telemetry import catalogue as metrics
from shardscope_telemetry import periods
from shardscope_telemetry.breakdown import Breakdown, breakdown_of
from shardscope_telemetry.explain import words
from shardscope_telemetry.explain.blame import ORDINARY
from shardscope_telemetry.explain.recorded import (
    BAD_ENDS,
    awaiting,
    gave_up,
    judge_record,
    left_early,
    loss_of,
    rank_to_judge,
)
from shardscope_telemetry.explain.verdict import Diagnosis
from shardscope_telemetry.present import RECENT_SECONDS
from shardscope_telemetry.record import RankRecord
from shardscope_telemetry.redact import printable
from shardscope_telemetry.report import notices
from shardscope_telemetry.report.markup import amount, duration, moment, percent
from shardscope_telemetry.report.objects import BrokenObject, broken_objects
from shardscope_telemetry.steps import JobLoss
from shardscope_telemetry.troubles import Trouble, folded

LEAST_SECONDS = 1.0  # of waiting and steps, for a verdict
MOST_TROUBLES = 40
_AMPLE_BYTES = 2 << 30
_CRASHES = {
    "SIGBUS": "It touched a memory-mapped file that has been cut short or rewritten, or whose disk is full.",
    "SIGSEGV": "Native code has crashed.",
    "SIGABRT": "Native code has given up. Its reason is on the job's stderr.",
    "SIGILL": "Native code was built for another kind of CPU.",
}


class Cost(NamedTuple):
    lost_seconds: float
    seconds: float  # in the training loop, which the share is of
    share: float
    gpu_hours: float  # every rank stands still while the job waits, and a rank counts as one GPU
    money: float | None
    gpu_hour_cost: float | None
    rank: int  # that the job lost most to
    host: str
    rank_seconds: float
    at_least: bool  # some ranks' steps are unknown
    on_device: bool  # the time is the GPU's idle time
    causes: Mapping[str, float]  # seconds

    def __str__(self) -> str:
        time = f"{'at least ' * self.at_least}{duration(self.lost_seconds)}"
        time += f" ({percent(self.share)} of {duration(self.seconds)} in the training loop)"
        money = f", or {amount(self.money)} at {self.gpu_hour_cost:g} a GPU hour" if self.money else ""
        return (
            f"{'The GPUs stood idle for' if self.on_device else 'Lost to waiting:'} {time}, "
            f"{duration(self.rank_seconds)} of it for rank {self.rank} on {self.host}. "
            f"At one GPU a rank, that is {amount(self.gpu_hours)} GPU hours{money}."
        )


@dataclass(frozen=True)
class Account:
    records: Sequence[RankRecord]
    subject: RankRecord  # whose ending and verdict are the job's
    outcome: str  # that of an `Ending`, or "running"
    headline: str
    particulars: dict[str, str]  # of a bad end
    warnings: list[str]
    past: list[str]  # incidents and warnings that are over, in a job that runs on
    diagnosis: Diagnosis  # its verdict leaves the ending to the headline, and may be empty
    job: JobLoss | None
    cost: Cost | None
    recent: Breakdown | None  # the last minute, where that is of interest and not most of the run
    world_size: int
    missing: list[int]  # ranks without a readable record
    troubles: list[Trouble]
    broken: list[BrokenObject]

    @property
    def ranks(self) -> str:
        found, size = len({each.rank for each in self.records}), self.world_size
        return f"{found:,} of {size:,} ranks" if found < size else f"{size:,} rank{'s' * (size > 1)}"

    def lines(self) -> Iterator[str]:
        """For a terminal."""
        yield self.headline
        yield from (f"  {name}: {text}" for name, text in self.particulars.items())
        yield from self.warnings
        yield from self.past
        yield from filter(None, str(self.diagnosis).split("\n"))
        if self.cost:
            yield str(self.cost)


def account_of(records: Sequence[RankRecord]) -> Account:
    size = max(each.world_size or each.rank + 1 for each in records)
    missing = sorted(set(range(size)) - {each.rank for each in records})
    return _account(records, loss_of(records), size, missing)


def live_account(record: RankRecord, job: JobLoss | None) -> Account:
    """A running rank's own. Of the other ranks it knows only what the job has lost to them."""
    size = record.world_size or 1
    account = _account([record], job if size > 1 else loss_of([record]), size, [])
    # The page links to a slow rank's own, which tells more than a call that nobody can add to a running job.
    advice = tuple(line for line in account.diagnosis.advice if not line.startswith("diagnose()"))
    return dataclasses.replace(account, diagnosis=dataclasses.replace(account.diagnosis, advice=advice))


def _account(records: Sequence[RankRecord], job: JobLoss | None, size: int, missing: list[int]) -> Account:
    subject, broken = rank_to_judge(records, job), broken_objects(records)
    outcome = _outcome(subject, records)
    troubles = (trouble._replace(ranks=[each.rank]) for each in records for trouble in each.troubles)
    told = [
        *notices.of_missing(missing, size),
        *notices.of_keys(records),
        *notices.of_passes(records),
        *notices.of_bad_samples(records),
        *notices.of_mixing(records),
        *notices.of_objects(broken, subject),
    ]
    present = subject.updated - RECENT_SECONDS if outcome == "running" else 0
    diagnosis = _diagnosis(subject, job, broken, missing)
    has_a_present = outcome == "running" or diagnosis.leading != diagnosis.whole
    return Account(
        records=records,
        subject=subject,
        outcome=outcome,
        headline=_headline(outcome, subject, records),
        particulars=_particulars(subject, size),
        warnings=[each.text for each in told if each.until >= present],
        past=[
            *(notices.of_incidents_that_are_over(subject, diagnosis) if outcome == "running" else ()),
            *(f"Earlier: {each.text}" for each in told if each.until < present),
        ],
        diagnosis=diagnosis,
        job=job,
        cost=_cost(records, job, size),
        recent=_recent(subject, diagnosis) if has_a_present else None,
        world_size=size,
        missing=missing,
        troubles=folded(troubles, MOST_TROUBLES),
        broken=broken,
    )


def _outcome(subject: RankRecord, records: Sequence[RankRecord]) -> str:
    if subject.ending.outcome in BAD_ENDS or all(each.finished for each in records):
        return subject.ending.outcome
    return "running"


def _headline(outcome: str, subject: RankRecord, records: Sequence[RankRecord]) -> str:
    end = subject.ending.time if outcome in BAD_ENDS else max(each.updated for each in records)
    length = duration(max(end - min(each.started for each in records), 0))
    if outcome == "running":
        return f"The job is running, {length} in."
    waiting = awaiting(records)
    waiter = gave_up(records) or next(iter(waiting), None)
    if waiter and outcome in ("signal", "killed") and subject not in waiting:
        how = "timed out" if waiter.ending.outcome == "failed" else "was waiting"
        return (
            f"The job hung, and ended at {moment(end)}, after {length}: rank {waiter.rank} {how} in a "
            f"collective that rank {subject.rank} on {subject.host} did not come to."
        )
    if leaver := left_early(records, subject):
        return (
            f"The job failed at {moment(end)}, after {length}: rank {leaver.rank} on {leaver.host} left its "
            f"loop after {leaver.ledger.total(metrics.BATCHES):,.0f} batches and ended, while rank "
            f"{subject.rank} still needed it in a collective. All ranks must stop at the same step."
        )
    signal = subject.ending.signal
    if outcome == "killed" and not signal:
        return (
            f"The job was killed, crashed or froze. It was last heard from at {moment(end)}, after {length}."
        )
    happened = f"was ended by {signal}" if signal else "ended" if outcome == "unknown" else outcome
    status = f", with exit status {subject.ending.status}" if subject.ending.status else ""
    return f"The job {happened} at {moment(end)}, after {length}{status}."


def _particulars(subject: RankRecord, size: int) -> dict[str, str]:
    ending = subject.ending
    if ending.outcome == "unknown" and subject.finished:
        return {"How": "Not known: the record does not have the exit status."}
    is_named = size > 1 and ending.outcome in ("failed", "killed")
    found = {
        "Rank": f"{subject.rank} on {subject.host}" * is_named,
        "Error": ending.error,
        "Line": ending.line,
        "Sample": ending.sample,
        # Any URL in an error that is not the loader's may as well be a link to some manual.
        "Shard": ending.url if ending.sample or ending.dataset else "",
    }
    found["Cause"] = _CRASHES.get(ending.signal, "")
    if ending.outcome == "killed" and not ending.signal:
        found["Cause"] = (
            f"Its record, saved every {periods.SAVE:g} s, stops there without an ending. That is left by "
            "SIGKILL (as when memory runs out), os._exit, a frozen process or a lost host, or by a native "
            "crash if the program handles those itself."
        )
        free = subject.ledger.total(metrics.MEMORY_AVAILABLE)
        if free > _AMPLE_BYTES and not subject.ledger.total(metrics.MEMORY_GROWTH):
            found["Memory"] = (
                f"{free / 1e9:,.1f} GB was free shortly before, and no worker was growing. So look first "
                "for a limit on time or CPU time (ulimit -t), a scheduler or a preemption."
            )
    return {name: text for name, text in found.items() if text}


def _diagnosis(
    subject: RankRecord, job: JobLoss | None, broken: list[BrokenObject], missing: list[int]
) -> Diagnosis:
    found = judge_record(subject, job)
    found = dataclasses.replace(
        found, verdict=found.verdict.removeprefix(words.ending(subject.ending)).strip()
    )
    timed, has_failed = found.wait_seconds + found.step_seconds, subject.ending.outcome == "failed"
    blocked = next((each for each in broken if not each.failed and subject.rank in each.ranks), None)
    if found.cause == "bandwidth" and blocked and blocked.seconds >= found.causes.get("storage", 0) / 2:
        # With no other read to compare it to, one that hangs has passed for a slow store.
        verdict = f"Waiting on one read that did not finish, for {duration(blocked.seconds)} or more."
        advice = (f"shardscope doctor {printable(blocked.url)}, to tell the object's fault from the store's",)
        found = dataclasses.replace(found, cause="slow_object", verdict=verdict, advice=advice)
    elif found.cause in ORDINARY and timed < LEAST_SECONDS and (timed or subject.ending.outcome in BAD_ENDS):
        verdict = "" if has_failed else f"No verdict: only {duration(timed)} of training was timed."
        found = Diagnosis("none", verdict, found.wait_seconds, found.step_seconds)
    elif found.cause == "none" and missing and not has_failed and timed:
        verdict = "No verdict on the job: the ranks that have a record hardly waited."
        found = dataclasses.replace(found, verdict=verdict, evidence=found.evidence[:1])
    elif not timed and subject.ledger.total(metrics.CREDENTIAL_FAILING):  # a warning says what holds it up
        found = dataclasses.replace(found, advice=())
    if subject.ending.outcome == "killed" and subject.ending.signal not in _CRASHES:
        logs = f"the kernel's log (dmesg) on {subject.host}, and the launcher's, for why the process went"
        found = dataclasses.replace(found, advice=(logs, *(() if found.cause in ORDINARY else found.advice)))
    return dataclasses.replace(found, job_waiting_share=None) if missing else found


def _of_job(job: JobLoss) -> Breakdown:
    return Breakdown(max(job.seconds, job.lost), dict(sorted(job.causes.items(), key=lambda each: -each[1])))


def _recent(subject: RankRecord, diagnosis: Diagnosis) -> Breakdown | None:
    job = subject.present and subject.present.job
    recent = _of_job(job) if job and job.ranks > 1 else diagnosis.recent
    return recent if recent and 0 < recent.seconds < 0.9 * diagnosis.whole.seconds else None


def _cost(records: Sequence[RankRecord], job: JobLoss | None, size: int) -> Cost | None:
    def own_loss(record: RankRecord) -> Breakdown:
        whole = breakdown_of(record.ledger)
        return Breakdown(whole.seconds, {name: s for name, s in whole.causes.items() if name != "other_rank"})

    lost, worst = max(((own_loss(each), each) for each in records), key=lambda pair: pair[0].lost)
    rank, host, rank_seconds = worst.rank, worst.host, lost.lost
    # The job lost no less than any one rank, though an old record has no steps and a crash loses the last.
    if size > 1 and job and job.laggards and job.lost >= 0.9 * lost.lost:
        lost, first = _of_job(job), job.laggards[0]
        rank, host, rank_seconds = first.rank, first.host, first.seconds
    if lost.seconds < LEAST_SECONDS:
        return None
    price = next((each.gpu_hour_cost for each in records if each.gpu_hour_cost), None)
    return Cost(
        lost_seconds=lost.lost,
        seconds=lost.seconds,
        share=lost.share,
        gpu_hours=lost.lost * size / 3600,
        money=price and price * lost.lost * size / 3600,
        gpu_hour_cost=price,
        rank=rank,
        host=host,
        rank_seconds=rank_seconds,
        at_least=size > 1 and (job.ranks if job else 1) < size,
        on_device=any(each.ledger.total(metrics.DEVICE_IDLE) for each in records),
        causes=lost.causes,
    )
