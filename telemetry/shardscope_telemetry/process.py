"""The one place that deals with fork and pickle."""

import contextlib
import gc
import multiprocessing.context
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

T = TypeVar("T")

_instances: "weakref.WeakSet[PerProcess[Any]]" = weakref.WeakSet()


class PerProcess(Generic[T]):
    """A value that each process makes for itself on first use: threads, locks, sockets, counts.

    A forked child hands its copy of the parent's value to `abandon`, which may close descriptors but
    must take no lock and say nothing to a peer. Only the two functions are pickled.
    """

    def __init__(self, make: Callable[[], T], abandon: Callable[[T], None] | None = None) -> None:
        self._make = make
        self._abandon = abandon
        self._lock = threading.RLock()
        self._value: T | None = None
        _instances.add(self)

    def get(self) -> T:
        value = self._value
        if value is None:
            with self._lock:
                if self._value is None:
                    self._value = self._make()
                value = self._value
        return value

    def __reduce__(self) -> tuple[Any, ...]:
        return PerProcess, (self._make, self._abandon)

    def _forget(self) -> None:
        inherited, self._value, self._lock = self._value, None, threading.RLock()
        if inherited is not None and self._abandon:
            self._abandon(inherited)


def pickling_for_child() -> bool:
    """Whether the pickle being made goes straight to a new process, and so never to a file."""
    return multiprocessing.context.get_spawning_popen() is not None


# A forked child aborts if it frees a CUDA or pinned tensor, so it must never collect its parent's garbage.
# The collector is off across the fork, since other libraries' handlers run in the child before ours.
# Freezing in the parent would do too, but would put off collecting its own garbage, and undo its own freeze.
_forking = threading.RLock()
_was_collecting: list[bool] = []
_NEVER = 2**31 - 7


def _pause_collector() -> None:
    _forking.acquire()
    _was_collecting.append(gc.isenabled())
    gc.disable()


def _resume_collector() -> None:
    if _was_collecting:  # empty if this module was first imported by a handler of the fork under way
        if _was_collecting.pop():
            gc.enable()
        _forking.release()


@contextlib.contextmanager
def no_collection() -> Iterator[None]:
    """Around a look at another thread's frames.

    Python 3.11 may collect garbage while it makes their objects. If a finalizer then lets the other thread
    run, the process crashes or hangs (CPython's gh-106883). Programs turn the collector on and off
    themselves, so this moves its threshold, to a value that shows whether they have set theirs meanwhile.
    """
    with _forking:
        usual = gc.get_threshold()[0]
        gc.set_threshold(_NEVER)
        try:
            yield
        finally:
            if gc.get_threshold()[0] == _NEVER:
                gc.set_threshold(usual)


def _after_fork() -> None:
    gc.freeze()
    _resume_collector()
    for instance in list(_instances):
        instance._forget()


os.register_at_fork(before=_pause_collector, after_in_parent=_resume_collector, after_in_child=_after_fork)
