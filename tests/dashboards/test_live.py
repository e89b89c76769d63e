"""Two ranks read through faults, scraped by a real Prometheus and pushing by OTLP at the same time."""

import contextlib
import json
import math
import os
import re
import subprocess
import sys
import urllib.request
from dataclasses import dataclass, replace
from pathlib import Path

import pytest

import shardscope
from shardscope.drill import servers
from shardscope.testing import Counts, Faults, FaultStore, tar_bytes
from tests.dashboards.grafana import BOARDS, filled, panels, queries, query_of
from tests.dashboards.programs import promtool
from tests.dashboards.pushed import Relay
from tests.support import service, tool, wait_until

SHARDS, SAMPLES_PER_SHARD = 8, 16
HEALTHY = Faults(latency=0.2, key_lifetime=3600)
ROUTES = ["scraped", "pushed", "both"]


@dataclass
class Live:
    store: FaultStore
    prometheus: str
    pages: list[str]
    relay: Relay
    relay_page: str
    served: Counts = None
    reports: list[dict] = None

    def ask(self, board, query, route="both", **chosen):
        query = filled(board, query, "10m", **chosen)
        if route != "both":
            matcher = (
                f'instance{"=" if route == "pushed" else "!="}"{self.relay_page.removeprefix("http://")}"'
            )
            query = re.sub(r"(shardscope_\w+\{)", rf"\1{matcher}, ", query)
        return servers.query(self.prometheus, query)

    def expect(self, board, title, wanted, route="both", within=0.05, **chosen):
        """`increase` extrapolates by about one scrape, which matters less with every scrape that follows."""
        shown = []

        def agrees():
            shown[:] = [
                float(s["value"][1]) for s in self.ask(board, query_of(board, title), route, **chosen)
            ]
            return shown == [pytest.approx(wanted, rel=within)]

        with contextlib.suppress(AssertionError):
            wait_until(agrees, interval=0.2)
        assert shown == [pytest.approx(wanted, rel=within)], title


def fill(store):
    for shard in range(SHARDS):
        samples = (
            {"__key__": f"{shard}-{n}", "bin": os.urandom(2**16), "cls": "0"}
            for n in range(SAMPLES_PER_SHARD)
        )
        store.put(f"s3://bucket/train/{shard}.tar", tar_bytes(samples))
    with pytest.MonkeyPatch.context() as patch:
        for name, value in store.env().items():
            patch.setenv(name, value)
        shardscope.index("s3://bucket/train/")
    store.set_faults(HEALTHY)


@pytest.fixture(scope="module")
def live(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        store, relay = stack.enter_context(FaultStore()), stack.enter_context(Relay())
        fill(store)
        env = {**store.env(), **relay.env, "OTEL_METRIC_EXPORT_INTERVAL": 250, "WORLD_SIZE": 2}
        script = [sys.executable, Path(__file__).with_name("rank.py"), store.issuer_url]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        ranks = [
            stack.enter_context(
                service([*script, tmp_path_factory.mktemp("cache")], {**env, "RANK": n}, **pipes)
            )
            for n in range(2)
        ]
        pages = [rank.stdout.readline().strip() for rank in ranks]
        assert all(pages), "a rank died"
        relay_page = stack.enter_context(relay.page())
        prometheus = stack.enter_context(servers.prometheus(tool("prometheus"), [*pages, relay_page]))
        zeros = 'count_over_time(shardscope_samples_total{dataset="leased"}[1m]) > 1'
        wait_until(lambda: len(servers.query(prometheus, zeros)) == 4, timeout=60, interval=0.2)

        for shard, faults in {
            1: ["reset"],
            2: ["stall"],
            3: [500],
            5: ["truncate", "throttle"],
            6: ["stall"],
        }.items():
            store.script(f"s3://bucket/train/{shard}.tar", *faults, after=1000)
        before = store.counts()
        for rank in ranks:
            print(file=rank.stdin, flush=True)
        reports = [json.loads(rank.stdout.readline()) for rank in ranks]
        yield Live(store, prometheus, pages, relay, relay_page, store.counts() - before, reports)


@pytest.mark.parametrize("route", ROUTES)
def test_every_panel_has_data(live, route):
    empty = queries()

    def has_data(board, _, query):
        return any(math.isfinite(float(series["value"][1])) for series in live.ask(board, query, route))

    def all_answered():
        empty[:] = [each for each in empty if not has_data(*each)]
        return not empty

    with contextlib.suppress(AssertionError):
        wait_until(all_answered, interval=0.5)
    assert not empty


@pytest.mark.parametrize("route", ROUTES)
def test_headline_panels_agree_with_what_the_store_did(live, route):
    served = live.served
    assert (served.resets, served.truncations, served.throttles, served.errors, served.stalls) == (
        1,
        1,
        1,
        1,
        2,
    )
    assert sum(report["samples"] for report in live.reports) == 2 * SHARDS * SAMPLES_PER_SHARD
    live.expect("overview", "Samples", 2 * SHARDS * SAMPLES_PER_SHARD, route, dataset="train")
    live.expect("overview", "Read from the store", served.bytes_sent, route)
    live.expect("overview", "Retries", 4, route)
    # On a busy machine the watchdog may also replace a connection that the store did not stall.
    reconnects = max(served.stalls, sum(report["reconnects"] for report in live.reports))
    live.expect("overview", "Watchdog reconnects", reconnects, route)
    live.expect("overview", "Failed streams", 0, route)
    live.expect("overview", "Bad samples skipped", 0, route)
    live.expect("overview", "Share kept", 0.25, route)
    live.expect("overview", "Padding", 0.1, route)
    live.expect("storage", "Cache hit rate", 0.5, route)
    live.expect("credentials", "Time to expiry", HEALTHY.key_lifetime, route)
    live.expect("ranks", "Ranks reporting", 2, route)


@pytest.mark.parametrize("route", ROUTES)
def test_the_first_byte_panel_shows_the_latency_of_the_store(live, route):
    query = query_of("storage", "Time to first byte")
    (median,) = wait_until(lambda: live.ask("storage", query, route))
    assert 0.1 < float(median["value"][1]) < 1  # the buckets around 0.2 s


@pytest.mark.parametrize(
    ("board", "title", "lines"),
    [
        ("storage", "Retries by reason", {"reset", "truncated", "throttled", "server_error"}),
        ("storage", "Throughput", {"store", "cache"}),
        ("storage", "Cache lookups", {"hit", "miss"}),
        ("storage", "Object bytes", {"pushed", "pulled"}),
        ("storage", "Trees pushed and pulled", {"push ok", "pull ok"}),
        ("ranks", "Leases by outcome", {"completed"}),
    ],
)
def test_breakdowns_rise_for_what_happened_and_for_nothing_else(live, board, title, lines):
    def above_zero():
        found = live.ask(board, f"{query_of(board, title)} > 0")
        return {" ".join(series["metric"].values()) for series in found}

    wait_until(lambda: above_zero() == lines, interval=0.2)


def test_the_top_row_blames_storage(live):
    (cause,) = wait_until(lambda: live.ask("overview", query_of("overview", "Mostly because of")))
    assert cause["metric"] == {"stage": "storage"}


def test_variables_offer_and_choose_the_run_rank_and_dataset(live):
    def offered(variable):
        selector, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
        return {series["metric"].get(label) for series in live.ask("overview", selector)} - {None}

    variables = BOARDS["overview"]["templating"]["list"][1:]
    wait_until(lambda: list(map(offered, variables)) == [{"live"}, {"0", "1"}, {"train", "leased"}])
    live.expect("overview", "Samples", live.reports[1]["samples"], run="live", rank="1", dataset="train")
    assert not live.ask("overview", query_of("overview", "Samples"), run="another")


def test_promtool_accepts_the_metrics_page(live):
    with urllib.request.urlopen(live.pages[0]) as reply:
        page = reply.read().decode()
    assert "shardscope_first_byte_seconds_bucket" in page
    promtool("check", "metrics", stdin=page)


def test_troubled_streams_have_the_attributes_that_the_table_asks_for(live):
    (table,) = [panel for panel in panels("storage") if panel["type"] == "table"]
    traceql = table["targets"][0]["query"]
    name = re.search(r'name = "(.*?)"', traceql)[1]

    def troubled():
        return [span for span in live.relay.named(name) if span.attributes["attempts"] > 1]

    wait_until(lambda: len(troubled()) >= 5)
    assert set(re.findall(r"span\.(\w+)", traceql)) <= set(troubled()[0].attributes)


def test_faults_that_were_ridden_out_fire_no_alert_and_a_lost_issuer_does(live):
    assert not servers.query(live.prometheus, 'last_over_time(ALERTS{alertstate="firing"}[10m])')
    live.store.set_faults(replace(HEALTHY, issuer="down"))
    live.expect("credentials", "Ranks failing to refresh", 2)
    live.expect("overview", "Alerts firing", 1)
    live.store.set_faults(HEALTHY)
    live.expect("credentials", "Ranks failing to refresh", 0)
    live.expect("credentials", "Failed refreshes", live.store.counts().issuer_failures)
    live.expect("overview", "Alerts firing", 0)
