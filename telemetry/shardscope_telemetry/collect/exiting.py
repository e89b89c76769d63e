"""How this process is ending. Python tells exit handlers nothing of that, so this uses its private parts."""

import contextlib
import dis
import functools
import gc
import multiprocessing
import sys
import threading
import time
import traceback
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from types import FrameType
from typing import Any, NamedTuple

from shardscope_telemetry.findings import Ending, ending_of
from shardscope_telemetry.process import no_collection


def make_exits_visible() -> None:
    """Python 3.11's `sys.exit` makes no `SystemExit` for `Exit` to see, unless a handler asks for one."""
    original = sys.exit

    @functools.wraps(original)
    def exit(status: str | int | None = None, /) -> None:
        try:
            original(status)
        except SystemExit:
            raise

    if sys.version_info < (3, 12):
        sys.exit = exit  # type: ignore[assignment]


class _Exited(NamedTuple):
    """Not the error itself, whose traceback would keep the program's objects alive."""

    ending: Ending
    status: int
    has_only_status: bool = False


class Exit:
    """Notes the error with which the interpreter, or `multiprocessing` in a child, ends this process.

    Both read the `code` of a `SystemExit`, and `multiprocessing` reads the child's `name` to print any other
    error. Noting calls of `sys.exit` would miss `raise SystemExit`, and take an exit that was caught for a
    real one. A trace function would slow all of the program.
    """

    def __init__(self) -> None:
        self._exited: _Exited | None = None
        self._program: FrameType | None = None  # its outermost frame
        # Without the private parts, an exit reads as a success.
        with contextlib.suppress(Exception), no_collection():
            main = sys._current_frames()[threading.main_thread().ident or 0]
            *_, (self._program, _) = traceback.walk_stack(main)
            _on_final_read(SystemExit, "code", self._note)
            _on_final_read(BaseProcess, "name", lambda _: self._note(sys.exception()))

    def ending(self, failure: Ending | None) -> Ending:
        """Call from an exit handler. `failure` is that of the latest pass, which the job may have caught."""
        error = sys.exception()
        if error and error.__traceback__ and _ends_process(error.__traceback__.tb_frame):
            self._note(error)  # older Pythons run a child's exit handlers before they read anything
        is_child = multiprocessing.parent_process() is not None
        if not is_child and not hasattr(sys, "ps1"):
            self._note(getattr(sys, "last_value", None))
        if self._exited is None:
            if not is_child and self._program and not _has_returned(self._program):
                # By a `sys.exit` that was looked up before `make_exits_visible`.
                return Ending("unknown", time.time())
            return Ending("finished", time.time(), status=0)
        ending, status, has_only_status = self._exited
        if status and failure and (has_only_status or failure.error == ending.error):
            ending = failure
        return ending._replace(status=status) if ending.outcome == "failed" else ending

    def _note(self, error: BaseException | None) -> None:
        """The first counts: after its error, a spawned child exits once more with only the status."""
        if error is not None and self._exited is None:
            with contextlib.suppress(Exception):  # which would change how the process ends
                self._exited = _exited_with(error)


def _exited_with(error: BaseException) -> _Exited:
    if (status := _status(error)) == 0:
        return _Exited(Ending("finished", time.time(), status=0), status)
    if isinstance(error, SystemExit):
        error = error.__context__ or error  # a handler that exits was handling the real error
    has_only_status = isinstance(error, SystemExit) and isinstance(error.code, int)
    return _Exited(ending_of(error, time.time()), status, has_only_status)


def _on_final_read(owner: type, name: str, note: Callable[[Any], None]) -> None:
    """Calls `note` with the instance whose attribute is read by what ends the process."""
    (attributes,) = gc.get_referents(vars(owner))  # a built-in type refuses `setattr`
    # Bound now, since a late read may come after the interpreter has emptied this module.
    original, frame, ends_process = attributes[name], sys._getframe, _ends_process

    def read(instance: object) -> object:
        if ends_process(frame().f_back):
            note(instance)
        return original.__get__(instance)

    attributes[name] = property(read, original.__set__, original.__delete__)
    (getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache)()


def _ends_process(frame: FrameType | None) -> bool:
    """The interpreter, which has no frame, or the function that runs a child of `multiprocessing`."""
    return frame is None or frame.f_code.co_qualname == "BaseProcess._bootstrap"


def _has_returned(frame: FrameType) -> bool:
    return dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN")


def _status(error: BaseException) -> int:
    """As the process's parent will see it."""
    if not isinstance(error, SystemExit):
        return 1
    return error.code % 256 if isinstance(error.code, int) else int(error.code is not None)
