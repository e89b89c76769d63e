"""When a batch is overdue, one line that says what each worker is doing."""

import time

from shardscope_telemetry import settings
from shardscope_telemetry.catalogue import TRAINER_WAITING
from shardscope_telemetry.loaders import loaders
from shardscope_telemetry.outputs.base import Output, RankView
from shardscope_telemetry.wire.channel import EXPORT_INTERVAL
from shardscope_telemetry.wire.messages import ProcessState
from shardscope_telemetry.wire.recorder import warn

OVERDUE_SECONDS = 30.0  # collectives time out after 10 minutes (NCCL) or 30 (Gloo)


class OverdueOutput(Output):
    signal = "logs"

    def __init__(self, rank: RankView) -> None:
        super().__init__(rank)
        self._limit = settings.number("SHARDSCOPE_OVERDUE_SECONDS", OVERDUE_SECONDS)
        self._told_at = 0.0  # how long the present wait had lasted at its latest line

    def tick(self) -> None:
        processes = self.rank.processes()
        waits = [
            (seconds, series[1])
            for process in processes
            for series, seconds in process.gauges
            if series[0] == TRAINER_WAITING.name
        ]
        seconds, dataset = max(waits, default=(0.0, ""))
        if seconds < self._told_at:
            self._told_at = 0.0
        if seconds >= max(self._limit, 4 * self._told_at):
            self._told_at = seconds
            busy = [each for each in processes if each.worker is not None or each.activities]
            lines = list(map(_describe, sorted(busy, key=lambda each: each.worker or 0)))
            unheard = set(range(loaders.get().workers.get(dataset, 0))) - {each.worker for each in busy}
            if lines:
                lines += [
                    f"worker {number} has not reported: starting, or done" for number in sorted(unheard)
                ]
            doing = (
                "; ".join(lines) or "no worker has reported: they are starting, or read with another library"
            )
            warn("A batch is overdue.", dataset=dataset, waited=seconds, doing=doing)


def _describe(process: ProcessState) -> str:
    name = "main" if process.worker is None else f"worker {process.worker}"
    silence = time.monotonic() - process.heard_at
    doing = " and ".join(
        f"in {each['stage']} for {each['seconds'] + silence:.1f} s" + (each["url"] and f" on {each['url']}")
        for each in process.activities
    )
    if silence > 4 * EXPORT_INTERVAL:
        doing = f"silent for {silence:.0f} s (stopped, or in native code), last seen {doing or 'idle'}"
    return f"{name} (pid {process.pid}) {doing or 'idle or in untimed code'}"
