"""A light sampling of the user's code, from another thread: its hottest lines and largest samples."""

import sys
import time
from collections.abc import Iterable
from typing import Any

from shardscope_telemetry import identity, stacks
from shardscope_telemetry.findings import Finding
from shardscope_telemetry.redact import public_url, redact
from shardscope_telemetry.wire.recorder import Recorder
from shardscope_telemetry.wire.status import LOOK_SECONDS, NO_ITEM, Status

_LOOKS_A_SIZING = 10
_MOST_SIZED = 256
_ARRAYS = ("memoryview", "ndarray", "Tensor")


class Sampler:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._looks = 0
        self._held_before: dict[int, int] = {}  # by thread, the id of its items

    def look(self, threads: Iterable[tuple[int, str, Status]]) -> None:
        self._looks += 1
        before, self._held_before = self._held_before, {}
        for thread, dataset, status in threads:
            if status.in_hand is None or status.in_hand.index[0] == NO_ITEM:
                continue
            items, worker = status.in_hand.items, identity.worker()
            line = stacks.users_line(stacks.frames_of(sys._current_frames().get(thread)))
            self._recorder.add_finding(Finding("hot_line", dataset, LOOK_SECONDS, time.time(), line=line))
            self._held_before[thread] = id(items)
            # Batches that take long are always sized, since a huge sample is what makes them so.
            if items and (before.get(thread) == id(items) or self._looks % _LOOKS_A_SIZING == 0):
                sized = ((_size(value), name) for value, name in items[:_MOST_SIZED])
                size, name = max(sized, key=lambda each: each[0])
                url, sample = public_url(name[1]), redact(str(name[0]))
                if size:
                    found = Finding("large_sample", dataset, size, time.time(), worker, url, sample)
                    self._recorder.add_finding(found)


def _size(value: Any) -> int:
    """The bytes of a sample's own fields. It calls no code of the user's."""
    fields: Iterable[Any] = list(value.values()) if type(value) is dict else [value]
    return sum(
        len(each) if type(each) in (bytes, str) else each.nbytes if type(each).__name__ in _ARRAYS else 0
        for each in fields
    )
