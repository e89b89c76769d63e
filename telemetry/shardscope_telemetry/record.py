"""The run record on disk, and reading it back. Each rank's process has a folder of its own.

totals.json         who it is, its totals, findings and settings, its progress over time, the time that
                    its steps lost, and how it ended; replaced whole, every two seconds
SIGTERM, SIGHUP     empty, unless that signal ended the process: then, the stack that it had
spans.jsonl         healthy streams and cache lookups, one span a line
notable.jsonl       all other spans, kept apart so that the healthy ones cannot crowd them out
*.old.jsonl         what each of the two held when it was last full
"""

import contextlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from shardscope_telemetry.catalogue import METRICS
from shardscope_telemetry.findings import Ending, Finding
from shardscope_telemetry.ledger import Ledger
from shardscope_telemetry.loaders import Setup
from shardscope_telemetry.steps import Steps
from shardscope_telemetry.wire.messages import Attributes

T = TypeVar("T")

VERSION = 2
FORMAT = "shardscope-run-record"
TOTALS = "totals.json"
SIGNALS = ("SIGTERM", "SIGHUP")


class RecordError(Exception):
    """The record is damaged."""


class NewerRecordError(RecordError):
    """The record is of a version that this one cannot read."""


class Point(NamedTuple):
    """Totals at one moment."""

    time: float
    store_bytes: float
    cache_bytes: float
    samples: float
    waited: float
    batches: float = 0
    lost: Mapping[str, float] = {}  # seconds, by cause
    worker_memory: float = 0


@dataclass(frozen=True)
class RecordedSpan:
    name: str
    start: float  # seconds since 1970
    end: float
    attributes: Attributes
    error: str | None
    trace_id: str

    @property
    def worker(self) -> int:
        """The main process is -1."""
        number = self.attributes.get("worker")
        return number if isinstance(number, int) else -1


@dataclass(frozen=True)
class RankRecord:
    folder: Path
    run: str
    rank: int
    host: str
    started: float
    updated: float
    finished: bool  # false while it runs, and after a crash
    ledger: Ledger
    points: list[Point]
    # A record of version 1 has none of these.
    ending: Ending = Ending("unknown", 0)  # noqa: RUF009 - immutable
    world_size: int | None = None
    gpu_hour_cost: float | None = None
    findings: Sequence[Finding] = ()
    setups: Mapping[str, Setup] = field(default_factory=dict)  # by dataset
    steps: Sequence[Steps] = ()  # of each loader

    def spans(self) -> list[RecordedSpan]:
        """In order of their start. A line that a crash cut short is passed over."""
        found = []
        for path in sorted(self.folder.glob("*.jsonl")):
            with contextlib.suppress(FileNotFoundError):  # a running job may have just moved it aside
                for line in path.read_bytes().splitlines():
                    with contextlib.suppress(ValueError, LookupError, TypeError):
                        found.append(_span(json.loads(line)))
        return sorted(found, key=lambda span: span.start)


def _span(line: dict[str, Any]) -> RecordedSpan:
    times = (line["start"] / 1e9, line["end"] / 1e9)
    return RecordedSpan(str(line["name"]), *times, dict(line["attributes"]), line["error"], line["trace_id"])


def find_records(folder: Path) -> list[Path]:
    """The `totals.json` of each rank recorded in the folder, or of the one whose folder it is."""
    return sorted([*folder.glob(TOTALS), *folder.glob(f"*/{TOTALS}")])


def read_record(path: Path) -> RankRecord:
    try:
        totals = json.loads(path.read_bytes())
        if totals["format"] != FORMAT:
            raise ValueError("it is of another format")
        if totals["version"] > VERSION:
            raise NewerRecordError(
                f"{path} is a run record of version {totals['version']}, and this shardscope reads "
                f"up to version {VERSION}. Upgrade it: pip install -U shardscope"
            )
        return RankRecord(
            folder=path.parent,
            run=str(totals["run"]),
            rank=int(totals["rank"]),
            host=str(totals["host"]),
            started=float(totals["started"]),
            updated=float(totals["updated"]),
            finished=bool(totals["finished"]),
            ledger=_ledger(totals["series"]),
            points=[_built(Point, each) for each in totals["points"]],
            ending=_ending(totals, path.parent),
            world_size=totals.get("world_size") and int(totals["world_size"]),
            gpu_hour_cost=totals.get("gpu_hour_cost") and float(totals["gpu_hour_cost"]),
            findings=[_built(Finding, each) for each in totals.get("findings", ())],
            setups={name: _built(Setup, each) for name, each in totals.get("setups", {}).items()},
            steps=[_built(Steps, each) for each in totals.get("steps", ())],
        )
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise RecordError(f"{path} is not a readable run record ({type(error).__name__}: {error}).") from None


def _built(kind: type[T], fields: Mapping[str, Any]) -> T:
    """Passes over fields that a later release has added, and refuses a number that is none."""
    types = kind.__annotations__
    known = {name: value for name, value in fields.items() if name in types}
    return kind(
        **{
            name: types[name](value) if types[name] in (int, float) else value
            for name, value in known.items()
        }
    )


def _ending(totals: dict[str, Any], folder: Path) -> Ending:
    if totals.get("ending"):
        return _built(Ending, totals["ending"])
    for name in SIGNALS:
        with contextlib.suppress(OSError):
            if (status := (folder / name).stat()).st_size:
                return Ending("signal", status.st_mtime, signal=name)
    return Ending("unknown", float(totals["updated"]))


def _ledger(series: list[dict[str, Any]]) -> Ledger:
    """Labels go by name and histograms as count and sum, so that the catalogue is free to grow."""
    ledger = Ledger()
    for each in series:
        if metric := METRICS.get(each["name"]):
            labels = {name: str(value) for name, value in each["labels"].items()}
            ledger.add_summary(metric, float(each["value"]), float(each.get("count", 0)), labels)
    return ledger
