"""This process's part in telemetry: as a worker that exports to its parent, or as a rank."""

import contextlib
import dataclasses
import logging  # noqa: F401 - its exit and fork handlers must be older than ours, so that ours can still log
import multiprocessing.util
import os
import random
import socket
import threading
from typing import TYPE_CHECKING, Any

from shardscope_telemetry import identity, settings
from shardscope_telemetry.emit import channel
from shardscope_telemetry.emit.exporter import Exporter
from shardscope_telemetry.emit.recorder import Note, Recorder, SpanContext
from shardscope_telemetry.process import PerProcess

if TYPE_CHECKING:
    from shardscope_telemetry.collect.rank import Rank

_NO_RANK = (
    "This DataLoader's workers have no one to report to, so their numbers are lost. "
    "Call shardscope.observe() in the main process before the loop."
)


class Runtime:
    def __init__(self) -> None:
        self.enabled = settings.enabled()
        self.recorder = Recorder()
        self.ids = random.Random()  # not the module's own generator: users seed it, alike in every worker
        self.settings = settings.Settings()
        self.epochs: dict[str, SpanContext] = {}  # each dataset's current pass, for streams to link to
        self.rank: Rank | None = None
        self._exporter: Exporter | None = None
        self._listener: socket.socket | None = None
        self._lock = threading.RLock()
        self._started = False

    def ensure_started(self) -> Recorder:
        """The recorder, with something on the other end of it."""
        # A child that is still loading its parent's script doesn't know its parent yet; its records wait.
        if not self._started and self.enabled and not identity.is_starting():
            with self._lock:
                if not self._started:
                    self._start()
        return self.recorder

    def as_rank(self, **chosen: Any) -> "Rank | None":
        """This process's rank, started if need be; None in a worker or with telemetry off."""
        with self._lock:
            if chosen:
                self.settings = dataclasses.replace(self.settings, **chosen)
            rank = self.as_receiver()
        if rank:
            rank.configure(self.settings)
        return rank

    def as_receiver(self) -> "Rank | None":
        """The same, but its outputs stay closed until it has news: it may be only the ranks' launcher."""
        with self._lock:
            if not self.enabled or identity.is_worker():
                return None
            if self.rank is None:
                from shardscope_telemetry.collect.rank import Rank  # workers need none of it

                if self._exporter:
                    self._exporter.close()
                    self._exporter = None
                self._mark_started()
                self.rank = Rank(self.recorder, self.listener, self.settings)
            return self.rank

    def listener(self) -> socket.socket:
        if self._listener is None:
            self._listener = channel.listen()
        return self._listener

    def abandon(self) -> None:
        if self._listener:
            self._listener.close()
        for part in (self._exporter, self.rank):
            if part:
                part.abandon()

    def _start(self) -> None:
        if connection := channel.connect_to_parent():
            self._mark_started()
            self._exporter = Exporter(self.recorder, connection)
        elif not identity.is_worker():
            self.as_rank()
        else:
            from shardscope_telemetry.outputs.log import write_without_rank

            self.enabled = False
            if identity.worker() == 0:  # one speaks for all
                write_without_rank(Note(level="warning", message=_NO_RANK, attributes={}))

    def _mark_started(self) -> None:
        if not self._started:
            self._started = True
            # Forked workers skip atexit, but this runs in every process; a negative priority puts it
            # after the process has stopped its own workers.
            multiprocessing.util.Finalize(None, self._close, exitpriority=-100)
            multiprocessing.util.Finalize(None, self._hear_workers_out, exitpriority=0)

    def _hear_workers_out(self) -> None:
        """Persistent workers are about to be terminated, which leaves them no time for a last export."""
        if self.rank:
            self.rank.receiver.collect(ask_workers=True)

    def _close(self) -> None:
        for part in (self._exporter, self.rank):
            if part:
                part.close()


runtime = PerProcess(Runtime, Runtime.abandon)


# A map-style dataset may open its first stream in a worker, which then needs someone to report to. Only
# the socket opens before the fork: a module imported there would run half of its own fork handlers.
def _before_fork() -> None:
    current = runtime.get()
    if current.rank:
        current.rank.pause()
    elif current.enabled and not identity.is_worker():
        with contextlib.suppress(OSError):
            current.listener()


def _after_fork_in_parent() -> None:
    current = runtime.get()
    if current.rank:
        current.rank.resume()
    else:
        current.as_receiver()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork_in_parent)
