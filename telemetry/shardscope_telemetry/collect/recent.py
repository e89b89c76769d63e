"""What a rank's processes have timed lately, which is what a wait is put down to."""

import statistics
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Sequence

from shardscope_telemetry import catalogue as metrics
from shardscope_telemetry.collect.causes import LEAST_OUTLIER_SECONDS, Read
from shardscope_telemetry.collect.outages import Outages
from shardscope_telemetry.wire.messages import ProcessState, Report, SpanRecord

Doing = tuple[str, str, str]  # source, activity, the stage's name

_READS_KEPT, _LOOKS_KEPT = 128, 30
_CALM_SECONDS = 60.0  # without a failure, after which the earlier ones are forgotten
_ACTIVITIES_OF_WATCHED = {"starting": "startup", "computing": "computing", "blocked": "blocked"}


class Work:
    """One process's work on its latest batch.

    What a worker does while the trainer waits is only the last step of the batch, so a wait is divided as
    all of the batch's time was. Work that the training step hid is forgotten with its batch.
    """

    def __init__(self, at: float) -> None:
        self.seconds = defaultdict[Doing, float](float)
        self.idle = 0.0
        self.is_past = False  # the next report is of another batch
        self._at = at

    def take(self, rows: dict[Doing, float], at: float) -> None:
        if self.is_past:
            self.seconds.clear()
            self.idle, self.is_past = 0.0, False
        for doing, seconds in rows.items():
            self.seconds[doing] += seconds
        self.idle, self._at = self.idle + max(at - self._at - sum(rows.values()), 0.0), at


class Recent:
    def __init__(self) -> None:
        self.work: dict[int, Work] = {}  # by pid
        self._reads: deque[SpanRecord] = deque(maxlen=_READS_KEPT)
        self._watched: dict[str, dict[str, float]] = {}  # each loader's latest
        self._fresh: set[str] = set()
        self.collections: deque[float] = deque([0.0], maxlen=64)  # the seconds of garbage in some reports
        self._failed_at = 0.0
        self.retried: deque[object] = deque(maxlen=_READS_KEPT)  # the URLs of the latest retries
        self.paused = defaultdict[int, deque[bool]](lambda: deque(maxlen=_LOOKS_KEPT))  # by pid, at each look
        # By dataset, at each look at a wait in the trainer's own thread.
        self.in_collectives = defaultdict[str, deque[bool]](lambda: deque(maxlen=_LOOKS_KEPT))
        self.outages = defaultdict[str, Outages](Outages)  # by source

    def take(self, report: Report, at: float) -> float:
        """Returns the seconds of work in it."""
        rows, fetched, failures = {}, set[str](), Counter[str]()
        for (metric, *labels), row in report["rows"]:
            if metric == metrics.WORK_SECONDS.name:
                rows[labels[0], labels[1], labels[2]] = row[-1]
                if labels[1] == "gc" and row[-1] >= LEAST_OUTLIER_SECONDS / 2:
                    self.collections.append(row[-1])
            elif metric == metrics.READ_BYTES.name and labels[1] == "store":
                fetched.add(labels[0])
            elif metric in (metrics.RETRIES.name, metrics.RECONNECTS.name):
                failures[labels[0]] += int(row[-1])
            elif metric == metrics.WATCHED_WAIT.name and row[-1] > 0:
                if labels[0] not in self._fresh:
                    self._fresh.add(labels[0])
                    self._watched[labels[0]] = defaultdict(float)
                self._watched[labels[0]][_ACTIVITIES_OF_WATCHED[labels[1]]] += row[-1]
        for source in fetched | failures.keys():
            self.outages[source].take(at, failures[source], source in fetched)
        self.work.setdefault(report["pid"], Work(at)).take(rows, at)
        if at - self._failed_at > _CALM_SECONDS:
            self.retried.clear()
        self._failed_at = at if failures else self._failed_at
        self.retried += (
            each["attributes"].get("url") for each in report["spans"] if each["name"] == metrics.RETRY.name
        )
        self._reads += (
            span
            for span in report["spans"]
            if span["name"] == metrics.STREAM.name and span["attributes"].get("outcome") == "ok"
        )
        return sum(seconds for doing, seconds in rows.items() if doing[1] != "startup")

    def move_on(self, living: Collection[int], ours: Collection[int]) -> None:
        """Call once the waits are booked. Only our own workers tell when they have finished a batch."""
        self._fresh.clear()
        self.work = {pid: work for pid, work in self.work.items() if pid in living or not work.is_past}
        for pid, work in self.work.items():
            work.is_past = pid not in ours or any(doing[1] == "handover" for doing in work.seconds)

    def divide(
        self, waited: float, pids: Collection[int], counts: Callable[[Doing], bool]
    ) -> dict[Doing, float]:
        """As much of the waiting as these processes' work explains. That work is then used up."""
        works = [self.work[pid].seconds for pid in pids if pid in self.work]
        found = [{doing: seconds for doing, seconds in work.items() if counts(doing)} for work in works]
        if not any(busy := [sum(each.values()) for each in found]):
            return {}
        # Reports and waits do not end at the same moment, so a small shortfall is no sign of untimed work.
        part = (waited if max(busy) >= 0.8 * waited else max(busy)) / sum(busy)
        shares = defaultdict[Doing, float](float)
        for work, own in zip(works, found, strict=True):
            for doing, seconds in own.items():
                shares[doing] += seconds * part
                work[doing] = seconds * max(1 - part, 0.0)
        return shares

    def watched(self, dataset: str) -> dict[str, float]:
        """The shares of another library's loader's waiting in which it started, computed and was blocked."""
        seen = self._watched.get(dataset) or {"unknown": 1.0}
        shares = {activity: seconds / sum(seen.values()) for activity, seconds in seen.items()}
        if held := statistics.fmean(self.in_collectives.get(dataset) or [0]):
            shares = {activity: share * (1 - held) for activity, share in shares.items()} | {
                "other_rank": held
            }
        return shares

    def reads(self, source: str, processes: Sequence[ProcessState]) -> list[Read]:
        """The latest that succeeded, and those under way."""
        now, offset = time.time(), time.time() - time.perf_counter()
        done = [
            Read(str(get("url")), span["start"] / 1e9, span["end"] / 1e9, True, get("attempts", 1) != 1)
            for span in self._reads
            if (get := span["attributes"].get)("dataset", "") == source
        ]
        return done + [
            Read(each["url"], each["began"] + offset, now, False)
            for state in processes
            for each in state.activities
            if each["dataset"] == source and each["stage"] in ("", "storage")
        ]
