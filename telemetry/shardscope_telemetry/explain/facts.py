"""What a verdict rests on, besides a rank's totals."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from shardscope_telemetry import catalogue as metrics
from shardscope_telemetry.findings import Ending, Finding, Kind, ranked
from shardscope_telemetry.ledger import Ledger, by_label
from shardscope_telemetry.lines import by_line
from shardscope_telemetry.loaders import LoaderSettings
from shardscope_telemetry.present import Present, Spell
from shardscope_telemetry.steps import JobLoss


@dataclass(frozen=True)
class Facts:
    """From `/metrics` alone, none of them is known."""

    findings: Sequence[Finding] = ()
    setups: Mapping[str, LoaderSettings] = field(default_factory=dict)
    ending: Ending | None = None
    job: JobLoss | None = None
    rank: int = 0
    world_size: int = 1
    time: float = 0.0  # when these facts were last updated
    present: Present | None = None
    is_running: bool = False
    earlier_passes: Mapping[str, int] = field(default_factory=dict)  # before the time covered, by dataset

    def all(self, kind: Kind) -> list[Finding]:
        return ranked(each for each in self.findings if each.kind == kind)

    def first(self, kind: Kind) -> Finding | None:
        return next(iter(self.all(kind)), None)

    def hot_lines(self, stage: str | None = None) -> list[Finding]:
        return by_line(each for each in self.all("hot_line") if not stage or each.detail in ("", stage))

    def long_call(self, cause: str) -> Finding | None:
        """The one behind the cause "hang" or "slow_sample"."""
        slow = self.first("slow_sample")
        if cause != "hang":
            return slow
        return self.first("stuck") or self.first("stall") or (slow if slow and slow.value >= 1 else None)

    def is_first_call(self, call: Finding) -> bool:
        """Whether it is a worker's first of that code, so that the sample is only the one that came first."""
        place = call.line.partition(" in ")[0]
        seen = (each for each in self.all("first_call") if place and each.line.partition(" in ")[0] == place)
        return sum(each.value for each in seen) > call.value / 2

    def culprits(self, cause: Literal["slow_object", "slow_sample"], ledger: Ledger) -> list[Finding]:
        """The few objects or samples that explain most of the time lost to the cause, if a few do."""
        found = self.all(cause)[:3]
        worst = [each for each in found if each.value >= found[0].value / 4]
        lost = ledger.total(metrics.TRAINER_LOST, cause=cause)
        return worst if sum(each.value for each in worst) >= lost / 2 else []

    @property
    def first_waits(self) -> float:
        """The seconds of waiting for the first batches of all passes."""
        return sum(each.value for each in self.all("first_batch"))

    def first_wait(self, ledger: Ledger) -> float:
        """The seconds of waiting for the first batch, if there has been only one pass."""
        setup = self.setup(ledger)
        return self.first_waits if setup and setup.passes == 1 else 0.0

    def spell(self, cause: str) -> Spell | None:
        return (
            next((each for each in self.present.spells if each.cause == cause), None)
            if self.present
            else None
        )

    def setup(self, ledger: Ledger) -> LoaderSettings | None:
        """Of that loader, if it is ours."""
        return self.setups.get(self.loader(ledger))

    def loader(self, ledger: Ledger) -> str:
        """The dataset of the one that was waited for most."""
        waited = by_label(ledger, metrics.TRAINER_WAIT, "dataset")
        used = by_label(ledger, metrics.BATCHES, "dataset") or waited  # the sources of a mix are only built
        return next((name for name in waited if name in used), "")
