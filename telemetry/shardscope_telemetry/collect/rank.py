"""A rank's side of telemetry: the receiver, the outputs, and the thread that drives them."""

import contextlib
import itertools
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence

from shardscope_telemetry import identity, periods
from shardscope_telemetry.breakdown import with_unfinished
from shardscope_telemetry.catalogue import INFO, JOB_WAIT, TELEMETRY_DROPPED
from shardscope_telemetry.collect.causes import HANG_SECONDS
from shardscope_telemetry.collect.exiting import Exit
from shardscope_telemetry.collect.links import EpochLinks
from shardscope_telemetry.collect.observer import Observer
from shardscope_telemetry.collect.overdue import Overdue
from shardscope_telemetry.collect.peers import Peers
from shardscope_telemetry.collect.receiver import Receiver
from shardscope_telemetry.collect.sightings import Stays, sightings
from shardscope_telemetry.findings import KEPT, Ending, Finding
from shardscope_telemetry.ledger import Ledger
from shardscope_telemetry.moments import fair_moment
from shardscope_telemetry.outputs.base import Output
from shardscope_telemetry.outputs.history import history_of
from shardscope_telemetry.outputs.wanted import open_wanted
from shardscope_telemetry.present import Past, Present
from shardscope_telemetry.record import Sighting
from shardscope_telemetry.settings import Settings
from shardscope_telemetry.steps import JobLoss, Member, Steps
from shardscope_telemetry.totals import member_of, with_traits
from shardscope_telemetry.wire import channel
from shardscope_telemetry.wire.messages import ProcessState, Report, Snapshot
from shardscope_telemetry.wire.recorder import MAX_QUEUED, Recorder, warn
from shardscope_telemetry.wire.status import live

# The longest that the application waits for an output that is stuck, on a full pipe or a dead disk.
PATIENCE_SECONDS = 1.0
_GOLDEN_RATIO = 0.618034


class Rank:
    def __init__(self, recorder: Recorder, listener: Callable[[], socket.socket], settings: Settings) -> None:
        self.settings = settings
        self.run = identity.default_run()
        self.placement = identity.placement()
        self.started = time.time()
        self.outputs: dict[str, Output] = {}
        self.links = EpochLinks()
        self.ending: Ending | None = None  # set as the process exits
        self._overdue = Overdue(recorder, self.links.epoch_of)
        self._observer = Observer(recorder, min(HANG_SECONDS, self._overdue.limit))
        self._observing = threading.RLock()
        self._stays = Stays()
        self._past = Past(self.started)
        self._peers: Peers | None = None
        self._info: dict[str, str] = {}
        self.receiver = Receiver(recorder, self._enqueue)
        self.receiver.start_at_zero("")
        self._recorder = recorder
        self._reports: deque[Report] = deque()
        self._exit = Exit()
        self._driving = threading.RLock()
        self._configured: tuple[Settings, identity.Placement] | None = None
        self._deferred: tuple[Settings, identity.Placement] | None = None
        self._closed = False
        try:
            self.receiver.listen(listener())
        except OSError as error:
            warn("Workers' numbers will be missing: the local socket did not open.", cause=error)
        threading.Thread(target=self._run, name="shardscope-receiver", daemon=True).start()

    @property
    def labels(self) -> dict[str, str]:
        return {"run": self.run, "rank": str(self.placement.rank)}

    def configure(self, settings: Settings) -> None:
        """Open the outputs that are wanted. While an output is stuck, that is left to the rank's thread."""
        wanted = (settings, identity.placement())  # the process group may have come up since the start
        if wanted == (self._deferred or self._configured):
            return
        live.get().batches_per_step = settings.batches_per_step
        if not self._driving.acquire(timeout=PATIENCE_SECONDS):
            self._deferred = wanted
            return
        try:
            self._apply(wanted)
        finally:
            self._driving.release()

    def snapshot(self, ask_workers: bool = False) -> Snapshot:
        self.receiver.collect(ask_workers)
        return self.receiver.snapshot()

    def begin_pass(self, dataset: str, epoch: int, span_id: str) -> None:
        if "history" in self.outputs:
            with contextlib.suppress(Exception):  # training must go on
                history_of(self).epochs.begin(dataset, epoch, span_id, self.snapshot(ask_workers=True).ledger)

    def every_series(self) -> Ledger:
        return self.receiver.with_zeros(self.snapshot().ledger)

    def totals(self) -> Ledger:
        return with_unfinished(self.receiver.snapshot().ledger)

    def settle(self, ask_workers: bool = True) -> None:
        """Book the waiting so far to its causes."""
        with self._observing:
            self._observer.look(self.processes)
            snapshot = self.snapshot(ask_workers)
            self._observer.usage.read(snapshot.ledger)
            self._observer.settle(self._past.last_minute(snapshot.ledger), snapshot.processes)
            self._meet_peers()
            self.receiver.collect()
            self._past.add(time.time(), self.totals(), self.job(fresh=False), self._observer.kept.all())

    def present(self) -> Present:
        with self._observing:
            return self._past.present(
                time.time(), self.totals(), self.job(fresh=False), self._observer.kept.all()
            )

    def findings(self, most: int | None = KEPT) -> list[Finding]:
        with self._observing:
            return self._observer.findings(most)

    def steps(self) -> list[Steps]:
        with self._observing:
            return self._observer.steps()

    def workers(self) -> list[Sighting]:
        with self._observing:
            return sorted(sightings(self._observer.stretches, self.processes()))

    def job(self, fresh: bool = True) -> JobLoss | None:
        """None with several ranks and no process group. Only a `fresh` figure asks the group's store."""
        peers = self._peers
        return None if peers is None else peers.refresh() if fresh else peers.job

    def processes(self) -> list[ProcessState]:
        return self.receiver.processes()

    def current_trace(self) -> str | None:
        return self.links.current_trace()

    def count_dropped(self, signal: str, count: int = 1) -> None:
        if count:
            self._recorder.add(TELEMETRY_DROPPED, count, {"signal": signal})

    def flush(self) -> None:
        if not self._closed and self._driving.acquire(timeout=PATIENCE_SECONDS):
            try:
                self.settle()
                self._deliver()
            finally:
                self._driving.release()

    def paused(self) -> contextlib.AbstractContextManager[object]:
        return self._driving

    def pause(self) -> None:
        """Before a fork, so that the child inherits no lock held for an import or a line on stderr."""
        self._driving.acquire(timeout=PATIENCE_SECONDS)

    def resume(self) -> None:
        with contextlib.suppress(RuntimeError):  # `pause` timed out without the lock
            self._driving.release()

    def close(self, ending: Ending | None = None) -> None:
        """`ending` is for a run that is over before its process is."""
        if self._closed:
            return
        self._closed = True
        channel.remove_address()
        self.ending = ending or self._exit.ending(live.get().failure)
        if self._peers:
            self._peers.close()
        if not self._driving.acquire(timeout=PATIENCE_SECONDS):
            return
        try:
            self.settle()
            self._deliver()
            # The log opens first and closes last, so that its summary counts what the others dropped.
            for name in reversed(list(self.outputs)):
                self.receiver.collect()
                self._deliver()
                self._guarded(self.outputs[name], lambda output: output.close())
        finally:
            self._driving.release()

    def abandon(self) -> None:
        self.receiver.close_sockets()
        for output in self.outputs.values():
            output.abandon()

    def _run(self) -> None:
        next_look = next_tick = 0.0
        spacings = (0.5 + look * _GOLDEN_RATIO % 1 for look in itertools.count())
        while not self._closed:
            heard = self.receiver.wait(max(next_look - time.monotonic(), 0))
            with contextlib.suppress(Exception):  # out of descriptors, say: training must go on
                if (now := time.monotonic()) >= next_look:
                    # Uneven, or looks would keep time with regular steps and always meet the same line.
                    next_look = now + periods.LOOK * next(spacings)
                    with fair_moment(), self._observing:
                        self._observer.loops.look(live.get().producers.copy())
                        self._recorder.sample()
                    with self._observing:
                        self._observer.look(self.processes)
                        if "record" in self.outputs:
                            self._stays.take(self._observer.stretches)
                if heard:
                    self.receiver.hear_workers()
                if now >= next_tick:
                    next_tick = now + periods.TICK - periods.LOOK / 2  # so that it falls on a look
                    try:
                        self._settle_on_time()
                    finally:
                        self._drive()

    def _settle_on_time(self) -> None:
        with self._observing:
            is_waiting = self._observer.waited() > 0.05 * periods.TICK
            # A paused worker gives no answer, and waiting for one would leave the pause unseen.
            self.settle(ask_workers=is_waiting and not self._observer.meets_pauses)
            if is_waiting:
                self.receiver.fetch_silent_stacks()
            self._overdue.check(self._observer, self.processes())
        self._publish_info()

    def _drive(self) -> None:
        with self._driving:
            if not self._closed:
                self._deliver()
                self._each_output(lambda output: output.tick())

    def _meet_peers(self) -> None:
        with self._observing:
            place = identity.placement()
            if self._peers and self._peers.place != place:  # the process group has come up since
                self._peers.close(patience=0)
                self._peers = None
            if self._peers is None and live.get().batches and not self._closed:
                self._peers = Peers(place, self._as_member, self._recorder)
                live.get().on_pass_end = self._peers.post_soon
                for cause in JOB_WAIT.labels["cause"] if place.rank == 0 else ():
                    self._recorder.add(JOB_WAIT, 0, {"cause": cause})

    def _as_member(self, first: Sequence[int], fresh: bool) -> Member:
        if fresh:
            self.settle(ask_workers=False)
        with self._observing:
            totals, kept = self.totals(), self._observer.kept
            member = member_of(socket.gethostname(), totals, self._observer.steps(first))
            if self.placement.world_size > 1:
                seen = kept.all()
                findings = self._past.gained(seen) + [each for each in seen if each.kind == "long_step"]
                member = with_traits(member, self._past.last_minute(totals), findings)
            halts = [
                (each.value, each.detail or "trainer", each.line)
                for each in self._observer.under_way
                if each.kind in ("waiting", "stepping") and each.value >= HANG_SECONDS
            ]
        page = getattr(self.outputs.get("prometheus"), "page", "")
        return member._replace(page=page, halt=max(halts, default=None))

    def _publish_info(self) -> None:
        if (info := identity.info()) != self._info:
            self._recorder.set_gauge(INFO, None, None, self._info)
            self._recorder.set_gauge(INFO, 1, None, info)
            self._info = info

    def _enqueue(self, report: Report) -> None:
        self._observer.take(report)
        if not (report["spans"] or report["notes"]):
            return
        if sum(len(each["spans"]) + len(each["notes"]) for each in self._reports.copy()) < MAX_QUEUED:
            self._reports.append(report)
        else:
            self.count_dropped("spans", len(report["spans"]))
            self.count_dropped("logs", len(report["notes"]))

    def _apply(self, wanted: tuple[Settings, identity.Placement]) -> None:
        self.settings, self.placement = self._configured = wanted
        self._deferred = None
        self.run = self.settings.run or self.run
        self._publish_info()
        open_wanted(self, self.outputs)

    def _deliver(self) -> None:
        if deferred := self._deferred:
            self._apply(deferred)
        elif self._reports and self._configured is None:
            self.configure(self.settings)
        while self._reports:
            report = self._reports.popleft()
            self.links.complete(report["spans"])
            self._each_output(lambda output: output.receive(report))  # noqa: B023 - called at once

    def _each_output(self, call: Callable[[Output], None]) -> None:
        for output in list(self.outputs.values()):
            self._guarded(output, call)

    def _guarded(self, output: Output, call: Callable[[Output], None]) -> None:
        try:
            call(output)
        except Exception:
            self.count_dropped(output.signal)
