"""Manifests for the Prometheus Operator and Grafana's sidecar. They embed the files' text as it is."""

import textwrap
from collections.abc import Mapping

_POD_MONITOR = """\
spec:
  namespaceSelector:
    any: true
  selector: {}
  podMetricsEndpoints:
    - interval: 15s
      relabelings:
        # One target for each container port named shardscope-0, shardscope-1 and so on.
        - sourceLabels: [__meta_kubernetes_pod_container_port_name]
          regex: shardscope-[0-9]+
          action: keep
"""
_OPERATOR = "monitoring.coreos.com/v1"


def manifests(rules: str, dashboards: Mapping[str, str]) -> dict[str, str]:
    """Text by file name. `dashboards` maps each one's name to its JSON."""
    config_maps = (
        _head("v1", "ConfigMap", f"shardscope-{name}")
        + f'    grafana_dashboard: "1"\ndata:\n  shardscope-{name}.json: |\n{textwrap.indent(text, "    ")}'
        for name, text in dashboards.items()
    )
    return {
        "prometheusrule.yml": _head(_OPERATOR, "PrometheusRule") + f"spec:\n{textwrap.indent(rules, '  ')}",
        "podmonitor.yml": _head(_OPERATOR, "PodMonitor") + _POD_MONITOR,
        "configmaps.yml": "---\n".join(config_maps),
    }


def _head(api: str, kind: str, name: str = "shardscope") -> str:
    """It ends among the labels, so that more can follow."""
    return (
        f"apiVersion: {api}\nkind: {kind}\nmetadata:\n  name: {name}\n"
        "  labels:\n    app.kubernetes.io/name: shardscope\n"
    )
