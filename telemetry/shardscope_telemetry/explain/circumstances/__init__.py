"""What is out of the ordinary about a job and bears on its cause, as the loader met it or the totals show."""

from collections.abc import Callable, Collection

from shardscope_telemetry.breakdown import Part, breakdown_of
from shardscope_telemetry.catalogue import CAUSES, STORE_CAUSES
from shardscope_telemetry.explain.blame import Blame
from shardscope_telemetry.explain.circumstances import passes, reading, working
from shardscope_telemetry.explain.circumstances.case import MUCH, Case, Circumstance, Found
from shardscope_telemetry.explain.facts import Facts
from shardscope_telemetry.ledger import Ledger
from shardscope_telemetry.loaders import LoaderSettings
from shardscope_telemetry.vitals import readings_of

_CODE = ("slow_stage", "cpu")
# The causes that each topic of `findings.circumstance` bears on.
_TOPICS = {
    "storage": STORE_CAUSES,
    "cache": STORE_CAUSES,
    "misses": STORE_CAUSES,
    "loop": (*STORE_CAUSES, *_CODE, "receiving"),
    "connections": ("connecting",),
    "credentials": ("credentials",),
    "code": _CODE,
    "parsing": ("slow_stage", "startup"),
    "cores": ("cpu",),
    "start": ("startup", "credentials"),
}


def _met(case: Case) -> Found:
    """What bears on a close second is told too, but does not stand for the cause."""
    lost = breakdown_of(case.basis, in_detail=False)
    close = {case.cause, *(each for each, seconds in lost.causes.items() if seconds > lost.lost / 3)}
    for each in case.facts.all("circumstance"):
        is_mended = each.topic == "misses" and case.readings.get("hits", 1) > 1 - MUCH
        if close.intersection(causes := _TOPICS[each.topic]) and not is_mended:
            yield Circumstance(each.detail, each.change, each.value > 0 and case.cause in causes)


# Each check, and the causes that it is made for.
_CHECKS: dict[Callable[[Case], Found], Collection[str]] = {
    working.bad_samples: (*CAUSES, "none"),
    _met: CAUSES,
    reading.cache: STORE_CAUSES,
    reading.settings: STORE_CAUSES,
    reading.laps: ("bandwidth",),
    reading.other_reads: ("bandwidth",),
    reading.ranks_that_read_alike: ("bandwidth", "filter"),
    reading.shared_shards: ("bandwidth", "slow_stage"),
    reading.waste: (*STORE_CAUSES, *_CODE),
    passes.first_batches: (*STORE_CAUSES, *_CODE, "startup"),
    working.workers: ("bandwidth", "slow_stage"),
    working.bursts: _CODE,
    working.late_filter: ("slow_stage",),
}


def circumstances(found: Blame, basis: Ledger, whole: Ledger, facts: Facts) -> list[Circumstance]:
    """Those that explain the cause come first."""
    cause, part = found.cause if found.share else "none", found.part or Part("", "")
    setup = facts.setup(whole) or LoaderSettings()
    case = Case(cause, part.activity, part.source, basis, readings_of(basis), whole, facts, setup)
    noted = (each for check, causes in _CHECKS.items() if cause in causes for each in check(case))
    return sorted(noted, key=lambda each: not each.explains)
