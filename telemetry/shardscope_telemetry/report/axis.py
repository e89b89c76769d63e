"""The one time axis of the page, in UTC. Places on it are percentages, so that it fits any screen."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from shardscope_telemetry import periods
from shardscope_telemetry.record import RankRecord
from shardscope_telemetry.report.markup import moment

Values = NDArray[np.float64]

_LEAST_COLUMNS, _MOST_COLUMNS = 3, 240
_MOST_TICKS = 8
_DAY = 86400
_STEPS = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200, _DAY)


@dataclass(frozen=True)
class Axis:
    start: float
    end: float

    @property
    def seconds(self) -> float:
        return max(self.end - self.start, 1e-3)

    @property
    def edges(self) -> Values:
        """Of the columns. Any narrower than the workers' export interval would be spikes and zeros."""
        columns = min(max(int(self.seconds / periods.EXPORT), _LEAST_COLUMNS), _MOST_COLUMNS)
        return np.linspace(self.start, self.start + self.seconds, columns + 1)

    def x(self, time: float) -> float:
        return 100 * min(max((time - self.start) / self.seconds, 0.0), 1.0)

    def clock(self, time: float) -> str:
        """With the day, if the run has several."""
        return moment(time, "%H:%M:%S" if self.start // _DAY == self.end // _DAY else "%b %d %H:%M:%S")

    def ticks(self) -> Iterator[tuple[float, str]]:
        least = self.seconds / _MOST_TICKS
        step = next((each for each in _STEPS if each >= least), math.ceil(least / _DAY) * _DAY)
        for time in range(math.ceil(self.start / step) * step, math.floor(self.end) + 1, step):
            yield self.x(time), moment(time, "%H:%M:%S" if step < 60 else "%H:%M" if time % _DAY else "%b %d")

    def rate(self, times: Sequence[float], totals: Sequence[float], margin: float = 0) -> Values:
        """How fast a total grew in each column, and in `margin` seconds on either side."""
        edges = self.edges
        grown = np.interp(edges[1:] + margin, times, totals) - np.interp(edges[:-1] - margin, times, totals)
        return np.maximum(grown, 0.0) / (self.seconds / len(grown) + 2 * margin)


def axis_of(records: Sequence[RankRecord]) -> Axis:
    """It leaves out the time before any loading, such as building the model."""
    starts = [each.start for record in records for each in record.troubles]
    for record in records:
        loading = (
            each.store_bytes or each.cache_bytes or each.samples or each.batches or each.waited
            for each in record.points
        )
        idle = next((at for at, has_begun in enumerate(loading) if has_begun), 0)
        starts.append(record.points[idle - 1].time if idle else record.started)
    return Axis(min(starts), max(max(each.updated, each.ending.time) for each in records))
