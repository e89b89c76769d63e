"""A rank's last minute, and since or until when each cause has cost it time. The caller has the clock."""

import itertools
from collections import deque
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from shardscope_telemetry.breakdown import NOTICEABLE_SHARE, Breakdown, breakdown_of
from shardscope_telemetry.catalogue import BATCHES, TRAINER_STEP
from shardscope_telemetry.findings import ADDED_UP, Finding, Findings, gained
from shardscope_telemetry.ledger import Ledger, by_label
from shardscope_telemetry.loaders import loaders
from shardscope_telemetry.steps import JobLoss

RECENT_SECONDS = 60.0
_MARK_SECONDS = 2.0
_MOST_PERIODS, _FRESH_PERIODS = 80, 30  # the latest are never merged
_LULL_SECONDS, _CALM_SECONDS = 1.0, 5.0  # without a loss, before that is told, and a spell is called over
_SLOWER, _SLOW_PERIODS, _LEAST_STEPS, _LEAST_STEP_SECONDS = 1.3, 2, 10, 0.005


class Spell(NamedTuple):
    """The time in which one cause cost more than it otherwise does.

    Attributes:
        cause: As in a `Diagnosis`.
        since: When it began, in seconds since 1970.
        until: When it ended. None while it goes on, or keeps coming back.
        lost: The seconds that it cost.
        seconds: The seconds of waiting and steps in it.
        calm: For how many seconds it has let up, if that is too short yet to call it over. Otherwise 0.
    """

    cause: str
    since: float
    until: float | None
    lost: float
    seconds: float = 0.0
    calm: float = 0.0


class Slowdown(NamedTuple):
    since: float
    before: float  # the seconds of a step
    after: float


class Present(NamedTuple):
    ledger: Ledger  # what was added in the last minute
    job: JobLoss | None  # what the job lost in it
    spells: Sequence[Spell]  # for each cause, the one under way or else the worst
    onset: Ledger | None = None  # what was added since its largest cause set in, if that was within it
    # Of the findings that add up, what they have gained since that or the slowdown began, or else in it.
    findings: Sequence[Finding] = ()
    slowdown: Slowdown | None = None  # of the steps themselves

    def of_dataset(self, dataset: str | None, totals: Ledger) -> "Present":
        """Spells are the rank's, so one that cost more than this dataset has lost is another's."""
        lost = breakdown_of(totals.of_dataset(dataset)).causes
        spells = [each for each in self.spells if each.lost <= 1.25 * lost.get(each.cause, 0.0)]
        onset = self.onset and self.onset.of_dataset(dataset)
        names = None if dataset is None else loaders.get().family(dataset)
        findings = [each for each in self.findings if names is None or each.dataset in names]
        return self._replace(
            ledger=self.ledger.of_dataset(dataset), spells=spells, onset=onset, findings=findings
        )


class _Mark(NamedTuple):
    time: float
    totals: Ledger
    job: JobLoss | None
    lost: Breakdown
    steps: Mapping[str, tuple[float, float]] = {}  # their seconds and their number, by dataset
    findings: Sequence[Finding] = ()


class _Period(NamedTuple):
    start: float
    end: float
    seconds: float  # of waiting and steps
    lost: Mapping[str, float]

    def excess(self, cause: str, share: float) -> float:
        return self.lost.get(cause, 0.0) - share * self.seconds


class Past:
    """A run of any length in bounded memory. Periods that are alike merge, so a change keeps its time."""

    def __init__(self, started: float) -> None:
        self._marks = deque([_Mark(started, Ledger(), None, Breakdown())])
        self._periods: list[_Period] = []

    def add(
        self, time: float, totals: Ledger, job: JobLoss | None = None, findings: Sequence[Finding] = ()
    ) -> None:
        if time - self._marks[-1].time < _MARK_SECONDS:
            return
        mark = _mark(time, totals, job, findings)
        self._periods += _between(self._marks[-1], mark)
        self._marks.append(mark)
        while self._marks[1].time <= time - RECENT_SECONDS:
            self._marks.popleft()
        if len(periods := self._periods) > _MOST_PERIODS:
            at = min(range(len(periods) - _FRESH_PERIODS), key=lambda at: _difference(*periods[at : at + 2]))
            periods[at : at + 2] = [_merged(*periods[at : at + 2])]

    def present(
        self, time: float, totals: Ledger, job: JobLoss | None = None, findings: Sequence[Finding] = ()
    ) -> Present:
        then, now = self._marks[0], _mark(time, totals, job, findings)
        ledger, periods = totals - then.totals, self._periods + _between(self._marks[-1], now)
        recent = breakdown_of(ledger, in_detail=False)
        found = (
            _spell(periods, each, now.lost.share_of(each), recent.share_of(each)) for each in now.lost.causes
        )
        spells = sorted(filter(None, found), key=lambda each: -each.lost)
        since = next((each.since for each in spells if each.cause == recent.cause and not each.until), 0.0)
        # Its first period began before it did.
        marks = (each for each in self._marks if then.time < since < each.time <= time - _MARK_SECONDS)
        onset, (slowed, slowdown) = next(marks, None), _slowdown(list(self._marks))
        changed = (onset if recent.share >= NOTICEABLE_SHARE else slowed) or then
        job = job.since(then.job) if job and then.job else job
        return Present(
            ledger, job, spells, onset and totals - onset.totals, _gained(findings, changed), slowdown
        )

    def gained(self, findings: Sequence[Finding]) -> list[Finding]:
        """In the last minute."""
        return _gained(findings, self._marks[0])

    def last_minute(self, totals: Ledger) -> Ledger:
        return totals - self._marks[0].totals


def _mark(time: float, totals: Ledger, job: JobLoss | None, findings: Sequence[Finding]) -> _Mark:
    batches, stepped = (by_label(totals, each, "dataset") for each in (BATCHES, TRAINER_STEP))
    # Batches that the loop did no work on, as when it counts or skips them, are no steps.
    idle = {labels["dataset"]: row[0] for labels, row in totals.select(TRAINER_STEP)}
    steps = {name: (seconds, batches.get(name, 0.0) - idle[name]) for name, seconds in stepped.items()}
    return _Mark(time, totals, job, breakdown_of(totals, in_detail=False), steps, findings)


def _gained(findings: Sequence[Finding], since: _Mark) -> list[Finding]:
    greatest = Findings()
    for each in gained((each for each in findings if each.kind in ADDED_UP), since.findings):
        greatest.add(each)
    return greatest.greatest()


def _slowdown(marks: Sequence[_Mark]) -> tuple[_Mark | None, Slowdown | None]:
    """The earliest mark since which one loader's steps have always been well slower than before it."""
    first, last = marks[0].steps, marks[-1].steps
    loader = max(last, key=lambda name: last[name][0] - first.get(name, (0, 0))[0], default="")
    totals = [(mark, *mark.steps.get(loader, (0.0, 0.0))) for mark in marks]
    totals = [later for earlier, later in itertools.pairwise(totals) if later[2] > earlier[2]]
    steps = [
        (later[1] - earlier[1]) / (later[2] - earlier[2]) for earlier, later in itertools.pairwise(totals)
    ]
    for at, (mark, seconds, count) in enumerate(totals[:-_SLOW_PERIODS]):
        before, more = seconds / max(count, 1), totals[-1][2] - count
        if min(count, more) >= _LEAST_STEPS and min(steps[at:]) > _SLOWER * before > _LEAST_STEP_SECONDS:
            return mark, Slowdown(mark.time, before, (totals[-1][1] - seconds) / more)
    return None, None


def _between(earlier: _Mark, later: _Mark) -> list[_Period]:
    before, after = earlier.lost, later.lost
    lost = {cause: seconds - before.causes.get(cause, 0.0) for cause, seconds in after.causes.items()}
    period = _Period(earlier.time, later.time, after.seconds - before.seconds, lost)
    return [period] if period.seconds > 0 else []


def _difference(first: _Period, second: _Period) -> float:
    """What merging them would hide: the squared difference of their shares, by the shorter's weight."""
    apart = sum(
        (first.lost.get(cause, 0.0) / first.seconds - lost / second.seconds) ** 2
        for cause, lost in second.lost.items()
    )
    return apart * min(first.seconds, second.seconds)


def _merged(first: _Period, second: _Period) -> _Period:
    lost = {
        cause: first.lost.get(cause, 0.0) + second.lost.get(cause, 0.0)
        for cause in {*first.lost, *second.lost}
    }
    return _Period(first.start, second.end, first.seconds + second.seconds, lost)


def _spell(periods: Sequence[_Period], cause: str, usual: float, recent: float) -> Spell | None:
    """The run of periods in which the cause exceeds, by most, a share between its high and its low."""
    bar = max((usual + recent) / 2 if recent > 1.25 * usual else usual / 2, NOTICEABLE_SHARE / 2)
    excess = [each.excess(cause, bar) for each in periods]
    if not (above := [at for at, each in enumerate(excess) if each > 0]):
        return None
    runs = list(itertools.accumulate(excess, lambda run, more: max(run, 0.0) + more))
    last = above[-1] if recent >= NOTICEABLE_SHARE else max(above, key=runs.__getitem__)
    first = next((at + 1 for at in reversed(range(last)) if runs[at] <= 0), 0)
    # A loss that comes in bursts is over only when the next is well overdue.
    bursts = [periods[at] for at in above if first <= at <= last]
    pause = max((later.start - earlier.end for earlier, later in itertools.pairwise(bursts)), default=0.0)
    calm = sum(each.seconds for each in periods[last + 1 :])
    is_over, is_lull = (calm > max(least, 1.5 * pause) for least in (_CALM_SECONDS, _LULL_SECONDS))
    own = periods[first : last + 1 if is_over else None]
    lost, seconds = sum(each.lost.get(cause, 0.0) for each in own), sum(each.seconds for each in own)
    if is_over:
        return Spell(cause, own[0].start, own[-1].end, lost, seconds)
    return Spell(cause, own[0].start, None, lost, seconds, calm * is_lull)
