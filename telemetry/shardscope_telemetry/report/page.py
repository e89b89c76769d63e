"""The run report: one HTML page that needs no script, server or network."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from shardscope_telemetry import catalogue as metrics
from shardscope_telemetry.explain.recorded import judge_record, judge_run
from shardscope_telemetry.explain.verdict import Diagnosis
from shardscope_telemetry.explain.words import STAGE_NAMES
from shardscope_telemetry.ledger import Ledger
from shardscope_telemetry.record import RankRecord, RecordedSpan
from shardscope_telemetry.report import charts
from shardscope_telemetry.report.markup import duration, render, size
from shardscope_telemetry.totals import named_stages, stats_of

MAX_RANKS_DRAWN = 8

_COUNTED = {
    "Retries": metrics.RETRIES,
    "Watchdog reconnects": metrics.RECONNECTS,
    "Duplicated ranges": metrics.DUPLICATES,
    "Key refreshes": metrics.CREDENTIAL_REFRESHES,
    "Streams": metrics.STREAMS,
    "Samples skipped": metrics.SAMPLES_SKIPPED,
    "Samples repeated": metrics.SAMPLES_REPEATED,
    "Samples filtered": metrics.SAMPLES_FILTERED,
    "Documents cut": metrics.DOCUMENTS_CUT,
    "Worker restarts": metrics.WORKER_RESTARTS,
    "Cache lookups": metrics.CACHE_LOOKUPS,
    "Cache evictions": metrics.CACHE_EVICTIONS,
    "Leases": metrics.LEASES,
    "Object trees": metrics.OBJECT_TREES,
    "Object bytes": metrics.OBJECT_BYTES,
    "Telemetry dropped": metrics.TELEMETRY_DROPPED,
}


def page(records: Sequence[RankRecord]) -> str:
    ledger = Ledger(row for record in records for row in record.ledger.rows.items())
    drawn = sorted(records, key=lambda record: -record.ledger.total(metrics.TRAINER_WAIT))[:MAX_RANKS_DRAWN]
    ranks = [(record, record.spans()) for record in sorted(drawn, key=lambda record: record.rank)]
    whole = all(_has_every_stream(record, own) for record, own in ranks)
    spans = [span for _, own in ranks for span in own]
    start = min(record.started for record in records)
    end = max([*(record.updated for record in records), *(span.end for span in spans)])
    # Start the axis at the first span, leaving out time before it, such as building the model.
    ended = all(record.finished for record in records)  # a running job's epoch has no span yet
    start = min((span.start for span in spans), default=start) if ended and whole else start
    axis = charts.Axis(start, start, end)
    record, found = judge_run(records)
    shares = _shares(found)
    names = {"step": "training", **STAGE_NAMES}
    return render(
        "page.html",
        run=records[0].run,
        facts=_facts(records, axis),
        slowest=record,
        found=found,
        shares=shares,
        share_legend=[(stage, f"{names[stage]} {share:.0%}") for stage, share in shares.items()],
        stats=stats_of(ledger, end - start),
        packing=_packing(records, ledger),
        stages=named_stages(ledger),
        axis=axis,
        throughput=_throughput(records, axis),
        waiting=_waiting(records, axis),
        timeline=charts.timeline(ranks, axis),
        timeline_notes=_timeline_notes(len(spans), len(records), whole),
        objects=_slowest_objects(spans),
        counts=_counts(ledger),
        ranks=[(each, stats_of(each.ledger, 0), judge_record(each)) for each in records],
    )


def _has_every_stream(record: RankRecord, spans: list[RecordedSpan]) -> bool:
    return sum(span.name == metrics.STREAM.name for span in spans) >= record.ledger.total(metrics.STREAMS)


def _facts(records: Sequence[RankRecord], axis: charts.Axis) -> Iterator[str]:
    yield time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(axis.start))
    yield duration(axis.end - axis.start)
    ranks = len({record.rank for record in records})
    yield f"{ranks} rank{'s' * (ranks > 1)}"
    if not all(record.finished for record in records):
        yield "still running, or ended without closing its record"


def _shares(found: Diagnosis) -> dict[str, float]:
    """The trainer's time: its steps, then each cause of waiting that is wide enough to see."""
    parts = {"step": found.step_seconds, **dict(sorted(found.causes.items(), key=lambda cause: -cause[1]))}
    whole = sum(parts.values())
    return {stage: seconds / whole for stage, seconds in parts.items() if seconds > 0.005 * whole}


def _packing(records: Sequence[RankRecord], ledger: Ledger) -> dict[str, float] | None:
    if not (tokens := ledger.total(metrics.PACKED_TOKENS)):
        return None
    rate = 0.0
    for record in records:  # over the training loop's time, so that building the model doesn't lower it
        total = record.ledger.total
        seconds = total(metrics.TRAINER_WAIT) + total(metrics.TRAINER_STEP) or record.updated - record.started
        rate += total(metrics.PACKED_TOKENS, kind="real") / max(seconds, 1e-6)
    padding = ledger.total(metrics.PACKED_TOKENS, kind="padding")
    return {"tokens_per_second": rate, "padding_share": padding / tokens}


def _throughput(records: Sequence[RankRecord], axis: charts.Axis) -> charts.Curves:
    store = charts.added(
        [charts.rates(each, axis, lambda point: point.store_bytes / 1e6) for each in records]
    )
    cache = charts.added(
        [charts.rates(each, axis, lambda point: point.cache_bytes / 1e6) for each in records]
    )
    return charts.stacked(axis, {"stream": store, "cache": cache} if any(cache) else {"stream": store})


def _waiting(records: Sequence[RankRecord], axis: charts.Axis) -> charts.Curves:
    percents = [charts.rates(record, axis, lambda point: point.waited * 100) for record in records]
    return charts.stacked(axis, {"waiting": [max(column) for column in zip(*percents, strict=True)]}, top=100)


def _timeline_notes(spans: int, ranks: int, whole: bool) -> Iterator[str]:
    if spans > charts.MAX_BARS:
        yield f"The last {charts.MAX_BARS:,} of {spans:,} spans; the Perfetto trace has them all."
    if ranks > MAX_RANKS_DRAWN:
        yield f"This and the slowest objects are of the {MAX_RANKS_DRAWN} ranks that waited most."
    if not whole:
        yield "The record is bounded, so its oldest streams are gone. The totals still count them."


class _Object(NamedTuple):
    url: str
    error: str | None
    longest: float
    seconds: float
    streams: int
    attempts: int
    bytes: int


def _slowest_objects(spans: list[RecordedSpan]) -> list[_Object]:
    streams = defaultdict(list)
    for span in spans:
        if span.name == metrics.STREAM.name:
            streams[str(span.attributes.get("url", ""))].append(span)
    objects = []
    for url, own in streams.items():
        error = next((span.error for span in own if span.error), None)
        times = [span.end - span.start for span in own]
        attempts, read = (
            sum(value for span in own if isinstance(value := span.attributes.get(name), int))
            for name in ("attempts", "bytes")
        )
        objects.append(_Object(url, error, max(times), max(sum(times), 1e-6), len(own), attempts, read))
    return sorted(objects, key=lambda each: -each.longest)[:10]


def _counts(ledger: Ledger) -> Iterator[tuple[str, str]]:
    for title, metric in _COUNTED.items():
        counts = defaultdict[str, float](float)
        for labels, row in ledger.select(metric):
            counts[" ".join(labels[name] for name in metric.labels).replace("_", " ")] += row[0]
        show = size if metric is metrics.OBJECT_BYTES else "{:,.0f}".format
        if listed := [f"{name}: {show(count)}".removeprefix(": ") for name, count in counts.items() if count]:
            yield title, ", ".join(listed)
