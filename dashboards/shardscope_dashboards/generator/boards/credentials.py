from grafana_foundation_sdk.builders.dashboard import Dashboard

from shardscope_dashboards.generator import measures as m
from shardscope_dashboards.generator import panels as p
from shardscope_dashboards.generator import tables, totals
from shardscope_dashboards.generator.layout import board
from shardscope_dashboards.generator.queries import IN_RANGE, NOW, RANK
from shardscope_telemetry import catalogue as c


def credentials() -> Dashboard:
    question = "Will the job still have keys in ten minutes?"
    return board("Credentials", question, {question: [_headlines()], "Over time": _history()})


def _headlines() -> list[p.Panel]:
    return [
        p.stat(
            "Time to expiry",
            "Until the first keys held by any process expire.",
            p.SECONDS,
            m.seconds_to_expiry(NOW),
            p.EXPIRING,
        ).no_value("no expiring keys"),
        p.stat(
            "Ranks failing to refresh",
            "Ranks whose latest attempt to get keys failed. They read on until their keys expire.",
            p.COUNT,
            f"sum({NOW.gauge(c.CREDENTIAL_FAILING, RANK)})",
            p.ANY_IS_BAD,
        ),
        p.stat(
            "Failed refreshes",
            "Attempts to get keys that failed in the time range, whether or not a later one worked.",
            p.COUNT,
            IN_RANGE.count(c.CREDENTIAL_REFRESHES, outcome=m.FAILED_REFRESHES),
            p.ANY_IS_NOTABLE,
        ),
        p.stat(
            "Time blocked",
            "Time that workers spent without keys in the time range, summed. Only start-up should add to it.",
            p.SECONDS,
            IN_RANGE.increase(c.STAGE_SECONDS, stage="credentials"),
        ),
    ]


def _history() -> list[list[p.Panel]]:
    return [
        [
            p.graph(
                "Life left in the keys",
                "A sawtooth is healthy. When the refresh line goes below 0, a refresh is failing or "
                "hanging; when the expiry line does, reads stop.",
                p.SECONDS,
                {
                    "until expiry": m.seconds_to_expiry(NOW),
                    "until refresh": f"{NOW.gauge(c.CREDENTIAL_REFRESH_DUE)} - time()",
                },
            ),
            p.breakdown(
                "Refreshes by outcome",
                "`unavailable`: the issuer is down or unreachable. `rejected`: it refuses this identity.",
                c.CREDENTIAL_REFRESHES,
            ),
        ],
        [
            p.graph(
                "Blocked on keys",
                "How many workers are waiting for keys, and how many trainers wait because of that. "
                "Refreshes run in the background, so both should stay at 0.",
                p.COUNT,
                {
                    "workers": totals.rate(c.STAGE_SECONDS, stage="credentials"),
                    "trainers": totals.rate(c.WAIT_CAUSES, stage="credentials"),
                },
            ),
            p.graph(
                "Keys refused by the store",
                "Requests retried with new keys. These keys were revoked, or this host's clock is wrong.",
                p.PER_SECOND,
                {"refused": totals.rate(c.RETRIES, reason="auth")},
            ),
            p.worst_ranks(
                "Ranks closest to expiry",
                "One rank far below the others cannot reach the issuer.",
                p.SECONDS,
                m.seconds_to_expiry(NOW, RANK),
                p.EXPIRING,
                lowest=True,
            ),
        ],
        [
            tables.spans(
                "Failed attempts to get keys",
                "Open one for the issuer's error.",
                c.CREDENTIALS_REFRESH,
                'span.outcome != "ok"',
            ),
            tables.spans(
                "Refreshes",
                "Each attempt to get keys, with how long the issuer took and how long the keys last.",
                c.CREDENTIALS_REFRESH,
            ),
        ],
    ]
