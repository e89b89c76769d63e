"""Verdicts on a run from its ranks' records."""

import dataclasses
import re
from collections.abc import Sequence

from shardscope_telemetry import catalogue
from shardscope_telemetry.explain.facts import Facts
from shardscope_telemetry.explain.verdict import Diagnosis, judge
from shardscope_telemetry.record import RankRecord
from shardscope_telemetry.redact import printable
from shardscope_telemetry.steps import JobLoss, job_loss
from shardscope_telemetry.totals import member_of

_LOST_PEER = re.compile(r"gloo/transport|NCCL|^Dist\w*Error")


def loss_of(records: Sequence[RankRecord]) -> JobLoss | None:
    """None if no record has steps, as those of version 1 do not."""
    members = {each.rank: member_of(each.host, each.ledger, each.steps) for each in records if each.steps}
    return job_loss(members) if members else None


def judge_record(record: RankRecord, job: JobLoss | None = None) -> Diagnosis:
    ending = record.ending if record.ending.outcome in ("failed", "signal") else None
    size = record.world_size or 1
    return judge(
        record.ledger, Facts(record.findings, record.setups, ending, job, record.rank, size, record.updated)
    )


def judge_run(records: Sequence[RankRecord]) -> tuple[RankRecord, Diagnosis]:
    """The rank whose verdict is the job's: the first to fail, or else the one that held the job up most."""
    job = loss_of(records)
    if failed := [each for each in records if each.ending.outcome == "failed"]:
        # When one rank fails, the others fail in their collectives, with errors that name no cause.
        chosen = min(failed, key=lambda each: (not each.ending.dataset, each.ending.time))
    elif job and job.laggards:
        chosen = next(each for each in records if each.rank == job.laggards[0].rank)
    else:
        chosen = max(records, key=lambda each: each.ledger.total(catalogue.TRAINER_WAIT))
    found = judge_record(chosen, job)
    if silent := _fell_silent_first(records):
        others = f" and {len(silent) - 1} more" * (len(silent) > 1)
        lead = f"Rank {silent[0].rank} on {silent[0].host}{others} fell silent first, as when killed."
        advice = f"{silent[0].host}'s kernel log and the launcher's, for why rank {silent[0].rank} went"
        found = dataclasses.replace(
            found, verdict=f"{printable(lead)} {found.verdict}", advice=(printable(advice),)
        )
    return chosen, found


def _fell_silent_first(records: Sequence[RankRecord]) -> list[RankRecord]:
    """A killed rank records no ending. The others then fail in a collective, or the launcher signals them."""
    endings = [each.ending for each in records if each.ending.outcome in ("failed", "signal")]
    first = min(endings, key=lambda each: each.time, default=None)
    if first is None or (first.outcome == "failed" and not _LOST_PEER.search(first.error)):
        return []
    silent = (each for each in records if each.ending.outcome == "unknown" and each.updated < first.time)
    return sorted(silent, key=lambda each: each.updated)
