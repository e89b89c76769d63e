"""From what each thread of a process has timed to what its batches waited for. Pure."""

from collections import defaultdict
from collections.abc import Mapping

from shardscope_telemetry.catalogue import ACTIVITIES, ON_ARRIVAL

Doing = tuple[str, str, str, str]  # dataset, stage, activity, the stage's name
Spent = Mapping[tuple[str, str, str], float]  # seconds by dataset, activity and name

_HAND_OVER = ("handover", *ON_ARRIVAL)  # in no stage, and yet not for another thread


def behind_storage(threads: Mapping[Doing, float]) -> Spent:
    """A wait for what other threads read ahead is divided as their time was."""
    spent = defaultdict[tuple[str, str, str], float](float)
    ahead = defaultdict[str, dict[str, float]](dict)
    for (dataset, stage, activity, _), seconds in threads.items():
        if activity in _HAND_OVER:
            spent[dataset, activity, ""] += seconds
        elif not stage:
            ahead[dataset][activity] = seconds
    for (dataset, stage, activity, name), seconds in threads.items():
        if stage == "storage" and not activity and (behind := ahead[dataset]):
            for each, weight in behind.items():
                spent[dataset, each, ""] += seconds * weight / sum(behind.values())
        elif stage:
            spent[dataset, activity or stage, "" if activity else name] += seconds
    return spent


def set_apart(spent: Spent, seconds: float, activity: str) -> Spent:
    """Seconds that held up whatever was being worked on, as the lack of a core does, are not its cost."""
    work = {each: own for each, own in spent.items() if ACTIVITIES[each[1]].cause == "slow_stage"}
    if not (work and seconds):
        return spent
    share = min(seconds / sum(work.values()), 1.0)
    dataset = max(work, key=work.__getitem__)[0]
    ran = {each: own * (1 - share) for each, own in work.items()}
    return {**spent, **ran, (dataset, activity, ""): share * sum(work.values())}
