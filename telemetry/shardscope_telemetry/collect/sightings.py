"""What the rank has seen of its workers, for the run record, the live page and `top`."""

import time
from collections.abc import Iterator, Mapping, Sequence

from shardscope_telemetry.collect.stretches import Stretch
from shardscope_telemetry.record import Sighting
from shardscope_telemetry.wire.messages import ProcessState
from shardscope_telemetry.wire.status import Maker, live


def sightings(stretches: Mapping[Maker, Stretch], processes: Sequence[ProcessState]) -> Iterator[Sighting]:
    """Our workers, torch's by what they report, and the trainer's own thread where it does the loading."""
    current, now = live.get(), time.time()
    awaited = {wait.maker for each in current.passes.copy() if (wait := each())}
    served = {maker.dataset for maker in stretches if maker.number is not None}
    for maker, stretch in stretches.items():
        if maker.number is not None or (stretch.stage and maker.dataset not in served):
            yield Sighting(
                time=now,
                dataset=maker.dataset,
                worker=-1 if maker.number is None else maker.number,
                pid=maker.pid,
                stage=stretch.stage,
                seconds=stretch.seconds,
                url=stretch.url,
                sample=stretch.subject,
                line=stretch.line,
                awaited=maker in awaited,
                memory=current.memory.get((maker.dataset, maker.number), 0),
                ready=maker.ready(),
            )
    ours = {maker.pid for maker in stretches}
    for state in processes:
        if state.worker is not None and state.pid not in ours:
            seen = Sighting(now, "", state.worker, state.pid)
            if doing := max(state.activities, key=lambda each: each["seconds"], default=None):
                seconds = doing["seconds"] + time.monotonic() - state.heard_at
                seen = seen._replace(
                    dataset=doing["dataset"], stage=doing["stage"], seconds=seconds, url=doing["url"]
                )
            yield seen


class Stays:
    """Each maker's stages over time, as sampled at every look."""

    def __init__(self) -> None:
        self._open: dict[Maker, tuple[Stretch, float]] = {}
        self._looked_at = 0.0

    def take(self, stretches: Mapping[Maker, Stretch]) -> None:
        now, before = time.perf_counter(), self._open
        self._open = {}
        for maker, stretch in stretches.items():
            goes_on = maker in before and before[maker][0] is stretch
            self._open[maker] = (
                before.pop(maker) if goes_on else (stretch, max(stretch.began, self._looked_at))
            )
        for maker, (stretch, start) in before.items():
            if stretch.stage:
                end = self._open[maker][1] if maker in self._open else now
                worker = -1 if maker.number is None else maker.number
                live.get().stays.append(
                    (maker.dataset, worker, stretch.stage, start, end, stretch.url, stretch.subject)
                )
        self._looked_at = now
