"""Which outputs a rank has. Arguments to `observe()` win over the environment."""

import math
import os
from dataclasses import dataclass
from typing import Any

from shardscope_telemetry.wire.recorder import warn

_OFF = ("0", "false", "off", "no")


def enabled() -> bool:
    """`SHARDSCOPE_TELEMETRY=0` turns all of it off. Read once in each process."""
    return text("SHARDSCOPE_TELEMETRY").lower() not in _OFF


def text(*variables: str) -> str:
    """The first of the variables that is set, or nothing."""
    return next((value for name in variables if (value := os.environ.get(name, "").strip())), "")


def number(variable: str, default: float) -> float:
    """A variable that holds a number above zero. A bad one costs a warning, never the job."""
    value = text(variable)
    try:
        if 0 < float(value or default) < math.inf:
            return float(value or default)
    except ValueError:
        pass
    warn(f"{variable} must be a number above 0; using {default:g}.", value=value)
    return default


@dataclass(frozen=True)
class Settings:
    """What `observe()` was given; None leaves the choice to the environment."""

    prometheus_port: int | None = None
    prometheus_host: str | None = None
    registry: Any = None
    record: str | None = None
    run: str | None = None
    span_processor: Any = None
    batches_per_step: int = 1
    gpu_hour_cost: float | None = None
