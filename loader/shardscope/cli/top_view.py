"""What `shardscope top` measures and draws."""

import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import urllib3
from rich import box
from rich.console import Group
from rich.table import Table
from rich.text import Text

from shardscope.errors import ConfigurationError
from shardscope_telemetry import catalogue
from shardscope_telemetry.collect.causes import with_unfinished_wait
from shardscope_telemetry.explain.verdict import NOTICEABLE_SHARE, judge
from shardscope_telemetry.ledger import Ledger
from shardscope_telemetry.redact import printable, public_url
from shardscope_telemetry.report.markup import duration
from shardscope_telemetry.scrape import ledgers_in
from shardscope_telemetry.totals import stats_of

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
    cause: str = "none"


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


def _row(run: str, rank: str, now: Ledger, before: Ledger, seconds: float) -> Row:
    interval = with_unfinished_wait(now) - with_unfinished_wait(before)
    recent, total, found = stats_of(interval, seconds), stats_of(now, 0), judge(interval)
    current_wait, waited = now.total(catalogue.TRAINER_WAITING), max(recent.wait_seconds, 0.0)
    timed = waited + recent.step_seconds
    expiry = now.total(catalogue.CREDENTIAL_EXPIRY)
    return Row(
        run=run,
        rank=rank,
        MBps=(recent.bytes_read + recent.cache_bytes_read) / 1e6 / seconds if seconds else None,
        samples_per_second=recent.samples / seconds if seconds else None,
        waiting_share=waited / timed if timed else None,
        bottleneck=found.bottleneck,
        cause=found.cause,
        current_wait_seconds=current_wait,
        retries=total.retries,
        reconnects=total.watchdog_reconnects,
        keys_expire_in_seconds=expiry - time.time() if expiry else None,
        refresh_failing=bool(now.total(catalogue.CREDENTIAL_FAILING)),
    )


class Watcher:
    def __init__(self, urls: list[str]) -> None:
        self._urls = list(dict.fromkeys(map(_metrics_url, urls)))
        self._pool = urllib3.PoolManager(len(self._urls), retries=False, timeout=3.0)
        self._history: dict[tuple[str, str, str], deque[tuple[float, Ledger]]] = {}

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
        user = urllib3.util.parse_url(url).auth
        try:
            headers = urllib3.make_headers(basic_auth=user)
            with self._pool.request("GET", url, headers=headers, preload_content=False) as reply:
                if reply.status != 200:
                    return f"answers with status {reply.status}"
                ledgers = ledgers_in(reply.read(_MAX_PAGE_BYTES).decode(errors="replace"))
        except (urllib3.exceptions.HTTPError, OSError):
            return "does not answer"
        except ValueError:
            return "is not a page of Prometheus metrics"
        rows, now = [], time.monotonic()
        for (run, rank), ledger in ledgers.items():
            history = self._history.setdefault((url, run, rank), deque(maxlen=_LOOKS_AVERAGED + 1))
            if history and any(row[-1] < 0 for row in (ledger - history[-1][1]).rows.values()):
                history.clear()  # the job has been restarted
            history.append((now, ledger))
            rows.append(_row(run, rank, ledger, history[0][1], now - history[0][0]))
        return rows or "has no shardscope metrics"


def slowest(rows: list[Row]) -> Row | None:
    """The rank that waits most, since the others wait for it inside their steps."""
    timed = [row for row in rows if row.waiting_share is not None]
    return max(timed, key=lambda row: row.waiting_share or 0, default=None)


def _number(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)


def _keys(row: Row) -> Text:
    left = row.keys_expire_in_seconds
    words = "-" if left is None else duration(left) if left > 0 else "expired"
    troubled = row.refresh_failing or words == "expired"
    return Text(words + " failing" * row.refresh_failing, "red" if troubled else "")


def view(rows: list[Row], problems: dict[str, str]) -> Group:
    runs = list(dict.fromkeys(printable(row.run) for row in rows))
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for heading in ("rank", "MB/s", "samples/s", "waiting", "on", "retries", "reconnects", "keys left"):
        table.add_column(heading, justify="left" if heading in ("rank", "on") else "right", overflow="fold")
    for row in rows:
        cause = {"none": "", "slow_stage": row.bottleneck, "bandwidth": "storage"}.get(row.cause, row.cause)
        table.add_row(
            Text(printable(f"{row.run} {row.rank}" if len(runs) > 1 else row.rank)),
            _number(row.MBps, ",.1f"),
            _number(row.samples_per_second, ",.0f"),
            Text(
                _number(row.waiting_share, ".0%"),
                "yellow" if (row.waiting_share or 0) >= NOTICEABLE_SHARE else "green",
            ),
            f"{cause} no batch for {row.current_wait_seconds:.0f} s".strip()
            if row.current_wait_seconds >= 5
            else cause,
            f"{row.retries:,}",
            f"{row.reconnects:,}",
            _keys(row),
        )
    lines = [Text(printable(f"{url} {problem}."), "red") for url, problem in problems.items()]
    if len(rows) > 1 and (worst := slowest(rows)):
        rate = sum(row.MBps or 0 for row in rows)
        summary = f"{rate:,.1f} MB/s in all. Slowest: rank {worst.rank}, waiting {worst.waiting_share:.0%}."
        lines.insert(0, Text(printable(summary), "bold"))
    return Group(Text(f"shardscope top  {', '.join(runs)}", "bold"), *([table] if rows else []), *lines)
