"""The one place that deals with fork and pickle."""

import multiprocessing.context
import os
import threading
import weakref
from collections.abc import Callable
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


def _after_fork() -> None:
    for instance in list(_instances):
        instance._forget()


os.register_at_fork(after_in_child=_after_fork)
