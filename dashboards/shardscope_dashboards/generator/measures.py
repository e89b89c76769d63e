"""Quantities that more than one panel or alert uses."""

from collections.abc import Callable, Sequence

from shardscope_dashboards.generator import figures
from shardscope_dashboards.generator.queries import Scope, other_than, ratio
from shardscope_telemetry import catalogue as c

# Waiting for an object that is still being written, and dropping samples to keep ranks even, are normal.
FAULT_RETRIES = other_than(c.RETRIES, "reason", "pending")
BAD_SKIPS = other_than(c.SAMPLES_SKIPPED, "reason", "uneven")
FAILED_REFRESHES = other_than(c.CREDENTIAL_REFRESHES, "outcome", "ok")

# For each run, in the dashboard's time range. Readings of a two-minute rate, a minute apart, miss nothing.
GPU_HOURS = f"sum_over_time({figures.GPUS_IDLE.chosen()}[$__range:1m]) / 60"

FIRING = 'ALERTS{alertname=~"Shardscope.+", alertstate="firing", run=~"$run"}'

Rate = Callable[..., str]  # `Scope.rate` or `totals.rate`


def median(per_rank: str) -> str:
    return f"quantile by (run) (0.5, {per_rank})"


# For each of the dashboard's runs, whichever ranks are chosen.
MEDIAN_RANK_LOST = median(figures.RANK_LOST.where('run=~"$run"'))


def retry_share(rate: Rate, by: Sequence[str] = ()) -> str:
    return ratio(rate(c.RETRIES, by, reason=FAULT_RETRIES), rate(c.ATTEMPTS, by))


def reconnect_share(rate: Rate, by: Sequence[str] = ()) -> str:
    return ratio(rate(c.RECONNECTS, by), rate(c.ATTEMPTS, by))


def seconds_to_expiry(scope: Scope, by: Sequence[str] = ()) -> str:
    return f"{scope.gauge(c.CREDENTIAL_EXPIRY, by)} - time()"
