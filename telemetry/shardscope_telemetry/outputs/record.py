"""Writes the run record that `shardscope_telemetry.record` describes and reads."""

import contextlib
import faulthandler
import os
import re
import signal
import socket
import time
from pathlib import Path
from typing import Any

from shardscope_telemetry import catalogue, record, settings
from shardscope_telemetry.loaders import loaders
from shardscope_telemetry.outputs.base import Output, RankView
from shardscope_telemetry.totals import by_label
from shardscope_telemetry.wire import quick_json
from shardscope_telemetry.wire.messages import Report, SpanRecord
from shardscope_telemetry.wire.recorder import warn

MAX_MB = 16.0  # of spans, for each rank
MAX_POINTS = 480
SAVE_SECONDS = 2.0
_ROUTINE = (catalogue.STREAM.name, catalogue.CACHE_LOOKUP.name, catalogue.OPERATION.name)


class RecordOutput(Output):
    """Buffers no file, so a forked child has nothing to flush twice and a crash nothing to lose."""

    def __init__(self, rank: RankView) -> None:
        super().__init__(rank)
        self._file_bytes = settings.number("SHARDSCOPE_RECORD_MAX_MB", MAX_MB) * 1e6 / 4
        self._folder = Path()
        self._points: list[record.Point] = []
        self._point_seconds = 0.4  # about as often as workers report
        self._saved_at = 0.0
        self._signal_files: dict[signal.Signals, int] = {}

    def configure(self) -> None:
        parent = Path(self.rank.settings.record or settings.text("SHARDSCOPE_RECORD")).expanduser().absolute()
        if parent != self._folder.parent:
            started = time.strftime("%Y%m%d-%H%M%S", time.gmtime(self.rank.started))
            host = re.sub(r"[^\w.-]", "_", socket.gethostname())
            self._folder = parent / f"{started}-{host}-{os.getpid()}"
            self._take_point()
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
        if time.time() - self._points[-1].time >= self._point_seconds:
            self._take_point()
        if time.monotonic() - self._saved_at >= SAVE_SECONDS:
            self._save()

    def close(self) -> None:
        self._take_point()
        self._save(finished=True)

    def abandon(self) -> None:
        for number, descriptor in self._signal_files.items():
            if signal.getsignal(number) == signal.SIG_DFL:  # or the application has taken it over since
                faulthandler.unregister(number)
            os.close(descriptor)
        self._signal_files = {}

    def _note_signals(self) -> None:
        """By `faulthandler`, since a handler in Python would keep a job stuck in native code alive."""
        self.abandon()
        for number in (signal.Signals[name] for name in record.SIGNALS):
            if signal.getsignal(number) == signal.SIG_DFL:
                with contextlib.suppress(OSError):
                    descriptor = os.open(self._folder / number.name, os.O_WRONLY | os.O_CREAT, 0o666)
                    self._signal_files[number] = descriptor
                    faulthandler.register(number, descriptor, all_threads=False, chain=True)

    def _append(self, name: str, spans: list[SpanRecord]) -> None:
        path = self._folder / f"{name}.jsonl"
        lines = [quick_json.line(span) for span in reversed(spans)]
        while lines:
            with path.open("ab") as file:
                room = self._file_bytes - file.tell()
                # An empty file takes one line whatever its length.
                while lines and (len(lines[-1]) <= room or room == self._file_bytes):
                    room -= file.write(lines.pop())
            if lines:
                path.replace(self._folder / f"{name}.old.jsonl")

    def _take_point(self) -> None:
        snapshot = self.rank.snapshot()
        total, lost = snapshot.ledger.total, by_label(snapshot.ledger, catalogue.TRAINER_LOST, "cause")
        if len(self._points) >= MAX_POINTS:
            self._points, self._point_seconds = self._points[::2], self._point_seconds * 2
        self._points.append(
            record.Point(
                time=round(snapshot.time, 3),
                store_bytes=total(catalogue.READ_BYTES, source="store"),
                cache_bytes=total(catalogue.READ_BYTES, source="cache"),
                samples=total(catalogue.SAMPLES),
                waited=round(total(catalogue.TRAINER_WAIT) + total(catalogue.TRAINER_WAITING), 3),
                batches=total(catalogue.BATCHES),
                lost={cause: round(seconds, 3) for cause, seconds in lost.items()},
                worker_memory=total(catalogue.WORKER_MEMORY),
            )
        )

    def _save(self, finished: bool = False) -> None:
        self._saved_at = time.monotonic()
        ledger = self.rank.totals()
        series: list[dict[str, Any]] = [
            {"name": metric.name, "labels": labels, "value": row[-1]}
            | ({"count": sum(row[:-1])} if metric.buckets else {})
            for metric in catalogue.METRICS.values()
            for labels, row in ledger.select(metric)
            if any(row)
        ]
        totals = {
            "format": record.FORMAT,
            "version": record.VERSION,
            "run": self.rank.run,
            "rank": self.rank.placement.rank,
            "host": socket.gethostname(),
            "started": self.rank.started,
            "updated": time.time(),
            "finished": finished,
            "ending": self.rank.ending and self.rank.ending._asdict(),
            "world_size": self.rank.placement.world_size,
            "gpu_hour_cost": self.rank.settings.gpu_hour_cost,
            "setups": {name: each._asdict() for name, each in loaders.get().setups.copy().items()},
            "findings": [each._asdict() for each in self.rank.findings()],
            "steps": [each._asdict() for each in self.rank.steps()],
            "series": series,
            "points": [point._asdict() for point in self._points],
        }
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            draft = self._folder / "totals.tmp"
            draft.write_bytes(quick_json.line(totals))
            draft.replace(self._folder / record.TOTALS)
        except OSError as error:
            self.rank.count_dropped("metrics")
            warn("The run record could not be written; training goes on.", cause=error)
