"""What each check is given, and what it gives."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from shardscope_telemetry.breakdown import Part
from shardscope_telemetry.explain.blame import Blame, View
from shardscope_telemetry.explain.facts import Facts
from shardscope_telemetry.explain.forecast import Forecast
from shardscope_telemetry.ledger import Ledger
from shardscope_telemetry.loaders import LoaderSettings
from shardscope_telemetry.vitals import readings_of

MUCH = 0.3  # of the samples, requests or bytes


class Case:
    """`basis` is the time since the loss set in, if that is only the end of the `view`."""

    def __init__(self, found: Blame, view: View, basis: Ledger, whole: Ledger, facts: Facts) -> None:
        self.found, self.view, self.basis, self.whole, self.facts = found, view, basis, whole, facts
        self.cause, self.part = found.cause, found.part or Part(found.cause, found.stage)
        self.activity, self.readings = self.part.activity, readings_of(basis)
        setup = facts.setup(whole)
        self.is_ours, self.forecast = setup is not None, Forecast(basis, setup)
        self.setup = setup or LoaderSettings()  # the defaults, which no check finds fault with
        self.waiting = self.forecast.waiting()  # as a share, with nothing changed
        self.buffered = max(self.setup.workers, 1) * self.setup.budget_bytes  # read, and perhaps not used yet

    def if_cured(self) -> float:
        """The share of waiting that would be left without the cause."""
        # A hang is a slow sample until it has lasted, and an outage is retries.
        same = {"hang": "slow_sample", "outage": "retries"}.get(self.cause)
        return self.forecast.waiting(lambda part: float(part.cause not in (self.cause, same)))

    def if_costing(self, share: float, *activities: str, name: str = "") -> float:
        return self.forecast.waiting(
            lambda part: share if part.activity in activities and part.name == name else 1
        )


class Remark(NamedTuple):
    """A fact that `names` the culprit or `explains` the cause joins the verdict. The others are evidence.

    A change with no fact is the usual advice for the cause, which would mislead once that is explained.
    """

    fact: str
    change: str = ""
    role: Literal["explains", "names", "backs"] = "backs"
    left: float | None = None  # the share of waiting that the change should leave
    rules_out_workers: bool = False  # more of them would not help


Remarks = Iterator[Remark]


def names(fact: str, rules_out_workers: bool = False) -> Remark:
    return Remark(fact, role="names", rules_out_workers=rules_out_workers)


def explains(fact: str, change: str, if_so: bool = True) -> Remark:
    return Remark(fact, change, "explains" if if_so else "backs", rules_out_workers=if_so)


def advise(change: str, left: float | None = None) -> Remark:
    return Remark("", change, left=left)
