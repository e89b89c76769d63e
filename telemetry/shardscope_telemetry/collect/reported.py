"""The findings in one process's report: its own, and those that its spans and log lines tell of."""

import time
from collections.abc import Iterator

from shardscope_telemetry import catalogue as metrics
from shardscope_telemetry.findings import Finding, Kind
from shardscope_telemetry.wire.messages import Report, SpanRecord

_FAILURES = (metrics.RETRY.name, metrics.CREDENTIALS_REFRESH.name)
_MOST_CHARACTERS = 300


def findings_in(report: Report) -> Iterator[Finding]:
    yield from (Finding(*fields) for fields in report["findings"])
    for span in report["spans"]:
        get = span["attributes"].get
        if span["name"] == metrics.WORKER_RESTART.name:
            yield _death(span)
        elif span["name"] in _FAILURES and (error := get("cause") or span["error"]):
            yield _text("failure" if get("url") else "key_failure", get("dataset", ""), error)
    for note in report["notes"]:
        get = note["attributes"].get
        if note["message"] == metrics.SKIPPED_A_SAMPLE:
            yield _text("bad_sample", get("dataset"), get("cause"))
        elif note["level"] == "warning" and "dataset" in note["attributes"]:
            yield _text("warning", get("dataset"), note["message"])


def _text(kind: Kind, dataset: object, text: object) -> Finding:
    return Finding(kind, str(dataset), 0, time.time(), detail=str(text)[:_MOST_CHARACTERS])


def _death(span: SpanRecord) -> Finding:
    get = span["attributes"].get
    how = f"was killed by {get('signal')}" if get("signal") else f"exited with code {get('exit_code')}"
    where = (int(get("dead_worker", 0)), str(get("url", "")), str(get("sample", "")))
    return Finding(
        "death", str(get("dataset")), float(get("memory_bytes", 0)), span["end"] / 1e9, *where, "", how
    )
