"""The job's totals as the page lists them. What never happened is left out."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from shardscope_telemetry import catalogue as metrics
from shardscope_telemetry.explain.words import STAGE_NAMES
from shardscope_telemetry.ledger import Ledger, by_label
from shardscope_telemetry.mixing import mixing_of
from shardscope_telemetry.record import RankRecord
from shardscope_telemetry.report.markup import duration, percent, size
from shardscope_telemetry.totals import filtered_share, member_of, padding_share, stats_of

_COUNTED = {
    "Reads": metrics.STREAMS,
    "Retries": metrics.RETRIES,
    "Watchdog reconnects": metrics.RECONNECTS,
    "Duplicated ranges": metrics.DUPLICATES,
    "Key refreshes": metrics.CREDENTIAL_REFRESHES,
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


def summed(records: Sequence[RankRecord]) -> Ledger:
    return Ledger(row for record in records for row in record.ledger.rows.items())


def tokens_per_second(records: Sequence[RankRecord]) -> float:
    """Over the training loop's time, so that building the model doesn't lower it."""
    return sum(
        each.ledger.total(metrics.PACKED_TOKENS, kind="real")
        / max(member_of(each.host, each.ledger, ()).seconds or each.updated - each.started, 1e-6)
        for each in records
    )


def figures(records: Sequence[RankRecord], ledger: Ledger) -> Iterator[tuple[str, str]]:
    stats = stats_of(ledger, 0)
    for name, read in (("from the store", stats.bytes_read), ("from the cache", stats.cache_bytes_read)):
        if read:
            yield size(read), name
    counts = {
        "samples made": stats.samples,
        "batches": stats.batches,
        "tokens a second": tokens_per_second(records),
    }
    yield from ((f"{count:,.0f}", name) for name, count in counts.items() if count)
    for name, share in (("padding", padding_share(ledger)), ("filtered out", filtered_share(ledger))):
        if share is not None:
            yield percent(share), name
    for worst in mixing_of(ledger)[:1]:
        yield percent(worst.share), "as mixed as a permutation"


def counts(ledger: Ledger) -> Iterator[tuple[str, str]]:
    if spent := by_label(ledger, metrics.STAGE_SECONDS, "stage"):
        times = (f"{STAGE_NAMES.get(stage, stage)}: {duration(seconds)}" for stage, seconds in spent.items())
        yield "Workers' time", ", ".join(times)
    for title, metric in _COUNTED.items():
        found = defaultdict[str, float](float)
        for labels, row in ledger.select(metric):
            found[" ".join(labels[name] for name in metric.labels).replace("_", " ")] += row[0]
        show = size if metric is metrics.OBJECT_BYTES else "{:,.0f}".format
        if listed := [f"{name}: {show(count)}".removeprefix(": ") for name, count in found.items() if count]:
            yield title, ", ".join(listed)
