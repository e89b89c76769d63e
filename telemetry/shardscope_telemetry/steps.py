"""The time that each optimizer step lost, and the job's lost time: the sum of each step's longest loss.

A long run has too many steps to keep. So a rank keeps all its long losses, and the short ones of a sample of
steps that is the same on every rank. Long losses then add up exactly, and short ones are estimated.
"""

import itertools
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from shardscope_telemetry.vitals import Readings, side_of, worse

MAX_STEPS = 4096  # for each loader


class Steps(NamedTuple):
    """One loader's on one rank."""

    done: int
    floor: float  # every loss of this many seconds is here
    stride: int  # and the shorter ones of one step in this many
    losses: Iterable[tuple[int, float, str]]  # step, seconds, cause


class Loss(NamedTuple):
    rank: int
    cause: str


def _is_sampled(step: int, stride: int) -> bool:
    """Scattered, since every nth step might always be the same worker's."""
    return (step * 0x9E3779B1 & 0xFFFFFFFF) * stride < 1 << 32


class StepLog:
    def __init__(self) -> None:
        self.done = 0
        self._floor, self._stride = 0.001, 1
        self._losses: dict[int, tuple[int, float, str]] = {}
        self._latest = -1, 0.0, ""  # which may yet grow
        self._latest_causes: dict[str, float] | None = None  # once it has several pieces

    def add(self, pieces: Iterable[tuple[int, float, str]]) -> None:
        """Step, seconds and cause. A step's loss may come in pieces, and goes to its largest cause."""
        losses = self._losses
        for piece in pieces:
            step, seconds, cause = piece
            if step == self._latest[0]:
                causes = self._latest_causes = self._latest_causes or {self._latest[2]: self._latest[1]}
                causes[cause] = causes.get(cause, 0.0) + seconds
                self._latest = step, sum(causes.values()), max(causes, key=causes.__getitem__)
                continue
            if self._is_wanted(latest := self._latest):
                losses[latest[0]] = latest
                while len(losses) >= MAX_STEPS:
                    self._thin()
            self._latest, self._latest_causes = piece, None

    def steps(self, first: int = 0) -> Steps:
        known = itertools.chain([self._latest], reversed(self._losses.values()))
        losses = list(itertools.takewhile(lambda each: each[0] >= first, known))
        return Steps(self.done, self._floor, self._stride, losses[::-1])

    def _thin(self) -> None:
        if sum(seconds >= self._floor for _, seconds, _ in self._losses.values()) > MAX_STEPS // 2:
            self._floor *= 2
        else:
            self._stride *= 2
        for loss in list(itertools.filterfalse(self._is_wanted, self._losses.values())):
            del self._losses[loss[0]]

    def _is_wanted(self, loss: tuple[int, float, str]) -> bool:
        return loss[1] >= self._floor or (loss[1] > 0 and _is_sampled(loss[0], self._stride))


def longest_losses(
    ranks: Mapping[int, Steps], first: int = 0, end: float = float("inf")
) -> dict[Loss, float]:
    """The seconds that the job lost in these steps of one loader, by the rank that lost most in each."""
    floor, stride = max(each.floor for each in ranks.values()), max(each.stride for each in ranks.values())
    longest: dict[int, tuple[float, int, str]] = {}
    for rank, steps in ranks.items():
        for step, seconds, cause in steps.losses:
            if first <= step < end and cause != "other_rank" and seconds > longest.get(step, (0,))[0]:
                longest[step] = seconds, rank, cause
    lost = defaultdict[Loss, float](float)
    for step, (seconds, rank, cause) in longest.items():
        if seconds >= floor:
            lost[Loss(rank, cause)] += seconds
        elif _is_sampled(step, stride):
            lost[Loss(rank, cause)] += seconds * stride
    return lost


def by_loader(ranks: Mapping[int, Sequence[Steps]]) -> list[dict[int, Steps]]:
    """Loaders are matched by the order of their first use, since ranks may name them differently."""
    count = max(map(len, ranks.values()), default=0)
    return [{rank: own[at] for rank, own in ranks.items() if at < len(own)} for at in range(count)]


_MOST_LAGGARDS = 8
_STRAGGLING_SHARE = 0.2
_DEADLOCK_SECONDS = 3.0  # far more than the hosts' clocks differ


class Laggard(NamedTuple):
    rank: int
    host: str
    cause: str
    stage: str
    seconds: float  # that the job lost to it
    page: str = ""  # the address of its live page, without the token
    unlike: str = ""  # the worst one's vital signs that are far worse than the other ranks'
    alike: int = 0  # the other ranks that wait at least half as long as the worst one


class Straggler(NamedTuple):
    """A rank whose own steps take longer, so that the others wait for it in their collectives."""

    rank: int
    host: str
    share: float  # of the others' steps
    lines: str  # that its steps are at
    extra: int = 0  # batches from loaders that the others do not have


class Deadlock(NamedTuple):
    """All ranks were in collectives at once, and not in the same one."""

    until: float  # seconds since 1970
    seconds: float
    places: str  # a rank for each of the first few lines


class JobLoss(NamedTuple):
    seconds: float  # in the training loop
    causes: Mapping[str, float]  # seconds lost
    laggards: Sequence[Laggard]  # the worst few, worst first
    ranks: int
    # While it stands still: the rank that holds it up (None if all are alike), its host, the cause, seconds.
    halt: tuple[int | None, str, str, float] | None = None
    straggler: Straggler | None = None
    deadlock: Deadlock | None = None

    @classmethod
    def from_json(cls, fields: Sequence[Any]) -> "JobLoss":
        job = cls(*fields)
        return job.with_laggards([Laggard(*each) for each in job.laggards])

    def with_laggards(self, laggards: Sequence[Laggard]) -> "JobLoss":
        """For one read from JSON, whose other parts are still lists."""
        return self._replace(
            laggards=laggards,
            straggler=self.straggler and Straggler(*self.straggler),
            deadlock=self.deadlock and Deadlock(*self.deadlock),
        )

    @property
    def lost(self) -> float:
        return sum(self.causes.values())

    def since(self, earlier: "JobLoss") -> "JobLoss":
        before = {each.rank: each.seconds for each in earlier.laggards}
        # A rank that was not listed then may have lost as much as the last that was.
        unlisted = min(before.values()) if len(before) == _MOST_LAGGARDS else 0.0
        laggards = [
            each._replace(seconds=each.seconds - before.get(each.rank, unlisted)) for each in self.laggards
        ]
        causes = {
            cause: max(lost - earlier.causes.get(cause, 0.0), 0.0) for cause, lost in self.causes.items()
        }
        laggards.sort(key=lambda each: -each.seconds)
        return self._replace(seconds=self.seconds - earlier.seconds, causes=causes, laggards=laggards)

    @property
    def share(self) -> float:
        return min(self.lost / self.seconds, 1.0) if self.seconds > 0 else 0.0


class Member(NamedTuple):
    """What the job's figure needs of a rank."""

    host: str
    stage: str  # that it waited on most
    seconds: float  # in the training loop
    loaders: Sequence[Steps]
    page: str = ""
    halt: tuple[float, str, str] | None = None  # a long wait or step under way: seconds, cause, line of code
    vitals: Readings = {}  # noqa: RUF012 - never changed
    waited: float = 0.0  # for data
    loop: tuple[float, str] | None = None  # the share of its steps in collectives, and their other lines
    held: tuple[float, float, str] | None = None  # its latest long collective: until when, seconds, line


def _straggler(members: Mapping[int, Member]) -> Straggler | None:
    loops = sorted((*each.loop, rank) for rank, each in members.items() if each.loop)
    if len(loops) < max(len(members), 2):
        return None
    (own, lines, rank), *others = loops
    more = statistics.median(each[0] for each in others) - own
    if own > more / 2:
        return None  # it often waits for the others too
    shared = min(len(each.loaders) for each in members.values())
    extra = sum(each.done for each in members[rank].loaders[shared:])
    return Straggler(rank, members[rank].host, more, lines, extra) if more >= _STRAGGLING_SHARE else None


def _deadlock(members: Mapping[int, Member]) -> Deadlock | None:
    held = {rank: each.held for rank, each in sorted(members.items(), reverse=True) if each.held}
    ranks = {line: rank for rank, (_, _, line) in held.items()}
    if len(held) < len(members) or len(ranks) < 2:
        return None
    until = min(end for end, _, _ in held.values())
    seconds = until - max(end - seconds for end, seconds, _ in held.values())
    places = "; ".join(f"rank {ranks[line]} at {line}" for line in sorted(ranks, key=ranks.__getitem__)[:3])
    return Deadlock(until, seconds, places) if seconds >= _DEADLOCK_SECONDS else None


def _unlike(laggard: Laggard, members: Mapping[int, Member]) -> str:
    own, others = (
        members[laggard.rank].vitals,
        [e.vitals for rank, e in members.items() if rank != laggard.rank],
    )
    known = {name: [each[name] for each in others if name in each] for name in own}
    usual = {name: statistics.median(values) for name, values in known.items() if values}
    return worse(own, usual, side_of(laggard.cause), "others:")


def _halt(members: Mapping[int, Member]) -> tuple[int | None, str, str, float] | None:
    """Ranks that wait for one in a collective are in long steps too, so look for the one that differs."""
    halts = {rank: each.halt for rank, each in members.items() if each.halt}
    if not halts:
        return None
    if waiting := [rank for rank, (_, cause, _) in halts.items() if cause not in ("trainer", "other_rank")]:
        rank = max(waiting, key=halts.__getitem__)
        return rank, members[rank].host, halts[rank][1], halts[rank][0]
    lines = Counter(line for _, _, line in halts.values())

    def standing(rank: int) -> tuple[bool, int, int]:
        _, cause, line = halts.get(rank, (0, "", ""))
        done = sum(each.done for each in members[rank].loaders)
        return cause == "other_rank", done, lines[line] or len(members)

    first, *others = sorted(members, key=standing)
    seconds = max(seconds for seconds, _, _ in halts.values())
    if others and standing(others[0]) == standing(first):
        return (None, "", "trainer", seconds) if len(halts) == len(members) else None
    return first, members[first].host, "trainer", seconds


def job_loss(
    members: Mapping[int, Member], settled: Mapping[Loss, float] | None = None, first: Sequence[int] = ()
) -> JobLoss:
    """`settled` is what was lost before each loader's `first` step."""
    lost = defaultdict[Loss, float](float, settled or {})
    for at, ranks in enumerate(by_loader({rank: each.loaders for rank, each in members.items()})):
        for loss, seconds in longest_losses(ranks, first[at] if at < len(first) else 0).items():
            lost[loss] += seconds
    causes, of_rank = defaultdict[str, float](float), defaultdict[int, dict[str, float]](dict)
    for (rank, cause), seconds in lost.items():
        causes[cause] += seconds
        of_rank[rank][cause] = seconds
    laggards = [
        Laggard(
            rank, member.host, max(own, key=own.__getitem__), member.stage, sum(own.values()), member.page
        )
        for rank, own in of_rank.items()
        if (member := members.get(rank))
    ]
    seconds = max((each.seconds for each in members.values()), default=0.0)
    laggards.sort(key=lambda each: -each.seconds)
    for one in laggards[:1]:
        alike = sum(each.waited > members[one.rank].waited / 2 for each in members.values()) - 1
        laggards[0] = one._replace(unlike=_unlike(one, members), alike=max(alike, 0))
    worst = laggards[:_MOST_LAGGARDS]
    return JobLoss(
        seconds, dict(causes), worst, len(members), _halt(members), _straggler(members), _deadlock(members)
    )
