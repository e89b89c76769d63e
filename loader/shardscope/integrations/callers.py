"""Who is calling. Frameworks do not tell a loader what they do with it, so it looks up the stack."""

import inspect
from collections.abc import Iterator
from types import FrameType

from shardscope_telemetry.emit import events


def frames_of(*modules: str) -> Iterator[FrameType]:
    """The calls under way from these modules or packages, the nearest first."""
    frame, prefixes = inspect.currentframe(), tuple(f"{module}." for module in modules)
    while frame:
        if f"{frame.f_globals.get('__name__')}.".startswith(prefixes):
            yield frame
        frame = frame.f_back


def warn_of_unknown_version(framework: str, consequence: str) -> None:
    events.note_once(
        "warning",
        f"This version of {framework} is not as shardscope knows it, so {consequence}. Use a version that "
        "docs/frameworks.md names, or upgrade shardscope.",
    )
