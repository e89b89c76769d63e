"""The run report: one HTML page that needs no script, server or network."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from importlib import resources

from shardscope_telemetry import catalogue as metrics
from shardscope_telemetry.explain.diagnosis import STAGE_NAMES, Diagnosis, judge
from shardscope_telemetry.ledger import Ledger
from shardscope_telemetry.record import RankRecord, RecordedSpan
from shardscope_telemetry.report import charts
from shardscope_telemetry.report.markup import Markup, duration, legend, size, table, tag
from shardscope_telemetry.stats import stats_of

MAX_RANKS_DRAWN = 8

_HEAD = Markup(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">"
)
_COUNTED = {
    "Retries": metrics.RETRIES,
    "Watchdog reconnects": metrics.RECONNECTS,
    "Duplicated ranges": metrics.DUPLICATES,
    "Key refreshes": metrics.CREDENTIAL_REFRESHES,
    "Streams": metrics.STREAMS,
    "Samples skipped": metrics.SAMPLES_SKIPPED,
    "Samples repeated": metrics.SAMPLES_REPEATED,
    "Cache lookups": metrics.CACHE_LOOKUPS,
    "Leases": metrics.LEASES,
    "Object trees": metrics.OBJECT_TREES,
    "Object bytes": metrics.OBJECT_BYTES,
    "Telemetry dropped": metrics.TELEMETRY_DROPPED,
}


def slowest(records: Sequence[RankRecord]) -> tuple[RankRecord, Diagnosis]:
    """The rank that waited most. The others wait for it inside their steps, so its verdict is the job's."""
    return max(((each, judge(each.ledger)) for each in records), key=lambda pair: pair[1].wait_seconds)


def page(records: Sequence[RankRecord]) -> str:
    ledger = Ledger(row for record in records for row in record.ledger.rows.items())
    drawn = sorted(records, key=lambda record: -record.ledger.total(metrics.TRAINER_WAIT))[:MAX_RANKS_DRAWN]
    ranks = [(record, record.spans()) for record in sorted(drawn, key=lambda record: record.rank)]
    whole = all(_has_every_stream(record, own) for record, own in ranks)
    spans = [span for _, own in ranks for span in own]
    start = min(record.started for record in records)
    end = max([*(record.updated for record in records), *(span.end for span in spans)])
    # What came before the first read, such as building the model, would only be an empty stretch.
    ended = all(record.finished for record in records)  # or else the span of its epoch is yet to come
    start = min((span.start for span in spans), default=start) if ended and whole else start
    axis = charts.Axis(start, start, end)
    style = Markup(resources.files(__package__).joinpath("style.css").read_text())
    body = (
        _heading(records, axis),
        _verdict(records),
        _tiles(ledger, end - start),
        _over_time(records, axis),
        _timeline(ranks, axis, len(records)),
        _slowest_objects(spans),
        _counts(ledger),
        _ranks(records) if len(records) > 1 else (),
    )
    head = tag("head", _HEAD, tag("title", f"{records[0].run}: shardscope report"), tag("style", style))
    return "<!doctype html>" + tag("html", head, tag("body", body), lang="en")


def _has_every_stream(record: RankRecord, spans: list[RecordedSpan]) -> bool:
    return sum(span.name == metrics.STREAM.name for span in spans) >= record.ledger.total(metrics.STREAMS)


def _section(name: str, title: str, *content: object) -> Markup:
    return tag("section", tag("h2", title), content, id=name)


def _heading(records: Sequence[RankRecord], axis: charts.Axis) -> Markup:
    ranks = len({record.rank for record in records})
    facts = [
        time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(axis.start)),
        duration(axis.end - axis.start),
        f"{ranks} rank{'s' * (ranks > 1)}",
    ]
    if not all(record.finished for record in records):
        facts.append("still running, or ended without closing its record")
    return tag("header", tag("b", "shardscope"), tag("span", records[0].run), tag("small", " · ".join(facts)))


def _verdict(records: Sequence[RankRecord]) -> Markup:
    record, found = slowest(records)
    parts = {"step": found.step_seconds, **dict(sorted(found.causes.items(), key=lambda cause: -cause[1]))}
    whole = sum(parts.values())
    shares = {stage: seconds / whole for stage, seconds in parts.items() if seconds > 0.005 * whole}
    names = {"step": "training", **STAGE_NAMES}
    lines = [f"On rank {record.rank}, which waited most."] * (len(records) > 1) + list(found.evidence)
    advice = tag("div", tag("h3", "What to try"), tag("ul", (tag("li", line) for line in found.advice)))
    return tag(
        "section",
        tag("h1", found.verdict),
        tag("div", (tag("i", class_=k, style=f"flex:{v:.4f}") for k, v in shares.items()), class_="shares"),
        legend((stage, f"{names.get(stage, stage)} {share:.0%}") for stage, share in shares.items()),
        tag(
            "div",
            tag("div", tag("h3", "Evidence"), tag("ul", (tag("li", line) for line in lines))),
            advice if found.advice else (),
            class_="columns",
        ),
        id="verdict",
        class_="good" if found.bottleneck == "none" else "bad",
    )


def _tiles(ledger: Ledger, seconds: float) -> Markup:
    stats = stats_of(ledger, seconds)
    tiles = {
        "from the store": size(stats.bytes_read),
        **({"from the cache": size(stats.cache_bytes_read)} if stats.cache_bytes_read else {}),
        "samples": f"{stats.samples:,}",
        "batches": f"{stats.batches:,}",
        "retries": f"{stats.retries:,}",
        "reconnects": f"{stats.watchdog_reconnects:,}",
        "key refreshes": f"{stats.credential_refreshes:,}",
        "failed refreshes": f"{stats.credential_refresh_failures:,}",
    }
    return tag("div", (tag("div", tag("b", value), name) for name, value in tiles.items()), class_="tiles")


def _over_time(records: Sequence[RankRecord], axis: charts.Axis) -> Iterator[Markup]:
    store = [charts.rates(record, axis, lambda point: point.store_bytes / 1e6) for record in records]
    cache = [charts.rates(record, axis, lambda point: point.cache_bytes / 1e6) for record in records]
    waiting = [charts.rates(record, axis, lambda point: point.waited * 100) for record in records]
    sources = {"stream": charts.added(store), "cache": charts.added(cache)}
    key: object = legend([("stream", "store"), ("cache", "cache")])
    if not any(sources["cache"]):
        del sources["cache"]
        key = ()
    yield _section("throughput", "Throughput", key, charts.over_time("Throughput", " MB/s", axis, sources))
    worst = {"waiting": [max(column) for column in zip(*waiting, strict=True)]}
    title = "Time the trainer waited for data" + ", on the rank that waited most" * (len(records) > 1)
    yield _section("waiting", title, charts.over_time(title, "%", axis, worst, top=100))


def _timeline(ranks: list[tuple[RankRecord, list[RecordedSpan]]], axis: charts.Axis, recorded: int) -> Markup:
    spans = [span for _, own in ranks for span in own]
    if not spans:
        return _section("timeline", "Streams", tag("p", "None was recorded.", class_="aside"))
    notes = []
    if len(spans) > charts.MAX_BARS:
        axis = charts.Axis(axis.origin, sorted(span.end for span in spans)[-charts.MAX_BARS], axis.end)
        notes.append(
            f"The last {charts.MAX_BARS:,} of {len(spans):,} spans; the Perfetto trace has them all."
        )
    if recorded > len(ranks):
        notes.append(f"This and the slowest objects are of the {len(ranks)} ranks that waited most.")
    if not all(_has_every_stream(record, own) for record, own in ranks):
        notes.append("The record is bounded, so its oldest streams are gone. The totals still count them.")
    aside = (tag("p", note, class_="aside") for note in notes)
    return _section("timeline", "Streams of each worker", charts.timeline(ranks, axis), aside)


def _slowest_objects(spans: list[RecordedSpan]) -> Markup:
    streams = defaultdict(list)
    for span in spans:
        if span.name == metrics.STREAM.name:
            streams[str(span.attributes.get("url", ""))].append(span)

    def longest(url: str) -> float:
        return max(span.end - span.start for span in streams[url])

    def added(url: str, name: str) -> int:
        return sum(value for span in streams[url] if isinstance(value := span.attributes.get(name), int))

    rows = [
        (
            (url, [tag("em", span.error) for span in streams[url] if span.error][:1]),
            duration(longest(url)),
            f"{len(streams[url]):,}",
            f"{added(url, 'attempts'):,}",
            size(added(url, "bytes")),
            f"{added(url, 'bytes') / 1e6 / max(sum(s.end - s.start for s in streams[url]), 1e-6):,.1f}",
        )
        for url in sorted(streams, key=longest, reverse=True)[:10]
    ]
    headings = ("Object", "Longest stream", "Streams", "Attempts", "Read", "MB/s a stream")
    content = table(headings, rows, "numbers") if rows else tag("p", "None was read.", class_="aside")
    return _section("objects", "Slowest objects", content)


def _counts(ledger: Ledger) -> Markup:
    rows = []
    for title, metric in _COUNTED.items():
        counts = defaultdict[str, float](float)
        for labels, row in ledger.select(metric):
            counts[" ".join(labels[name] for name in metric.labels)] += row[0]
        show = size if metric is metrics.OBJECT_BYTES else "{:,.0f}".format
        if listed := [f"{name.replace('_', ' ')}: {show(count)}" for name, count in counts.items() if count]:
            rows.append((title, ", ".join(listed)))
    if evicted := ledger.total(metrics.CACHE_EVICTIONS):
        rows.append(("Cache evictions", f"{evicted:,.0f}"))
    return _section("counts", "What happened", table(("Event", "Count"), rows))


def _ranks(records: Sequence[RankRecord]) -> Markup:
    rows = []
    for record in records:
        stats, found = stats_of(record.ledger, record.updated - record.started), judge(record.ledger)
        numbers = (size(stats.bytes_read), f"{stats.samples:,}", stats.retries, stats.watchdog_reconnects)
        rows.append(
            (f"{record.rank} on {record.host}", f"{found.waiting_share:.0%}", found.bottleneck, *numbers)
        )
    headings = ("Rank", "Waiting", "Bottleneck", "Read", "Samples", "Retries", "Reconnects")
    return _section("ranks", "Ranks", table(headings, rows, "numbers"))
