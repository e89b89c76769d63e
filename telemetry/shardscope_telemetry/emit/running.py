"""Whether the user's code ran while it took time, by its thread's CPU time and its process's."""

import os
import sys
import threading
import tracemalloc
from collections.abc import Iterator
from time import perf_counter, process_time, thread_time

from shardscope_telemetry import machine
from shardscope_telemetry.emit import events

Code = tuple[str, str, str]  # dataset, stage, the stage's name

_NOTHING = 0.0, 0.0, 0.0
_KERNEL_SECONDS, _KERNEL_SHARE, _MANY_FAULTS = 1.5, 0.3, 50_000  # the last for each second in the kernel
_ONE_THREAD = "one thread in each worker: torch.set_num_threads(1), cv2.setNumThreads(0) or OMP_NUM_THREADS=1"


def _tracer() -> str:
    if tracemalloc.is_tracing():
        return "tracemalloc"
    return "A debugger, profiler or coverage" if sys.gettrace() or sys.getprofile() else ""


class CodeClock:
    """One thread's. Only `news` is for another thread."""

    def __init__(self) -> None:
        self.is_first = False  # this thread has not been in this code before
        self._thread = threading.get_native_id()
        self._stay: tuple[Code, float, float, float] | None = None
        # Seconds in all, of this thread's CPU and of the process's.
        self._totals: dict[Code, tuple[float, float, float]] = {}
        self._told: dict[Code, tuple[float, float, float]] = {}
        self._queued = 0.0
        self._threads: dict[int, float] = {}  # each one's CPU time, as last read
        self._kernel, self._ran = machine.kernel_use(self._thread), 0.0  # and the code's CPU time since

    def switch(self, code: Code | None) -> None:
        if not (code or self._stay):
            return
        now, own, process = perf_counter(), thread_time(), process_time()
        if self._stay:
            left, began, own_then, process_then = self._stay
            was = self._totals.get(left, _NOTHING)
            self._totals[left] = (
                was[0] + now - began,
                was[1] + own - own_then,
                was[2] + process - process_then,
            )
        self._stay = code and (code, now, own, process)
        self.is_first = code not in self._totals
        if code and self.is_first and (tracer := _tracer()):
            fact = f"{tracer} is on where this code runs, which makes Python several times slower."
            events.circumstance(code[0], "code", fact, "a run with that turned off", explains=True)

    def news(self) -> Iterator[tuple[Code, str, float]]:
        """The seconds in each state, of the stays that have ended since it last asked."""
        told, self._told = self._told, self._totals.copy()
        new = {
            code: [now - then for now, then in zip(totals, told.get(code, _NOTHING), strict=True)]
            for code, totals in self._told.items()
            if totals != told.get(code)
        }
        if not new:
            return
        self._watch_the_kernel(next(iter(new))[0], sum(own for _, own, _ in new.values()))
        before, self._queued = self._queued, machine.queued_seconds(f"self/task/{self._thread}")
        off = sum(max(seconds - own, 0) for seconds, own, _ in new.values())
        # Waiting for a core is not being blocked.
        held = max(off - (self._queued - before), 0.0)
        others = sum(process - own for _, own, process in new.values())
        is_crowded, is_held = others > 0.05 and self._queued - before > 0.05, others > held / 4 > 0.005
        rivals, natives = self._others_ran() if is_crowded or is_held else (0.0, 0)
        if is_crowded and natives > (cores := machine.cores()):
            fact = f"One process runs {natives} threads of native libraries, on {cores:g} cores for the rank."
            events.circumstance(next(iter(new))[0], "code", fact, _ONE_THREAD, explains=True)
        gil = min(held, others, rivals) if is_held else 0.0
        for code, (seconds, own, _) in new.items():
            part = max(seconds - own, 0) / (off or 1)
            states = {"gil": part * gil, "blocked": part * max(held - others, 0)}
            for state, spent in (*states.items(), ("running", seconds - sum(states.values()))):
                yield code, state, max(spent, 0.0)

    def _watch_the_kernel(self, dataset: str, ran: float) -> None:
        """The kernel tells only of the whole thread, so the user's code must be most of that."""
        self._ran += ran
        if self._ran < _KERNEL_SECONDS:
            return
        before, self._kernel, ran, self._ran = self._kernel, machine.kernel_use(self._thread), self._ran, 0.0
        own, kernel, faults = (now - then for now, then in zip(self._kernel, before, strict=True))
        if (share := (kernel - max(own + kernel - ran, 0.0)) / ran) < _KERNEL_SHARE:
            return
        fact = f"The kernel takes {share:.0%} or more of this code's CPU time"
        if faults < _MANY_FAULTS * kernel:
            events.circumstance(
                dataset, "code", f"{fact}.", "fewer system calls, as for files or to other processes"
            )
        elif names := ", ".join(sorted(name for name in os.environ if name.startswith("MALLOC_"))):
            fact += f", for page faults on fresh memory. The allocator is tuned by {names}."
            events.circumstance(dataset, "code", fact, "a run without those variables", explains=True)
        else:
            change = "fewer and smaller temporary arrays, or an allocator that keeps memory, such as jemalloc"
            events.circumstance(dataset, "code", f"{fact}, for page faults on fresh memory.", change)

    def _others_ran(self) -> tuple[float, int]:
        """Since it last looked: the CPU time of the application's other Python threads, and how many native
        threads were busy. Those need no GIL, and likely do the code's own work.
        """
        pythons = {each.native_id: each.name for each in threading.enumerate()}
        before, self._threads = self._threads, machine.seconds_by_thread()
        ran = {
            id: seconds - before.get(id, 0.0) for id, seconds in self._threads.items() if id != self._thread
        }
        rivals = (ran[id] for id in ran.keys() & pythons.keys() if not pythons[id].startswith("shardscope"))
        return sum(rivals), sum(ran[id] > 0.001 for id in (ran.keys() & before.keys()) - pythons.keys())
