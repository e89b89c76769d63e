"""Grafana dashboards, and rules for Prometheus and Alertmanager, as files. `generator` writes them."""

from pathlib import Path

DASHBOARDS = Path(__file__).with_name("grafana")
RULES = Path(__file__).with_name("alerts.yml")
INHIBIT_RULES = Path(__file__).with_name("inhibit.yml")

# Followed by an alert's name. Prometheus's own page shows the `runbook` annotation, and needs no hosting.
RUNBOOK_URL = "{{$externalURL}}/alerts?search="
