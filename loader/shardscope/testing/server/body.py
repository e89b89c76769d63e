"""Sends an object's bytes at the connection's rate, and lets faults strike on the way."""

import os
import time

from shardscope.testing.faults import BODY_FAULTS
from shardscope.testing.records import LoggedRequest
from shardscope.testing.server.state import Scripted, State
from shardscope.testing.server.wire import Connection, Hangup

_LARGEST_SLICE = 2**20
_SLICE_SECONDS = 0.01
# A sender that falls behind its rate catches up by at most this much, so a client's pause ends in no burst.
_CATCH_UP_SECONDS = 0.02


class BodySender:
    def __init__(self, connection: Connection, state: State, entry: LoggedRequest, file: int) -> None:
        self._connection = connection
        self._state = state
        self._entry = entry
        self._file = file
        self._offset = 0
        self._slow = False
        self._due = time.monotonic()

    def send(self, start: int, end: int, scripted: Scripted) -> None:
        self._offset = start
        if scripted.fault in BODY_FAULTS and start < end:
            self._send_until(min(start + scripted.after, end - 1))
            self._strike(str(scripted.fault))
            self._slow = scripted.fault == "slow"
        self._send_until(end)

    def _send_until(self, end: int) -> None:
        while self._offset < end:
            faults = self._state.faults
            rate = faults.rate
            if self._slow or self._connection.slowed_under is faults:
                rate = min(faults.slow_rate, rate or faults.slow_rate)
            size = _LARGEST_SLICE if rate is None else min(_LARGEST_SLICE, int(rate * _SLICE_SECONDS) + 1)
            count, fault = self._state.fault_within(min(size, end - self._offset))
            if rate is not None:
                now = time.monotonic()
                self._due = max(self._due, now - _CATCH_UP_SECONDS) + count / rate
                if self._due > now:
                    self._connection.pause(self._due - now)
            self._send_slice(count)
            if fault is not None:
                self._strike(fault)
                if fault == "slow":
                    self._connection.slowed_under = faults

    def _send_slice(self, count: int) -> None:
        # Counted first, so that a client which has the bytes also finds them in the counts.
        end = self._offset + count
        self._count(count)
        try:
            while self._offset < end:
                self._offset += self._connection.send_file(self._file, self._offset, end - self._offset)
        except OSError:
            self._count(self._offset - end)
            raise

    def _count(self, sent: int) -> None:
        self._entry.bytes_sent += sent
        self._state.add("bytes_sent", sent)

    def _strike(self, fault: str) -> None:
        # Both calls raise if the client has left, so a fault that it cannot see is not counted.
        if fault == "reset":
            self._connection.drain()
        else:
            self._connection.pause(0)
        self._state.struck(self._entry, fault)
        if fault == "reset":
            self._connection.reset()
        elif fault == "truncate":
            raise Hangup("truncated")
        elif fault == "stall":
            self._connection.hang()
        elif fault == "corrupt":
            self._count(1)
            self._connection.send(bytes([os.pread(self._file, 1, self._offset)[0] ^ 0xFF]))
            self._offset += 1
