"""A rank's side of telemetry: the receiver, the outputs, and the thread that drives them."""

import contextlib
import socket
import threading
import time
from collections import deque
from collections.abc import Callable

from shardscope_telemetry import identity
from shardscope_telemetry.catalogue import TELEMETRY_DROPPED
from shardscope_telemetry.collect.causes import with_unfinished_wait
from shardscope_telemetry.collect.links import EpochLinks
from shardscope_telemetry.collect.receiver import Receiver
from shardscope_telemetry.ledger import Ledger
from shardscope_telemetry.outputs.base import Output
from shardscope_telemetry.outputs.wanted import open_wanted
from shardscope_telemetry.settings import Settings
from shardscope_telemetry.wire import channel
from shardscope_telemetry.wire.messages import ProcessState, Report, Snapshot
from shardscope_telemetry.wire.recorder import MAX_QUEUED, Recorder, warn

TICK_SECONDS = 0.25
# The longest that the application waits for an output that is stuck, on a full pipe or a dead disk.
PATIENCE_SECONDS = 1.0


class Rank:
    def __init__(self, recorder: Recorder, listener: Callable[[], socket.socket], settings: Settings) -> None:
        self.settings = settings
        self.run = identity.default_run()
        self.placement = identity.placement()
        self.started = time.time()
        self.outputs: dict[str, Output] = {}
        self.links = EpochLinks()
        self.receiver = Receiver(recorder, self._enqueue)
        self.receiver.start_at_zero("")
        self._recorder = recorder
        self._reports: deque[Report] = deque()
        self._driving = threading.RLock()
        self._configured: object = None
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
        """Open the outputs that are wanted and not yet open."""
        wanted = (settings, identity.placement())  # the process group may have come up since the start
        if wanted != self._configured:
            with self._driving:
                self.settings, self.placement = self._configured = wanted
                self.run = settings.run or self.run
                open_wanted(self, self.outputs)

    def snapshot(self, ask_workers: bool = False) -> Snapshot:
        self.receiver.collect(ask_workers)
        return self.receiver.snapshot()

    def totals(self) -> Ledger:
        return with_unfinished_wait(self.receiver.snapshot())

    def processes(self) -> list[ProcessState]:
        return self.receiver.processes()

    def current_trace(self) -> str | None:
        return self.links.current_trace()

    def count_dropped(self, signal: str, count: int = 1) -> None:
        if count:
            self._recorder.add(TELEMETRY_DROPPED, count, {"signal": signal})

    def pause(self) -> None:
        """Before a fork, so that the child inherits no lock held for an import or a line on stderr."""
        self._driving.acquire(timeout=PATIENCE_SECONDS)

    def resume(self) -> None:
        with contextlib.suppress(RuntimeError):  # `pause` timed out without the lock
            self._driving.release()

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        channel.remove_address()
        if not self._driving.acquire(timeout=PATIENCE_SECONDS):
            return
        try:
            self.receiver.settle()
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
        next_tick = 0.0
        while not self._closed:
            self.receiver.wait(TICK_SECONDS)
            with contextlib.suppress(Exception):  # out of descriptors, say: training must go on
                self.receiver.collect()
                self.receiver.settle_if_due()
                with self._driving:
                    if self._closed:
                        return
                    self._deliver()
                    if time.monotonic() >= next_tick:
                        next_tick = time.monotonic() + TICK_SECONDS * 0.9
                        self._each_output(lambda output: output.tick())

    def _enqueue(self, report: Report) -> None:
        if sum(len(each["spans"]) + len(each["notes"]) for each in self._reports.copy()) < MAX_QUEUED:
            self._reports.append(report)
        else:
            self.count_dropped("spans", len(report["spans"]))
            self.count_dropped("logs", len(report["notes"]))

    def _deliver(self) -> None:
        if self._reports and self._configured is None:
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
