"""Where a rank's telemetry goes. A new output is one file here and one line in `wanted.py`."""

from shardscope_telemetry import settings


def otlp_endpoint(signal: str) -> str:
    """Where the standard settings send TRACES or METRICS, if anywhere."""
    exporters = (settings.text(f"OTEL_{signal}_EXPORTER") or "otlp").lower()
    if settings.text("OTEL_SDK_DISABLED").lower() == "true" or "otlp" not in exporters:
        return ""
    return settings.text(f"OTEL_EXPORTER_OTLP_{signal}_ENDPOINT", "OTEL_EXPORTER_OTLP_ENDPOINT")
