"""What changed between two recorded runs."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from shardscope_telemetry import catalogue as metrics
from shardscope_telemetry.breakdown import breakdown_of
from shardscope_telemetry.explain.recorded import BAD_ENDS
from shardscope_telemetry.ledger import by_label
from shardscope_telemetry.record import RankRecord
from shardscope_telemetry.report.markup import percent, render, size
from shardscope_telemetry.report.totals import summed
from shardscope_telemetry.totals import named_stages

Kind = Literal["lost", "step", "stage", "store"]
_Count = Callable[[RankRecord], float]

_NOTABLE = 0.005  # of a sample's time. Less is left out of the terminal and the page
_NOTABLE_TIMES = 1.5
_TITLES = {"lost": "lost to {}", "step": "the trainer's {}", "stage": "stage {}", "store": "the store's {}"}


class _Figure(NamedTuple):
    value: float
    unit: str
    # The seconds that it adds to each sample of a rank, which is what makes unlike figures comparable.
    seconds: float


class Change(NamedTuple):
    kind: Kind
    name: str
    unit: str
    before: float | None
    after: float | None
    effect: float  # the time that it adds to a sample, as a share of a sample's time before

    @property
    def title(self) -> str:
        return _TITLES[self.kind].format(self.name)

    @property
    def is_notable(self) -> bool:
        """A store that has slowed is worth knowing of, even while read-ahead hides it."""
        low, high = sorted([self.before or 0.0, self.after or 0.0])
        return abs(self.effect) >= _NOTABLE or (self.kind == "store" and high > _NOTABLE_TIMES * low)

    def shown(self, value: float | None) -> str:
        if value is None:
            return "none"
        if self.unit == "bytes a second":
            return f"{size(value)}/s"
        digits = 0 if value >= 0.1 else 2 if value >= 0.001 else 3
        return f"{value * 1000:,.{digits}f} ms{self.unit.removeprefix('seconds')}"


class Setting(NamedTuple):
    name: str
    before: str | None
    after: str | None


@dataclass(frozen=True)
class Comparison:
    runs: tuple[str, str]
    items: str  # "samples", or "batches" if a run counted no samples
    before: float  # items a second
    after: float
    changes: list[Change]  # the largest first
    settings: list[Setting]
    remarks: list[str]

    @property
    def change(self) -> float | None:
        return self.after / self.before - 1 if self.before else None

    @property
    def headline(self) -> str:
        rates = f"from {self.before:,.1f} to {self.after:,.1f}"
        if self.change is None:
            return f"{self.items.capitalize()} a second went {rates}."
        verb = "fell" if self.change < 0 else "rose"
        return f"{self.items.capitalize()} a second {verb} by {percent(abs(self.change))}, {rates}."

    @property
    def notable(self) -> list[Change]:
        return [each for each in self.changes if each.is_notable]

    def lines(self) -> Iterator[str]:
        yield self.headline
        if self.notable:
            yield f"What changed, by the time that it adds to each of the {self.items}:"
        for each in self.notable:
            values = f"{each.shown(each.before)} -> {each.shown(each.after)}"
            yield f"  {each.effect:+7.1%}  {each.title}: {values}"
        yield "Settings and versions:" if self.settings else "The settings and versions are the same."
        yield from (
            f"  {name}: {before or 'none'} -> {after or 'none'}" for name, before, after in self.settings
        )
        yield from self.remarks

    def summary(self) -> dict[str, Any]:
        return {
            "runs": self.runs,
            "headline": self.headline,
            "rate": {
                "unit": f"{self.items} a second",
                "before": self.before,
                "after": self.after,
                "change": self.change,
            },
            "changes": [each._asdict() for each in self.changes],
            "settings": [each._asdict() for each in self.settings],
            "remarks": self.remarks,
        }

    def page(self) -> str:
        return render("comparison.html", found=self)


def compare(before: Sequence[RankRecord], after: Sequence[RankRecord]) -> Comparison:
    has_samples = all(summed(run).total(metrics.SAMPLES) for run in (before, after))
    counter, items, item = (_samples, "samples", "sample") if has_samples else (_batches, "batches", "batch")
    old, new = (dict(_figures(run, counter, item)) for run in (before, after))
    whole = sum(figure.seconds for (kind, _), figure in old.items() if kind in ("lost", "step"))
    changes = [_change(*key, old.get(key), new.get(key), whole) for key in old | new]
    was, now = _settings(before), _settings(after)
    return Comparison(
        runs=(before[0].run, after[0].run),
        items=items,
        before=_rate(before, counter),
        after=_rate(after, counter),
        changes=sorted(changes, key=lambda each: -abs(each.effect)),
        settings=[
            Setting(name, was.get(name), now.get(name))
            for name in was | now
            if was.get(name) != now.get(name)
        ],
        remarks=[*_remarks("first", before), *_remarks("second", after)],
    )


def _change(kind: Kind, name: str, old: _Figure | None, new: _Figure | None, whole: float) -> Change:
    added = (new.seconds if new else 0.0) - (old.seconds if old else 0.0)
    unit = next(each.unit for each in (old, new) if each)
    return Change(
        kind,
        name,
        unit,
        old.value if old else None,
        new.value if new else None,
        added / whole if whole else 0.0,
    )


def _batches(rank: RankRecord) -> float:
    return rank.ledger.total(metrics.BATCHES)


def _samples(rank: RankRecord) -> float:
    """Without those that workers had made ahead when a loop was left, of which more workers make more."""
    made = rank.ledger.total(metrics.SAMPLES)
    batches = by_label(rank.ledger, metrics.BATCHES, "dataset")
    sizes = {name: rank.options.get(name, {}).get("batch_size", math.inf) for name in batches}
    return min(made, sum(count * sizes[name] for name, count in batches.items()) or made)


def _rate(ranks: Sequence[RankRecord], counter: _Count) -> float:
    """Over the training loop's time. A job that only reads, and has no loop, has its whole time."""
    loops = (
        breakdown_of(each.ledger).seconds - _first_start(each) or each.updated - each.started
        for each in ranks
    )
    return sum(counter(each) / seconds for each, seconds in zip(ranks, loops, strict=True) if seconds > 0)


def _first_start(rank: RankRecord) -> float:
    """The start-up before the first batch, which varies much between runs and is paid only once."""
    # A wait gets its cause up to one point after its batch has come.
    points = [point for point in rank.points if point.batches][:2]
    booked = points[-1].lost.get("startup", 0.0) if points else 0.0
    return min(booked, breakdown_of(rank.ledger).causes.get("startup", 0.0))


def _figures(
    ranks: Sequence[RankRecord], counter: _Count, item: str
) -> Iterator[tuple[tuple[Kind, str], _Figure]]:
    ledger = summed(ranks)
    if not (count := sum(map(counter, ranks))):
        return
    setups = [setup for each in ranks for setup in each.setups.values()]
    options = [own for each in ranks for own in each.options.values()]
    workers = max([1, *(setup.workers for setup in setups), *(own.get("workers", 0) for own in options)])
    connections = workers * max((setup.connections or 1 for setup in setups), default=1)

    def per_item(seconds: float, at_once: int = 1) -> _Figure:
        return _Figure(seconds / count, f"seconds a {item}", seconds / count / at_once)

    lost = Counter[str]()
    for each in ranks:
        lost.update(breakdown_of(each.ledger).causes)
        lost.subtract({"startup": _first_start(each)})
    yield from ((("lost", cause), per_item(seconds)) for cause, seconds in lost.items() if seconds > 0)
    yield ("step", "step"), per_item(ledger.total(metrics.TRAINER_STEP))

    # A named stage's time is part of the transform's. Start-up is not a cost of each sample.
    stages = Counter(by_label(ledger, metrics.STAGE_SECONDS, "stage"))
    for stage in named_stages(ledger):
        stages.update({"transform": -stage.seconds})
        stages.update({stage.name: stage.seconds})
    del stages["startup"]
    yield from (
        (("stage", name), per_item(seconds, workers)) for name, seconds in stages.items() if seconds > 0
    )

    # Reads overlap each other and the work, so they cost no more than the workers were held up by them.
    held_up = ledger.total(metrics.STAGE_SECONDS, stage="storage") / workers or math.inf

    def of_store(value: float, unit: str, seconds: float) -> _Figure:
        return _Figure(value, unit, min(seconds / connections, held_up) / count)

    if latency := ledger.mean(metrics.FIRST_BYTE):
        yield ("store", "latency"), of_store(latency, "seconds", ledger.total(metrics.FIRST_BYTE))
    if rate := ledger.mean(metrics.STREAM_THROUGHPUT):
        reading = ledger.total(metrics.READ_BYTES, source="store") / rate
        yield ("store", "rate for one connection"), of_store(rate, "bytes a second", reading)


def _settings(ranks: Sequence[RankRecord]) -> dict[str, str]:
    """As the first rank had them. A lone loader's go without its name, which may hold a version or a date."""
    first = ranks[0]
    found = {
        "ranks": first.world_size or len(ranks),
        "batches_per_step": first.batches_per_step,
        **first.versions,
    }
    for labels, _ in first.ledger.select(metrics.INFO):
        found |= {"shardscope": labels["version"], "device": labels["device"] or "cpu"}
    if cores := first.ledger.total(metrics.CORES):
        found["cores"] = f"{cores:g}"
    names = [*dict.fromkeys([*first.options, *first.setups])]
    for name in names:
        setup = first.setups[name]._asdict() if name in first.setups else {}
        setup.pop("passes", None)  # a count so far, and no setting
        for key, value in {"dataset": name, **setup, **first.options.get(name, {})}.items():
            found[f"{key} of {name}" if names[1:] else key] = value
    return {name: str(value) for name, value in found.items()}


def _remarks(which: str, ranks: Sequence[RankRecord]) -> Iterator[str]:
    if any(each.ending.outcome in BAD_ENDS or not each.finished for each in ranks):
        yield f"The {which} run did not finish."
    found, size = len({each.rank for each in ranks}), ranks[0].world_size or 1
    if found < size:
        yield f"The {which} run has records of only {found:,} of its {size:,} ranks, and its rate is theirs."
