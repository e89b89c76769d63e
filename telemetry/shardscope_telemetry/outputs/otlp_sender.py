"""One signal's exports on a thread of their own, where a dead collector holds up no one."""

import contextlib
import random
import sys
import threading
import time
from collections.abc import Callable

from shardscope_telemetry import settings
from shardscope_telemetry.outputs import otlp_endpoint, otlp_transport
from shardscope_telemetry.wire.recorder import warn


class Sender(threading.Thread):
    """Calls `work` every `interval` seconds, when woken, and once more at the end."""

    def __init__(self, signal: str, interval: float, work: Callable[["Sender"], None]) -> None:
        super().__init__(name=f"shardscope-otlp-{signal.lower()}", daemon=True)
        self._url = otlp_endpoint(signal)
        self._interval = min(interval, threading.TIMEOUT_MAX)
        self._work = work
        self._post = otlp_transport.connect(signal)
        self._timeout = settings.number(otlp_transport.variable(signal, "TIMEOUT"), 10)
        self._jitter = random.Random()  # the global generator is the application's, and may be seeded
        self._woken = threading.Event()
        self.finishing = False

    def send(self, request: bytes) -> bool:
        """Whether the collector took it. Transient failures are retried until the timeout."""
        deadline, backoff = time.monotonic() + self._timeout, 1.0
        while True:
            try:
                self._post(request, max(deadline - time.monotonic(), 0.01))
                return True
            except otlp_transport.ExportError as error:
                pause = max(error.retry_after or 0, backoff * self._jitter.uniform(0.8, 1.2))
                if error.retry_after is None or time.monotonic() + pause >= deadline:
                    message = "The OTLP collector did not take an export; training goes on."
                    warn(message, url=self._url, cause=error)
                    return False
            time.sleep(pause)
            backoff *= 2

    def wake(self) -> None:
        self._woken.set()

    def finish(self) -> None:
        self.finishing = True
        self.wake()

    def run(self) -> None:
        last = False
        while not last:
            self._woken.wait(self._interval)
            self._woken.clear()
            last = self.finishing
            # An application that traces its own HTTP or gRPC calls must not trace these.
            instrumentation = sys.modules.get("opentelemetry.instrumentation.utils")
            try:
                with getattr(instrumentation, "suppress_instrumentation", contextlib.nullcontext)():
                    self._work(self)
            except Exception as error:
                warn("An OTLP export could not be made; training goes on.", cause=error)
