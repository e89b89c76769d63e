"""A ledger's totals under names that people read."""

import dataclasses
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from shardscope_telemetry import catalogue as metrics
from shardscope_telemetry import vitals
from shardscope_telemetry.findings import COLLECTIVE, Finding, ranked
from shardscope_telemetry.ledger import Ledger, by_label
from shardscope_telemetry.lines import shares
from shardscope_telemetry.steps import Member, Steps

_LEAST_SAMPLED = 4.0  # seconds of steps, for their shares to be more than chance


@dataclass(frozen=True)
class Stats:
    """What `stats()` returns: totals since the rank started. `later - earlier` gives an interval.

    Attributes:
        seconds: The time that the totals cover.
        bytes_read: Bytes that came from stores, local files included.
        cache_bytes_read: Bytes that came from `cache_dir`.
        samples: Samples that the datasets have yielded.
        samples_skipped: Samples left out by `on_error="skip"`, or dropped to keep the ranks' steps equal.
        samples_repeated: Samples given again: to keep steps equal, in place of a skipped one, or to fill a
            mix.
        batches: Batches that the trainer has received.
        streams: Reads of an object or a range that have ended.
        streams_failed: Those of them that ended in an error.
        operations: Gets, heads, lists, puts and deletes that have ended, however many attempts each took.
        operations_retried: Those of them that succeeded after a retry.
        attempts: Requests made to stores.
        retries: Attempts that failed and were made again.
        watchdog_reconnects: Connections that were replaced for being silent or slow.
        credential_refreshes: Times that keys or a token were fetched.
        credential_refresh_failures: Attempts at that which failed.
        cache_hits: Lookups that the cache served.
        cache_misses: Lookups that found no entry.
        cache_corrupt: Lookups that found a damaged entry, which was then fetched again.
        wait_seconds: The time that the trainer waited for batches. On a GPU, only the time that it stood
            idle.
        step_seconds: The rest of the training loop's time.
        telemetry_dropped: Spans, metric exports and log lines lost to a full queue or a failing output.
        worker_restarts: Workers that died and were replaced.
        samples_filtered: Samples that a `filter` rejected.
    """

    seconds: float = 0.0
    bytes_read: int = 0
    cache_bytes_read: int = 0
    samples: int = 0
    samples_skipped: int = 0
    samples_repeated: int = 0
    batches: int = 0
    streams: int = 0
    streams_failed: int = 0
    operations: int = 0
    operations_retried: int = 0
    attempts: int = 0
    retries: int = 0
    watchdog_reconnects: int = 0
    credential_refreshes: int = 0
    credential_refresh_failures: int = 0
    cache_hits: int = 0
    cache_misses: int = 0
    cache_corrupt: int = 0
    wait_seconds: float = 0.0
    step_seconds: float = 0.0
    telemetry_dropped: int = 0
    worker_restarts: int = 0
    samples_filtered: int = 0

    def __sub__(self, earlier: "Stats") -> "Stats":
        names = (field.name for field in dataclasses.fields(self))
        return Stats(**{name: getattr(self, name) - getattr(earlier, name) for name in names})

    def as_dict(self) -> dict[str, float]:
        """The totals by name, for wandb or TensorBoard."""
        return dataclasses.asdict(self)


def stats_of(ledger: Ledger, seconds: float) -> Stats:
    def count(metric: metrics.Metric, **labels: str) -> int:
        return int(ledger.total(metric, **labels))

    refreshes = count(metrics.CREDENTIAL_REFRESHES, outcome="ok")
    return Stats(
        seconds=seconds,
        bytes_read=count(metrics.READ_BYTES, source="store"),
        cache_bytes_read=count(metrics.READ_BYTES, source="cache"),
        samples=count(metrics.SAMPLES),
        samples_skipped=count(metrics.SAMPLES_SKIPPED),
        samples_repeated=count(metrics.SAMPLES_REPEATED),
        batches=count(metrics.BATCHES),
        streams=count(metrics.STREAMS),
        streams_failed=count(metrics.STREAMS, outcome="failed"),
        operations=count(metrics.OPERATIONS),
        operations_retried=count(metrics.OPERATIONS, outcome="retried"),
        attempts=count(metrics.ATTEMPTS),
        retries=count(metrics.RETRIES),
        watchdog_reconnects=count(metrics.RECONNECTS),
        credential_refreshes=refreshes,
        credential_refresh_failures=count(metrics.CREDENTIAL_REFRESHES) - refreshes,
        cache_hits=count(metrics.CACHE_LOOKUPS, outcome="hit"),
        cache_misses=count(metrics.CACHE_LOOKUPS, outcome="miss"),
        cache_corrupt=count(metrics.CACHE_LOOKUPS, outcome="corrupt"),
        wait_seconds=float(ledger.total(metrics.TRAINER_WAIT)),
        step_seconds=float(ledger.total(metrics.TRAINER_STEP)),
        telemetry_dropped=count(metrics.TELEMETRY_DROPPED),
        worker_restarts=count(metrics.WORKER_RESTARTS),
        samples_filtered=count(metrics.SAMPLES_FILTERED),
    )


def member_of(host: str, ledger: Ledger, steps: Sequence[Steps]) -> Member:
    stage = next(iter(by_label(ledger, metrics.WAIT_CAUSES, "stage")), "other")
    return Member(host, stage, ledger.total(metrics.TRAINER_WAIT) + ledger.total(metrics.TRAINER_STEP), steps)


def with_traits(member: Member, ledger: Ledger, findings: Iterable[Finding]) -> Member:
    """With what it is compared to the other ranks by."""
    findings = ranked(findings)
    lines = [each for each in findings if each.kind in ("step_line", "between_line")]
    held = [(e.time, e.value, e.line) for e in findings if e.kind == "long_step" and e.detail == COLLECTIVE]
    waited = ledger.total(metrics.TRAINER_LOST) - ledger.total(metrics.TRAINER_LOST, cause="other_rank")
    own = [each for each in lines if each.detail != COLLECTIVE]
    seen = sum(each.value for each in lines)
    loop = (1 - sum(each.value for each in own) / seen, shares(own, seen)) if seen >= _LEAST_SAMPLED else None
    return member._replace(
        vitals=vitals.readings_of(ledger), waited=waited, loop=loop, held=max(held, default=None)
    )


@dataclass
class StageTotals:
    dataset: str
    name: str
    seconds: float = 0.0
    items_in: float = 0
    items_out: float = 0


def padding_share(ledger: Ledger) -> float | None:
    tokens = ledger.total(metrics.PACKED_TOKENS)
    return ledger.total(metrics.PACKED_TOKENS, kind="padding") / tokens if tokens else None


def filtered_share(ledger: Ledger) -> float | None:
    """Of the samples that reached a dataset's first filter."""
    filtered, stages = by_label(ledger, metrics.SAMPLES_FILTERED, "dataset"), named_stages(ledger)
    reached = 0.0
    for dataset, count in filtered.items():
        # Metrics don't say which stages are filters, but one that drops far more than was filtered is none.
        own = (each for each in stages if each.dataset == dataset)
        reached += max((e.items_in for e in own if 0 < e.items_in - e.items_out <= 2 * count), default=0)
    return min(sum(filtered.values()) / reached, 1.0) if reached else None


def strictest_filter(ledger: Ledger) -> tuple[str, float]:
    """The name of the filter that drops the greatest share of its inputs, and that share."""
    filtered = by_label(ledger, metrics.SAMPLES_FILTERED, "dataset")
    if not filtered:
        return "", 0.0
    shares = [
        (each.name, 1 - each.items_out / each.items_in)
        for each in named_stages(ledger)
        if 0 < each.items_in - each.items_out <= 2 * filtered.get(each.dataset, 0)
    ]
    return max(shares, key=lambda each: each[1], default=("", 0.0))


def named_stages(ledger: Ledger) -> list[StageTotals]:
    """The pipeline's stages that have run, the costliest first."""
    stages: dict[tuple[str, str], StageTotals] = {}
    for metric in (metrics.PIPELINE_SECONDS, metrics.PIPELINE_ITEMS):
        for labels, (value,) in ledger.select(metric):
            key = labels["dataset"], labels["name"]
            stage = stages.setdefault(key, StageTotals(*key))
            if metric is metrics.PIPELINE_SECONDS:
                stage.seconds += value
            elif labels["direction"] == "in":
                stage.items_in += value
            else:
                stage.items_out += value
    return sorted(
        (each for each in stages.values() if each.seconds or each.items_in), key=lambda each: -each.seconds
    )
