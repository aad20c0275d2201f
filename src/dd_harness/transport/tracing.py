"""Starts the export of traces, if the standard OTEL_* variables ask for it."""

import logging
import os

from dd_harness.conductor.harness import Harness

log = logging.getLogger(__name__)


def export_traces(harness: Harness) -> None:
    """Telemetry that cannot be exported is said once, and keeps no server from starting."""
    if not _asked_for():
        return
    protocol = _variable("EXPORTER_OTLP_TRACES_PROTOCOL") or _variable("EXPORTER_OTLP_PROTOCOL")
    if protocol not in ("", "http/protobuf"):
        remedy = "set OTEL_EXPORTER_OTLP_PROTOCOL=http/protobuf, with the collector's HTTP port"
        log.warning("traces are not exported: %r is not spoken here; %s", protocol, remedy)
        return
    try:
        from dd_harness.transport.otlp import Exporter

        exporter = Exporter(harness.live)
    except ImportError:
        remedy = "install dd-harness with its extra: pip install '.[telemetry]'"
        log.warning("traces are not exported: OpenTelemetry is not installed; %s", remedy)
    except ValueError as error:
        log.warning("traces are not exported: an OTEL_* variable is wrong (%s)", error)
    else:
        harness.lifetime.attach(hear=exporter.hear, close=exporter.close)
        log.info("traces are exported over OTLP")


def _asked_for() -> bool:
    if _variable("SDK_DISABLED") == "true":
        return False
    if exporters := _variable("TRACES_EXPORTER"):
        return "otlp" in exporters.replace(",", " ").split()
    return bool(_variable("EXPORTER_OTLP_ENDPOINT") or _variable("EXPORTER_OTLP_TRACES_ENDPOINT"))


def _variable(name: str) -> str:
    return os.environ.get(f"OTEL_{name}", "").strip().lower()
