"""Why workers had no core. It reads every process of the host, so it looks only while that costs time."""

import contextlib
import math
import os
import time
from collections import Counter
from collections.abc import Collection, Iterator

import psutil

from shardscope_telemetry.findings import Finding, circumstance

_MEASURE_SECONDS, _REST_SECONDS = 1.5, 30.0
_MOST_OF_A_CORE = 0.0005  # since a large host has thousands of processes
_LEAST_CORES, _MOST_NAMED = 0.1, 4

_Used = dict[tuple[int, str], float]  # CPU seconds by pid and name


class Cores:
    def __init__(self) -> None:
        self._before: tuple[float, _Used] | None = None
        self._rests_until = -math.inf

    def look(self, dataset: str, workers: Collection[int], cores: float) -> Iterator[Finding]:
        now = time.monotonic()
        if now < self._rests_until:
            return
        if self._before is None or now - self._before[0] > _REST_SECONDS:
            self._before = now, _used()
            with contextlib.suppress(AttributeError, OSError):  # macOS has no affinity, and workers end
                yield from _handicaps(dataset, workers, cores)
        elif (seconds := now - self._before[0]) >= _MEASURE_SECONDS:
            users, before, began = Counter[str](), self._before[1], time.thread_time()
            for (pid, name), used in _used().items():
                own = "its workers" if pid in workers else "its main process" * (pid == os.getpid())
                users[own or f"other programs named {name}"] += (
                    used - before.get((pid, name), used)
                ) / seconds  # type: ignore[assignment]
            rest = max(_REST_SECONDS, 2 * (time.thread_time() - began) / _MOST_OF_A_CORE)
            self._before, self._rests_until = None, now + rest
            busiest = (each for each in users.most_common(_MOST_NAMED) if each[1] >= _LEAST_CORES)
            if listed := ", ".join(f"{name} ({used:.1f})" for name, used in busiest):
                yield circumstance(dataset, "cores", f"The busiest on this rank's host, in cores: {listed}.")


def _used() -> _Used:
    used = {}
    for pid in psutil.pids():
        with contextlib.suppress(psutil.Error, OSError), (process := psutil.Process(pid)).oneshot():
            used[pid, process.name()] = sum(process.cpu_times()[:2])
    return used


def _handicaps(dataset: str, workers: Collection[int], cores: float) -> Iterator[Finding]:
    if not workers:
        return
    allowed = len(set[int]().union(*map(os.sched_getaffinity, workers)))
    if allowed < min(len(workers), math.floor(cores)):
        fact = f"The {len(workers)} workers are pinned to just {allowed} of this rank's {cores:g} cores."
        change = "workers that may use all of those cores: look for sched_setaffinity or KMP_AFFINITY"
        yield circumstance(dataset, "cores", fact, change, explains=True)
    if (nice := min(os.getpriority(os.PRIO_PROCESS, pid) for pid in workers)) > 0:
        fact = f"The workers run at a lowered priority (nice {nice}), so other programs come first."
        yield circumstance(dataset, "cores", fact, "workers at the usual priority")
