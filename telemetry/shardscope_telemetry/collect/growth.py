"""Tells memory that keeps growing from buffers that fill once."""

import itertools
from typing import NamedTuple

_MAX_READINGS = 64
_LEAST_READINGS = 8
_LEAST_BYTES = 48 << 20


class Reading(NamedTuple):
    time: float
    bytes: float
    read: float  # bytes that the process has had from the store so far, and may hold in buffers


class Growth(NamedTuple):
    bytes: float
    per_second: float


class MemoryHistory:
    """A process's whole life, in ever sparser readings."""

    def __init__(self) -> None:
        self._readings: list[Reading] = []
        self._gap = 0.0

    def add(self, reading: Reading) -> None:
        if len(self._readings) >= _MAX_READINGS:
            self._readings = self._readings[::2]
            self._gap = (reading.time - self._readings[0].time) / len(self._readings)
        if not self._readings or reading.time - self._readings[-1].time >= self._gap:
            self._readings.append(reading)

    def leak(self, buffer_bytes: float) -> Growth | None:
        """Growth in each part of its life, or of the later half, by more than its buffers explain."""
        readings = self._readings
        return _steady(readings, buffer_bytes) or _steady(readings[len(readings) // 2 :], buffer_bytes)


def _steady(readings: list[Reading], buffer_bytes: float) -> Growth | None:
    if (count := len(readings)) < _LEAST_READINGS:
        return None
    # The lowest of each quarter, since what a batch takes and gives back is no growth.
    quarters = (readings[count * at // 4 : count * (at + 1) // 4] for at in range(4))
    lows = [min(quarter, key=lambda each: each.bytes) for quarter in quarters]
    grown = lows[-1].bytes - lows[0].bytes
    explained = min(buffer_bytes, lows[-1].read - lows[0].read)
    steps = [later.bytes - earlier.bytes for earlier, later in itertools.pairwise(lows)]
    if grown - explained < _LEAST_BYTES or min(steps) < grown / 8:
        return None
    return Growth(readings[-1].bytes - lows[0].bytes, grown / (lows[-1].time - lows[0].time))
