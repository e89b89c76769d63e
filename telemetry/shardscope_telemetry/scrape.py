"""Reads back what a rank's port serves: the totals of `/metrics`, and the status beside them."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

from prometheus_client.parser import text_string_to_metric_families

from shardscope_telemetry.catalogue import METRICS
from shardscope_telemetry.findings import IN_FREE_TEXT, Finding
from shardscope_telemetry.ledger import Ledger
from shardscope_telemetry.record import DAMAGE, Sighting, built
from shardscope_telemetry.steps import JobLoss, Laggard
from shardscope_telemetry.wire import quick_json

STATUS_PATH = "/status.json"
HIDDEN = "(hidden)"

_Named = TypeVar("_Named", Sighting, Finding)


class Status(NamedTuple):
    """What metrics cannot hold, since their series must not grow with workers, samples or ranks."""

    time: float
    workers: Sequence[Sighting]
    findings: Sequence[Finding]
    job: JobLoss | None
    rows: int = 0  # that our loaders have handed to the trainer

    def without_names(self) -> "Status":
        """For whoever lacks the page's token: objects, samples and lines of code are left out."""
        findings = [_unnamed(each) for each in self.findings if each.kind not in IN_FREE_TEXT]
        job = self.job
        if job and job.straggler:
            job = job._replace(straggler=job.straggler._replace(lines=HIDDEN))
        if job and job.deadlock:
            job = job._replace(deadlock=job.deadlock._replace(places=HIDDEN))
        return self._replace(workers=[*map(_unnamed, self.workers)], findings=findings, job=job)

    def document(self) -> dict[str, Any]:
        return {
            "time": self.time,
            "rows": self.rows,
            "workers": [each._asdict() for each in self.workers],
            "findings": [each._asdict() for each in self.findings],
            "job": self.job
            and self.job._asdict() | {"laggards": [each._asdict() for each in self.job.laggards]},
        }


def _unnamed(seen: _Named) -> _Named:
    return seen._replace(url=seen.url and HIDDEN, sample=seen.sample and HIDDEN, line=seen.line and HIDDEN)


def status_in(page: bytes) -> Status | None:
    """None for any other page, as a collector or an older release gives."""
    try:
        found = quick_json.loads(page)
        if job := found["job"] and built(JobLoss, found["job"]):
            job = job.with_laggards([built(Laggard, each) for each in found["job"]["laggards"]])
        return Status(
            float(found["time"]),
            [built(Sighting, each) for each in found["workers"]],
            [built(Finding, each) for each in found["findings"]],
            job,
            int(found.get("rows", 0)),
        )
    except DAMAGE:
        return None


def ledgers_in(page: str) -> dict[tuple[str, str], Ledger]:
    """A ledger for each (run, rank) on the page; a collector's page has many. Raises ValueError."""
    ledgers = defaultdict[tuple[str, str], Ledger](Ledger)
    own = "\n".join(line for line in page.split("\n") if line.startswith("shardscope_"))
    for family in text_string_to_metric_families(own):
        for sample in family.samples:
            stem, _, suffix = sample.name.rpartition("_")
            metric = METRICS.get(sample.name) or (METRICS.get(stem) if suffix in ("sum", "count") else None)
            if metric and math.isfinite(sample.value):
                value, count = (0.0, sample.value) if suffix == "count" else (sample.value, 0.0)
                owner = (sample.labels.get("run", ""), sample.labels.get("rank", ""))
                ledgers[owner].add_summary(metric, value, count, sample.labels)
    return dict(ledgers)
