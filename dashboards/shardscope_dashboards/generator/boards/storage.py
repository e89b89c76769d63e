from typing import TypeVar

from grafana_foundation_sdk.builders import heatmap, timeseries
from grafana_foundation_sdk.builders.dashboard import Dashboard, TextBoxVariable

from shardscope_dashboards.generator import colours, tables, totals
from shardscope_dashboards.generator import measures as m
from shardscope_dashboards.generator import panels as p
from shardscope_dashboards.generator import thresholds as t
from shardscope_dashboards.generator.layout import board
from shardscope_dashboards.generator.queries import IN_RANGE, NOW, ratio
from shardscope_telemetry import catalogue as c

_SLOW_STREAMS_ID = 100
_CAUSES = sorted(
    {each.cause for each in c.ACTIVITIES.values() if each.stage == "storage"} | {"outage", "slow_object"}
)
_P = TypeVar("_P", timeseries.Panel, heatmap.Panel)


def storage() -> Dashboard:
    question = "How fast and how reliable is the store?"
    rows = {
        question: [_headlines(), _speed(), _faults()],
        "Single reads": _reads(),
        "Cache": _cache(),
        "Object trees": _trees(),
    }
    slow = TextBoxVariable("slow").label("Slow above").default_value("2s")
    return board("Storage", question, rows).with_variable(slow)


def leading_to_slow_streams(panel: _P) -> _P:
    """From its title, and from each point of a graph."""
    url = f"/d/shardscope-storage?viewPanel={_SLOW_STREAMS_ID}&${{datasource:queryparam}}&${{run:queryparam}}"
    panel.links([p.link("Slow streams").url(url + "&${__url_time_range}")])
    if isinstance(panel, timeseries.Panel):
        around = url + "&time=${__value.time}&time.window=300000"
        panel.data_links([p.link("Slow streams around this time").url(around)])
    return panel


def failed_streams() -> p.Panel:
    reading = "Reads that ended in an error in the time range. Should be 0."
    failed = IN_RANGE.count(c.STREAMS, outcome="failed")
    return p.stat("Failed streams", reading, p.COUNT, failed, colours.ANY_IS_BAD)


def _headlines() -> list[p.Panel]:
    return [
        p.stat(
            "Lost to storage",
            "The share of the last two minutes lost to the store and the cache, in the worst run.",
            p.SHARE,
            m.lost_to(_CAUSES),
            colours.LOSING,
        ),
        p.stat(
            "Requests retried",
            "The share of requests that are failing and being made again.",
            p.SHARE,
            m.retry_share(totals.rate),
            colours.RETRYING,
        ),
        failed_streams(),
        p.tally(
            "Watchdog reconnects",
            "Connections replaced in the time range, as they crawled (`slow`) or went silent (`stalled`).",
            c.RECONNECTS,
        ),
        p.tally(
            "Duplicated ranges",
            "Late ranges that were asked for again in the time range. One that `won` spared the trainer "
            "a bad connection.",
            c.DUPLICATES,
        ),
    ]


def _speed() -> list[p.Panel]:
    graphs = [
        p.percentiles(
            "Time to first byte",
            "Tens of milliseconds is usual within a region. A rise at every percentile is the store's.",
            p.SECONDS,
            c.FIRST_BYTE,
        ),
        p.percentiles(
            "Stream rate",
            "The speed of single streams. A p1 far below the p50 means that a few connections crawl.",
            p.BYTE_RATE,
            c.STREAM_THROUGHPUT,
            (0.01, 0.1, 0.5),
        ),
    ]
    throughput = p.breakdown(
        "Throughput",
        "All ranks together. A flat top while training waits is a limit of the link or the store.",
        c.READ_BYTES,
        p.BYTE_RATE,
    )
    in_flight = p.breakdown(
        "Requests in flight",
        "All ranks together, waiting for their answer or receiving it. A flat top is a limit of read-ahead.",
        c.REQUEST_SECONDS,
        p.COUNT,
    )
    return [throughput, in_flight, *(leading_to_slow_streams(each) for each in graphs)]


def _reads() -> list[list[p.Panel]]:
    heatmaps = [
        p.heatmap(
            "Time to first byte, distribution",
            "Where requests fall. A second band higher up is a slow path or a cold tier.",
            p.SECONDS,
            c.FIRST_BYTE,
        ),
        p.heatmap(
            "Stream rate, distribution",
            "Where streams of 256 KiB or more fall. A second band lower down is bad connections.",
            p.BYTE_RATE,
            c.STREAM_THROUGHPUT,
        ),
    ]
    slow_streams = tables.spans(
        "Slow streams",
        'Reads that took longer than "Slow above", even at the first attempt.',
        c.STREAM,
        "duration > ${slow}",
    )
    troubled = tables.spans(
        "Troubled streams",
        "Reads that took several attempts or failed. Open one to see each retry.",
        c.STREAM,
        "(span.attempts > 1 || status = error)",
    )
    return [
        [leading_to_slow_streams(each) for each in heatmaps],
        [slow_streams.id(_SLOW_STREAMS_ID)],
        [troubled],
    ]


def _faults() -> list[p.Panel]:
    return [
        p.breakdown(
            "Retries by reason",
            "`throttled` asks for fewer requests; `reset` and `timeout` point at the network; `pending` "
            "is a wait for an object that is still being written.",
            c.RETRIES,
            p.PER_MINUTE,
        ),
        p.graph(
            "Share of requests in trouble",
            f"Alerts fire for a rank that stays above {t.RETRY_SHARE:.0%} retried or "
            f"{t.RECONNECT_SHARE:.0%} reconnected.",
            p.SHARE,
            {"retried": m.retry_share(totals.rate), "reconnected": m.reconnect_share(totals.rate)},
        ),
        p.stack(
            "Operations by outcome",
            "Reads, listings and writes. `retried` succeeded in the end; `failed` did not. `cancelled` is "
            "read-ahead that was no longer needed, and is normal.",
            p.PER_SECOND,
            "{{outcome}}",
            totals.rate(c.OPERATIONS, ["outcome"]),
            c.OPERATIONS.labels["outcome"],
        ),
    ]


def _cache() -> list[list[p.Panel]]:
    hits, lookups = IN_RANGE.increase(c.CACHE_LOOKUPS, outcome="hit"), IN_RANGE.increase(c.CACHE_LOOKUPS)
    return [
        [
            p.stat(
                "Cache hit rate",
                "In the time range. Near 100% from the second epoch if the data fits.",
                p.SHARE,
                ratio(hits, lookups),
            ).no_value("no lookups"),
            p.tally(
                "Cache lookups",
                "In the time range. A `corrupt` entry is fetched again. If they recur, check the disk.",
                c.CACHE_LOOKUPS,
                corrupt="orange",
            ),
            p.stat(
                "Cache size",
                "The largest cache folder; ranks on one host share theirs. It levels off at `cache_bytes`.",
                p.BYTES,
                NOW.gauge(c.CACHE_BYTES),
            ).no_value("no cache"),
            p.stat(
                "Cache evictions",
                "In the time range. Many evictions with few hits mean that the cache is too small.",
                p.COUNT,
                IN_RANGE.count(c.CACHE_EVICTIONS),
            ),
        ]
    ]


def _trees() -> list[list[p.Panel]]:
    return [
        [
            p.tally(
                "Object bytes",
                "In the time range. `reused` bytes were in the store already, and were not sent again.",
                c.OBJECT_BYTES,
                p.BYTES,
            ),
            p.tally(
                "Trees pushed and pulled",
                "Calls of `objects.push` and `objects.pull` in the time range. A `failed` one raised.",
                c.OBJECT_TREES,
                failed="red",
            ),
        ]
    ]
