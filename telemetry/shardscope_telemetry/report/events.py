"""Troubled events in words: a table's rows, and the rows of the timeline that they are tied to."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from shardscope_telemetry.explain.words import STAGE_NAMES
from shardscope_telemetry.report.account import Account
from shardscope_telemetry.report.axis import Axis
from shardscope_telemetry.report.markup import duration, numbered
from shardscope_telemetry.troubles import MOST_URLS, Trouble

_MARK_WIDTH = 13.0  # percent of the axis: a fingertip on a phone
_KINDS = {
    "ending": "Job ended",
    "failed": "Request failed",
    "unfinished": "Read unfinished",
    "pass": "Epoch failed",
    "restart": "Worker died",
    "stall": "Batch overdue",
    "expired": "Keys expired",
    "refresh": "Key refresh failed",
    "retry": "Retry",
    "reconnect": "Reconnect",
    "corrupt": "Cache entry damaged",
}
_GRAVE = ("ending", "failed", "unfinished", "pass", "restart", "stall", "expired")


class Event(NamedTuple):
    number: int
    name: str
    reason: str
    grave: bool
    scattered: bool
    left: float
    width: float
    time: str
    extent: str
    ranks: str
    workers: str
    urls: list[str]
    detail: str


class Mark(NamedTuple):
    """Leads to the first of the events that lie under one fingertip."""

    x: float
    events: list[Event]


class Lane(NamedTuple):
    name: str
    grave: bool
    events: list[Event]
    marks: list[Mark]


def events_of(account: Account, axis: Axis) -> list[Event]:
    troubles = sorted(_troubles(account), key=lambda each: each.start)
    return [_event(number, each, axis) for number, each in enumerate(troubles, 1)]


def _troubles(account: Account) -> Iterator[Trouble]:
    subject, ending = account.subject, account.subject.ending
    for each in account.troubles:
        if each.kind != "pass":
            yield each
        elif ending.outcome != "failed" or abs(each.end - ending.time) > 5:
            # A failed pass that ended the job is left out, since the ending's own row tells of it.
            yield each._replace(start=each.start if each.times > 1 else each.end, detail="")
    for one in [each for each in account.broken if not each.failed][:MOST_URLS]:
        end = one.time + one.seconds
        yield Trouble("unfinished", "", one.time, end, 1, one.workers, [one.url], ranks=one.ranks)
    if reason := {"failed": ending.error.partition(":")[0], "killed": "no word"}.get(
        ending.outcome, ending.signal
    ):
        shard = account.particulars.get("Shard")
        sample = ending.sample and f"sample {ending.sample}"
        urls = [shard] if shard else []
        yield Trouble("ending", reason, ending.time, ending.time, 1, (), urls, sample, ranks=[subject.rank])


def _event(number: int, trouble: Trouble, axis: Axis) -> Event:
    seconds, times = trouble.end - trouble.start, 1 if trouble.kind == "expired" else trouble.times
    if times > 1 or trouble.scattered:
        extent = f"{'now and then' if trouble.kind == 'expired' else f'{times:,} times'} "
        extent += f"{'scattered over' if trouble.scattered else 'in'} {duration(seconds)}"
    else:
        extent = f"for {duration(seconds)}" if seconds >= 0.1 else ""
    workers = [each for each in trouble.workers if each >= 0]
    more = ["and others"] * (len(trouble.urls) >= MOST_URLS)
    reason = STAGE_NAMES.get(trouble.reason, "") if trouble.kind == "stall" else trouble.reason
    return Event(
        number=number,
        name=_KINDS.get(trouble.kind, trouble.kind),
        reason=reason.replace("_", " "),
        grave=trouble.kind in _GRAVE,
        scattered=trouble.scattered,
        left=axis.x(trouble.start),
        width=axis.x(trouble.end) - axis.x(trouble.start),
        time=axis.clock(trouble.start),
        extent=extent,
        ranks=numbered(trouble.ranks),
        workers=", ".join(["main"] * (-1 in trouble.workers) + [numbered(workers)] * bool(workers)),
        urls=[*trouble.urls[: MOST_URLS - 1], *more],
        detail=trouble.detail,
    )


def lanes_of(events: Sequence[Event]) -> list[Lane]:
    """One for each kind of event, so that its name tells it from the others, and not its colour."""
    kinds = defaultdict[str, list[Event]](list)
    for each in events:
        kinds[each.name if each.grave else ": ".join(filter(None, [each.name, each.reason]))].append(each)
    lanes = []
    for name, own in kinds.items():
        marks: list[Mark] = []
        for each in own:
            if not marks or each.left - marks[-1].x >= _MARK_WIDTH:
                marks.append(Mark(each.left, []))
            marks[-1].events.append(each)
        lanes.append(Lane(name, own[0].grave, own, marks))
    return sorted(lanes, key=lambda lane: (not lane.grave, lane.name))
