"""Counters and histograms as plain numbers: cheap to add to, to send and to sum."""

import itertools
import operator
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from shardscope_telemetry.catalogue import JOB_WAIT, METRICS, Metric
from shardscope_telemetry.loaders import loaders

# The metric's name, then its label values in the order of `Metric.label_names`.
Series = tuple[str, ...]

_BLANKS = itertools.repeat("")
_NO_ROWS: Mapping[Series, list[float]] = {}


def series_of(metric: Metric, labels: Mapping[str, Any]) -> Series:
    return (metric.name, *map(labels.get, metric.label_names, _BLANKS))


def empty_row(metric: Metric) -> list[float]:
    return [0] * (len(metric.buckets) + 2 if metric.buckets else 1)


class Tally:
    """One series' running total, for a loop that adds to it with every batch. One thread adds at a time."""

    def __init__(self, metric: Metric) -> None:
        self.row = empty_row(metric)
        self._buckets = metric.buckets

    def add(self, value: float = 1) -> None:
        self.row[-1] += value
        if self._buckets:
            self.row[bisect_left(self._buckets, value)] += 1


class Ledger:
    """Rows of numbers that only ever add up. Not thread-safe.

    A counter's or gauge's row is `[value]`. A histogram's is a count for each bucket (not cumulative),
    one for values above the last bucket, and the sum.
    """

    def __init__(self, rows: Iterable[tuple[Iterable[str], list[float]]] = ()) -> None:
        # By metric, since a mix of 1,000 sources has 25,000 rows and most questions are about a few.
        self._tables: dict[str, dict[Series, list[float]]] = {}
        self.merge(rows)

    @property
    def rows(self) -> dict[Series, list[float]]:
        return {series: row for table in self._tables.values() for series, row in table.items()}

    def add(self, metric: Metric, value: float, labels: Mapping[str, Any]) -> None:
        """In place, for speed: unlike the other methods, this changes the ledger's copies too."""
        series = series_of(metric, labels)
        row = self._tables.get(metric.name, _NO_ROWS).get(series) or self._row(metric, series)
        row[-1] += value
        if metric.buckets:
            row[bisect_left(metric.buckets, value)] += 1

    def add_summary(self, metric: Metric, value: float, count: float, labels: Mapping[str, Any]) -> None:
        """Add a total read from elsewhere. A histogram's `count` goes to no bucket in particular."""
        row = self._row(metric, series_of(metric, labels))
        row[-1] += value
        if metric.buckets:
            row[-2] += count

    def merge(self, rows: Iterable[tuple[Iterable[str], list[float]]]) -> None:
        for key, numbers in rows:
            series = tuple(key)
            metric = METRICS[series[0]]
            table = self._tables.setdefault(metric.name, {})
            old = table.get(series) or empty_row(metric)
            table[series] = [*map(operator.add, old, numbers), *old[len(numbers) :]]

    def copy(self) -> "Ledger":
        other = Ledger()
        other._tables = {name: table.copy() for name, table in self._tables.items()}
        return other

    def __or__(self, other: "Ledger") -> "Ledger":
        """The rows of both, and the other's where both have one."""
        both = self.copy()
        for name, table in other._tables.items():
            both._tables.setdefault(name, {}).update(table)
        return both

    def __sub__(self, earlier: "Ledger") -> "Ledger":
        """What was added in between, in the rows that changed. Gauges keep their later value."""
        interval = self.copy()
        for name, before in earlier._tables.items():
            if (metric := METRICS[name]).kind != "gauge":
                nothing = empty_row(metric)
                later = {**dict.fromkeys(before, nothing), **self._tables.get(name, _NO_ROWS)}
                interval._tables[name] = {
                    series: list(map(operator.sub, row, then or nothing))
                    for series, row in later.items()
                    if row != (then := before.get(series))
                }
        return interval

    def of_dataset(self, dataset: str | None) -> "Ledger":
        """The rows of one dataset, of what it draws on, and of no dataset, such as key refreshes."""
        own = self.copy()
        if dataset is not None:
            names = loaders.get().family(dataset)
            for name, table in self._tables.items():
                if METRICS[name].per_dataset:
                    own._tables[name] = {series: row for series, row in table.items() if series[1] in names}
        return own

    def by_dataset(self, *metrics: Metric) -> defaultdict[str, "Ledger"]:
        """Each dataset's rows of these. A look-up reads every row of its metric, however many datasets."""
        found = defaultdict[str, Ledger](Ledger)
        for metric in metrics:
            for series, row in self._tables.get(metric.name, _NO_ROWS).items():
                found[series[1]]._tables.setdefault(metric.name, {})[series] = row
        return found

    def start_at_zero(self, dataset: str) -> None:
        """Create every counter series, since `increase()` cannot see one that is born at 1."""
        for metric in METRICS.values():
            if metric.kind == "counter" and metric is not JOB_WAIT:  # which only rank 0 has
                for values in itertools.product(*metric.labels.values()):
                    self._row(metric, (metric.name, *[dataset] * metric.per_dataset, *values))

    def select(self, metric: Metric, **wanted: str) -> Iterator[tuple[dict[str, str], list[float]]]:
        """The metric's rows that carry the wanted labels."""
        for series, row in self._matching(metric, wanted):
            yield dict(zip(metric.label_names, series[1:], strict=True)), row

    def total(self, metric: Metric, **wanted: str) -> float:
        """A counter's total or a histogram's sum, over the rows that carry the wanted labels."""
        return sum([row[-1] for _, row in self._matching(metric, wanted)])

    def mean(self, histogram: Metric) -> float | None:
        count = sum(sum(row[:-1]) for _, row in self.select(histogram))
        return self.total(histogram) / count if count else None

    def _matching(self, metric: Metric, wanted: Mapping[str, str]) -> Iterable[tuple[Series, list[float]]]:
        if not wanted.keys() <= set(metric.label_names):
            return []
        # A copy, for callers that add as they go. A list of so many pairs would set off garbage collections.
        found: Iterable[tuple[Series, list[float]]] = self._tables.get(metric.name, {}).copy().items()
        for label, value in wanted.items():
            at = 1 + metric.label_names.index(label)
            found = [each for each in found if each[0][at] == value]
        return found

    def _row(self, metric: Metric, series: Series) -> list[float]:
        """A new row to change, since copies of the ledger share the old one."""
        table = self._tables.setdefault(metric.name, {})
        row = table[series] = old.copy() if (old := table.get(series)) else empty_row(metric)
        return row


def by_label(ledger: Ledger, metric: Metric, label: str, **wanted: str) -> dict[str, float]:
    """The totals that are not zero, the greatest first, over the rows that carry the wanted labels."""
    totals: dict[str, float] = {}
    for labels, row in ledger.select(metric, **wanted):
        if row[-1] > 0:
            totals[labels[label]] = totals.get(labels[label], 0.0) + row[-1]
    return dict(sorted(totals.items(), key=lambda each: -each[1]))
