"""Who this process is: run, rank and worker."""

import functools
import multiprocessing
import os
import platform
import socket
import sys
import time
import uuid
from dataclasses import dataclass
from typing import Any

_PROCESS = uuid.uuid4().hex  # process ids repeat between hosts and containers

# (rank, world size, local rank) as each launcher spells them; the first that is set wins.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE", "LOCAL_RANK"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
    # The step's size, not SLURM_NTASKS: a batch script that runs Python without srun is one process.
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"),
)
_LIBRARIES = (
    *("torch", "torchvision", "torchdata", "numpy", "PIL", "pyarrow", "av", "botocore", "fsspec"),
    *("lightning", "pytorch_lightning", "accelerate", "transformers", "datasets", "webdataset", "litdata"),
)


@dataclass(frozen=True)
class Placement:
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0


def _number(variable: str, default: int) -> int:
    text = os.environ.get(variable, "").strip()
    return int(text) if text.isdecimal() else default


def _from_torch(module: str, function: str) -> Any:
    """Ask torch only if the application has imported it."""
    ask = getattr(sys.modules.get(module), function, None)
    return ask() if ask else None


def _from_launcher() -> Placement | None:
    for rank, world_size, local_rank in _LAUNCHERS:
        if _number(rank, -1) >= 0:
            size = _number(world_size, 1)
            if rank == "SLURM_PROCID" and "SLURM_JOB_ID" not in os.environ:
                size = _number("SLURM_NTASKS", size)
            return Placement(_number(rank, 0), size, _number(local_rank, 0))
    return None


def _from_lightning(tasks: int) -> Placement | None:
    """Lightning starts a node's ranks itself when a scheduler started fewer `tasks` than there are ranks.

    They inherit their task's variables. Lightning adds these three, but no RANK and no count of nodes.
    """
    node, local, size = (_number(name, -1) for name in ("NODE_RANK", "LOCAL_RANK", "WORLD_SIZE"))
    if min(node, local) < 0 or size <= tasks:
        return None
    nodes = tasks if tasks > 1 else _number("SLURM_JOB_NUM_NODES", _number("SLURM_NNODES", 1))
    if node and (nodes <= node or size % nodes):
        return None  # only the process group can tell
    return Placement(node * size // nodes + local if node else local, size, local)


def placement() -> Placement:
    """This process's place in the job, from torch.distributed or else from the launcher's variables."""
    found = _from_launcher()
    found = _from_lightning(found.world_size if found else 1) or found
    rank, size = (found.rank, found.world_size) if found else (0, 1)
    if _from_torch("torch.distributed", "is_initialized"):
        rank, size = (_from_torch("torch.distributed", each) for each in ("get_rank", "get_world_size"))
    # LOCAL_RANK wins: the innermost launcher sets it, while a scheduler's own variable is inherited.
    return Placement(rank, size, _number("LOCAL_RANK", found.local_rank if found else rank))


def store_of(group: Any) -> Any:
    """A process group's key-value store. torch 2.6 has only a private way to it."""
    if hasattr(group, "get_group_store"):
        return group.get_group_store()
    return sys.modules["torch.distributed.distributed_c10d"]._get_process_group_store(group)


def life_in(store: Any, counter: str) -> int:
    """A number for the keys of this start of the job, which is the same on all ranks.

    torchrun's store outlives its ranks, and its hosts count restarts differently. So the store counts, and a
    process keeps the number that it first finds.
    """
    return int(store.compare_set(f"{counter}/{_PROCESS}/{os.getpid()}", "", str(store.add(counter, 0))))


def close_life(store: Any, counter: str, life: int) -> None:
    """Once all ranks are known to have that number: processes that start later get the next."""
    store.set(counter, str(life + 1))


def ranks_on_host() -> int:
    for variable in ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS"):
        if count := _number(variable, 0):
            return count
    place = placement()
    if nodes := _number("SLURM_STEP_NUM_NODES", _number("SLURM_JOB_NUM_NODES", 0)):
        return -(-place.world_size // nodes)
    on_loopback = os.environ.get("MASTER_ADDR") in ("localhost", "127.0.0.1", "::1")
    return place.world_size if on_loopback else min(place.local_rank + 1, _number("LOCAL_RANK", 0) + 1)


@functools.cache
def version() -> str:
    return str(getattr(sys.modules.get("shardscope"), "__version__", "unknown"))


def versions() -> dict[str, str]:
    """Of Python, and of those libraries that the program has imported and that bear on its speed."""
    found = {name: getattr(sys.modules.get(name), "__dict__", {}).get("__version__") for name in _LIBRARIES}
    return {"python": platform.python_version()} | {name: str(each) for name, each in found.items() if each}


def device() -> str:
    """Asking for it never starts CUDA."""
    return "cuda" if _from_torch("torch.cuda", "is_initialized") else ""


def info() -> dict[str, str]:
    """The labels of `shardscope_info`."""
    place = placement()
    return {
        "host": socket.gethostname(),
        "local_rank": str(place.local_rank),
        "world_size": str(place.world_size),
        "device": device(),
        "version": version(),
        "attempt": str(_number("TORCHELASTIC_RESTART_COUNT", 0) + _number("SLURM_RESTART_COUNT", 0)),
    }


def worker() -> int | None:
    """The DataLoader worker that this process is, if it is one."""
    info = _from_torch("torch.utils.data", "get_worker_info")
    return None if info is None else int(info.id)


def is_starting() -> bool:
    """True while a spawned child runs its parent's script again, and in the fork server."""
    # multiprocessing has no public way to ask this.
    if getattr(multiprocessing.current_process(), "_inheriting", False):
        return True
    serving = any(word.startswith("from multiprocessing.forkserver ") for word in sys.orig_argv)
    return serving and multiprocessing.parent_process() is None


def is_worker() -> bool:
    """True in a process that must not act as a rank."""
    return worker() is not None or is_starting()


def describe() -> str:
    """The rank and worker, as errors name them."""
    number = worker()
    return f"rank {placement().rank}, worker {'main' if number is None else number}"


def default_run() -> str:
    """A name that the ranks of one job agree on without talking to each other, where that is possible."""
    for variable in ("SHARDSCOPE_RUN", "SLURM_JOB_ID", "TORCHELASTIC_RUN_ID"):
        if os.environ.get(variable, "none") not in ("", "none"):
            return os.environ[variable]
    script = os.path.splitext(os.path.basename(sys.argv[0] if sys.argv else ""))[0].strip("-_") or "python"
    if "MASTER_ADDR" in os.environ:
        return f"{script}-{os.environ['MASTER_ADDR']}-{os.environ.get('MASTER_PORT', '0')}"
    return f"{script}-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
