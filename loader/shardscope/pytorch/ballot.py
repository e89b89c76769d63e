"""The ranks' votes on an epoch's end, in their process group's store, where no collective can hang.

A vote is a fact about the data, the epoch and the layout. So it is cast once, and holds for every pass.
"""

import contextlib
import multiprocessing.util
import os
import time
import weakref
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

from shardscope.errors import ConfigurationError
from shardscope.pipeline.definition import Pipeline
from shardscope.plan import stable
from shardscope.plan.state import PassState
from shardscope_telemetry.emit import events, trainer
from shardscope_telemetry.identity import store_of

_YES = 1 << 32  # a round's counter holds the votes in its low bits, and the yeses above them
_KEPT_ROUNDS = 4096
_GRACE_SECONDS = 2.0  # for a rank that left one pass to begin the next
_LONG_SECONDS = 30.0

# Datasets may differ only in their functions, so ranks tell them apart by the order of their first use.
_uses = Counter[str]()
_ballots: "weakref.WeakKeyDictionary[Pipeline, tuple[int, dict[Any, StoreBallot]]]" = (
    weakref.WeakKeyDictionary()
)


def ballot_for(pipeline: Pipeline, state: PassState, group: Any) -> "StoreBallot":
    ranks = state.layout.ranks
    if not (dist.is_available() and dist.is_initialized()):
        raise ConfigurationError(
            f"The {ranks} ranks must agree on when an epoch of {pipeline.name!r} ends, and there is no "
            "process group. Call torch.distributed.init_process_group() first; or use batches_per_epoch= or "
            'repeat(), or uneven="keep" if uneven steps are fine.'
        )
    voters = dist.get_world_size(group)
    if voters != ranks and (group is None or voters < ranks):
        raise ConfigurationError(
            f"{pipeline.name!r} is split between {ranks} ranks, and the process group has {voters}. Pass the "
            "data-parallel group to the DataLoader as process_group=."
        )
    if pipeline not in _ballots:
        kind = stable.digest(pipeline.identity(), [stage.name for stage in pipeline.stages])
        _uses[kind] += 1
        _ballots[pipeline] = stable.number(kind, _uses[kind]), {}
    (name, known), group = _ballots[pipeline], group or dist.group.WORLD
    restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT")  # torchrun's store outlives its ranks
    key = stable.digest(
        name, restarts, state.epoch, vars(state.layout), state.opened, state.carried, len(state.history)
    )
    if (key, id(group)) not in known:
        known[key, id(group)] = StoreBallot(group, f"shardscope/{key[:24]}", state.layout.uneven == "pad")
    return known[key, id(group)]


class StoreBallot:
    def __init__(self, group: Any, prefix: str, pads: bool) -> None:
        self._store, self._prefix, self._pads = store_of(group), prefix, pads
        self._voters, self._tidies = group.size(), group.rank() == 0
        self._cast: set[int] = set()
        self._agreed = -1  # every round up to this one is part of the epoch
        self._passes = 0
        self._has_left = self._alone = False

    @contextlib.contextmanager
    def attended(self) -> Iterator[None]:
        """Around a pass. A rank that leaves before the epoch's end is not waited for."""
        self._passes += 1
        self._mark_left(False)
        leave = multiprocessing.util.Finalize(None, self._mark_left, (True,), exitpriority=20)
        finished = False
        try:
            yield
            finished = True
        finally:
            self._passes -= 1
            if finished or self._passes:
                leave.cancel()
            else:
                leave()

    def cast(self, round: int, yes: bool) -> None:
        if round not in self._cast and round > self._agreed - _KEPT_ROUNDS:
            self._cast.add(round)
            self._cast.discard(round - 2 * _KEPT_ROUNDS)
            self._add(round, 1 + _YES * yes)

    def result(self, round: int, own: bool) -> bool:
        began, pause, absent_since = time.monotonic(), 0.0001, None
        while round > self._agreed:
            if (counter := self._add(round, 0)) is None:
                return own
            yeses, votes = divmod(counter, _YES)
            if votes >= self._voters or (yeses if self._pads else yeses < votes):
                if not (yeses if self._pads else yeses == votes):
                    return False
                break
            now, absent = time.monotonic(), bool(self._add("left", 0))
            absent_since = (absent_since or now) if absent else None
            self._alone = absent and (self._alone or now - (absent_since or now) > _GRACE_SECONDS)
            if self._alone:
                return own
            if now - began > _LONG_SECONDS:
                events.note_once(
                    "warning",
                    "Waiting for another rank's batch. If that rank lacks data, diagnose() names it. If not: "
                    "every rank must loop over this loader, so to read on one alone, build its dataset with "
                    "world_size=1. A rank that has left its loop but keeps the iterator must close() it.",
                )
            trainer.waits_for("other_rank")
            time.sleep(pause := min(pause * 1.5, 0.02))
        self._agreed = max(self._agreed, round)
        if self._tidies and round >= _KEPT_ROUNDS:
            with contextlib.suppress(RuntimeError):
                self._store.delete_key(f"{self._prefix}/{round - _KEPT_ROUNDS}")
        return True

    def _mark_left(self, left: bool) -> None:
        if left != self._has_left:
            self._has_left = left
            self._add("left", 1 if left else -1)

    def _add(self, key: object, amount: int) -> int | None:
        """None once the store has gone with the rank that hosted it."""
        try:
            return int(self._store.add(f"{self._prefix}/{key}", amount))
        except RuntimeError:
            return None
