"""A fair moment at which to look at another thread's stack.

A thread that asks for the GIL gets it after 5 ms, or as soon as its holder lets go. So all looks at code that
takes less than that for a sample would land on the next line that lets go, such as a call of NumPy.
"""

import contextlib
import os
import random
import sys
import time
from collections.abc import Iterator

_QUICK = 97  # microseconds; odd, so that it is never taken for the program's own setting
_LONGEST_DELAY = 0.01
_chance = random.Random()  # the global generator is the user's
_usual = _QUICK


@contextlib.contextmanager
def fair_moment() -> Iterator[None]:
    """Enters a random time later, and takes the GIL wherever its holder then is."""
    global _usual
    _usual = _usual if _interval() == _QUICK else _interval()
    _set(_QUICK)
    try:
        time.sleep(_chance.uniform(0, _LONGEST_DELAY))
        yield
    finally:
        _restore()


def _restore() -> None:
    if _interval() == _QUICK:
        _set(_usual)


def _interval() -> int:
    return round(sys.getswitchinterval() * 1e6)


def _set(microseconds: int) -> None:
    sys.setswitchinterval((microseconds + 0.5) / 1e6)  # it rounds down


os.register_at_fork(after_in_child=_restore)
