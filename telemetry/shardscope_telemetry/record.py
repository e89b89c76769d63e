"""The run record on disk, and reading it back. Each rank's process has a folder of its own.

totals.json         who it is, its totals, findings and settings, its progress over time, the time that its
                    steps lost, its troubles, its workers, and how it ended; replaced whole, every two seconds
SIGTERM, SIGHUP     empty, unless that signal ended the process: then, the stack that it had
crash               the same, for a crash in native code, such as SIGSEGV
spans.jsonl         healthy streams and cache lookups, one span a line
notable.jsonl       all other spans, kept apart so that the healthy ones cannot crowd them out
timings.jsonl       when each batch came and each worker was in each stage, one line a second
bad_samples.jsonl   each sample that was skipped as bad, once
*.old.jsonl         what each of the four held when it was last full
"""

import contextlib
import functools
import re
import sys
import time
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from shardscope_telemetry import periods, stacks
from shardscope_telemetry.catalogue import EPOCH, METRICS
from shardscope_telemetry.findings import Ending, Finding
from shardscope_telemetry.ledger import Ledger
from shardscope_telemetry.loaders import LoaderSettings
from shardscope_telemetry.present import Present, Slowdown, Spell
from shardscope_telemetry.steps import JobLoss, Steps
from shardscope_telemetry.troubles import Trouble, Troubles
from shardscope_telemetry.wire import quick_json
from shardscope_telemetry.wire.messages import Attributes

T = TypeVar("T")

VERSION = 4
FORMAT = "shardscope-run-record"
TOTALS = "totals.json"
TIMINGS, BAD_SAMPLES = "timings", "bad_samples"
MAX_BAD_SAMPLES = 10_000  # for each rank
_LONG_AGO = 300.0  # seconds, and more than the hosts' clocks differ
SIGNALS, CRASH = ("SIGTERM", "SIGHUP"), "crash"
# By the words that `faulthandler` has for them.
CRASHES = {
    "Segmentation fault": "SIGSEGV",
    "Bus error": "SIGBUS",
    "Aborted": "SIGABRT",
    "Illegal instruction": "SIGILL",
    "Floating": "SIGFPE",
}
DAMAGE = (ValueError, LookupError, TypeError, AttributeError, OverflowError)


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


class Sighting(NamedTuple):
    """What a worker was doing at one moment."""

    time: float
    dataset: str
    worker: int  # the main process is -1
    pid: int
    stage: str = ""  # none while it is idle or in untimed code
    seconds: float = 0.0  # for which it had been at it
    url: str = ""
    sample: str = ""
    line: str = ""  # of the user's code
    awaited: bool = False
    memory: int = 0
    ready: int = 0  # its batches that wait for the trainer


class Epoch(NamedTuple):
    """The samples of one pass."""

    dataset: str
    epoch: int
    start: float
    stored: int | None
    delivered: int
    filtered: int
    skipped: int  # as bad
    dropped: int  # to keep ranks even
    repeated: int
    outcome: str = ""  # that of its span, once it has ended


class BadSample(NamedTuple):
    time: float
    dataset: str
    error: str  # which names the sample and its shard


class Timings(NamedTuple):
    """What passed since the line before. Its moments are by a clock that read `clock` at `time`.

    Of a loop that takes over 500 batches a second, it has only the latest.
    """

    time: float
    clock: float
    batches: Sequence[tuple[str, int, float, float, float]]  # dataset, number, asked, received, done with
    # dataset, worker, stage, from, to, URL, sample
    stays: Sequence[tuple[str, int, str, float, float, str, str]]
    stages: Mapping[str, float]  # the workers' seconds so far
    named_stages: Mapping[str, float]
    steps: Sequence[int] = ()  # the optimizer step of each of the batches; older records have none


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


def by_worker(spans: Iterable[RecordedSpan]) -> dict[str, list[RecordedSpan]]:
    """By each worker's name, in order."""
    groups: dict[int, list[RecordedSpan]] = {}
    for span in spans:
        groups.setdefault(span.worker, []).append(span)
    return {"main" if number < 0 else f"worker {number}": groups[number] for number in sorted(groups)}


@dataclass(frozen=True)
class RankRecord:
    folder: Path | None  # None for a rank's view of itself, which has the `recent_` fields instead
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
    setups: Mapping[str, LoaderSettings] = field(default_factory=dict)  # by dataset
    steps: Sequence[Steps] = ()  # of each loader
    troubles: Sequence[Trouble] = ()
    # Nor has one of version 2 these.
    workers: Sequence[Sighting] = ()
    unfinished: Sequence[Sighting] = ()  # the last sight of each long wait for an object that never came
    batches_per_step: int = 1
    present: Present | None = None  # as of `updated`; older records have none
    epochs: Sequence[Epoch] = ()
    options: Mapping[str, Mapping[str, int]] = field(default_factory=dict)  # of each loader, by dataset
    versions: Mapping[str, str] = field(default_factory=dict)  # by library
    recent_spans: Sequence[Mapping[str, Any]] = ()
    recent_bad_samples: Sequence[BadSample] = ()

    def spans(self) -> list[RecordedSpan]:
        """In order of their start."""
        lines = [*self.recent_spans, *_lines(self.folder, "notable", "spans")]
        return sorted(_readable(_span, lines), key=lambda span: span.start)

    def bad_samples(self) -> list[BadSample]:
        stored = _readable(functools.partial(built, BadSample), _lines(self.folder, BAD_SAMPLES))
        return [*self.recent_bad_samples, *stored]

    def timings(self) -> list[Timings]:
        return _readable(functools.partial(built, Timings), _lines(self.folder, TIMINGS))


def _lines(folder: Path | None, *names: str) -> Iterator[Any]:
    """A line that a crash cut short is passed over."""
    for path in [folder / f"{name}{age}.jsonl" for name in names for age in (".old", "")] if folder else ():
        with contextlib.suppress(FileNotFoundError):  # a running job may have just moved it aside
            yield from _readable(quick_json.loads, path.read_bytes().splitlines())


def _readable(read: Callable[[Any], T], lines: Iterable[Any]) -> list[T]:
    found = []
    for line in lines:
        try:
            found.append(read(line))
        except DAMAGE:
            continue
    return found


def _span(line: Mapping[str, Any]) -> RecordedSpan:
    times = (line["start"] / 1e9, line["end"] / 1e9)
    return RecordedSpan(str(line["name"]), *times, dict(line["attributes"]), line["error"], line["trace_id"])


def find_records(folder: Path) -> list[Path]:
    """The `totals.json` of each rank recorded in the folder, or of the one whose folder it is."""
    return sorted([*folder.glob(TOTALS), *folder.glob(f"*/{TOTALS}")])


def read_record(path: Path) -> RankRecord:
    try:
        totals = quick_json.loads(path.read_bytes())
        if totals["format"] != FORMAT:
            raise ValueError("it is of another format")
        if totals["version"] > VERSION:
            raise NewerRecordError(
                f"{path} is a run record of version {totals['version']}, and this shardscope reads "
                f"up to version {VERSION}. Upgrade it: pip install -U shardscope"
            )
        return record_of(totals, path.parent)
    except (*DAMAGE, OSError) as error:
        raise RecordError(f"{path} is not a readable run record ({type(error).__name__}: {error}).") from None


def with_killed_marked(records: Sequence[RankRecord]) -> list[RankRecord]:
    """Tells the ranks that were killed from those that run, by watching whether their records still change.

    That holds across hosts and containers, as a process id would not.
    """
    silent = [each for each in records if not (each.ending.signal or each.finished)]
    unclosed = {each.folder for each in silent}
    deadline = time.monotonic() + 3 * periods.SAVE
    while silent := [each for each in silent if not _has_changed(each)]:
        if time.monotonic() > deadline or all(time.time() - each.updated > _LONG_AGO for each in silent):
            break
        time.sleep(periods.SAVE / 8)
    dead = {each.folder for each in silent}

    def marked(record: RankRecord) -> RankRecord:
        if record.folder in unclosed and record.folder not in dead:
            return as_running(record)
        is_killed = record.folder in dead and record.ending.outcome == "unknown"
        return replace(record, ending=Ending("killed", record.updated)) if is_killed else record

    return list(map(marked, records))


def as_running(record: RankRecord) -> RankRecord:
    """An open record has its latest pass's error for an ending, which holds only if the process dies."""
    return replace(record, ending=Ending("unknown", record.updated))


def _has_changed(record: RankRecord) -> bool:
    assert record.folder
    try:
        # Opened and not only looked up, which makes NFS ask its server. The time is among the first fields.
        with (record.folder / TOTALS).open("rb") as file:
            updated = re.search(rb'"updated": ?([\d.]+)', file.read(1 << 12))
    except OSError:
        return False
    return updated is not None and float(updated[1]) != record.updated


def record_of(totals: Mapping[str, Any], folder: Path | None) -> RankRecord:
    def each_of(kind: type[T], name: str) -> list[T]:
        return [built(kind, each) for each in totals.get(name, ())]

    return RankRecord(
        folder=folder,
        run=str(totals["run"]),
        rank=int(totals["rank"]),
        host=str(totals["host"]),
        started=float(totals["started"]),
        updated=float(totals["updated"]),
        finished=bool(totals["finished"]),
        ledger=_ledger(totals["series"]),
        points=each_of(Point, "points"),
        ending=_ending(totals, folder),
        world_size=totals.get("world_size") and int(totals["world_size"]),
        gpu_hour_cost=totals.get("gpu_hour_cost") and float(totals["gpu_hour_cost"]),
        findings=each_of(Finding, "findings"),
        setups={name: built(LoaderSettings, each) for name, each in totals.get("setups", {}).items()},
        steps=[each._replace(losses=_Losses(each.losses)) for each in each_of(Steps, "steps")],
        troubles=each_of(Trouble, "troubles") if "troubles" in totals else _troubles_in_spans(folder),
        workers=each_of(Sighting, "workers"),
        unfinished=each_of(Sighting, "unfinished"),
        epochs=each_of(Epoch, "epochs"),
        options={name: dict(each) for name, each in totals.get("options", {}).items()},
        versions=dict(totals.get("versions", {})),
        batches_per_step=max(int(totals.get("batches_per_step", 1)), 1),
        present=_present(totals["present"]) if "present" in totals else None,
    )


class _Losses:
    """A rank's thousands of losses, in a tenth of the memory that tuples take."""

    def __init__(self, losses: Iterable[tuple[int, float, str]]) -> None:
        steps, seconds, causes = list(zip(*losses, strict=True)) or ((), (), ())
        self._columns = array("q", steps), array("d", seconds), tuple(map(sys.intern, causes))

    def __iter__(self) -> Iterator[tuple[int, float, str]]:
        return zip(*self._columns, strict=True)


def built(kind: type[T], fields: Mapping[str, Any]) -> T:
    """Passes over fields that a later release has added, and refuses a number that is none."""
    readers = _readers(kind)  # type: ignore[arg-type]
    return kind(**{name: readers[name](value) for name, value in fields.items() if name in readers})


@functools.cache
def _readers(kind: type) -> dict[str, Callable[[Any], Any]]:
    return {
        name: each if each in (int, float, str) else lambda value: value
        for name, each in kind.__annotations__.items()
    }


def _troubles_in_spans(folder: Path | None) -> list[Trouble]:
    """Before version 3, the record kept no list of them."""
    troubles = Troubles()
    _readable(troubles.take, _lines(folder, "notable"))
    return troubles.all()


def _failure_in_spans(folder: Path | None) -> Ending | None:
    """Version 1 knew only the type of the error that ended a pass."""
    passes = [each for each in _readable(_span, _lines(folder, "notable")) if each.name == EPOCH.name]
    last = max(passes, key=lambda each: each.end, default=None)
    if last is None or not last.error:
        return None
    return Ending("failed", last.end, last.error, dataset=str(last.attributes.get("dataset", "")))


def _ending(totals: Mapping[str, Any], folder: Path | None) -> Ending:
    if totals.get("ending"):
        return built(Ending, totals["ending"])
    if totals["version"] == 1 and (failure := _failure_in_spans(folder)):
        return failure
    for path in [folder / name for name in (*SIGNALS, CRASH)] if folder else ():
        with contextlib.suppress(OSError):
            if (status := path.stat()).st_size:
                dump = path.read_text(errors="replace")
                line = stacks.sampled(stacks.frames_in_dump(dump)).line
                crash = next((name for words, name in CRASHES.items() if words in dump.split("\n")[0]), "")
                outcome: Any = "killed" if path.name == CRASH else "signal"
                return Ending(outcome, status.st_mtime, signal=crash or path.name, line=line)
    return Ending("unknown", float(totals["updated"]))


def _present(fields: Mapping[str, Any]) -> Present:
    job = fields["job"] and JobLoss.from_json(fields["job"])
    onset = _ledger(fields["onset"]) if fields.get("onset") else None
    spells = [built(Spell, each) for each in fields["spells"]]
    findings = [built(Finding, each) for each in fields.get("findings", ())]
    slowdown = Slowdown(*fields["slowdown"]) if fields.get("slowdown") else None
    return Present(_ledger(fields["series"]), job, spells, onset, findings, slowdown)


def _ledger(series: list[dict[str, Any]]) -> Ledger:
    """Labels go by name and histograms as count and sum, so that the catalogue is free to grow."""
    ledger = Ledger()
    for each in series:
        if metric := METRICS.get(each["name"]):
            labels = {name: str(value) for name, value in each["labels"].items()}
            ledger.add_summary(metric, float(each["value"]), float(each.get("count", 0)), labels)
    return ledger
