"""The geometry of the report's pictures, on one shared time axis. `templates/charts.html` draws them."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from shardscope_telemetry import catalogue
from shardscope_telemetry.record import Point, RankRecord, RecordedSpan
from shardscope_telemetry.report.lanes import by_worker, into_lanes
from shardscope_telemetry.report.markup import duration
from shardscope_telemetry.wire.channel import EXPORT_INTERVAL

MAX_BARS = 8000  # with more, a browser labours and no bar is a pixel wide
_COLUMNS = 160
_MARKS = {
    catalogue.RETRY.name: "retry",
    catalogue.RECONNECT.name: "reconnect",
    catalogue.CREDENTIALS_REFRESH.name: "refresh",
    catalogue.WORKER_RESTART.name: "restart",
}
_BARS = {
    catalogue.STREAM.name: "stream",
    catalogue.OPERATION.name: "request",
    catalogue.CACHE_LOOKUP.name: "cache",
    catalogue.LEASE.name: "lease",
    catalogue.EPOCH.name: "epoch",
    catalogue.PUSH.name: "tree",
    catalogue.PULL.name: "tree",
}
_WORDS = {
    "epoch": "epoch",
    "stream": "stream",
    "recovered": "stream that recovered",
    "request": "list, head or put",
    "cache": "cache lookup",
    "lease": "lease",
    "tree": "object tree",
    "failed": "failed",
    "mark retry": "retry",
    "mark reconnect": "reconnect",
    "mark refresh": "key refresh",
    "mark restart": "worker restart",
    "mark failed": "failed refresh",
}


@dataclass(frozen=True)
class Axis:
    origin: float  # the start of the run, from which the labels count
    start: float
    end: float
    width, left, right = 1100, 118, 1080  # of the picture, and of the plot within it

    def x(self, time: float) -> float:
        part = (time - self.start) / max(self.end - self.start, 1e-3)
        return self.left + (self.right - self.left) * min(1.0, max(0.0, part))

    def ticks(self) -> Iterator[tuple[float, str]]:
        length = max(self.end - self.start, 1e-3)
        unit = 3600 if length > 8 * 3600 else 60 if length > 8 * 60 else 1
        step = _round_up(length / unit / 10) * unit
        first = math.ceil((self.start - self.origin) / step)
        for number in range(first, math.floor((self.end - self.origin) / step) + 1):
            label = f"{number * step / unit:g} { {1: 's', 60: 'min', 3600: 'h'}[unit] }"
            yield self.x(self.origin + number * step), label


def _round_up(value: float, steps: tuple[float, ...] = (1, 2, 5, 10)) -> float:
    """To one of the steps times a power of ten."""
    power = 10.0 ** math.floor(math.log10(value))
    return next(each * power for each in steps if each * power >= value * 0.999)


def rates(record: RankRecord, axis: Axis, total: Callable[[Point], float]) -> list[float]:
    """How fast a total grew in each of the axis's columns."""
    # Columns narrower than the workers' export interval would alternate between spikes and zeros.
    columns = max(1, min(_COLUMNS, int((axis.end - axis.start) / EXPORT_INTERVAL)))
    width = max(axis.end - axis.start, 1e-3) / columns
    grown = [0.0] * columns
    for before, after in itertools.pairwise(record.points):
        start, end = ((point.time - axis.start) / width for point in (before, after))
        for column in range(max(0, int(start)), min(columns, math.ceil(end))):
            overlap = min(end, column + 1) - max(start, column)
            grown[column] += (total(after) - total(before)) * overlap / max(end - start, 1e-9)
    return [max(0.0, each / width) for each in grown]


def added(curves: Sequence[list[float]]) -> list[float]:
    return [sum(column) for column in zip(*curves, strict=True)]


class Curves(NamedTuple):
    height: int
    top: float  # the value at the upper edge
    paths: dict[str, str]  # by CSS class, the lowest layer first


def stacked(axis: Axis, layers: dict[str, list[float]], top: float = 0) -> Curves:
    height = 96
    levels = [added(list(layers.values())[: count + 1]) for count in range(len(layers))]
    top = top or _round_up(max(*levels[-1], 1), (1, 2, 3, 4, 5, 6, 8, 10))
    paths = {}
    for kind, level in zip(layers, levels, strict=True):
        step = (axis.right - axis.left) / len(level)
        steps = "".join(f"V{height * (1 - min(value / top, 1)):.1f}h{step:.2f}" for value in level)
        paths[kind] = f"M{axis.left} {height}{steps}V{height}Z"
    return Curves(height, top, paths)


class Bar(NamedTuple):
    kind: str
    tooltip: str
    x: float
    y: float
    width: float
    height: float


class Mark(NamedTuple):
    kind: str
    tooltip: str
    path: str


class Band(NamedTuple):
    """One worker: marks along its top, and below them a lane for each read under way."""

    name: str
    y: float
    height: float
    bars: list[Bar]
    marks: list[Mark]


class Timeline(NamedTuple):
    axis: Axis
    height: float
    bands: list[Band]
    legend: list[tuple[str, str]]


def _tooltip(span: RecordedSpan) -> str:
    details = ", ".join(f"{name}={value}" for name, value in span.attributes.items() if value != "")
    return f"{span.name}, {duration(span.end - span.start)}: {details} {span.error or ''}"


def _bar_kind(span: RecordedSpan) -> str:
    if span.error:
        return "failed"
    recovered = span.name == catalogue.STREAM.name and span.attributes.get("attempts", 1) not in (0, 1)
    return "recovered" if recovered else _BARS[span.name]


def _mark(span: RecordedSpan, x: float, y: float) -> Mark:
    shape = _MARKS[span.name]
    kind = "failed" if shape == "refresh" and span.attributes.get("outcome") != "ok" else shape
    outline = {"retry": "m-4.5 -4h9l-4.5 8z", "reconnect": "m0 -5l5 5l-5 5l-5 -5z"}
    path = outline.get(shape, "m-4 0a4 4 0 1 0 8 0a4 4 0 1 0 -8 0")
    return Mark(f"mark {kind}", _tooltip(span), f"M{x:.1f} {y:.1f}{path}")


def _band(name: str, spans: list[RecordedSpan], axis: Axis, y: float) -> Band:
    placed = into_lanes(span for span in spans if span.name in _BARS)
    lanes = 1 + max((lane for lane, _ in placed), default=0)
    pitch = min(7.0, 70 / lanes)
    bars = []
    for lane, span in placed:
        x = axis.x(span.start)
        width = max(axis.x(span.end) - x - 0.4, 1.0)
        bars.append(Bar(_bar_kind(span), _tooltip(span), x, y + 16 + lane * pitch, width, pitch * 0.8))
    marks = [_mark(span, axis.x(span.start), y + 8) for span in spans if span.name in _MARKS]
    return Band(name, y, 20 + lanes * pitch, bars, marks)


def timeline(ranks: Sequence[tuple[RankRecord, list[RecordedSpan]]], axis: Axis) -> Timeline:
    """Of the last `MAX_BARS` spans."""
    ends = sorted(span.end for _, spans in ranks for span in spans)
    if len(ends) > MAX_BARS:
        axis = Axis(axis.origin, ends[-MAX_BARS], axis.end)
    bands, y = [], 0.0
    for record, spans in ranks:
        for worker, own in by_worker(each for each in spans if each.end >= axis.start).items():
            bands.append(_band(f"rank {record.rank} {worker}", own, axis, y))
            y += bands[-1].height + 5
    kinds = {each.kind for band in bands for each in band.bars + band.marks}
    return Timeline(axis, y, bands, [(kind, words) for kind, words in _WORDS.items() if kind in kinds])
