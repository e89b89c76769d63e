"""A rank's vital signs: what one request, sample or batch is like.

The breakdown says where the time went. Why it went there mostly shows as one of these being worse than it was
earlier, or than it is on the other ranks.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Literal, NamedTuple

from shardscope_telemetry import catalogue as metrics
from shardscope_telemetry.ledger import Ledger

Side = Literal["storage", "work"]
Readings = Mapping[str, float]  # by the name of the vital

_WORK = {name for name, each in metrics.ACTIVITIES.items() if each.cause == "slow_stage"}
_FULL_RATE = 5e7  # bytes a second; above it, a connection's rate goes by how busy its worker is
_WORSE_TIMES, _WORSE_SHARE = 2.0, 0.2


def sized(size: float) -> str:
    unit, name = next((each for each in ((1e6, "MB"), (1e3, "kB")) if size >= each[0]), (1, "B"))
    return f"{size / unit:,.{int(size < 100 * unit and unit > 1)}f} {name}"


def brief(seconds: float) -> str:
    return f"{seconds * 1e3:,.{(seconds < 0.01) + (seconds < 0.001)}f} ms"


def _rate(size: float) -> str:
    return f"{sized(size)}/s"


def _share(share: float) -> str:
    return f"{min(share, 1):.0%}"  # a retry may be counted in a later minute than its request


def _number(count: float) -> str:
    return f"{count:,.{int(count < 10 and count % 1 > 0)}f}"


class Vital(NamedTuple):
    """One total for each of another."""

    side: Side
    words: str
    shown: Callable[[float], str]
    part: str
    whole: str
    # The sign of a change for the worse. 0 where it follows from the waiting as much as it causes it.
    worse: int = 1
    least: float = 0.0  # below this it is of no interest


VITALS = {
    "latency": Vital("storage", "{} to the first byte", brief, "asking", "requests", least=0.005),
    "rate": Vital("storage", "{} a connection", _rate, "large_reads", "receiving", -1),
    "read": Vital("storage", "{} a read", sized, "fetched", "reads", 0),
    "at_once": Vital("storage", "{} requests at once", _number, "in_flight", "seconds", 0),
    "requests": Vital("storage", "{} requests a second", _number, "requests", "seconds", 0),
    "hits": Vital("storage", "{} cache hits", _share, "hits", "lookups", -1),
    "damaged": Vital("storage", "{} of cache entries damaged", _share, "damaged", "lookups", least=0.01),
    "retried": Vital("storage", "{} of requests retried", _share, "retries", "requests", least=0.01),
    "replaced": Vital(
        "storage", "{} of requests cut off by the watchdog", _share, "cut", "requests", 1, 0.01
    ),
    "cost": Vital("work", "{} of work a sample", brief, "work", "samples"),
    "stored": Vital("work", "{} read a sample", sized, "read", "samples"),
    "skipped": Vital("work", "{} of samples skipped as bad", _share, "skipped", "tried", least=0.01),
    "filtered": Vital("work", "{} of samples filtered out", _share, "filtered", "tried", least=0.01),
    "batch": Vital("work", "{} a batch", sized, "handed_over", "batches", least=1e6),
}


def readings_of(ledger: Ledger) -> Readings:
    """Those that can be told."""
    total = ledger.total
    fetched, reads = total(metrics.READ_BYTES, source="store"), total(metrics.STREAMS)
    asking, receiving = (total(metrics.REQUEST_SECONDS, phase=each) for each in ("first_byte", "body"))
    samples, filtered = total(metrics.SAMPLES), total(metrics.SAMPLES_FILTERED)
    skipped = total(metrics.SAMPLES_SKIPPED) - total(metrics.SAMPLES_SKIPPED, reason="uneven")
    requests = total(metrics.ATTEMPTS)
    seconds = total(metrics.TRAINER_WAIT) + total(metrics.TRAINER_STEP)
    sums = {
        "seconds": seconds,
        "requests": requests,
        "asking": asking or total(metrics.FIRST_BYTE),  # which is all that an older record has
        "receiving": receiving,
        "in_flight": asking + receiving,
        "fetched": fetched,
        "large_reads": fetched * (receiving > asking / 4),  # or the bodies were too short to have a rate
        "reads": reads,
        "read": total(metrics.READ_BYTES),
        "lookups": total(metrics.CACHE_LOOKUPS),
        "hits": total(metrics.CACHE_LOOKUPS, outcome="hit"),
        "damaged": total(metrics.CACHE_LOOKUPS, outcome="corrupt"),
        "retries": total(metrics.RETRIES),
        "cut": total(metrics.RECONNECTS),
        "work": sum(
            row[0] for labels, row in ledger.select(metrics.WORK_SECONDS) if labels["activity"] in _WORK
        ),
        "samples": samples,
        "skipped": skipped,
        "filtered": filtered,
        "tried": samples + skipped + filtered,
        "batches": total(metrics.BATCHES),
        "handed_over": total(metrics.BATCH_BYTES),
    }
    return {
        name: sums[each.part] / sums[each.whole]
        for name, each in VITALS.items()
        if sums[each.whole] > 0 and (sums[each.part] > 0 or each.shown is _share)
    }


def told(readings: Readings, side: Side) -> Iterator[str]:
    for name, value in readings.items():
        if (vital := VITALS[name]).side == side and value >= vital.least:
            yield vital.words.format(vital.shown(value))


def worse(readings: Readings, usual: Readings, side: Side, then: str) -> str:
    """Those that are far worse than `usual`, each with the word `then` and its usual value."""
    found = []
    for name in (name for name in readings if name in usual and VITALS[name].side == side):
        vital, value, other = VITALS[name], readings[name], usual[name]
        high, low = (value, other)[:: vital.worse or 1]
        is_far = high - low >= _WORSE_SHARE if vital.shown is _share else high >= _WORSE_TIMES * low
        if (
            vital.worse
            and is_far
            and high - low >= 4 * vital.least
            and (name != "rate" or value < _FULL_RATE)
        ):
            found.append(f"{vital.words.format(vital.shown(value))} ({then} {vital.shown(other)})")
    return ", ".join(found)


def side_of(cause: str) -> Side:
    return "storage" if cause in (*metrics.STORE_CAUSES, "cache_disk") else "work"
