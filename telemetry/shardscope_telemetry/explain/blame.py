"""Which cause, and which stage, a rank's waiting is put down to."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from shardscope_telemetry import catalogue as metrics
from shardscope_telemetry.collect.causes import STAGES_OF_WATCHED
from shardscope_telemetry.explain.evidence import STORE_CAUSES
from shardscope_telemetry.explain.facts import Facts
from shardscope_telemetry.explain.words import CAUSE_NAMES, STAGE_NAMES, lasting, listed
from shardscope_telemetry.ledger import Ledger
from shardscope_telemetry.totals import by_label, named_stages

# Any job has some of these. The other causes are incidents.
ORDINARY = ("slow_stage", "bandwidth", "startup", "cpu", "none")
_WORK = ("parse", "transform", "collate", "other")
_PLAIN_CAUSES = {"storage": "bandwidth", "credentials": "credentials", "startup": "startup"}
_SEEN_WHILE_WATCHED = {
    "starting": "was for the first batch of a pass",
    "computing": "passed while the loader was using the CPU, which points to decoding or transforms",
    "blocked": "passed while the loader was not using the CPU, which points to storage",
}


class Blame(NamedTuple):
    cause: str
    stage: str
    name: str
    part: float  # of the waiting
    evidence: tuple[str, ...] = ()
    named_stage: str | None = None


def lost_by_cause(ledger: Ledger, stages: Mapping[str, float], facts: Facts) -> dict[str, float]:
    lost = defaultdict[str, float](float, by_label(ledger, metrics.TRAINER_LOST, "cause"))
    if not lost:  # a record of version 1 has only the stages
        for stage, seconds in stages.items():
            lost[_PLAIN_CAUSES.get(stage, "slow_stage")] += seconds
    if "hang" in lost:
        # One call is first slow and then a hang. If it came back before it was overdue, it was only slow.
        came_back = facts.first("slow_sample") and not facts.hang
        lost["slow_sample" if came_back else "hang"] = lost.pop("hang") + lost.pop("slow_sample", 0.0)
    return dict(lost)


def stage_of(cause: str, stages: Mapping[str, float], ledger: Ledger, facts: Facts) -> str:
    """The word for `bottleneck`."""
    if cause in ("hang", "slow_sample"):
        found = facts.long_call(cause)
        if found and (stage := found.detail or "other") in _WORK:
            # As in `_inferred`: where parsing is not timed, untimed work is the dataset's own code.
            is_ours = facts.setup(ledger) or ledger.total(metrics.STAGE_SECONDS, stage="parse")
            return stage.replace("other", "collate" if is_ours else "transform")
    if cause in STORE_CAUSES:
        return "storage"
    if cause in ("credentials", "startup", "other_rank"):
        return cause.replace("other_rank", "none")
    among = {stage: seconds for stage, seconds in stages.items() if stage in _WORK or cause == "worker_died"}
    return max(among, key=among.__getitem__, default="transform").replace("other", "collate")


def blame(ledger: Ledger, stages: Mapping[str, float], facts: Facts) -> Blame:
    lost, whole = lost_by_cause(ledger, stages, facts), sum(stages.values())
    ranked = sorted(stages.items(), key=lambda each: -each[1])
    split = (f"The waiting went to {listed((STAGE_NAMES[name], seconds) for name, seconds in ranked)}.",)
    # Storage's causes are summed for the comparison, so that several small faults of one store count as one.
    of_store = {cause: seconds for cause, seconds in lost.items() if cause in STORE_CAUSES}
    among = of_store if sum(of_store.values()) >= max(lost.values()) else lost
    cause = max(among, key=among.__getitem__)
    # One object or sample is named only if mending it would make a difference.
    is_minor = cause in ("slow_object", "slow_sample") and lost[cause] < sum(lost.values()) / 3
    if (cause not in ORDINARY or cause == "cpu") and not is_minor:
        part = lost[cause] / sum(lost.values())
        return Blame(cause, stage_of(cause, stages, ledger, facts), CAUSE_NAMES[cause], part, split)
    stage = ranked[0][0]
    if stage == "other":
        return _inferred(ledger, stages, split)
    found = Blame(
        _PLAIN_CAUSES.get(stage, "slow_stage"), stage, STAGE_NAMES[stage], stages[stage] / whole, split
    )
    return _narrow_to_named_stage(found, ledger, stages[stage]) if stage == "transform" else found


def _inferred(ledger: Ledger, stages: Mapping[str, float], split: tuple[str, ...]) -> Blame:
    """Most of the waiting was in no timed stage, so infer its cause from which stages are timed at all."""
    watched, whole = by_label(ledger, metrics.WATCHED_WAIT, "state"), sum(stages.values())
    state, part = next(iter(watched), None), stages["other"] / whole
    if state != "starting" and ("parse" in stages or ledger.total(metrics.STAGE_SECONDS, stage="parse")):
        reason = (
            "Untimed work is mostly moving batches between processes, or collation by torch's DataLoader."
        )
        return Blame(
            "slow_stage", "collate", "collation and the hand-over of batches", part, (*split, reason)
        )
    if state is None or (state != "starting" and stages.get("storage", 0) > 0.01 * whole):
        reason = "Untimed work is the dataset's own code, with any reads that don't go through shardscope."
        return Blame("slow_stage", "transform", "the dataset's own code", part, (*split, reason))
    stage, part, seen = (
        STAGES_OF_WATCHED[state],
        watched[state] / sum(watched.values()),
        _SEEN_WHILE_WATCHED[state],
    )
    reason = f"This loader's stages are not timed, so this is an inference: {part:.0%} of the wait {seen}."
    return Blame(_PLAIN_CAUSES.get(stage, "slow_stage"), stage, STAGE_NAMES[stage], part, (reason,))


def _narrow_to_named_stage(found: Blame, ledger: Ledger, waited: float) -> Blame:
    """Blame the costliest named stage, if named stages took most of the transform's time."""
    times = defaultdict[str, float](float)  # a function that several datasets use is one thing to speed up
    for stage in named_stages(ledger):
        times[stage.name] += stage.seconds
    # Code around a loader, under `watch()`, is in the waiting but on no stage clock.
    whole = max(ledger.total(metrics.STAGE_SECONDS, stage="transform"), waited, sum(times.values()))
    if sum(times.values()) <= whole / 2:
        return found
    ranked = sorted(times.items(), key=lambda each: -each[1])
    name, seconds = ranked[0]
    evidence = (
        *found.evidence,
        f"Of {lasting(whole)} of transform time in all workers, stages took: {listed(ranked)}.",
    )
    return found._replace(name=name, part=found.part * seconds / whole, evidence=evidence, named_stage=name)
