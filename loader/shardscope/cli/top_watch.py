"""What `shardscope top` measures."""

import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from typing import NamedTuple

import urllib3

from shardscope.errors import ConfigurationError
from shardscope_telemetry import catalogue, page_tokens, totals
from shardscope_telemetry.breakdown import with_unfinished
from shardscope_telemetry.explain.facts import Facts
from shardscope_telemetry.explain.verdict import judge
from shardscope_telemetry.ledger import Ledger, by_label
from shardscope_telemetry.record import Sighting
from shardscope_telemetry.redact import public_url
from shardscope_telemetry.scrape import STATUS_PATH, Status, ledgers_in, status_in

_LOOKS_AVERAGED = 5  # reads come in bursts, so one interval alone would flicker
_MAX_PAGE_BYTES = 64 << 20


@dataclass(frozen=True)
class Row:
    """One rank. Rates cover the last few looks, and are None after only one; counts are totals."""

    run: str
    rank: str
    MBps: float | None
    samples_per_second: float | None
    waiting_share: float | None
    bottleneck: str
    current_wait_seconds: float
    retries: int
    reconnects: int
    keys_expire_in_seconds: float | None
    refresh_failing: bool
    cause: str
    verdict: str
    host: str
    job_waiting_share: float | None
    tokens_per_second: float | None
    padding_share: float | None
    filtered_share: float | None
    stages: Sequence[totals.StageTotals]
    workers: Sequence[Sighting] | None  # None from a page that has only metrics, as a collector's

    def as_dict(self) -> dict[str, object]:
        workers = None if self.workers is None else [each._asdict() for each in self.workers]
        return {**asdict(self), "workers": workers}


class _Look(NamedTuple):
    time: float  # monotonic
    ledger: Ledger
    status: Status | None


def _metrics_url(given: str) -> str:
    text = f"127.0.0.1:{given}" if given.isdecimal() else given
    try:
        url = urllib3.util.parse_url(text if "://" in text else f"http://{text}")
        if url.scheme in ("http", "https") and url.host:
            return (url._replace(path="/metrics") if url.path in (None, "/") else url).url
    except ValueError:
        pass
    raise ConfigurationError(
        f"{public_url(given)!r} is not the address of a rank's metrics, such as 9464 or http://host:9464/metrics."
    )


def _status_url(metrics_url: str) -> str | None:
    """With the token that the URL has, or else the one that this user's rank has left on this machine."""
    url = urllib3.util.parse_url(metrics_url)
    if not (url.path or "").endswith("/metrics"):
        return None
    token = page_tokens.left_for((url.host or "").strip("[]"), url.port or 80)
    query = url.query or (token and f"{page_tokens.PARAMETER}={token}")
    return url._replace(path=(url.path or "").removesuffix("/metrics") + STATUS_PATH, query=query).url


def _facts(rank: str, now: _Look, before: _Look) -> Facts:
    """Those of `diagnose(since=)`, as far as the rank's status has them."""
    if now.status is None or not rank.isdecimal():
        return Facts(world_size=0)
    job, earlier = now.status.job, before.status and before.status.job
    since = now.status.time - max(now.time - before.time, 1.0)
    return Facts(
        findings=[each for each in now.status.findings if each.time >= since],
        job=job.since(earlier) if job and earlier and job.seconds > earlier.seconds else None,
        rank=int(rank),
        world_size=int(_info(now.ledger, "world_size") or 0),
        time=now.status.time,
    )


def _info(ledger: Ledger, label: str) -> str:
    return next(iter(by_label(ledger, catalogue.INFO, label)), "")


def _row(run: str, rank: str, now: _Look, before: _Look) -> Row:
    ledger, seconds = now.ledger, now.time - before.time
    interval = with_unfinished(ledger) - with_unfinished(before.ledger)
    recent, total = totals.stats_of(interval, seconds), totals.stats_of(ledger, 0)
    found, waited = judge(interval, _facts(rank, now, before)), max(recent.wait_seconds, 0.0)
    timed = waited + recent.step_seconds
    expiry, padding = ledger.total(catalogue.CREDENTIAL_EXPIRY), totals.padding_share(ledger)
    tokens = interval.total(catalogue.PACKED_TOKENS, kind="real")
    samples = recent.samples
    if now.status and before.status and now.status.rows:  # workers make samples far ahead, and in bursts
        samples = now.status.rows - before.status.rows
    return Row(
        run=run,
        rank=rank,
        MBps=(recent.bytes_read + recent.cache_bytes_read) / 1e6 / seconds if seconds else None,
        samples_per_second=samples / seconds if seconds else None,
        waiting_share=waited / timed if timed else None,
        bottleneck=found.bottleneck,
        current_wait_seconds=ledger.total(catalogue.TRAINER_WAITING),
        retries=total.retries,
        reconnects=total.watchdog_reconnects,
        keys_expire_in_seconds=expiry - time.time() if expiry else None,
        refresh_failing=bool(ledger.total(catalogue.CREDENTIAL_FAILING)),
        cause=found.cause,
        verdict=found.verdict,
        host=_info(ledger, "host"),
        job_waiting_share=found.job_waiting_share,
        tokens_per_second=tokens / seconds if seconds and padding is not None else None,
        padding_share=padding,
        filtered_share=totals.filtered_share(ledger),
        stages=totals.named_stages(ledger),
        workers=now.status and now.status.workers,
    )


class Watcher:
    def __init__(self, urls: list[str]) -> None:
        self._urls = list(dict.fromkeys(map(_metrics_url, urls)))
        self._pool = urllib3.PoolManager(len(self._urls), retries=False, timeout=3.0)
        self._history: dict[tuple[str, str, str], deque[_Look]] = {}
        self._without_status: set[str] = set()

    def look(self) -> tuple[list[Row], dict[str, str]]:
        """A row for each rank that answered, and what is wrong with each URL that gave none."""
        rows, problems = [], {}
        with ThreadPoolExecutor(32) as threads:
            for url, found in zip(self._urls, threads.map(self._look_at, self._urls), strict=True):
                if isinstance(found, str):
                    problems[public_url(url)] = found
                else:
                    rows += found
        return sorted(rows, key=lambda row: (row.run, len(row.rank), row.rank)), problems

    def _look_at(self, url: str) -> list[Row] | str:
        try:
            code, page = self._get(url)
            if code != 200:
                return f"answers with status {code}"
            ledgers = ledgers_in(page.decode(errors="replace"))
        except (urllib3.exceptions.HTTPError, OSError):
            return "does not answer"
        except ValueError:
            return "is not a page of Prometheus metrics"
        rows, now = [], time.monotonic()
        status = self._status(url) if len(ledgers) == 1 else None
        for (run, rank), ledger in ledgers.items():
            history = self._history.setdefault((url, run, rank), deque(maxlen=_LOOKS_AVERAGED + 1))
            if history and _has_restarted(ledger - history[-1].ledger):
                history.clear()
            history.append(_Look(now, ledger, status))
            rows.append(_row(run, rank, history[-1], history[0]))
        return rows or "has no shardscope metrics"

    def _status(self, url: str) -> Status | None:
        """A server that turns out to have none is not asked again."""
        if url in self._without_status or not (address := _status_url(url)):
            return None
        try:
            code, page = self._get(address)
        except (urllib3.exceptions.HTTPError, OSError):
            return None
        if (status := status_in(page)) is None and code < 500:
            self._without_status.add(url)
        return status

    def _get(self, url: str) -> tuple[int, bytes]:
        headers = urllib3.make_headers(basic_auth=urllib3.util.parse_url(url).auth)
        with self._pool.request("GET", url, headers=headers, preload_content=False) as reply:
            return reply.status, reply.read(_MAX_PAGE_BYTES)


def _has_restarted(interval: Ledger) -> bool:
    return any(row[-1] < 0 for row in interval.rows.values())


def slowest(rows: list[Row]) -> Row | None:
    """The rank that holds the others up: the one that waits most, for a cause of its own if any has one."""
    timed = [row for row in rows if row.waiting_share is not None]
    return max(
        timed, key=lambda row: (row.cause not in ("other_rank", "none"), row.waiting_share or 0), default=None
    )
