"""An official OTLP exporter on a thread of its own, where a dead collector holds up no one."""

import importlib.util
import logging
import random
import sys
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any

from opentelemetry import context

from shardscope_telemetry import settings
from shardscope_telemetry.emit import events
from shardscope_telemetry.outputs import otlp_encoder, otlp_endpoint

_PACKAGES = {"http/protobuf": "http", "grpc": "grpc"}
_EXPORTERS = {
    "TRACES": ("trace_exporter", "OTLPSpanExporter"),
    "METRICS": ("metric_exporter", "OTLPMetricExporter"),
}


def _own_copy(name: str) -> ModuleType:
    """The module, loaded anew, so that changing it leaves the application's exporters alone."""
    spec = importlib.util.find_spec(name)
    if spec is None or spec.loader is None:
        raise ImportError(f"No module named {name!r}")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _exporter(signal: str) -> Any:
    """It reads endpoint, headers, timeout, compression and certificates from the environment itself."""
    variable = f"OTEL_EXPORTER_OTLP_{signal}_PROTOCOL"
    variable = variable if settings.text(variable) else "OTEL_EXPORTER_OTLP_PROTOCOL"
    protocol = settings.text(variable)
    package = _PACKAGES.get(protocol or "http/protobuf")
    if package is None:
        raise ValueError(f"{variable} must be http/protobuf or grpc, not {protocol!r}.")
    module, name = _EXPORTERS[signal]
    try:
        loaded = _own_copy(f"opentelemetry.exporter.otlp.proto.{package}.{module}")
    except ImportError as error:
        if package != "grpc":
            raise
        raise ValueError("OTLP over gRPC needs an extra: pip install 'shardscope[grpc]'") from error
    vars(loaded)["encode_spans"] = otlp_encoder.encode_spans
    # The exporters draw their backoff from the global generator, which would shift a seeded run's numbers.
    for module_name, each in [(loaded.__name__, loaded), *sys.modules.copy().items()]:
        if module_name.startswith("opentelemetry.exporter.otlp.") and vars(each).get("random") is random:
            vars(each)["random"] = random.Random()
    header_parser = logging.getLogger("opentelemetry.util.re")
    header_parser.addFilter(_without_the_header)
    try:
        return getattr(loaded, name)()
    finally:
        header_parser.removeFilter(_without_the_header)


def _without_the_header(record: logging.LogRecord) -> bool:
    """The SDK would log a header that it cannot parse, token and all."""
    events.note_once("warning", "An OTLP header is left out. Write OTEL_EXPORTER_OTLP_HEADERS as a=1,b=2.")
    return False


class Sender(threading.Thread):
    """Calls `work` every `interval` seconds, when woken, and once more at the end."""

    def __init__(self, signal: str, interval: float, work: Callable[["Sender"], None]) -> None:
        super().__init__(name=f"shardscope-otlp-{signal.lower()}", daemon=True)
        self._signal = signal
        self._interval = interval
        self._work = work
        self._exporter = _exporter(signal)
        self._woken = threading.Event()
        self.finishing = False
        self._complaint = ""
        for kind in type(self._exporter).__mro__:
            if kind.__module__.startswith("opentelemetry.exporter."):
                logging.getLogger(kind.__module__).addFilter(self._keep_complaint)

    def send(self, data: object) -> bool:
        try:
            if self._exporter.export(data).name == "SUCCESS":
                return True
        except Exception as error:
            self._complaint = f"{type(error).__name__}: {error}"
        events.note(
            "warning",
            "The OTLP collector did not take an export; training goes on.",
            url=otlp_endpoint(self._signal),
            cause=self._complaint,
        )
        return False

    def wake(self) -> None:
        self._woken.set()

    def finish(self) -> None:
        self.finishing = True
        self.wake()

    def run(self) -> None:
        # Or an application that traces its HTTP calls would trace these too.
        context.attach(context.set_value(context._SUPPRESS_INSTRUMENTATION_KEY, True))
        last = False
        while not last:
            self._woken.wait(self._interval)
            self._woken.clear()
            last = self.finishing
            try:
                self._work(self)
            except Exception as error:
                events.note("warning", "An OTLP export could not be made; training goes on.", cause=error)

    def _keep_complaint(self, record: logging.LogRecord) -> bool:
        """What the exporter logs on this thread becomes the cause in our own, rate-limited line."""
        if record.thread != self.ident:
            return True
        self._complaint = record.getMessage()
        return False
