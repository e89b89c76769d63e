"""The report's pictures, as inline SVG on one shared time axis."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from shardscope_telemetry import catalogue
from shardscope_telemetry.emit.exporter import EXPORT_INTERVAL
from shardscope_telemetry.record import Point, RankRecord, RecordedSpan
from shardscope_telemetry.report.lanes import by_worker, into_lanes
from shardscope_telemetry.report.markup import Markup, duration, legend, tag

WIDTH, LEFT, RIGHT = 1100, 118, 1080
MAX_BARS = 8000  # with more, a browser labours and no bar is a pixel wide
_COLUMNS = 160
_MARKS = {
    catalogue.RETRY.name: "retry",
    catalogue.RECONNECT.name: "reconnect",
    catalogue.CREDENTIALS_REFRESH.name: "refresh",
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
    "mark failed": "failed refresh",
}


@dataclass(frozen=True)
class Axis:
    origin: float  # the start of the run, from which the labels count
    start: float
    end: float

    def x(self, time: float) -> float:
        part = (time - self.start) / max(self.end - self.start, 1e-3)
        return LEFT + (RIGHT - LEFT) * min(1.0, max(0.0, part))

    def grid(self, height: float) -> Iterator[Markup]:
        length = max(self.end - self.start, 1e-3)
        unit = 3600 if length > 8 * 3600 else 60 if length > 8 * 60 else 1
        step = _round_up(length / unit / 10) * unit
        first = math.ceil((self.start - self.origin) / step)
        for number in range(first, math.floor((self.end - self.origin) / step) + 1):
            x = self.x(self.origin + number * step)
            label = f"{number * step / unit:g} { {1: 's', 60: 'min', 3600: 'h'}[unit] }"
            yield tag("line", x1=x, x2=x, y1=0, y2=height, class_="grid")
            yield tag("text", label, x=x, y=height + 15, text_anchor="middle")


def _round_up(value: float, steps: tuple[float, ...] = (1, 2, 5, 10)) -> float:
    """To one of the steps times a power of ten."""
    power = 10.0 ** math.floor(math.log10(value))
    return next(each * power for each in steps if each * power >= value * 0.999)


def _svg(label: str, height: float, *content: object) -> Markup:
    return tag("svg", content, viewBox=f"0 -8 {WIDTH} {height + 30:.0f}", role="img", aria_label=label)


def rates(record: RankRecord, axis: Axis, total: Callable[[Point], float]) -> list[float]:
    """How fast a total grew in each of the axis's columns."""
    # No finer than the workers' exports, which would show as a comb.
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


def over_time(label: str, unit: str, axis: Axis, layers: dict[str, list[float]], top: float = 0) -> Markup:
    """Stacked steps, one layer for each CSS class."""
    height = 96
    levels = [added(list(layers.values())[: count + 1]) for count in range(len(layers))]
    top = top or _round_up(max(*levels[-1], 1), (1, 2, 3, 4, 5, 6, 8, 10))
    shapes = []
    for kind, level in reversed(list(zip(layers, levels, strict=True))):
        step = (RIGHT - LEFT) / len(level)
        path = "".join(f"V{height * (1 - min(value / top, 1)):.1f}h{step:.2f}" for value in level)
        shapes.append(tag("path", d=f"M{LEFT} {height}{path}V{height}Z", class_=f"area {kind}"))
    scale = [
        (
            tag("line", x1=LEFT, x2=RIGHT, y1=height * (1 - part), y2=height * (1 - part), class_="grid"),
            tag("text", f"{top * part:,g}{unit}", x=LEFT - 8, y=height * (1 - part) + 4, text_anchor="end"),
        )
        for part in (0, 0.5, 1)
    ]
    return _svg(label, height, axis.grid(height), scale, shapes)


def _tooltip(span: RecordedSpan) -> Markup:
    details = ", ".join(f"{name}={value}" for name, value in span.attributes.items() if value != "")
    return tag("title", f"{span.name}, {duration(span.end - span.start)}: {details} {span.error or ''}")


def _bar_kind(span: RecordedSpan) -> str:
    if span.error:
        return "failed"
    recovered = span.name == catalogue.STREAM.name and span.attributes.get("attempts", 1) not in (0, 1)
    return "recovered" if recovered else _BARS[span.name]


def _mark(span: RecordedSpan, x: float, y: float) -> tuple[str, Markup]:
    shape = _MARKS[span.name]
    kind = "failed" if shape == "refresh" and span.attributes.get("outcome") != "ok" else shape
    outline = {"retry": "m-4.5 -4h9l-4.5 8z", "reconnect": "m0 -5l5 5l-5 5l-5 -5z"}
    path = outline.get(shape, "m-4 0a4 4 0 1 0 8 0a4 4 0 1 0 -8 0")
    return f"mark {kind}", tag("path", _tooltip(span), d=f"M{x:.1f} {y:.1f}{path}", class_=f"mark {kind}")


def timeline(ranks: Sequence[tuple[RankRecord, list[RecordedSpan]]], axis: Axis) -> Markup:
    """A band for each worker: marks along its top, and below them a lane for each read under way."""
    drawn, kinds, y = [], set(), 0.0
    for record, spans in ranks:
        for worker, own in by_worker(each for each in spans if each.end >= axis.start).items():
            bars = into_lanes(span for span in own if span.name in _BARS)
            lanes = 1 + max((lane for lane, _ in bars), default=0)
            pitch = min(7.0, 70 / lanes)
            height = 20 + lanes * pitch
            drawn.append(tag("rect", x=LEFT, y=y, width=RIGHT - LEFT, height=height, class_="band"))
            name = f"rank {record.rank} {worker}"
            drawn.append(tag("text", name, x=LEFT - 8, y=y + height / 2 + 4, text_anchor="end"))
            for lane, span in bars:
                kinds.add(kind := _bar_kind(span))
                x = axis.x(span.start)
                box = {"x": x, "y": y + 16 + lane * pitch, "width": max(axis.x(span.end) - x - 0.4, 1.0)}
                drawn.append(tag("rect", _tooltip(span), **box, height=pitch * 0.8, class_=kind))
            for span in own:
                if span.name in _MARKS:
                    kind, mark = _mark(span, axis.x(span.start), y + 8)
                    kinds.add(kind)
                    drawn.append(mark)
            y += height + 5
    key = legend((kind, words) for kind, words in _WORDS.items() if kind in kinds)
    return tag("div", key, _svg("Streams of each worker over time", y, axis.grid(y), drawn))
