"""Why the user's code took its time, where that was not steady work."""

from typing import Literal, NamedTuple

from shardscope_telemetry import catalogue as metrics
from shardscope_telemetry.explain.blame import Blame
from shardscope_telemetry.explain.facts import Facts
from shardscope_telemetry.findings import KEPT
from shardscope_telemetry.ledger import Ledger

_LEAST_SECONDS = 0.5


class Delay(NamedTuple):
    kind: Literal["first_call", "blocked", "gil"]
    share: float  # of the code's time
    line: str
    # Whether nothing measured speaks against more workers. It may still be something shared that blocks them.
    may_scale: bool = False

    @property
    def at(self) -> str:
        return self.line and f", at {self.line}"


def delay_of(found: Blame, ledger: Ledger, facts: Facts) -> Delay | None:
    if found.cause != "slow_stage" or not (part := found.part):
        return None
    running, blocked, gil = (
        ledger.total(metrics.CODE_SECONDS, activity=part.activity, name=part.name, state=state)
        for state in ("running", "blocked", "gil")
    )
    if (seconds := running + blocked + gil) < _LEAST_SECONDS:
        return None
    lines, firsts = facts.hot_lines(part.stage), facts.all("first_call")[:KEPT]
    seen, once = (sum(each.value for each in own) for own in (lines, firsts))
    if seen >= _LEAST_SECONDS and once > 0.6 * seen:
        return Delay("first_call", min(once / seen, 1), firsts[0].line)
    if blocked + gil < running:
        return None
    if gil > blocked:
        return Delay("gil", (blocked + gil) / seconds, "")
    # Workers that take turns at a lock are never all at one line: its holder is further on.
    workers = setup.workers if (setup := facts.setup(ledger)) else 0
    may_scale = workers < 2 or not lines or lines[0].value / seen > 1 - 0.5 / workers
    return Delay("blocked", blocked / seconds, lines[0].line if lines else "", may_scale)
