"""What can be told of a wait that is not for a worker of ours: torch's workers only send reports."""

import time
from collections.abc import Sequence

from shardscope_telemetry import stacks
from shardscope_telemetry.collect import causes
from shardscope_telemetry.collect.stretches import Stretch
from shardscope_telemetry.loaders import loaders
from shardscope_telemetry.wire.channel import SILENT_SECONDS
from shardscope_telemetry.wire.messages import ProcessState
from shardscope_telemetry.wire.status import ALL_ITEMS, NO_ITEM, Producer, Status, Wait, live


def hold_up(
    wait: Wait, processes: Sequence[ProcessState], longest: float, hang_seconds: float
) -> Stretch | None:
    """What the wait is stuck on, if anything stands out. `longest` is the longest wait before it."""
    current, now = live.get(), time.monotonic()
    ours, family = {each.pid for each in current.producers.copy()}, loaders.get().family(wait.dataset)
    # Under `watch()` the loader's name need not be its dataset's, so only other loaders' work is left out.
    theirs = [
        state
        for state in processes
        if state.worker is not None
        and state.pid not in ours
        and all(
            each["dataset"] in family or each["dataset"] not in current.batches for each in state.activities
        )
    ]
    doing = [(state, each, now - state.heard_at) for state in theirs for each in state.activities]
    if slow := [found for found in doing if found[1]["sample"]]:
        state, own, silence = max(slow, key=lambda found: found[1]["sample_seconds"] + found[2])
        position = own["stage"], 0.0, ALL_ITEMS if own["together"] else 0
        return _of_worker(wait, state, position, own["sample_seconds"] + silence, own["url"], own["sample"])
    silent = [state for state in theirs if now - state.heard_at > max(SILENT_SECONDS, hang_seconds)]
    if silent and wait.seconds >= hang_seconds:
        state = min(silent, key=lambda each: each.heard_at)
        stage = "transform" if state.dumped and stacks.is_on_samples(state.stack) else "computing"
        return _of_worker(wait, state, (stage, 0.0, NO_ITEM), now - state.heard_at)
    # Where workers report a stage, that says what the wait is for.
    if doing or wait.producer is None or not causes.stands_out(wait.seconds, longest, hang_seconds):
        return None
    frames = stacks.of_thread(wait.producer.thread or 0)
    return Stretch(
        wait.producer,
        ("computing", 0.0, NO_ITEM),
        time.perf_counter() - wait.seconds,
        wait.seconds,
        frames=stacks.called_by_us(frames),
    )


def _of_worker(
    wait: Wait,
    state: ProcessState,
    position: tuple[str, float, int],
    seconds: float,
    url: str = "",
    sample: str = "",
) -> Stretch:
    producer = Producer(wait.dataset, Status(), state.pid, state.worker)
    # Without a sample it has fallen silent, and the stack that it last reported is from before that.
    frames = state.stack if sample or state.dumped else ()
    return Stretch(producer, position, time.perf_counter() - seconds, seconds, url, sample, frames)
