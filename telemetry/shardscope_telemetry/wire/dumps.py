"""The stack of a worker that holds the GIL: on a signal, `faulthandler` writes it to a pipe."""

import contextlib
import faulthandler
import os
import signal
from multiprocessing.connection import wait

from shardscope_telemetry import stacks

# No scheduler sends it, and it does nothing to a process that has yet to set its handler.
_SIGNAL = signal.SIGURG
_QUIET_SECONDS = 0.1


def is_signal_free() -> bool:
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, [])
    return signal.getsignal(_SIGNAL) == signal.SIG_DFL and _SIGNAL not in blocked


def write_on_signal(pipe: int) -> None:
    """Call in the worker's main thread, once a second thread is running to take the signal."""
    faulthandler.register(_SIGNAL, pipe, all_threads=True)
    # Another thread takes the signal, so that it interrupts no system call of the user's.
    signal.pthread_sigmask(signal.SIG_BLOCK, [_SIGNAL])


def fetch(pipe: int, pid: int) -> list[stacks.Frame]:
    """The stack that an earlier call asked for. Without one, it asks. The pipe must not block."""
    with contextlib.suppress(OSError):
        if not wait([pipe], 0):
            os.kill(pid, _SIGNAL)  # the pipe is empty and still open, so the pid is still the worker's
            return []
        # A dump is written word by word, and the main thread comes last. Half of one would name another.
        dump = b""
        while wait([pipe], _QUIET_SECONDS) and (more := os.read(pipe, 1 << 16)):
            dump += more
        return stacks.frames_in_dump(dump.decode(errors="replace"))
    return []


def discard(pipe: int) -> None:
    """A dump that was not fetched before the worker went on must not pass for its next one."""
    with contextlib.suppress(OSError):
        os.read(pipe, 1 << 16)
