"""All that is said about a cause: its culprit, its evidence and what to try.

Each check looks at the measurements once, so that a fact and its advice cannot disagree.
`benchmarks/advice.py` tries the advice.
"""

from collections.abc import Callable, Collection

from shardscope_telemetry.breakdown import breakdown_of
from shardscope_telemetry.catalogue import CAUSES, STORE_CAUSES
from shardscope_telemetry.explain.blame import ORDINARY
from shardscope_telemetry.explain.remarks import (
    batches,
    code,
    failures,
    incidents,
    reads,
    starts,
    waiting,
    waste,
    workers,
)
from shardscope_telemetry.explain.remarks.case import MUCH, Case, Remark, Remarks, explains

_LEAST_GAIN = 0.1  # of the waiting, for a change to be worth advising
_CODE = ("slow_stage", "cpu")
# The causes and activities that each topic of `findings.circumstance` bears on.
_TOPICS = {
    "storage": STORE_CAUSES,
    "failures": ("retries", "outage"),
    "cache": STORE_CAUSES,
    "misses": STORE_CAUSES,
    "loop": (*STORE_CAUSES, *_CODE, "receiving"),
    "connections": ("connecting",),
    "credentials": ("credentials",),
    "code": _CODE,
    "parsing": ("parse", "open"),
    "pieces": ("bandwidth", "spill_disk"),
    "fields": ("parse", "collate", "handover", "receiving"),
    "cores": ("cpu",),
    "start": ("startup", "credentials"),
}


def _circumstances(case: Case) -> Remarks:
    """As the loader met them. What bears on a close second is told too, but does not stand for the cause."""
    lost = breakdown_of(case.basis, in_detail=False)
    close = {
        case.cause,
        case.activity,
        *(each for each, seconds in lost.causes.items() if seconds > lost.lost / 3),
    }
    for each in case.facts.all("circumstance"):
        is_mended = each.topic == "misses" and case.readings.get("hits", 1) > 1 - MUCH
        if close.intersection(causes := _TOPICS[each.topic]) and not is_mended:
            yield explains(each.detail, each.change, each.value > 0 and case.cause in causes)


Checks = dict[Callable[[Case], Remarks], Collection[str]]  # each with the causes that it is made for

# For what is out of the ordinary about a job that waits.
_OF_A_LOSS: Checks = {
    waste.cache: STORE_CAUSES,
    waste.settings: STORE_CAUSES,
    waste.laps: ("bandwidth",),
    waste.other_reads: ("bandwidth",),
    waste.ranks_that_read_alike: ("bandwidth", "filter"),
    waste.shared_shards: ("bandwidth", "slow_stage"),
    waste.unused_bytes: (*STORE_CAUSES, *_CODE),
    waste.late_filter: ("slow_stage",),
    starts.first_batches: (*STORE_CAUSES, *_CODE, "startup"),
    workers.shares: ("bandwidth", "slow_stage"),
    workers.bursts: _CODE,
}
# For a cause however it shows: as waiting, as an error, or before it has cost anything.
_OF_A_CAUSE: Checks = {
    waste.bad_samples: (*CAUSES, "none"),
    _circumstances: CAUSES,
    waiting.shares: CAUSES,
    waiting.differences: CAUSES,
    waiting.vital_signs: CAUSES,
    waiting.headroom: ("none",),
    reads.bandwidth: ("bandwidth",),
    reads.connecting: ("connecting",),
    reads.slow_objects: ("slow_object",),
    reads.disks: ("cache_disk", "spill_disk"),
    waste.strict_filter: ("filter",),
    failures.retries: ("retries", "outage"),
    failures.throttling: ("throttled",),
    failures.keys: ("credentials",),
    code.slow_code: _CODE,
    code.untimed: ("unknown", "bandwidth"),
    code.device_decoding: ("device_decode",),
    batches.receiving: ("receiving",),
    batches.shared_memory: ("shared_memory",),
    starts.start: ("startup",),
    incidents.long_call: ("slow_sample", "hang"),
    incidents.death: ("worker_died",),
    incidents.growth: ("memory",),
    incidents.later_pass: ("none",),
    incidents.halt: ("trainer",),
}


def remarks_on(case: Case) -> list[Remark]:
    """Those that explain the cause come first."""
    checks = (_OF_A_LOSS if case.found.share else {}) | _OF_A_CAUSE
    made = [each for check, causes in checks.items() if case.cause in causes for each in check(case)]
    if any(each.role == "explains" for each in made):
        made = [each for each in made if each.fact]
    is_past = case.found.is_over and case.facts.is_running and case.cause in (*STORE_CAUSES, *ORDINARY)
    advised = (each._replace(change="" if is_past else _with_forecast(each, case)) for each in made)
    return sorted(advised, key=lambda each: each.role != "explains")


def best_changes(told: list[Remark]) -> list[str]:
    """The first, and the next that has a forecast. Most of a longer list would be work for nothing."""
    changes = [each for each in told if each.change]
    return [each.change for each in changes[:1] + [e for e in changes[1:] if e.left is not None][:1]]


def _with_forecast(remark: Remark, case: Case) -> str:
    """Forecasts start from the case's basis, which may be worse than the share that the verdict states."""
    change, left = remark.change, remark.left
    if left is None or not case.found.share:
        return change
    now = case.waiting
    if left * (1 - now) > (1 - _LEAST_GAIN) * now * (1 - left):  # as seconds, for the same steps
        return ""
    if left >= 0.95:  # as in a loop that does no work, however quick the loader is
        return change
    if left < case.view.lost.share:
        return f"{change} (should leave about {left:.0%} waiting)"
    return f"{change} (should take about {100 * (now - left):.0f} points off the present {now:.0%})"
