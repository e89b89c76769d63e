"""Which time a verdict is on, and the largest item of its breakdown."""

from typing import NamedTuple

from shardscope_telemetry import catalogue as metrics
from shardscope_telemetry.breakdown import NOTICEABLE_SHARE, Breakdown, Part, breakdown_of
from shardscope_telemetry.explain.facts import Facts
from shardscope_telemetry.explain.words import CAUSE_NAMES
from shardscope_telemetry.ledger import Ledger, by_label
from shardscope_telemetry.present import Spell
from shardscope_telemetry.steps import JobLoss

# Any job has some of these. The other causes are incidents.
ORDINARY = (
    "slow_stage",
    "bandwidth",
    "startup",
    "cpu",
    "filter",
    "receiving",
    "device_decode",
    "unknown",
    "none",
)
_NAMED_BY_PART = ("slow_stage", "startup", "connecting")
_OF_ONE_SOURCE = ("bandwidth", "throttled", "outage", "retries", "credentials", "slow_stage")
# A loss that came once, or is brief, must be a greater share of the time than a steady one.
_ONCE_SHARE, _BRIEF_SHARE, ONCE_SECONDS, _STEADY_SECONDS = 0.10, 0.25, 2.5, 0.5
_DIFFERS = 1.25  # times


class View(NamedTuple):
    """The time that a verdict is on."""

    ledger: Ledger
    lost: Breakdown
    job: JobLoss | None
    is_recent: bool = False


class Blame(NamedTuple):
    cause: str = "none"
    stage: str = "none"
    name: str = ""
    share: float = 0.0  # of the time
    part: Part | None = None  # the cause's largest
    spell: Spell | None = None

    @property
    def is_over(self) -> bool:
        return bool(self.spell and self.spell.until)

    @property
    def has_let_up(self) -> bool:
        return bool(self.spell and self.spell.calm)

    @property
    def is_paused(self) -> bool:
        return bool(self.part and self.part.activity == "paused")


def leading(whole: View, facts: Facts) -> View:
    """The last minute where it differs from the whole run, unless it is only a lull between losses."""
    if facts.present is None:
        return whole
    recent = View(facts.present.ledger, breakdown_of(facts.present.ledger), facts.present.job, True)
    if not 0 < recent.lost.seconds < 0.9 * whole.lost.seconds:
        return whole
    now, usual = (max(each.lost.share, each.job.share if each.job else 0) for each in (recent, whole))
    if now >= NOTICEABLE_SHARE and (now > _DIFFERS * usual or recent.lost.cause != whole.lost.cause):
        return recent if facts.is_running or now > usual else whole
    spell = facts.spell(whole.lost.cause)
    return recent if facts.is_running and now < usual / _DIFFERS and spell and spell.until else whole


def is_noticeable(seconds: float, share: float, is_steady: bool = True) -> bool:
    if is_steady and seconds >= _STEADY_SECONDS:
        return share >= NOTICEABLE_SHARE
    return share >= (_ONCE_SHARE if seconds >= ONCE_SECONDS else _BRIEF_SHARE)


def largest(view: View, facts: Facts) -> Blame:
    """Nothing, if the loss is too small. In a running job, what goes on comes before what is over."""
    lost = view.lost
    found = [blame(cause, view, facts) for cause in lost.causes]
    setup = facts.setup(view.ledger)
    starts_again = setup is None or setup.passes > 1
    steady = [e for e in found if not e.is_over and (e.cause != "startup" or (e.spell and starts_again))]
    seconds = min(sum(lost.causes[each.cause] for each in steady), lost.lost - facts.first_wait(view.ledger))
    is_steady = bool(steady) and is_noticeable(seconds, seconds / lost.seconds)
    if is_steady and facts.is_running and lost.share_of(steady[0].cause) >= NOTICEABLE_SHARE:
        return steady[0]
    return found[0] if is_steady or is_noticeable(lost.lost, lost.share, False) else Blame()


def blame(cause: str, view: View, facts: Facts) -> Blame:
    part = next((each for each in view.lost.parts if each.cause == cause), None)
    found = Blame(cause, _stage(cause, part, view.ledger), CAUSE_NAMES[cause], view.lost.share_of(cause))
    if part and (cause in _NAMED_BY_PART or part.activity == "paused"):
        # As many parts as make up most of the cause.
        named, seconds = dict[str, None](), 0.0
        for each, more in view.lost.parts.items():
            if each.cause == cause and seconds < view.lost.causes.get(cause, 0.0) / 2 and len(named) < 3:
                named[each.words], seconds = None, seconds + more
        found = found._replace(name=" and ".join(named), share=seconds / view.lost.seconds)
    if part and cause in _OF_ONE_SOURCE and (source := _source_to_blame(cause, view)) is not None:
        found = found._replace(name=f"{found.name} for {source or 'open()'}")
    return found._replace(part=part, spell=facts.spell(cause))


def _source_to_blame(cause: str, view: View) -> str | None:
    """The one among several that explains most of the time."""
    of_cause = by_label(view.ledger, metrics.LOST_PARTS, "source", cause=cause)
    lost = {each: of_cause.get(each, 0.0) for each in by_label(view.ledger, metrics.WORK_SECONDS, "dataset")}
    worst = max(lost, key=lost.__getitem__, default=None)
    stands_out = (
        len(lost.keys() - {""}) > (worst != "")
        and worst is not None
        and lost[worst] > 0.7 * sum(lost.values())
    )
    return worst if stands_out else None


def _stage(cause: str, part: Part | None, ledger: Ledger) -> str:
    """The word for `bottleneck`. Older records, and other ranks, have no parts."""
    if cause in ("other_rank", "trainer"):
        return "none"
    if part and part.stage != "other":
        return part.stage
    if cause in ("outage", "slow_object"):
        return "storage"
    own = {each.stage for each in metrics.ACTIVITIES.values() if each.cause == cause} - {"other"}
    timed = [*by_label(ledger, metrics.WAIT_CAUSES, "stage"), *sorted(own, reverse=True)]
    return next((each for each in timed if each in (own or ("parse", "transform", "collate"))), "transform")
