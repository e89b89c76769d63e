"""Follows the trainer's waits, and books them as they pass.

Totals alone would mislead: a costly transform that the workers hide behind the training step outweighs the
outage that really stopped the trainer. So the rank looks at whom the trainer waits for, which costs the
workers nothing, and at each tick divides the waiting by what those workers have timed.
"""

import functools
import math
import sys
import time
from collections import defaultdict, deque
from collections.abc import Callable, Sequence

from shardscope_telemetry import catalogue as metrics
from shardscope_telemetry import machine, periods, stacks
from shardscope_telemetry.breakdown import Part
from shardscope_telemetry.collect import causes, stretches, unseen
from shardscope_telemetry.collect.booking import Booking, Sight
from shardscope_telemetry.collect.cores import Cores
from shardscope_telemetry.collect.forgetting import Forgetting
from shardscope_telemetry.collect.loops import Loops
from shardscope_telemetry.collect.recent import Recent
from shardscope_telemetry.collect.reported import findings_in
from shardscope_telemetry.collect.stretches import Stretch
from shardscope_telemetry.collect.usage import Usage
from shardscope_telemetry.findings import Finding, Findings, Kind
from shardscope_telemetry.ledger import Ledger
from shardscope_telemetry.steps import StepLog, Steps
from shardscope_telemetry.wire.messages import ProcessState, Report
from shardscope_telemetry.wire.recorder import Recorder
from shardscope_telemetry.wire.status import FIRST, Producer, Wait, live

_STORE_STAGES = ("storage", "credentials")
_BRIEF_SECONDS, _PAUSES_SECONDS = 0.03, 5.0


class Observer:
    """Only `take` may be called from any thread."""

    def __init__(self, recorder: Recorder, hang_seconds: float) -> None:
        self.stretches: dict[Producer, Stretch] = {}
        self.hold_ups: dict[tuple[int, int], Stretch] = {}  # of waits for workers that are not ours
        self._longest = defaultdict[str, float](float)  # wait, by dataset
        self.usage = Usage(recorder)
        self.kept = Findings()
        self._paused_at = -math.inf  # when a worker was last seen stopped by a signal
        self._recorder, self._hang_seconds = recorder, hang_seconds
        self._reports: deque[tuple[Report, float]] = deque(maxlen=4096)
        self._recent, self._cores, self._forgetting = Recent(), Cores(), Forgetting()
        self.loops = Loops(self.kept)
        self._seen: dict[tuple[int, int], tuple[float, Sight]] = {}  # how much of each wait is in pieces
        self._pieces = defaultdict[str, list[tuple[int, float, Sight]]](list)  # by dataset, with their step
        self._logs = defaultdict[str, StepLog](StepLog)
        self._long_calls = defaultdict[tuple[str, bool], deque[float]](lambda: deque(maxlen=16))
        self.under_way: list[Finding] = []

    @property
    def meets_pauses(self) -> bool:
        return time.monotonic() - self._paused_at < _PAUSES_SECONDS

    def take(self, report: Report) -> None:
        self._reports.append((report, time.monotonic()))

    def look(self, processes: Callable[[], Sequence[ProcessState]]) -> None:
        now, current = time.perf_counter(), live.get()
        before = self.stretches
        self.stretches = {
            each: stretches.follow(each, before.get(each), now) for each in current.producers.copy()
        }
        ended = [
            stretch for producer, stretch in before.items() if self.stretches.get(producer) is not stretch
        ]
        self._follow_pauses()
        held_up, self.hold_ups = self.hold_ups, {}
        # Those under way come first, so that none is seen after it has been taken as finished.
        under_way = {wait.key: wait for each in current.passes.copy() if (wait := each())}
        finished = [current.finished_waits.popleft() for _ in range(len(current.finished_waits))]
        unsighted = functools.cache(lambda activity, producer: (0.0, Sight(activity, producer)))
        for (key, dataset, step, seconds, activity, producer), lost in finished:
            booked, sight = self._seen.pop(key, unsighted(activity, producer))
            if seconds > self._longest[dataset]:
                self._longest[dataset] = seconds
            if lost > booked:
                self._pieces[dataset].append((step, lost - booked, sight))
            under_way.pop(key, None)
            if key[1] == FIRST and activity not in ("open", "sampler", "seek"):
                self.kept.add(Finding("first_batch", dataset, lost, time.time()))
        for wait in under_way.values():
            self._sight(wait, held_up.get(wait.key), processes)
        ended += [stretch for key, stretch in held_up.items() if self.hold_ups.get(key) is not stretch]
        for stretch in ended:
            if stretch.sample:
                self._long_calls[stretch.producer.dataset, stretch.together].append(stretch.seconds)
                self.kept.add(finding_of("slow_sample", stretch))

    def waited(self) -> float:
        """The seconds that are yet to be settled."""
        return sum(seconds for pieces in self._pieces.values() for _, seconds, _ in pieces)

    def settle(self, totals: Ledger, processes: Sequence[ProcessState]) -> None:
        """`totals` are those of the last minute, which say what is usual."""
        while self._reports:
            self._digest(*self._reports.popleft())
        pieces, self._pieces, self.under_way = self._pieces, defaultdict(list), []
        for dataset, own in pieces.items():
            self._book(dataset, own, Booking(dataset, self._recent, totals, processes, self.kept))
        for dataset in live.get().batches.copy():
            self._logs[dataset].done = live.get().step(dataset)
        for trainer in self.stretches:
            if seconds := trainer.long_step():
                line = stacks.users_line(stacks.of_thread(trainer.thread or 0))
                self.under_way.append(Finding("stepping", trainer.dataset, seconds, time.time(), line=line))
        ours = {each.pid for each in self.stretches if each.number is not None}
        self._recent.move_on({each.pid for each in processes}, ours)

    def findings(self, most: int | None) -> list[Finding]:
        return [*self.kept.greatest(most), *self.under_way, *self.usage.leaks.values()]

    def steps(self, first: Sequence[int] = ()) -> list[Steps]:
        """Each loader's, in the order of their first use, from its `first` step."""
        names = enumerate(live.get().batches.copy())
        return [self._logs[name].steps(first[at] if at < len(first) else 0) for at, name in names]

    def _follow_pauses(self) -> None:
        """Once one has been seen: most fall between two looks at a wait, but their share can be sampled."""
        if not self.meets_pauses:
            self._recent.paused.clear()
            return
        for each in (each for each in self.stretches if each.number is not None):
            self._recent.paused[each.pid].append(is_paused := machine.is_paused(each.pid))
            self._paused_at = time.monotonic() if is_paused else self._paused_at

    def _sight(
        self, wait: Wait, held_up: Stretch | None, processes: Callable[[], Sequence[ProcessState]]
    ) -> None:
        booked, _ = self._seen.get(wait.key, (0.0, None))
        producer = wait.producer
        stretch = self.stretches.get(producer) if producer else None
        if producer and producer.thread and "torch.distributed" in sys.modules:
            # A wrapper may get its batches from another rank, as Accelerate's dispatch_batches does.
            frames = stacks.of_thread(producer.thread)
            self._recent.in_collectives[wait.dataset].append(stacks.may_await_ranks(frames, is_on_gpu=True))
        if wait.activity:
            sight = Sight(wait.activity)
        elif producer and (producer.ended or (stretch and stretch.stage == "startup")):
            sight = Sight("startup", producer, None, producer.ended or producer.replaces_dead)
        elif producer and producer.number is not None and wait.seconds < _BRIEF_SECONDS:
            sight = Sight(
                "", producer, None, producer.replaces_dead
            )  # so that all such waits are booked as one
        elif producer and producer.number is not None and machine.is_paused(producer.pid):
            sight, self._paused_at = Sight("paused"), time.monotonic()
        elif producer and stretch and (stretch.stage or producer.number is not None):
            sight = Sight("", producer, stretch, producer.replaces_dead)
            if stretch.seconds >= causes.LEAST_OUTLIER_SECONDS and stretch.stage not in _STORE_STAGES:
                stretches.fetch_stack(stretch, processes())
        elif stretch := self._hold_up(wait, held_up, processes()):
            sight = Sight("", None, stretch)
        elif wait.seconds < self._hang_seconds and (
            wait.is_first or not any(each.activities for each in processes())
        ):
            return  # what a start, or another library's loader, was busy with is known only later
        else:
            sight = Sight()
        lost = max(wait.seconds - wait.unsure, booked)
        self._seen[wait.key] = lost, sight
        if lost > booked:
            self._pieces[wait.dataset].append((wait.step, lost - booked, sight))

    def _hold_up(
        self, wait: Wait, before: Stretch | None, processes: Sequence[ProcessState]
    ) -> Stretch | None:
        found = unseen.hold_up(wait, processes, self._longest[wait.dataset], self._hang_seconds)
        if (
            found
            and before
            and (before.producer.pid, before.url, before.sample)
            == (found.producer.pid, found.url, found.sample)
        ):
            before.position, before.seconds, before.frames = found.position, found.seconds, found.frames
            found = before
        if found:
            self.hold_ups[wait.key] = found
        return found

    def _goes_on(self, stretch: Stretch) -> bool:
        return self.stretches.get(stretch.producer) is stretch or stretch in self.hold_ups.values()

    def _digest(self, report: Report, at: float) -> None:
        worked = self._recent.take(report, at)
        for each in self.stretches if worked and report["worker"] is not None else ():
            if each.pid == report["pid"]:
                url = next((own["url"] for own in report["activities"] if own["stage"]), "")
                self.kept.add(Finding("busy", each.dataset, worked, time.time(), each.number, url))
        for found in (*findings_in(report), *self._forgetting.take(report)):
            self.kept.add(found)

    def _book(self, dataset: str, pieces: list[tuple[int, float, Sight]], booking: Booking) -> None:
        by_sight, main = defaultdict[Sight, float](float), dict[Sight, str]()
        lost = defaultdict[Part, float](float)
        for _, seconds, sight in pieces:
            by_sight[sight] += seconds
        for sight, waited in by_sight.items():
            parts = booking.parts(sight, waited)
            if sight.stretch and (cause := self._outlier(sight.stretch, booking)):
                parts = {Part(cause, sight.stretch.stage, "", dataset): waited}
            for part, seconds in parts.items():
                lost[part] += seconds
            main[sight] = max(parts, key=parts.__getitem__).cause if parts else "unknown"
        for part, seconds in lost.items():
            labels = {"dataset": dataset, "stage": part.stage, **part._asdict()}
            for metric in (metrics.TRAINER_LOST, metrics.LOST_PARTS, metrics.WAIT_CAUSES):
                self._recorder.add(metric, seconds, labels)
        if sum(lost[each] for each in lost if each.activity == "run_queue") >= 0.1 * periods.TICK:
            workers = {each.pid for each in self.stretches if each.number is not None}
            for found in self._cores.look(dataset, workers, self.usage.cores):
                self.kept.add(found)
        self._logs[dataset].add([(step, seconds, main[sight]) for step, seconds, sight in pieces])
        self.under_way += (
            Finding("waiting", dataset, seconds, time.time(), detail=main[sight])
            for seconds, sight in self._seen.values()
            if sight is pieces[-1][2]
        )

    def _fellows(self, stretch: Stretch) -> list[float]:
        """The seconds of the calls around it: the one before, and those of the loader's other workers."""
        own = stretch.producer
        others = (
            each
            for each in self.stretches.values()
            if each.producer is not own and each.producer.number is not None
        )
        return [
            stretch.after,
            *(
                max(each.after, each.seconds * bool(each.sample))
                for each in others
                if each.producer.dataset == own.dataset
            ),
        ]

    def _outlier(self, stretch: Stretch, booking: Booking) -> str | None:
        """The cause, if the worker has been at one thing for far longer than is usual."""
        if stretch.stage in ("", *_STORE_STAGES):
            return None
        if stretch.sample:
            is_garbage = stretch.seconds < min(2 * max(self._recent.collections), self._hang_seconds)
            if is_garbage or causes.are_alike(stretch.seconds, self._fellows(stretch)):
                return None
            earlier = list(self._long_calls[stretch.producer.dataset, stretch.together])
            if not self._goes_on(stretch) and stretch.seconds in earlier:
                earlier.remove(stretch.seconds)
            if not causes.is_outlier(
                stretch.seconds, booking.sample_seconds(stretch.seconds), earlier, stretch.together
            ):
                return None
            self.kept.add(finding_of("slow_sample", stretch))
        if stretch.seconds < self._hang_seconds:
            return "slow_sample" if stretch.sample else None
        self.kept.add(finding_of("stall", stretch))
        if self._goes_on(stretch):
            self.under_way.append(finding_of("stuck", stretch))
        return "hang"


def finding_of(kind: Kind, stretch: Stretch) -> Finding:
    producer = stretch.producer
    where = (producer.number, stretch.url, stretch.subject, stretch.line)
    return Finding(kind, producer.dataset, stretch.seconds, time.time(), *where, stretch.stage)
