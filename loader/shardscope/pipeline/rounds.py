"""Ends an epoch at the same step on every rank, where partitions run dry at times that nobody knows ahead.

A *round* is one batch from each partition of the job. Each rank votes on a round as soon as its own batches
for it are ready, which with workers is some steps before the trainer wants them.
"""

import threading
import time
from collections import deque
from collections.abc import Iterator
from typing import Protocol

from shardscope.pipeline.cursors import partition_cursor
from shardscope.pipeline.deliveries import Delivery
from shardscope.plan.state import PassState
from shardscope_telemetry import catalogue
from shardscope_telemetry.emit import events

_COUNTING_SECONDS = 2.0  # spent on what an epoch's end drops; the rest is estimated
_WORTH_A_WARNING = 0.01
_UNLIKE = (
    "Fewer partitions (one for each worker, unless partitions= is given), shuffle=True and a manifest make "
    'them more alike. repeat() and uneven="keep" give every output equally often.'
)
_CARRIED = (
    "After a change of layout, each block that was open goes whole to one partition. A smaller block_bytes= "
    'makes partitions more alike, and uneven="pad" or "keep" loses nothing.'
)


class Ballot(Protocol):
    def cast(self, round: int, yes: bool) -> None:
        """From any thread. It never waits for another rank."""

    def result(self, round: int, own: bool) -> bool:
        """Waits for the other ranks' votes, as far as they matter."""


class Rounds:
    """With "drop", a rank votes yes if all its partitions have a batch; with "pad", if any has a new one."""

    def __init__(self, state: PassState, dealt: int, ballot: Ballot | None) -> None:
        """`dealt` is how many batches the job has had from these partitions."""
        self._layout, self._dealt, self._ballot = state.layout, dealt, ballot
        self._size = state.layout.ranks * state.layout.workers
        self._has_carried = bool(state.carried)
        self._pads = state.layout.uneven == "pad"
        self._ready = [  # the batches that each partition has made
            partition_cursor(state.cursors.get(str(at))).batches for at in range(state.layout.workers)
        ]
        self._rounds_with_new_data = 0  # in which some partition gives more than repeats
        self._dry: int | None = None  # the first round that some partition cannot fill
        self._agreed = self._voted = -(-dealt // self._size)  # a round that has begun was agreed on
        self._lock = threading.Lock()

    def note(self, delivery: Delivery) -> None:
        """From the thread that receives it. A delivery may be noted twice."""
        with self._lock:
            if delivery.cursor is None:
                made = self._ready[delivery.partition]
                self._dry = made if self._dry is None else min(self._dry, made)
            else:
                made = delivery.cursor.batches
                self._ready[delivery.partition] = max(self._ready[delivery.partition], made)
                if delivery.repeats < delivery.samples:
                    self._rounds_with_new_data = max(self._rounds_with_new_data, made)
            while self._voted < min(self._ready) or self._voted == self._dry:
                if self._ballot:
                    self._ballot.cast(self._voted, self._own_vote(self._voted))
                self._voted += 1

    def agreed(self, deliveries: Iterator[Delivery], dataset: str) -> Iterator[Delivery]:
        waiting: deque[Delivery] = deque()
        given = 0
        while True:
            # After a change of layout, one step of the job may reach into the next round.
            round = (self._dealt + (0 if self._pads else self._layout.ranks - 1)) // self._size
            while self._voted <= round or not waiting:
                if (delivery := next(deliveries, None)) is None:
                    break
                self.note(delivery)
                waiting.append(delivery)
            if round >= self._agreed and not self._goes_on(round):
                break
            self._agreed, self._dealt = round + 1, self._dealt + self._layout.ranks
            given += waiting[0].samples
            yield waiting.popleft()
        if not self._pads:
            count_dropped(waiting, deliveries, given, dataset, _CARRIED if self._has_carried else _UNLIKE)

    def _own_vote(self, round: int) -> bool:
        return round < self._rounds_with_new_data if self._pads else self._dry is None or round < self._dry

    def _goes_on(self, round: int) -> bool:
        own = self._own_vote(round)
        # One no ends the epoch under "drop", and one yes prolongs it under "pad".
        return own if self._ballot is None or own == self._pads else self._ballot.result(round, own)


def count_dropped(
    waiting: deque[Delivery], rest: Iterator[Delivery], given: int, dataset: str, advice: str = _UNLIKE
) -> None:
    deadline = time.monotonic() + _COUNTING_SECONDS
    dropped, latest = 0.0, dict[int, Delivery]()
    while delivery := waiting.popleft() if waiting else next(rest, None):
        dropped += delivery.samples
        latest[delivery.partition] = delivery._replace(batch=None)
        if time.monotonic() > deadline:
            break
    for each in latest.values():
        if each.cursor is not None and each.share_read:
            dropped += each.cursor.batches * each.samples * (1 / each.share_read - 1)
    events.add(catalogue.SAMPLES_SKIPPED, round(dropped), dataset=dataset, reason="uneven")
    warn_of_share(dataset, "dropped", dropped, given + dropped, advice)


def warn_of_share(dataset: str, what: str, count: float, total: float, advice: str = _UNLIKE) -> None:
    if count > _WORTH_A_WARNING * total:
        events.note(
            "warning",
            f"To keep the partitions in step, over 1% of this rank's outputs were {what}. {advice}",
            dataset=dataset,
            outputs=round(count),
            of=round(total),
        )
