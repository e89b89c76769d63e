"""Verdicts on a run from its ranks' records."""

import re
from collections.abc import Sequence

from shardscope_telemetry import catalogue
from shardscope_telemetry.explain.facts import Facts
from shardscope_telemetry.explain.verdict import Diagnosis, judge
from shardscope_telemetry.findings import COLLECTIVE
from shardscope_telemetry.record import RankRecord, Sighting
from shardscope_telemetry.steps import JobLoss, job_loss
from shardscope_telemetry.totals import member_of, with_traits

BAD_ENDS = ("failed", "signal", "killed")
# When one rank dies, the others fail in their collectives, with errors that name no cause.
_LOST_A_PEER = re.compile(r"^Dist(Backend|Network|Store)Error|^RuntimeError.*(gloo|NCCL|by peer)", re.S)
_TIMED_OUT = re.compile(r"timed? ?out", re.I)
_STOPPING_SECONDS = 15.0  # from the last sight of a worker to the close of the record


def loss_of(records: Sequence[RankRecord]) -> JobLoss | None:
    """None if no record has steps, as those of version 1 do not."""
    members = {
        each.rank: with_traits(member_of(each.host, each.ledger, each.steps), each.ledger, each.findings)
        for each in records
        if each.steps
    }
    return job_loss(members) if members else None


def judge_record(record: RankRecord, job: JobLoss | None = None) -> Diagnosis:
    ending = record.ending if record.ending.outcome in BAD_ENDS else None
    size, is_running = record.world_size or 1, record.ending.outcome == "unknown" and not record.finished
    facts = Facts(
        record.findings,
        record.setups,
        ending,
        job,
        record.rank,
        size,
        record.updated,
        record.present,
        is_running,
    )
    return judge(record.ledger, facts)


def rank_to_judge(records: Sequence[RankRecord], job: JobLoss | None) -> RankRecord:
    """The rank whose verdict is the job's: the one that brought it down, or else that held it up most."""
    ended = [each for each in records if each.ending.outcome in BAD_ENDS]
    failed = [each for each in ended if each.ending.outcome == "failed"]
    if own := [each for each in failed if not _LOST_A_PEER.search(each.ending.error)]:
        return min(own, key=lambda each: (not each.ending.dataset, each.ending.time))
    if gave_up(records) and (others := [each for each in ended if each not in failed]):
        return min(others, key=_in_collectives)
    # Ranks that all end alike were stopped from outside, and which of them was first says nothing.
    if ended and (failed or len(ended) < len(records) or len({each.ending.outcome for each in ended}) > 1):
        return min(ended, key=lambda each: each.ending.time)
    if blocked := [(seen.seconds, each) for each in ended for seen in unfinished_at_end(each)]:
        return max(blocked, key=lambda pair: pair[0])[1]
    if (waiting := awaiting(ended)) and (others := [each for each in ended if each not in waiting]):
        return others[0]
    by_rank = {each.rank: each for each in ended or records}
    laggards = [by_rank[each.rank] for each in (job.laggards if job else ()) if each.rank in by_rank]
    return laggards[0] if laggards else max(by_rank.values(), key=_waited)


def gave_up(records: Sequence[RankRecord]) -> RankRecord | None:
    """The rank that ended the job by timing out in a collective, to which another never came."""
    ended = (each for each in records if each.ending.outcome in BAD_ENDS)
    first = min(ended, key=lambda each: each.ending.time, default=None)
    return first if first and all(e.search(first.ending.error) for e in (_LOST_A_PEER, _TIMED_OUT)) else None


def awaiting(records: Sequence[RankRecord]) -> list[RankRecord]:
    """The ranks that had long been in one collective when they were last heard from."""
    return [
        record
        for record in records
        if any(
            (each.kind, each.detail) == ("long_step", COLLECTIVE) and each.time >= record.updated - 1
            for each in record.findings
        )
    ]


def left_early(records: Sequence[RankRecord], subject: RankRecord) -> RankRecord | None:
    """A rank that ended well, if the subject failed for want of it in a collective."""
    finished = (each for each in records if each.ending.outcome == "finished")
    is_missed = _LOST_A_PEER.search(subject.ending.error)
    return (
        min(finished, key=lambda each: each.ledger.total(catalogue.BATCHES), default=None)
        if is_missed
        else None
    )


def _in_collectives(record: RankRecord) -> float:
    """Of late."""
    findings = record.present.findings if record.present else record.findings
    return sum(each.value for each in findings if each.detail == COLLECTIVE)


def unfinished_at_end(record: RankRecord) -> list[Sighting]:
    """The longest wait first. A read that an earlier pass gave up is of no matter."""
    since = record.updated - (_STOPPING_SECONDS if record.finished else 1)
    return sorted((each for each in record.unfinished if each.time >= since), key=lambda each: -each.seconds)


def _waited(record: RankRecord) -> float:
    return record.ledger.total(catalogue.TRAINER_WAIT)
