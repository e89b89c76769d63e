"""A rank's totals, for people and for experiment trackers."""

import dataclasses
from dataclasses import dataclass

from shardscope_telemetry import catalogue as metrics
from shardscope_telemetry.emit.runtime import runtime
from shardscope_telemetry.ledger import Ledger
from shardscope_telemetry.process import PerProcess


@dataclass(frozen=True)
class Stats:
    """Totals since the rank started. `later - earlier` gives an interval."""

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
        """Flat, for wandb or TensorBoard."""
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


def stats(dataset: str | None = None) -> Stats:
    """This rank's totals, workers included, for all datasets or for the one of that name.

    All zero in a worker, or with telemetry off.
    """
    rank = runtime.get().as_rank()
    if rank is None:
        return Stats()
    snapshot = rank.snapshot(ask_workers=True)
    return stats_of(snapshot.ledger.of_dataset(dataset), snapshot.time - rank.started)


_last_collected = PerProcess(lambda: [Stats()])


def collect_throughput_stats() -> dict[str, float]:
    """This rank's MB/s and watchdog reconnects since the last call; `{}` if nothing was read."""
    last, now = _last_collected.get(), stats()
    interval = now - last[0]
    if not interval.bytes_read:
        # Reconnects during a stall are told with the next bytes.
        last[0] = dataclasses.replace(now, watchdog_reconnects=last[0].watchdog_reconnects)
        return {}
    last[0] = now
    return {
        "MBps": interval.bytes_read / 1e6 / max(interval.seconds, 1e-6),
        "watchdog_reconnects": interval.watchdog_reconnects,
    }
