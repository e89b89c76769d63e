"""A light sampling of the user's code, from another thread: its hottest lines and largest samples."""

import contextlib
import time
from collections.abc import Iterable
from typing import Any, NamedTuple

from shardscope_telemetry import identity, periods, stacks
from shardscope_telemetry.collect.causes import LEAST_OUTLIER_SECONDS
from shardscope_telemetry.findings import Finding, circumstance
from shardscope_telemetry.redact import public_url, redact
from shardscope_telemetry.wire.recorder import Recorder
from shardscope_telemetry.wire.status import ALL_ITEMS, ENTERED, NO_ITEM, Status

_LOOKS_A_SIZING = 5
_MOST_SIZED, _MANY_FIELDS = 256, 100
_AS_ONE_ARRAY = "those values stored as one array, in place of many columns or members of a tar"
_ARRAYS = ("memoryview", "ndarray", "Tensor")


class Call(NamedTuple):
    """Of the user's code."""

    sample: str = ""
    url: str = ""
    together: bool = False
    began: float = 0.0  # perf_counter(), when it was first seen


class Sampler:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.starting: dict[int, str] = {}  # the threads in the user's code before a pass, with their dataset
        self._looks = 0
        self._held_before: dict[int, int] = {}  # by thread, the id of its items
        self._calls: dict[int, tuple[object, float]] = {}  # by thread, where it is and since when

    def look(self, threads: Iterable[tuple[int, str, Status, bool, str]]) -> None:
        self._looks += 1
        for thread, dataset in self.starting.copy().items():
            self._add_line(thread, dataset, "startup")
        before, self._held_before = self._held_before, {}
        calls, self._calls = self._calls, {}
        for thread, dataset, status, is_first, work in threads:
            if status.in_hand is None or status.in_hand.index[0] == NO_ITEM:
                continue
            place = _place(status)
            self._calls[thread] = (
                calls[thread] if calls.get(thread, [0])[0] == place else (place, time.perf_counter())
            )
            items, worker = status.in_hand.items, identity.worker()
            seen = self._add_line(thread, dataset, status.stage, work)
            if is_first and worker is not None and status.in_hand.index[0] in (0, ALL_ITEMS):
                self._recorder.add_finding(seen._replace(kind="first_call"))
            if items and type(first := items[0][0]) is dict and len(first) >= _MANY_FIELDS:
                fact = f"A sample has {len(first):,} fields, and each is parsed into a Python object."
                self._recorder.add_finding(circumstance(dataset, "fields", fact, _AS_ONE_ARRAY))
            self._held_before[thread] = id(items)
            # Batches that take long are always sized, since a huge sample is what makes them so.
            if items and (before.get(thread) == id(items) or self._looks % _LOOKS_A_SIZING == 0):
                sized = ((_size(value), name) for value, name in items[:_MOST_SIZED])
                size, name = max(sized, key=lambda each: each[0])
                url, sample = public_url(name[1]), redact(str(name[0]))
                if size:
                    found = Finding("large_sample", dataset, size, time.time(), worker, url, sample)
                    self._recorder.add_finding(found)

    def _add_line(self, thread: int, dataset: str, stage: str, work: str = "") -> Finding:
        where = stacks.sampled_in_stage(thread, work)._asdict()
        seen = Finding("hot_line", dataset, periods.LOOK, time.time(), detail=stage, **where)
        self._recorder.add_finding(seen)
        return seen

    def long_call(self, thread: int, status: Status) -> Call:
        """For the reports of torch's workers, into which the rank cannot see."""
        place, began = self._calls.get(thread, (None, time.perf_counter()))
        if status.in_hand and time.perf_counter() - began >= LEAST_OUTLIER_SECONDS:
            with contextlib.suppress(Exception):  # what it looks at changes under it
                sample, _ = status.in_hand.read()
                if sample and place == _place(status):
                    together = status.in_hand.index[0] == ALL_ITEMS
                    return Call(redact(str(sample[0])), public_url(sample[1]), together, began)
        return Call()


def _place(status: Status) -> tuple[float, int]:
    return status.numbers[ENTERED], status.in_hand.index[0] if status.in_hand else NO_ITEM


def _size(value: Any) -> int:
    """The bytes of a sample's own fields. It calls no code of the user's."""
    fields: Iterable[Any] = list(value.values()) if type(value) is dict else [value]
    return sum(
        len(each) if type(each) in (bytes, str) else each.nbytes if type(each).__name__ in _ARRAYS else 0
        for each in fields
    )
