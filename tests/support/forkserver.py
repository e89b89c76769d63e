"""From Python 3.14 workers start by forkserver. This lets tests that were written for fork run there too."""

import multiprocessing
import os
from multiprocessing import spawn
from multiprocessing.reduction import ForkingPickler
from types import FunctionType

import cloudpickle


def _closures_by_value(_, value):
    if isinstance(value, FunctionType | type) and "<" in value.__qualname__:
        return cloudpickle.loads, (cloudpickle.dumps(value),)
    return NotImplemented


class _Environment:
    """Becomes the child's as it is unpickled. The server has that of the test which first used it."""

    def __reduce__(self):
        return exec, ("import os; os.environ.clear(); os.environ.update(new)", {"new": dict(os.environ)})


def prepare_if_default():
    if multiprocessing.get_all_start_methods()[0] != "forkserver":
        return
    ForkingPickler.reducer_override = _closures_by_value
    for_child = spawn.get_preparation_data
    spawn.get_preparation_data = lambda name: for_child(name) | {"environment": _Environment()}
    multiprocessing.set_forkserver_preload(["pytest", "shardscope.pytorch.loader"])  # for a quick start
