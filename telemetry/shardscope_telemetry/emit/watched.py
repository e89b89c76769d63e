"""What can be told about another library's loader from outside: whether it uses the CPU while we wait."""

import contextlib
import multiprocessing
import os
import subprocess
import sys
from collections.abc import Iterable, Iterator
from time import perf_counter, process_time
from typing import TypeVar

from shardscope_telemetry.catalogue import WATCHED_WAIT
from shardscope_telemetry.emit import events

T = TypeVar("T")

# Reading the workers' CPU time takes a file on Linux and a process elsewhere.
_LOOK_SECONDS = 0.2 if sys.platform == "linux" else 2.0


def _children_cpu() -> dict[int, float]:
    """The seconds that each child process has spent on a core, or queueing for one."""
    pids = [child.pid for child in multiprocessing.active_children() if child.pid]
    seconds = {}
    if sys.platform == "linux":
        for pid in pids:
            with contextlib.suppress(OSError, ValueError), open(f"/proc/{pid}/stat") as file:
                fields = file.read().rpartition(")")[2].split()
                seconds[pid] = (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK") + _queued(pid)
    elif pids:
        with contextlib.suppress(OSError, ValueError):
            command = ["ps", "-o", "pid=,time=", "-p", ",".join(map(str, pids))]
            for line in subprocess.run(command, capture_output=True, text=True).stdout.splitlines():
                number, clock = line.split()
                seconds[int(number)] = sum(float(n) * 60**i for i, n in enumerate(clock.split(":")[::-1]))
    return seconds


def _queued(process: int | str) -> float:
    """Without this, a loader with more workers than cores would seem to be blocked."""
    with contextlib.suppress(OSError, ValueError, IndexError), open(f"/proc/{process}/schedstat") as file:
        return int(file.read().split()[1]) / 1e9
    return 0.0


class _Waits:
    """The waits since the last look at the workers."""

    def __init__(self, dataset: str) -> None:
        self.waited = self.own_cpu = 0.0
        self.since = perf_counter()
        self._dataset = dataset
        self._children = _children_cpu()
        self._own_queued = _queued("thread-self")

    def workers_have_started(self) -> bool:
        return bool(_children_cpu().keys() - self._children.keys())

    def record(self) -> None:
        now, children, queued = perf_counter(), _children_cpu(), _queued("thread-self")
        busiest = max((cpu - self._children.get(pid, 0.0) for pid, cpu in children.items()), default=0.0)
        others = max(busiest, queued - self._own_queued) / max(now - self.since, 1e-9)
        computing = min(self.waited, self.own_cpu + self.waited * others)
        events.add(WATCHED_WAIT, computing, dataset=self._dataset, state="computing")
        events.add(WATCHED_WAIT, self.waited - computing, dataset=self._dataset, state="blocked")
        self.waited = self.own_cpu = 0.0
        self.since, self._children, self._own_queued = now, children, queued


def classified(batches: Iterable[T], dataset: str) -> Iterator[T]:
    """The same batches, with each wait put down to starting, computing or being blocked."""
    waits, first = _Waits(dataset), True
    asked, cpu = perf_counter(), process_time()
    try:
        for batch in batches:
            now = perf_counter()
            if first and waits.workers_have_started():
                events.add(WATCHED_WAIT, now - asked, dataset=dataset, state="starting")
                waits = _Waits(dataset)
            else:
                waits.waited += now - asked
                waits.own_cpu += process_time() - cpu
                if now - waits.since >= _LOOK_SECONDS:
                    waits.record()
            first = False
            yield batch
            asked, cpu = perf_counter(), process_time()
    finally:
        if not sys.is_finalizing():  # a pass left open is closed after the builtins have gone
            waits.record()
