"""Ends the passes that are still open when the process exits, while Python is still whole."""

import contextlib
import multiprocessing.util
import weakref
from collections.abc import Generator
from typing import Any, TypeVar

G = TypeVar("G", bound=Generator[Any, None, None])


def closed_at_exit(generator: G) -> G:
    # Forked workers skip atexit, but this runs in every process, and before telemetry's last export.
    multiprocessing.util.Finalize(generator, _close, (weakref.ref(generator),), exitpriority=30)
    return generator


def _close(reference: "weakref.ref[Generator[Any, None, None]]") -> None:
    with contextlib.suppress(ValueError):  # another thread is running it
        if generator := reference():
            generator.close()
