"""The cores and memory that this rank can have, and what a process uses of them."""

import contextlib
import functools
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

from shardscope_telemetry import identity

CGROUPS, OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_TASKS = "/proc/self/task"

_process = functools.lru_cache(maxsize=256)(psutil.Process)  # making one costs more than reading it


def cores() -> float:
    """This rank's share, by its affinity, its cgroup's quota, and the other ranks on the host."""
    own = _affinity(os.getpid())  # the main thread's, which workers inherit
    # Ranks that are pinned one by one have their cores to themselves; their launcher has them all.
    shared = min([max(own, _affinity(os.getppid())), *_quotas()])
    return min(own, shared / identity.ranks_on_host())


def available_memory() -> float:
    """Bytes until the host or the cgroup runs out. File pages that the kernel can drop count as free."""
    room = [psutil.virtual_memory().available]
    for folder in _cgroup_folders("memory"):
        for limit, used, droppable in (
            ("memory.max", "memory.current", "inactive_file"),
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
        ):
            with contextlib.suppress(OSError, ValueError):
                left = int((folder / limit).read_text()) - int((folder / used).read_text())
                counts = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                room.append(left + int(counts.get(droppable, 0)))
    return max(min(room), 0)


def memory_of(pid: int) -> tuple[int, int] | None:
    """Resident bytes, and those of them that are not mapped files. None once the process has ended."""
    with contextlib.suppress(psutil.Error, OSError):
        used = _process(pid).memory_info()
        return (used.rss, used.rss - getattr(used, "shared", 0)) if used.rss else None
    return None


def queued_seconds(process: int | str) -> float:
    """Seconds spent waiting for a core, which Linux reports and psutil does not."""
    return _scheduled(f"/proc/{process}/schedstat", 1)


def kernel_use(thread: int) -> tuple[float, float, int]:
    """Of a thread of this process: its CPU seconds outside the kernel and inside it, and its page faults."""
    with contextlib.suppress(OSError, ValueError, IndexError), open(f"{_TASKS}/{thread}/stat", "rb") as file:
        fields, ticks = file.read().rpartition(b")")[2].split(), os.sysconf("SC_CLK_TCK")
        return int(fields[11]) / ticks, int(fields[12]) / ticks, int(fields[7])
    return 0.0, 0.0, 0


def is_paused(pid: int) -> bool:
    with contextlib.suppress(psutil.Error, OSError):
        return _process(pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
    return False


def is_handled(signal: int) -> bool:
    """By this process, also in native code, of which Python knows nothing. True where that cannot be told."""
    with contextlib.suppress(OSError, ValueError):
        caught = Path("/proc/self/status").read_bytes().partition(b"SigCgt:")[2].split(b"\n")[0]
        return bool(int(caught, 16) >> (signal - 1) & 1)
    return True


def seconds_by_thread() -> dict[int, float]:
    """The CPU time of each thread of this process, by its native id. Only Linux tells it."""
    with contextlib.suppress(OSError):
        return {int(id): _scheduled(f"{_TASKS}/{id}/schedstat", 0) for id in os.listdir(_TASKS)}
    return {}


def _scheduled(path: str, field: int) -> float:
    with contextlib.suppress(OSError, ValueError, IndexError), open(path, "rb", buffering=0) as file:
        return int(file.read().split()[field]) / 1e9
    return 0.0


def _affinity(pid: int) -> int:
    with contextlib.suppress(AttributeError, OSError):  # macOS has none
        return len(os.sched_getaffinity(pid))
    return os.cpu_count() or 1


def _quotas() -> Iterator[float]:
    for folder in _cgroup_folders("cpu"):
        for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with contextlib.suppress(OSError, ValueError):
                quota, period = (int(word) for name in files for word in (folder / name).read_text().split())
                if quota > 0:
                    yield quota / period


def _cgroup_folders(controller: str) -> Iterator[Path]:
    """This process's cgroup and those above it, whose limits hold too. Versions 1 and 2."""
    with contextlib.suppress(OSError, ValueError):
        for line in OWN_CGROUPS.read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                own = Path(name.lstrip("/"))
                yield from (CGROUPS / controllers / each for each in (own, *own.parents))
