"""Ranges in `torch.profiler`, while the application runs one."""

import sys
from typing import Any


def is_running() -> bool:
    # torch has no public way to ask, and a range costs 10 µs even when nothing records it.
    return getattr(sys.modules.get("torch.autograd.profiler"), "_is_profiler_enabled", False)


def begin(name: str) -> Any:
    return sys.modules["torch.autograd.profiler"].record_function(f"shardscope.{name}").__enter__()


def end(begun: Any) -> None:
    begun.__exit__(None, None, None)
