"""Python stacks as one line of text, and the user's own line in them."""

import dis
import functools
import itertools
import re
import sys
import sysconfig
import traceback
from collections.abc import Sequence
from types import CodeType
from typing import NamedTuple

from shardscope_telemetry.process import no_collection

Frame = tuple[str, int, str]  # file, line, function

_MAX_FRAMES, _MOST_BELOW = 24, 3
_PACKAGE = re.compile(
    r"/(loader|telemetry|site-packages|dist-packages)/shardscope(_telemetry)?/|/bin/shardscope$"
)
_CALLER_ON_SAMPLES = "pipeline/stages/calls.py"
_CALLERS = (_CALLER_ON_SAMPLES, "pipeline/run/deliveries.py", "workers/process.py")
_STANDARD = (sysconfig.get_path("stdlib"), "<frozen")
_COLLECTIVES, _BACKWARD = "torch/distributed/distributed_c10d.py", "torch/autograd/graph.py"
_DDP_BROADCAST = "_distributed_broadcast_coalesced"  # of its buffers, in the forward pass
_COMPREHENSIONS = ("<listcomp>", "<dictcomp>", "<setcomp>", "<genexpr>")
_OUR_MEDIA = re.compile(r"/shardscope/(images|audio|video)\.py$")
_OPERATOR = re.compile(r"CONTAINS_OP|INPLACE_|BINARY_(?!SUBSCR)")
_WRAPPER = re.compile(r"_(?!_init__)|<|wrap|inner|decorate|timed_pass")
_GLUE = re.compile(r"^(__|<)|wrap|inner|decorate|_impl|_engine_run|_run_ddp")
_LIBRARY = re.compile(
    rf"(?:.*/(?:site-packages|dist-packages|loader|telemetry)/|^{re.escape(_STANDARD[0])}/)(\w+)"
)
_DUMPED_FRAME = re.compile(r'File "(.*)", line (\d+),? in (.*)')


def of_thread(thread: int) -> list[Frame]:
    """Innermost first."""
    return _looked_at(thread)[0]


def _looked_at(thread: int) -> tuple[list[Frame], tuple[CodeType, int] | None]:
    """And the instruction that it is at."""
    with no_collection():
        frame = sys._current_frames().get(thread)
        place = frame and (frame.f_code, frame.f_lasti)
        walked = traceback.walk_stack(frame) if frame else ()
        return [(each.f_code.co_filename, line, each.f_code.co_name) for each, line in walked], place


def frames_in_dump(dump: str) -> list[Frame]:
    """The main thread's, which `faulthandler` writes last."""
    main = dump.rpartition("(most recent call first)")[2]
    return [(file, int(line), function) for file, line, function in _DUMPED_FRAME.findall(main)]


class Sampled(NamedTuple):
    line: str
    within: str = ""  # the library's functions below the one that the line calls


def users_line(frames: Sequence[Frame]) -> str:
    """The user's innermost line, and what it calls. Failing that, a library's that our code has called."""
    return sampled(frames, with_caller=False).line


def sampled(frames: Sequence[Frame], with_caller: bool = True) -> Sampled:
    """As `users_line`, with the user's function that has called it, since one helper may serve many."""
    called = None
    for at, frame in enumerate(frames):
        # Libraries make functions with exec(), as for a manager's proxies and for dataclasses.
        is_made = frame[0] == "<string>" and has_users_code(
            [e for e in frames[at + 1 : at + 2] if e[0] != frame[0]]
        )
        if not (_is_ours(frame[0]) or _is_library(frame[0]) or is_made):
            outer = itertools.takewhile(lambda each: not _is_ours(each[0]), frames[at:])
            names = (name for file, _, name in outer if not (_is_library(file) or name in _COMPREHENSIONS))
            function = next(names, frame[2])
            if with_caller and not _WRAPPER.match(caller := next((e for e in names if e != function), "_")):
                function += f" from {caller}"
            callee, within = _callee(frames[:at])
            return Sampled(as_text([(*frame[:2], function)]) + callee, within)
        if _is_ours(frame[0]) and frame[0].endswith(_CALLERS):
            return Sampled(as_text([called or frames[0]]))  # beyond lies the script that started the loader
        called = called or (None if _is_ours(frame[0]) else frame)
    return Sampled(as_text(frames[:1]))


def sampled_in_stage(thread: int, work: str = "") -> Sampled:
    """For a thread that is running. `work` is better than a library's line.

    It lets another thread look only at a call or at the turn of a loop, so the time of an operator, such as
    `in` on a long list, shows at the next of those.
    """
    frames, place = _looked_at(thread)
    if work and not called_by_us(frames):
        return Sampled(work)
    found = sampled(frames)
    operator = place and users_line(frames) == as_text(frames[:1]) and _operator_before(*place)
    if operator and operator != frames[0][1]:
        return Sampled(f"{found.line}, or the operator in line {operator}")
    return found


@functools.lru_cache(maxsize=256)
def _operator_before(code: CodeType, offset: int) -> int | None:
    """The line of the first since the last call."""
    lines = {at: line for start, end, line in code.co_lines() for at in range(start, end, 2)}
    found = None
    for each in itertools.takewhile(lambda each: each.offset < offset, dis.get_instructions(code)):
        if each.opname.startswith("CALL"):
            found = None
        elif _OPERATOR.match(each.opname):
            found = found or lines[each.offset]
    return found


def _callee(frames: Sequence[Frame]) -> tuple[str, str]:
    """The outermost function that is no mere wrapper, with its package, and the next few below it."""
    inwards = reversed(frames)
    for file, _, function in inwards:
        if not _WRAPPER.match(function) and (package := _LIBRARY.search(file)):
            below = dict.fromkeys(
                name for _, _, name in inwards if not _GLUE.search(name) and name != function
            )
            within = " > ".join(itertools.islice(below, _MOST_BELOW))
            if module := _OUR_MEDIA.search(file):
                return f", calling shardscope's {module[1]}.{function}", within
            return f", calling {package[1].removesuffix('_telemetry')}'s {function}", within
    return "", ""


def may_await_ranks(frames: Sequence[Frame], is_on_gpu: bool) -> bool:
    """Whether it is in a collective. DDP's are in the backward pass, but there a GPU is awaited too."""
    files = (_COLLECTIVES,) if is_on_gpu else (_COLLECTIVES, _BACKWARD)
    return any(file.endswith(files) or function == _DDP_BROADCAST for file, _, function in frames)


def has_users_code(frames: Sequence[Frame]) -> bool:
    return any(not (_is_ours(file) or _is_library(file)) for file, _, _ in frames)


def raising_line(printed: str) -> str:
    """The user's innermost line in a printed error: in its cause, or else in the worker that raised it."""
    first, *later = printed.split("\n\nThe above exception was the direct cause")
    for part in (first.rpartition("\n\nDuring handling of the above")[2], *later):
        for file, line, function in reversed(_DUMPED_FRAME.findall(part)):
            if not (_is_ours(file) or _is_library(file)):
                return as_text([(file, int(line), function)])
    return ""


def called_by_us(frames: Sequence[Frame]) -> list[Frame]:
    """Those within our innermost call, if any of them is the user's own."""
    called = list(itertools.takewhile(lambda frame: not _is_ours(frame[0]), frames))
    return called if has_users_code(called) else []


def is_on_samples(frames: Sequence[Frame]) -> bool:
    """Whether our code has called a function on samples, such as the transform."""
    return any(_is_ours(file) and file.endswith(_CALLER_ON_SAMPLES) for file, _, _ in frames)


def as_text(frames: Sequence[Frame]) -> str:
    return " < ".join(f"{file}:{line} in {function}" for file, line, function in frames[:_MAX_FRAMES])


@functools.cache
def _is_ours(file: str) -> bool:
    return _PACKAGE.search(file) is not None


@functools.cache
def _is_library(file: str) -> bool:
    return file.startswith(_STANDARD) or "site-packages" in file or "dist-packages" in file
