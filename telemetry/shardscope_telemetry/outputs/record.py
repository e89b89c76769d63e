"""Writes the run record that `shardscope_telemetry.record` describes and reads."""

import contextlib
import faulthandler
import os
import re
import signal
import socket
import time
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from shardscope_telemetry import catalogue, machine, periods, private, record, settings
from shardscope_telemetry.ledger import by_label
from shardscope_telemetry.outputs.base import Output, RankView
from shardscope_telemetry.outputs.history import history_of
from shardscope_telemetry.wire import quick_json
from shardscope_telemetry.wire.messages import Report, SpanRecord
from shardscope_telemetry.wire.recorder import warn
from shardscope_telemetry.wire.status import live

MAX_MB = 16.0  # of spans and timings, for each rank
_ROUTINE = (catalogue.STREAM.name, catalogue.CACHE_LOOKUP.name, catalogue.OPERATION.name)


def _drained(queue: deque[Any]) -> list[Any]:
    return [queue.popleft() for _ in range(len(queue))]


class RecordOutput(Output):
    """Buffers no file, so a forked child has nothing to flush twice and a crash nothing to lose."""

    def __init__(self, rank: RankView) -> None:
        super().__init__(rank)
        self._file_bytes = settings.number("SHARDSCOPE_RECORD_MAX_MB", MAX_MB) * 1e6 / 6
        self._folder = Path()
        self._saved_at = 0.0
        self._saved_bad_samples = 0
        self._signal_files: dict[signal.Signals, int] = {}
        self._crash_file: int | None = None

    def configure(self) -> None:
        parent = Path(self.rank.settings.record or settings.text("SHARDSCOPE_RECORD")).expanduser().absolute()
        if parent != self._folder.parent:
            started = time.strftime("%Y%m%d-%H%M%S", time.gmtime(self.rank.started))
            host = re.sub(r"[^\w.-]", "_", socket.gethostname())
            self._folder = parent / f"{started}-{host}-{os.getpid()}"
            self._save()
            self._note_signals()
        else:
            self._save()

    def receive(self, report: Report) -> None:
        files: dict[str, list[SpanRecord]] = {"spans": [], "notable": []}
        for span in report["spans"]:
            files["spans" if span["name"] in _ROUTINE and not span["troubled"] else "notable"].append(span)
        for name, spans in files.items():
            try:
                self._append(name, spans)
            except OSError:
                self.rank.count_dropped("spans", len(spans))

    def tick(self) -> None:
        if time.monotonic() - self._saved_at >= periods.SAVE - periods.TICK / 2:
            self._save_timings()
            self._save()

    def close(self) -> None:
        self._save_timings()
        self._save(finished=True)

    def abandon(self) -> None:
        for number, descriptor in self._signal_files.items():
            if signal.getsignal(number) == signal.SIG_DFL:  # or the application has taken it over since
                faulthandler.unregister(number)
            os.close(descriptor)
        self._signal_files = {}
        if self._crash_file is not None:
            # A forked child's crash is not the rank's. Disabling would undo handlers that were set since.
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), self._crash_file, inheritable=False)

    def _note_signals(self) -> None:
        """By `faulthandler`, since a handler in Python would keep a job stuck in native code alive."""
        self.abandon()
        for number in (signal.Signals[name] for name in record.SIGNALS):
            if signal.getsignal(number) == signal.SIG_DFL:
                with contextlib.suppress(OSError):
                    descriptor = os.open(self._folder / number.name, os.O_WRONLY | os.O_CREAT, 0o666)
                    self._signal_files[number] = descriptor
                    faulthandler.register(number, descriptor, all_threads=False, chain=True)
        # A Java VM, as for HDFS, handles some of these in its normal work.
        are_free = not any(machine.is_handled(signal.Signals[name]) for name in record.CRASHES.values())
        with contextlib.suppress(OSError), (self._folder / record.CRASH).open("wb") as file:
            if self._crash_file is not None:
                os.dup2(file.fileno(), self._crash_file, inheritable=False)
            elif are_free:
                self._crash_file = os.dup(file.fileno())
                faulthandler.enable(self._crash_file, all_threads=False)

    def _append(self, name: str, documents: Sequence[object]) -> None:
        path = self._folder / f"{name}.jsonl"
        lines = [quick_json.line(each) for each in reversed(documents)]
        while lines:
            with path.open("ab") as file:
                room = self._file_bytes - file.tell()
                # An empty file takes one line whatever its length.
                while lines and (len(lines[-1]) <= room or room == self._file_bytes):
                    room -= file.write(lines.pop())
            if lines:
                path.replace(self._folder / f"{name}.old.jsonl")

    def _save_timings(self) -> None:
        ledger, turns = self.rank.totals(), _drained(live.get().turns)
        timings = record.Timings(
            time=time.time(),
            clock=time.perf_counter(),
            batches=[each[:-1] for each in turns],
            steps=[each[-1] for each in turns],
            stays=_drained(live.get().stays),
            stages=by_label(ledger, catalogue.STAGE_SECONDS, "stage"),
            named_stages=by_label(ledger, catalogue.PIPELINE_SECONDS, "name"),
        )
        if timings.batches or timings.stays:
            with contextlib.suppress(OSError):  # `_save` warns of it
                self._append(record.TIMINGS, [timings._asdict()])

    def _save_bad_samples(self) -> None:
        new = list(history_of(self.rank).epochs.bad_samples.values())[self._saved_bad_samples :]
        self._append(record.BAD_SAMPLES, [each._asdict() for each in new])
        self._saved_bad_samples += len(new)

    def _save(self, finished: bool = False) -> None:
        self._saved_at = time.monotonic()
        totals = history_of(self.rank).document(finished)
        try:
            private.make_folder(self._folder)
            draft = self._folder / "totals.tmp"
            draft.write_bytes(quick_json.line(totals))
            draft.replace(self._folder / record.TOTALS)
            self._save_bad_samples()
        except OSError as error:
            self.rank.count_dropped("metrics")
            warn("The run record could not be written; training goes on.", cause=error)
