"""How a rank that is a child of multiprocessing ended.

Newer Pythons run a child's exit handlers only after they have dropped its error. Its exit code is still in
reach when threads are shut down, by two private names: without them, it reads as a success.
"""

import contextlib
import multiprocessing
import sys
import threading
import traceback


class ChildExit:
    def __init__(self) -> None:
        self.code = 0
        if multiprocessing.parent_process() is not None:
            with contextlib.suppress(AttributeError, RuntimeError):
                threading._register_atexit(self._look)  # type: ignore[attr-defined]

    def _look(self) -> None:
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        if frame := next((each for each in frames if each.f_code.co_name == "_bootstrap"), None):
            self.code = frame.f_locals.get("exitcode", 0)
