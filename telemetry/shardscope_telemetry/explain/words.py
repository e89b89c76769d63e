"""One set of words for `diagnose()`, `top` and the report."""

import math
import time
from collections.abc import Iterable

from shardscope_telemetry.findings import Ending, Finding

STAGE_NAMES = {
    "storage": "storage",
    "credentials": "credentials",
    "parse": "parsing",
    "transform": "the transform",
    "collate": "collation",
    "startup": "worker start-up",
    "device_decode": "decoding on the GPU",
    "other": "other things",
}
CAUSE_NAMES = {
    "throttled": "storage that throttles requests",
    "outage": "a storage outage",
    "retries": "requests to storage that fail",
    "connecting": "slow connections to storage",
    "cache_disk": "the cache's disk",
    "spill_disk": "the disk that the shuffle spills to",
    "filter": "samples that a filter drops",
    "receiving": "receiving batches in the trainer's process",
    "device_decode": "decoding JPEGs on the GPU",
    "trainer": "the trainer's own step",
    "unknown": "something that is not timed",
    "slow_object": "a few slow reads from storage",
    "bandwidth": "storage",
    "credentials": "credentials",
    "slow_stage": "a slow stage",
    "slow_sample": "a slow sample",
    "hang": "a hang",
    "cpu": "too few cores",
    "memory": "growing memory",
    "worker_died": "a worker that died",
    "shared_memory": "full shared memory",
    "other_rank": "another rank",
    "startup": "start-up",
}


def lasting(seconds: float) -> str:
    if seconds < 600:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:,.1f} h"


def moment(at: float, now: float, is_running: bool) -> str:
    told = time.strftime("%H:%M:%S UTC" if now - at < 12 * 3600 else "%Y-%m-%d %H:%M UTC", time.gmtime(at))
    return f"{told} ({lasting(max(now - at, 0))} ago)" if is_running else told


def listed(times: Iterable[tuple[str, float]]) -> str:
    named = list(times)
    shown = [(name, seconds) for name, seconds in named if seconds >= 0.05] or named[:1]
    return ", ".join(f"{name} ({lasting(seconds)})" for name, seconds in shown)


def sentence(items: Iterable[str]) -> str:
    return f"{joined}." if (joined := ", ".join(items)) else ""


def counted(number: float, noun: str) -> str:
    return f"{round(number, 1):g} {noun}{'s' * (round(number, 1) != 1)}"


def megabytes(size: float) -> str:
    return f"{size / 1e6:,.{int(size < 1e7)}f} MB"


def time_span(seconds: float) -> str:
    unit, length = next(
        each for each in (("hour", 3600), ("minute", 60), ("second", 0)) if seconds >= 2 * each[1]
    )
    return counted(math.ceil(seconds / (length or 1)), unit)


def who(finding: Finding) -> str:
    return "the main process" if finding.worker is None else f"worker {finding.worker}"


def sample(finding: Finding) -> str:
    return f"sample {finding.sample} of {finding.url}"


def ending(how: Ending | None) -> str:
    """Nothing for a job that has not been seen to end badly."""
    if how and how.outcome == "failed":
        return f"The job failed with {how.error.rstrip('.')}."
    if how and how.outcome == "killed" and not how.signal:
        return "The job was killed, or froze."
    return f"The job was ended by {how.signal}." if how and how.outcome in ("signal", "killed") else ""
