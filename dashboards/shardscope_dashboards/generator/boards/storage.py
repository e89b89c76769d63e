from typing import TypeVar

from grafana_foundation_sdk.builders import heatmap, timeseries
from grafana_foundation_sdk.builders.dashboard import Dashboard, TextBoxVariable

from shardscope_dashboards.generator import measures as m
from shardscope_dashboards.generator import panels as p
from shardscope_dashboards.generator import tables, totals
from shardscope_dashboards.generator import thresholds as t
from shardscope_dashboards.generator.layout import board
from shardscope_dashboards.generator.queries import NOW, ratio
from shardscope_telemetry import catalogue as c

_SLOW_STREAMS_ID = 100
_P = TypeVar("_P", timeseries.Panel, heatmap.Panel)


def storage() -> Dashboard:
    rows = {"Speed": _speed(), "Faults": _faults(), "Cache": _cache(), "Object trees": _trees()}
    slow = TextBoxVariable("slow").label("Slow above").default_value("2s")
    return board("Storage", "How fast and how reliable is the store?", rows).with_variable(slow)


def leading_to_slow_streams(panel: _P) -> _P:
    """From its title, and from each point of a graph."""
    url = f"/d/shardscope-storage?viewPanel={_SLOW_STREAMS_ID}&${{datasource:queryparam}}&${{run:queryparam}}"
    panel.links([p.link("Slow streams").url(url + "&${__url_time_range}")])
    if isinstance(panel, timeseries.Panel):
        around = url + "&time=${__value.time}&time.window=300000"
        panel.data_links([p.link("Slow streams around this time").url(around)])
    return panel


def _speed() -> list[list[p.Panel]]:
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
    throughput = p.breakdown(
        "Throughput",
        "All ranks together. A flat top while training waits is a limit of the link or the store.",
        c.READ_BYTES,
        p.BYTE_RATE,
    )
    slow_streams = tables.spans(
        "Slow streams",
        'Reads that took longer than "Slow above", even at the first attempt.',
        c.STREAM,
        "duration > ${slow}",
    )
    return [
        [throughput, *(leading_to_slow_streams(each) for each in graphs)],
        [leading_to_slow_streams(each) for each in heatmaps],
        [slow_streams.id(_SLOW_STREAMS_ID)],
    ]


def _faults() -> list[list[p.Panel]]:
    by_operation = ["operation"]
    return [
        [
            p.breakdown(
                "Retries by reason",
                "`throttled` asks for fewer requests; `reset` and `timeout` point at the network; `pending` "
                "is a wait for an object that is still being written.",
                c.RETRIES,
            ),
            p.breakdown(
                "Watchdog reconnects",
                "Connections replaced because they crawled (`slow`) or went silent (`stalled`).",
                c.RECONNECTS,
            ),
            p.breakdown(
                "Duplicated ranges",
                "Late ranges that were asked for again. One that `won` spared the trainer a bad connection.",
                c.DUPLICATES,
            ),
            p.graph(
                "Share of requests in trouble",
                f"Alerts fire for a rank that stays above {t.RETRY_SHARE:.0%} retried or "
                f"{t.RECONNECT_SHARE:.0%} reconnected.",
                p.SHARE,
                {"retried": m.retry_share(totals.rate), "reconnected": m.reconnect_share(totals.rate)},
            ),
        ],
        [
            p.graph(
                "Attempts for each operation",
                "1 means that everything worked at the first try; 2 that it took two requests on average.",
                p.COUNT,
                {
                    "{{operation}}": ratio(
                        totals.rate(c.ATTEMPTS, by_operation), totals.rate(c.OPERATIONS, by_operation)
                    )
                },
            ),
            p.graph(
                "Operations by outcome",
                "`retried` succeeded in the end; `failed` did not.",
                p.PER_SECOND,
                {"{{outcome}}": totals.rate(c.OPERATIONS, ["outcome"])},
                stacked=True,
            ),
            p.breakdown(
                "Streams by outcome",
                "`cancelled` is read-ahead that was no longer needed, and is normal. `failed` is not.",
                c.STREAMS,
            ),
        ],
        [
            tables.spans(
                "Troubled streams",
                "Reads that took several attempts or failed. Open one to see each retry.",
                c.STREAM,
                "(span.attempts > 1 || status = error)",
            )
        ],
    ]


def _cache() -> list[list[p.Panel]]:
    return [
        [
            p.graph(
                "Cache hit rate",
                "Near 100% from the second epoch if the data fits. Empty without `cache_dir`.",
                p.SHARE,
                {"hits": ratio(totals.rate(c.CACHE_LOOKUPS, outcome="hit"), totals.rate(c.CACHE_LOOKUPS))},
            ),
            p.breakdown(
                "Cache lookups",
                "A `corrupt` entry is fetched again. If they recur, check the disk.",
                c.CACHE_LOOKUPS,
            ),
            p.graph(
                "Cache size",
                "The largest cache folder; ranks on one host share theirs. It levels off at `cache_bytes`.",
                p.BYTES,
                {"largest": NOW.gauge(c.CACHE_BYTES)},
            ),
            p.graph(
                "Cache evictions",
                "Steady evictions with few hits mean that the cache is too small for the data.",
                p.PER_SECOND,
                {"evictions": totals.rate(c.CACHE_EVICTIONS)},
            ),
        ]
    ]


def _trees() -> list[list[p.Panel]]:
    return [
        [
            p.breakdown(
                "Object bytes",
                "`reused` bytes were in the store already, and were not sent again.",
                c.OBJECT_BYTES,
                p.BYTE_RATE,
            ),
            p.breakdown(
                "Trees pushed and pulled",
                "Calls of `objects.push` and `objects.pull`. Any `failed` one raised an error in the job.",
                c.OBJECT_TREES,
            ),
        ]
    ]
