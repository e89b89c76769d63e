"""`shardscope dashboards`"""

import re
from pathlib import Path
from typing import Annotated

import typer

from shardscope.cli.common import Json, show
from shardscope.errors import ConfigurationError
from shardscope_dashboards import DASHBOARDS, INHIBIT_RULES, RULES, RUNBOOK_URL, kubernetes


def dashboards(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="Where to write them; made if missing.")],
    force: Annotated[bool, typer.Option("--force", help="Replace files that differ.")] = False,
    runbook_url: Annotated[
        str | None,
        typer.Option(metavar="URL", help="Your copy of docs/runbooks.md, for the alerts to link to."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Write the Grafana dashboards, the rules and their Kubernetes manifests, for your own servers."""
    if folder.exists() and not folder.is_dir():
        raise ConfigurationError(f"{folder} is a file. Name a folder to write the dashboards into.")
    rules_text = RULES.read_text() if runbook_url is None else _linked_to(runbook_url)
    texts = {path.stem: path.read_text() for path in sorted(DASHBOARDS.glob("*.json"))}
    boards = {folder / "grafana" / f"{name}.json": text for name, text in texts.items()}
    cluster = folder / "kubernetes"
    manifests = {cluster / name: text for name, text in kubernetes.manifests(rules_text, texts).items()}
    rules, inhibit = folder / RULES.name, folder / INHIBIT_RULES.name
    _write({**boards, rules: rules_text, inhibit: INHIBIT_RULES.read_text(), **manifests}, force)
    lines = [
        "Import these into Grafana, or point a dashboard provider at their folder:",
        *(f"  {path}" for path in boards),
        "Add this to rule_files in Prometheus. The dashboards need its recording rules:",
        f"  {rules}",
        "Copy these inhibit_rules into Alertmanager's configuration, so that one incident pages once:",
        f"  {inhibit}",
        "With the Prometheus Operator and Grafana's sidecar, this replaces the first two steps:",
        f"  kubectl apply --namespace monitoring --filename {cluster}",
    ]
    written = {
        "dashboards": list(map(str, boards)),
        "rules": str(rules),
        "inhibit_rules": str(inhibit),
        "kubernetes": list(map(str, manifests)),
    }
    show(written, lines, as_json)


def _linked_to(url: str) -> str:
    """The rules, with links to the sections of that page. They stand in quoted YAML, as Go templates."""
    if not re.fullmatch(r"https?://[\w.~:/?&=%+,;-]+", url, re.ASCII):
        raise ConfigurationError(
            "--runbook-url must be a page's address, such as https://wiki.example.com/runbooks, with no "
            "password and no #section. Percent-encode spaces, quotes and other special characters."
        )
    return re.sub(
        re.escape(RUNBOOK_URL) + r"(\w+)", lambda match: f"{url}#{match[1].lower()}", RULES.read_text()
    )


def _write(files: dict[Path, str], force: bool) -> None:
    differing = [
        str(path) for path, text in files.items() if path.exists() and path.read_bytes() != text.encode()
    ]
    if differing and not force:
        raise ConfigurationError(
            f"Nothing was written, because these files were edited or come from another version: "
            f"{', '.join(differing)}. Pass --force to replace them."
        )
    for path, text in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text.encode())
