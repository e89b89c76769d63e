"""Follows what each producer of batches does, from its status, and fetches its stack if it stays there."""

import contextlib
import time
from collections.abc import Sequence
from dataclasses import dataclass

from shardscope_telemetry import periods, stacks
from shardscope_telemetry.redact import public_url, redact
from shardscope_telemetry.wire.channel import SILENT_SECONDS
from shardscope_telemetry.wire.messages import ProcessState
from shardscope_telemetry.wire.status import ALL_ITEMS, ENTERED, NO_ITEM, Producer


@dataclass(eq=False)
class Stretch:
    """A producer's time on one thing: a sample, a call for several, or a stay in a stage."""

    producer: Producer
    position: tuple[str, float, int]
    began: float  # perf_counter()
    seconds: float = 0.0
    url: str = ""
    sample: str = ""
    frames: Sequence[stacks.Frame] = ()
    after: float = 0.0  # the seconds of a long call that came just before it

    @property
    def stage(self) -> str:
        return self.position[0]

    @property
    def together(self) -> bool:
        return self.position[2] == ALL_ITEMS

    @property
    def line(self) -> str:
        return stacks.users_line(self.frames)

    @property
    def subject(self) -> str:
        return f"{self.sample} and others" if self.together and self.sample else self.sample


def _position(producer: Producer) -> tuple[str, float, int]:
    status = producer.status
    return status.stage, status.numbers[ENTERED], status.in_hand.index[0] if status.in_hand else NO_ITEM


def follow(producer: Producer, before: Stretch | None, now: float) -> Stretch:
    """The stretch that the producer is in: `before` if it has not moved on."""
    position = stage, entered, index = _position(producer)
    if before is None or before.position != position:
        stretch = Stretch(producer, position, now if index >= 0 else entered)
        if before and before.sample:
            stretch.after = before.seconds
        elif before and before.position[2] == NO_ITEM and before.seconds < periods.LOOK:
            stretch.after = before.after  # the last look fell between two calls
        if stage in ("storage", "credentials"):
            stretch.url = public_url(producer.status.awaited_url)
    else:
        stretch = before
        # Only of a producer that stands still, which is not in the middle of writing its samples' names.
        if index != NO_ITEM and not stretch.sample and producer.status.in_hand:
            with contextlib.suppress(Exception):
                sample, _ = producer.status.in_hand.read()
                if sample and _position(producer) == position:
                    stretch.sample, stretch.url = redact(str(sample[0])), public_url(sample[1])
    stretch.seconds = max(now - stretch.began, 0.0)
    return stretch


def fetch_stack(stretch: Stretch, processes: Sequence[ProcessState]) -> None:
    """A worker's reports carry its stack. One that holds the GIL cannot report, and is sent a signal."""
    producer, frames = stretch.producer, list[stacks.Frame]()
    state = next((each for each in processes if each.pid == producer.pid), None)
    silence = time.monotonic() - state.heard_at if state else stretch.seconds
    if producer.thread is not None:
        frames = stacks.of_thread(producer.thread)
    elif state and silence < min(stretch.seconds, SILENT_SECONDS) and state.stack:
        frames = state.stack
    elif not stretch.frames and min(silence, stretch.seconds) >= SILENT_SECONDS:
        frames = producer.dump_stack()
    if frames and _position(producer) == stretch.position:
        stretch.frames = frames
