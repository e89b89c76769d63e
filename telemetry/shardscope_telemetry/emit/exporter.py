"""The per-process exporter: sends a worker's records to its rank, one JSON report a line."""

import contextlib
import os
import socket
import threading
import time

from shardscope_telemetry import identity, periods
from shardscope_telemetry.moments import fair_moment
from shardscope_telemetry.wire import dumps, quick_json
from shardscope_telemetry.wire.recorder import Recorder

FINAL_EXPORT_SECONDS = 1.0


class Exporter:
    """Exports on a timer, and at once when the receiver sends a byte to ask."""

    def __init__(self, recorder: Recorder, connection: socket.socket) -> None:
        self._recorder = recorder
        self._connection = connection
        self._connection.settimeout(periods.LOOK)
        self._thread = threading.Thread(target=self._run, name="shardscope-exporter", daemon=True)
        self._thread.start()
        in_main_thread = threading.current_thread() is threading.main_thread()
        if identity.worker() is not None and in_main_thread and dumps.is_signal_free():
            self._offer_dumps()

    def close(self) -> None:
        """Send what is left. A rank that has stopped listening cannot hold up this process's exit."""
        with contextlib.suppress(OSError):
            self._connection.shutdown(socket.SHUT_RD)
        self._thread.join(FINAL_EXPORT_SECONDS)

    def abandon(self) -> None:
        self._connection.close()

    def _offer_dumps(self) -> None:
        """torch's workers are given no pipe for their stack, so they make one and send the rank its end."""
        with contextlib.suppress(OSError):
            theirs, ours = os.pipe()
            try:
                for end in (theirs, ours):
                    os.set_blocking(end, False)
                dumps.write_on_signal(ours)
                socket.send_fds(self._connection, [b" "], [theirs])  # JSON allows a space before a report
            finally:
                os.close(theirs)

    def _run(self) -> None:
        with self._connection, contextlib.suppress(OSError):
            due, next_look = time.monotonic() + periods.EXPORT, 0.0
            while True:
                try:
                    asked = self._connection.recv(64)
                    last = not asked
                except TimeoutError:
                    asked, last = b"", False
                # By the clock, since a rank that keeps asking leaves no time for a timeout.
                if (now := time.monotonic()) >= next_look:
                    next_look = now + periods.LOOK
                    with fair_moment():
                        self._recorder.sample()
                if not (asked or last) and now < due:
                    continue
                # A rank that has asked will likely ask again as soon, and two reports would cost twice.
                due = now + periods.EXPORT * (1.5 if asked else 1)
                self._send(quick_json.line([self._recorder.drain(), len(asked)]))
                if last:
                    return

    def _send(self, line: bytes) -> None:
        # No deadline: while the rank is slow to read, the recorder keeps exact totals in bounded memory.
        unsent = memoryview(line)
        while unsent:
            with contextlib.suppress(TimeoutError):
                unsent = unsent[self._connection.send(unsent) :]
