"""Where a rank's telemetry goes. A new output is one file here and one line in `open_wanted`."""

import importlib
from typing import TYPE_CHECKING

from shardscope_telemetry import settings
from shardscope_telemetry.emit import events

if TYPE_CHECKING:
    from shardscope_telemetry.collect.rank import Rank


def otlp_endpoint(signal: str) -> str:
    """Where the standard settings send TRACES or METRICS, if anywhere."""
    exporters = (settings.text(f"OTEL_{signal}_EXPORTER") or "otlp").lower()
    if settings.text("OTEL_SDK_DISABLED").lower() == "true" or "otlp" not in exporters:
        return ""
    return settings.text(f"OTEL_EXPORTER_OTLP_{signal}_ENDPOINT", "OTEL_EXPORTER_OTLP_ENDPOINT")


def open_wanted(rank: "Rank") -> None:
    """Each module is imported only when wanted, since some are slow to import."""
    chosen = rank.settings
    port = chosen.prometheus_port is not None or settings.text("SHARDSCOPE_PROMETHEUS_PORT")
    for name, output, wanted in (
        ("log", "LogOutput", True),
        ("overdue", "OverdueOutput", True),
        ("record", "RecordOutput", chosen.record or settings.text("SHARDSCOPE_RECORD")),
        ("prometheus", "PrometheusOutput", port or chosen.registry is not None),
        ("otlp", "OtlpOutput", otlp_endpoint("TRACES") or otlp_endpoint("METRICS")),
    ):
        if not wanted:
            continue
        try:
            if name not in rank.outputs:
                rank.outputs[name] = getattr(importlib.import_module(f"{__name__}.{name}"), output)(rank)
            rank.outputs[name].configure()
        except Exception as error:
            events.note("warning", f"The {name} output did not open; training goes on.", cause=error)
