"""Samples where the training loop is while it waits for no batch: in its steps, and before each pass."""

import threading
import time
from collections.abc import Collection

from shardscope_telemetry import identity, machine, stacks
from shardscope_telemetry.findings import (
    COLLECTIVE,
    GARBAGE,
    LEAST_LONG_STEP,
    NO_CORE,
    Finding,
    Findings,
    Kind,
)
from shardscope_telemetry.garbage import collections
from shardscope_telemetry.redact import redact
from shardscope_telemetry.wire.status import Producer, live

_THREADS_SECONDS, _BUSY_CORES = 3.0, 0.4


class Loops:
    def __init__(self, kept: Findings) -> None:
        self._kept = kept
        self._looked_at = time.perf_counter()
        self._apart = self._looked_at, _apart()
        self._threads, self._threads_at = dict[int, float](), self._looked_at
        self._since_pass = Findings()  # which count only if another pass follows
        self._still = "", 0.0  # the line that it has stayed at since its last pass, and for how long

    def look(self, producers: Collection[Producer]) -> None:
        now = time.perf_counter()
        # Code that holds the GIL delays this look, and is still at the same line when it lets go.
        seconds, self._looked_at = now - self._looked_at, now
        trainers = {each.thread: each for each in producers if each.thread and each.stepping()}
        # Before anything that lets go of the GIL, or the loop would have moved on to where it next blocks.
        lines = [_line(thread, "step_line", each.dataset, seconds) for thread, each in trainers.items()]
        apart = self._part_of(seconds, now) if trainers else {}
        for seen, trainer in zip(lines, trainers.values(), strict=True):
            self._kept.add(seen._replace(value=max(seconds - sum(apart.values()), 0.0)))
            if lasted := trainer.long_step():
                self._kept.add(seen._replace(kind="long_step", value=lasted))
            for name in (name for name in apart if apart[name] > 0):
                self._kept.add(Finding("step_line", trainer.dataset, apart[name], time.time(), line=name))
        if (loop := live.get().loop) is None:
            return
        thread, dataset = loop
        if now - self._threads_at >= _THREADS_SECONDS:
            self._find_rivals(
                now, {thread, threading.main_thread().ident, *(each.thread for each in producers)}, dataset
            )
        if any(each.thread == thread for each in producers):
            for each in self._since_pass.greatest():
                self._kept.add(each)
            self._since_pass, self._still = Findings(), ("", 0.0)
        elif stacks.has_users_code(stacks.of_thread(thread)):  # and is no idle notebook
            self._since_pass.add(seen := _line(thread, "between_line", dataset, seconds))
            self._still = (seen.line, self._still[1] + seconds if seen.line == self._still[0] else 0.0)
            if seen.detail == COLLECTIVE and self._still[1] >= LEAST_LONG_STEP:
                self._kept.add(seen._replace(kind="long_step", value=self._still[1]))

    def _part_of(self, seconds: float, now: float) -> dict[str, float]:
        """What was no line's fault, at its rate since the last look that found a step."""
        (then, before), self._apart = self._apart, (now, _apart())
        return {
            name: (total - before[name]) * seconds / (now - then) for name, total in self._apart[1].items()
        }

    def _find_rivals(self, now: float, trainers: Collection[int | None], dataset: str) -> None:
        others = [
            each
            for each in threading.enumerate()
            if each.ident not in trainers and not each.name.startswith("shardscope")
        ]
        before, self._threads = self._threads, machine.seconds_by_thread() if others else {}
        seconds, self._threads_at = now - self._threads_at, now
        for each in (each for each in others if each.native_id in before.keys() & self._threads.keys()):
            cores = (self._threads[each.native_id or 0] - before[each.native_id or 0]) / seconds
            if cores >= _BUSY_CORES:
                self._kept.add(
                    _line(each.ident or 0, "rival", dataset, cores)._replace(detail=redact(each.name))
                )


def _apart() -> dict[str, float]:
    return {GARBAGE: collections.get().seconds(), NO_CORE: machine.queued_seconds("self")}


def _line(thread: int, kind: Kind, dataset: str, seconds: float) -> Finding:
    frames = stacks.of_thread(thread)
    detail = COLLECTIVE * stacks.may_await_ranks(frames, is_on_gpu=bool(identity.device()))
    return Finding(kind, dataset, seconds, time.time(), detail=detail, **stacks.sampled(frames)._asdict())
