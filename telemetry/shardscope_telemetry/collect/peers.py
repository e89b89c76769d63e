"""The job's lost time while it runs, from all ranks' steps, through the process group's store.

There is no collective, and no call that waits for another rank: a key is read only once it is known to exist.
Each rank posts the steps that are not yet settled. Rank 0 settles those that all have done.
"""

import contextlib
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from shardscope_telemetry import periods
from shardscope_telemetry.catalogue import JOB_WAIT
from shardscope_telemetry.identity import Placement, close_life, life_in, store_of
from shardscope_telemetry.steps import (
    JobLoss,
    Loss,
    Member,
    Steps,
    by_loader,
    job_loss,
    longest_losses,
)
from shardscope_telemetry.wire import quick_json
from shardscope_telemetry.wire.recorder import Recorder

_LIVES = "shardscope/waits/lives"
_PATIENCE_SECONDS = 1.0
_MOST_OF_A_CORE = 0.01  # for posts at the ends of passes
_RANKS_A_SECOND = 100  # so that a large job loads its store no more than a small one
_FEW_RANKS = 16  # up to this, any rank that is asked adds up the latest posts itself


class Settled(NamedTuple):
    """Rank 0's sum so far."""

    first: Sequence[int] = ()  # each loader's first step that is not settled
    settled: dict[Loss, float] = {}  # noqa: RUF012 - never changed


def settle(members: dict[int, Member], before: Settled) -> Settled:
    settled, first = defaultdict[Loss, float](float, before.settled), []
    for at, ranks in enumerate(by_loader({rank: each.loaders for rank, each in members.items()})):
        start = before.first[at] if at < len(before.first) else 0
        first.append(max(start, min(each.done for each in ranks.values()) - 1))
        for loss, seconds in longest_losses(ranks, start, first[-1]).items():
            settled[loss] += seconds
    return Settled(first, dict(settled))


def _group_store() -> Any:
    """Looked up each time, since a reference would keep the store's port open after the group has gone."""
    distributed: Any = sys.modules.get("torch.distributed")
    is_up = getattr(distributed, "is_initialized", None)
    return store_of(distributed.group.WORLD) if is_up and is_up() else None


class Peers:
    def __init__(
        self, place: Placement, own: Callable[[Sequence[int], bool], Member], recorder: Recorder
    ) -> None:
        self.job: JobLoss | None = None
        self.place, self._own, self._recorder = place, own, recorder
        self._rank, self._size = place.rank, place.world_size
        self._life = 0
        self._tally, self._booked = Settled(), defaultdict[str, float](float)
        self._posted: Member | None = None
        self._woken, self._closed = threading.Event(), False
        self._rests_until = 0.0
        self._askers: list[threading.Event] = []
        self._thread = threading.Thread(target=self._run, name="shardscope-peers", daemon=True)
        self._thread.start()

    def post_soon(self) -> None:
        """Unless it has only just done so: a loop of short passes must not keep this thread busy."""
        if time.monotonic() >= self._rests_until:
            self._woken.set()

    def refresh(self) -> JobLoss | None:
        """The latest figure. A store that does not answer costs the caller a second."""
        self._askers.append(answered := threading.Event())
        self._woken.set()
        answered.wait(0 if self._closed else _PATIENCE_SECONDS)
        return self.job

    def close(self, patience: float = _PATIENCE_SECONDS) -> None:
        """A thread that is inside torch when the interpreter ends would abort the process."""
        self._closed = True
        self._woken.set()
        self._thread.join(patience)

    def _run(self) -> None:
        while True:
            woken = self._woken.wait(max(periods.EXCHANGE, self._size / _RANKS_A_SECOND))
            self._woken.clear()
            if self._closed:
                return
            askers = [self._askers.pop() for _ in range(len(self._askers))]
            began = time.thread_time()
            with contextlib.suppress(Exception):  # the store goes with the rank that hosts it
                self._exchange(self._own(self._tally.first, woken and not askers), bool(askers))
            if woken and not askers:
                self._rests_until = time.monotonic() + (time.thread_time() - began) / _MOST_OF_A_CORE
            for each in askers:
                each.set()

    def _exchange(self, own: Member, asked: bool) -> None:
        if self._size == 1:
            self._add_up({0: own})
            return
        news = self._posted is None or (own.seconds, own.held) != (self._posted.seconds, self._posted.held)
        if not (news or asked or self._rank == 0) or (store := _group_store()) is None:
            return
        self._life = life_in(store, _LIVES)
        is_known = store.check([self._key(self._rank)])
        store.set(self._key(self._rank), quick_json.line(own))
        if not is_known:
            store.append(self._key("ranks"), f"{self._rank} ")
        self._posted = own
        members = self._members(store) if self._rank == 0 or (asked and self._size <= _FEW_RANKS) else None
        if members and self._rank == 0:
            if len(members) == self._size:
                close_life(store, _LIVES, self._life)
            self._add_up(members)
            if self._size <= _FEW_RANKS:
                rows = [[*loss, seconds] for loss, seconds in self._tally.settled.items()]
                store.set(self._key("settled"), quick_json.line([*rows, self._tally.first]))
            store.set(self._key("job"), quick_json.line([self._tally.first, self.job]))
            return
        if store.check([self._key("job")]):
            first, job = quick_json.loads(store.get(self._key("job")))
            self._tally, self.job = Settled(first), JobLoss.from_json(job)
        if members and len(members) > 1:
            key = self._key("settled")
            *settled, first = quick_json.loads(store.get(key)) if store.check([key]) else [[]]
            self.job = job_loss(members, {Loss(rank, cause): lost for rank, cause, lost in settled}, first)

    def _members(self, store: Any) -> dict[int, Member]:
        ranks = [int(word) for word in store.get(self._key("ranks")).split()]
        posts = map(quick_json.loads, store.multi_get([self._key(rank) for rank in ranks]))
        return {
            rank: Member(host, stage, seconds, [Steps(*each) for each in loaders], *more)
            for rank, (host, stage, seconds, loaders, *more) in zip(ranks, posts, strict=True)
        }

    def _add_up(self, members: dict[int, Member]) -> None:
        # A rank that has yet to post may have had the longest wait of the first steps.
        if len(members) == self._size or max(each.seconds for each in members.values()) > 60:
            self._tally = settle(members, self._tally)
        self.job = job_loss(members, self._tally.settled, self._tally.first)
        # A step under way may yet go to another cause. The counter cannot fall, so it keeps to the total.
        room = self.job.lost - sum(self._booked.values())
        for cause, seconds in self.job.causes.items():
            if (more := min(seconds - self._booked[cause], room)) > 0:
                self._booked[cause] += more
                room -= more
                self._recorder.add(JOB_WAIT, more, {"cause": cause})

    def _key(self, name: object) -> str:
        return f"shardscope/waits/{self._life}/{name}"
