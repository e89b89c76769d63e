"""Why the trainer is waiting, from a rank's totals. All but `diagnose` itself is pure."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from shardscope_telemetry import catalogue as metrics
from shardscope_telemetry.collect.causes import with_unfinished_wait
from shardscope_telemetry.emit.runtime import runtime
from shardscope_telemetry.ledger import Ledger
from shardscope_telemetry.redact import printable
from shardscope_telemetry.totals import Stats, named_stages, stats_of

# The share of waiting that counts as a bottleneck. It is higher while the waiting totals under 1 s.
NOTICEABLE_SHARE, NOTICEABLE_BRIEF_SHARE = 0.10, 0.25
LEAST_SECONDS = 0.01

STAGE_NAMES = {
    "storage": "storage",
    "credentials": "credentials",
    "parse": "parsing",
    "transform": "the transform",
    "collate": "collation",
    "startup": "worker start-up",
    "other": "untimed work",
}
_ADVICE = {
    "storage": (
        "more read-ahead: read_ahead=shardscope.ReadAhead(connections=32, budget_bytes=512 << 20)",
        "a cache for later epochs: cache_dir=",
        "more workers, and a bucket in the same region as this machine",
    ),
    "credentials": (
        "look at the issuer of the keys: the log has each failed refresh and its cause",
        "persistent_workers=True, so that workers keep their keys between epochs",
        "keys that live longer",
    ),
    "parse": (
        "more workers",
        "shards without gzip, bzip2 or xz (zstd is far cheaper), or fewer, larger fields",
    ),
    "transform": (
        "more workers, up to the number of cores",
        "a cheaper transform, or one that runs on the GPU",
    ),
    "collate": ("a cheaper collate_fn, or batches of fewer and smaller objects", "more workers"),
    "startup": (
        "persistent_workers=True",
        "fewer imports at the top of the script, and a cheaper worker_init_fn",
    ),
}
# What another library's loader was seen doing, and the stage that this points to.
_WATCHED = {
    "starting": ("startup", "was for the first batch of a pass"),
    "computing": (
        "transform",
        "passed while the loader was using the CPU, which points to decoding or transforms",
    ),
    "blocked": ("storage", "passed while the loader was not using the CPU, which points to storage"),
}
_OTHER_LOADER_ADVICE = (
    "more workers",
    "a shardscope.StreamingDataset, which reads ahead and times each stage",
)


@dataclass(frozen=True)
class Diagnosis:
    """`str()` gives the verdict, its evidence and what to try."""

    bottleneck: str  # "storage", "credentials", "parse", "transform", "collate", "startup" or "none"
    verdict: str
    wait_seconds: float = 0.0
    step_seconds: float = 0.0
    causes: Mapping[str, float] = field(default_factory=dict)  # seconds of waiting, by stage
    evidence: tuple[str, ...] = ()
    advice: tuple[str, ...] = ()
    _totals: Ledger = field(default_factory=Ledger, repr=False, compare=False)

    @property
    def waiting_share(self) -> float:
        """The part of the trainer's time that went to waiting, from 0 to 1."""
        return self.wait_seconds / (self.wait_seconds + self.step_seconds) if self.wait_seconds else 0.0

    def __str__(self) -> str:
        advice = ["Try:", *(f"  - {line}" for line in self.advice)] if self.advice else []
        return "\n".join([self.verdict, *(f"  {line}" for line in self.evidence), *advice])


def diagnose(dataset: str | None = None, *, since: Diagnosis | None = None) -> Diagnosis:
    """How much of this rank's time went to waiting for batches, and why.

    It covers the whole run, or the time `since` an earlier diagnosis; all datasets, or the one named.
    """
    if since is not None and not isinstance(since, Diagnosis):
        raise TypeError(f"since must be the result of an earlier diagnose(), not {since!r}.")
    rank = runtime.get().as_rank()
    if rank is None:
        return Diagnosis(
            "none", "No verdict: telemetry is off, or this is a worker and not the main process."
        )
    rank.receiver.settle()
    snapshot = rank.receiver.snapshot()
    ledger = with_unfinished_wait(snapshot)
    return judge((ledger - since._totals if since else ledger).of_dataset(dataset), snapshot.ledger)


def judge(ledger: Ledger, totals: Ledger | None = None) -> Diagnosis:
    """`totals` is what a later `diagnose(since=)` subtracts."""
    stats, totals = stats_of(ledger, 0), totals or ledger
    waited, stepped = stats.wait_seconds, stats.step_seconds
    if not (stats.batches or waited):
        return Diagnosis(
            "none",
            "No verdict: no batch has been timed.",
            evidence=tuple(_stage_totals(ledger)),
            advice=("shardscope.DataLoader, or shardscope.watch(loader) around any other loader",),
            _totals=totals,
        )
    causes = {
        stage: seconds for stage in STAGE_NAMES if (seconds := ledger.total(metrics.WAIT_CAUSES, stage=stage))
    }
    share = waited / (waited + stepped) if waited else 0.0
    evidence = [
        f"{waited:.1f} s of waiting and {stepped:.1f} s of training steps, over {stats.batches:,} batches."
    ]
    noticeable = share >= (NOTICEABLE_SHARE if waited >= 1 else NOTICEABLE_BRIEF_SHARE)
    if waited < LEAST_SECONDS or not noticeable or not causes:
        verdict = f"Data is not the bottleneck: the trainer waited {share:.0%} of the time."
        if noticeable:
            verdict = "No verdict yet: there has been too little waiting to tell its cause."
        return Diagnosis("none", verdict, waited, stepped, causes, (*evidence, *_faults(stats)), (), totals)

    blame = _blame(ledger, causes)
    evidence += blame.evidence
    advice = blame.advice or _ADVICE[blame.stage]
    if blame.stage == "storage":
        evidence += _storage_evidence(ledger, stats)
        if stats.retries + stats.watchdog_reconnects > 0.1 * stats.operations:
            advice = ("shardscope doctor URL: many requests failed or crawled, and the log says how", *advice)
    verdict = f"Waiting on {blame.name} {share * blame.part:.0%} of the time"
    verdict += f" ({share:.0%} waiting in all)." if share * (1 - blame.part) >= 0.01 else "."
    return Diagnosis(
        blame.stage, verdict, waited, stepped, causes, (*evidence, *_faults(stats)), advice, totals
    )


class _Blame(NamedTuple):
    stage: str
    name: str
    part: float  # of the waiting
    evidence: list[str]
    advice: tuple[str, ...] = ()


def _blame(ledger: Ledger, causes: Mapping[str, float]) -> _Blame:
    ranked = sorted(causes.items(), key=lambda cause: -cause[1])
    stage, whole = ranked[0][0], sum(causes.values())
    part = causes[stage] / whole
    split = f"The waiting went to {_listed((STAGE_NAMES[name], seconds) for name, seconds in ranked)}."
    if stage != "other":
        blame = _Blame(stage, STAGE_NAMES[stage], part, [split])
        return _narrow_to_named_stage(blame, ledger, causes[stage]) if stage == "transform" else blame

    # Most of the waiting was in no timed stage, so infer its cause from which stages are timed at all.
    watched = {state: ledger.total(metrics.WATCHED_WAIT, state=state) for state in _WATCHED}
    state = max(watched, key=watched.__getitem__) if any(watched.values()) else None
    if state != "starting" and "parse" in causes:
        reason = (
            "Untimed work is mostly moving batches between processes, or collation by torch's DataLoader."
        )
        return _Blame("collate", "collation and the hand-over of batches", part, [split, reason])
    if state is None or (state != "starting" and causes.get("storage", 0) > 0.01 * whole):
        reason = "Untimed work is the dataset's own code, with any reads that don't go through shardscope."
        return _Blame("transform", "the dataset's own code", part, [split, reason])
    (stage, seen), part = _WATCHED[state], watched[state] / sum(watched.values())
    reason = f"This loader's stages are not timed, so this is an inference: {part:.0%} of the wait {seen}."
    return _Blame(stage, STAGE_NAMES[stage], part, [reason], _OTHER_LOADER_ADVICE * (stage == "storage"))


def _narrow_to_named_stage(blame: _Blame, ledger: Ledger, waited: float) -> _Blame:
    """Blame the costliest named stage, if named stages took most of the transform's time."""
    times = defaultdict[str, float](float)  # a function that several datasets use is one thing to speed up
    for stage in named_stages(ledger):
        times[printable(stage.name)] += stage.seconds
    # Code around a loader, under `watch()`, is in the waiting but on no stage clock.
    whole = max(ledger.total(metrics.STAGE_SECONDS, stage="transform"), waited, sum(times.values()))
    if sum(times.values()) <= whole / 2:
        return blame
    ranked = sorted(times.items(), key=lambda each: -each[1])
    name, seconds = ranked[0]
    evidence = f"Of {whole:.1f} s of transform time in all workers, stages took: {_listed(ranked)}."
    advice = (_ADVICE["transform"][0], f"a cheaper {name}, or running it once when the dataset is written")
    return _Blame("transform", name, blame.part * seconds / whole, [*blame.evidence, evidence], advice)


def _listed(times: Iterable[tuple[str, float]]) -> str:
    named = list(times)
    shown = [(name, seconds) for name, seconds in named if seconds >= 0.05] or named[:1]
    return ", ".join(f"{name} ({seconds:.1f} s)" for name, seconds in shown)


def _stage_totals(ledger: Ledger) -> list[str]:
    spent = [(name, ledger.total(metrics.STAGE_SECONDS, stage=stage)) for stage, name in STAGE_NAMES.items()]
    listed = _listed(each for each in spent if each[1])
    return [f"The loading processes spent their time on {listed}."] if listed else []


def _storage_evidence(ledger: Ledger, stats: Stats) -> list[str]:
    facts = []
    if stats.bytes_read:
        facts.append(f"{stats.bytes_read / 1e6:,.1f} MB read from the store")
    if (latency := ledger.mean(metrics.FIRST_BYTE)) is not None:
        facts.append(f"{latency * 1000:,.0f} ms to the first byte")
    if (rate := ledger.mean(metrics.STREAM_THROUGHPUT)) is not None:
        facts.append(f"{rate / 1e6:,.1f} MB/s a connection")
    if lookups := stats.cache_hits + stats.cache_misses + stats.cache_corrupt:
        facts.append(f"{stats.cache_hits / lookups:.0%} cache hits")
    return [", ".join(facts) + "."] if facts else []


def _faults(stats: Stats) -> list[str]:
    counts = {
        "retries": stats.retries,
        "watchdog reconnects": stats.watchdog_reconnects,
        "failed key refreshes": stats.credential_refresh_failures,
        "skipped samples": stats.samples_skipped,
        "worker restarts": stats.worker_restarts,
    }
    listed = ", ".join(f"{name}: {count:,}" for name, count in counts.items() if count)
    return [listed.capitalize() + "."] if listed else []
