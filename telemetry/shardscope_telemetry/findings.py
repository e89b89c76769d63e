"""What a verdict names and metrics cannot hold: objects, samples, lines of code, and how the job ended."""

import contextlib
import re
import time
import traceback
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

from shardscope_telemetry import stacks
from shardscope_telemetry.redact import redact

KEPT = 5  # of each kind, for each dataset
LEAST_LONG_STEP = 5.0  # seconds
_CANDIDATES = 64
_MAX_ERROR_CHARACTERS = 2000

# What `value` holds for each kind.
Kind = Literal[
    "slow_object",  # seconds lost to it
    "slow_sample",  # seconds that the user's code took over it
    "large_sample",  # bytes
    "hot_line",  # seconds in which a stack was seen there, in the stage that is the detail
    "first_call",  # those of them that were in a worker's first call of that code
    "step_line",  # seconds in which the training loop was seen there, in a step
    "between_line",  # and between two passes
    "rival",  # the cores that another thread of the trainer's process kept busy; the detail is its name
    "busy",  # seconds for which a worker worked on batches, or waited for their data
    "bad_sample",  # nothing: the detail is the latest such error
    "failure",  # the same, of a request
    "key_failure",  # and of an attempt to get keys
    "warning",  # nothing: the detail is a line that was logged about the dataset
    "waiting",  # seconds of the wait under way, whose cause is the detail
    "stuck",  # seconds for which an awaited worker has been at one thing, and still is
    "stall",  # seconds that a hang lasted, or that an overdue batch had been awaited
    "stepping",  # seconds of a step under way that is far longer than usual
    "long_step",  # seconds of the longest such step at one line, or of a collective between passes
    "death",  # the worker's memory in bytes
    "leak",  # bytes of growth
    "first_batch",  # seconds of waiting for the first batches of passes
    "circumstance",  # 1 if the fact in its detail is enough to explain waiting on its topic, or else 0
]
Topic = Literal[
    "storage",
    "failures",
    "cache",
    "misses",
    "connections",
    "credentials",
    "code",
    "parsing",
    "pieces",
    "fields",
    "cores",
    "start",
    "loop",
]
GARBAGE, NO_CORE = "Python's garbage collection", "waiting for a core"  # in the place of a step's line
COLLECTIVE = "collective"  # the detail of a line at which the loop may be waiting for other ranks
OTHER_LINES = "other lines"  # all that are not kept, so that the shares of the rest stay true
_SAMPLED = ("hot_line", "first_call", "step_line", "between_line")
ADDED_UP = (*_SAMPLED, "slow_object", "busy", "first_batch")
# Their detail may name objects, samples, folders or hosts.
IN_FREE_TEXT = ("circumstance", "bad_sample", "failure", "key_failure", "warning", "rival")
_LATEST_FIRST = ("stall", "death", "rival", "failure", "warning")


class Finding(NamedTuple):
    kind: Kind
    dataset: str
    value: float
    time: float  # when it was last seen, in seconds since 1970
    worker: int | None = None
    url: str = ""
    sample: str = ""
    line: str = ""  # of the user's code
    detail: str = ""
    # Of a circumstance:
    topic: str = ""
    change: str = ""  # that would remove it
    within: str = ""  # of a sampled line: the library's functions below the one that it calls

    def is_since(self, time: float) -> bool:
        """A circumstance is noted once, and lasts."""
        return self.time >= time or self.kind == "circumstance"


def circumstance(dataset: str, topic: Topic, fact: str, change: str = "", explains: bool = False) -> Finding:
    """Something out of the ordinary, which the verdict tells if the trainer waits on that topic.

    `explains` says that the change is then the only advice.
    """
    found = Finding("circumstance", dataset, float(explains), time.time(), topic=topic, change=change)
    return found._replace(detail=redact(fact))


class Findings:
    """Keeps the few greatest of each kind. Not thread-safe."""

    def __init__(self) -> None:
        self._groups = defaultdict[tuple[str, str], dict[object, Finding]](dict)

    def add(self, new: Finding) -> None:
        group = self._groups[new.kind, new.dataset]
        key = _key(new)
        if old := group.pop(key, None):  # which keeps the group in the order of last sight
            value = old.value + new.value if new.kind in ADDED_UP else max(old.value, new.value)
            new = new._replace(value=value, line=new.line or old.line, detail=new.detail or old.detail)
        group[key] = new
        while len(group) > _CANDIDATES:
            # Those seen lately stay, so that a new one has the time to add up.
            least = group.pop(min(list(group)[: _CANDIDATES // 2], key=lambda each: _weight(group[each])))
            if least.kind in _SAMPLED:
                self.add(least._replace(line=OTHER_LINES, within=""))

    def all(self) -> list[Finding]:
        return [each for group in self._groups.values() for each in group.values()]

    def greatest(self, most: int | None = KEPT) -> list[Finding]:
        found = []
        for (kind, _), group in self._groups.items():
            own = ranked(group.values())
            found += _folded(own, most) if kind in _SAMPLED and most and len(own) > most else own[:most]
        return found


def _folded(sampled: Sequence[Finding], most: int) -> list[Finding]:
    """The greatest lines, each with only the greatest of the calls below it, and the same sum."""
    seconds, below, folded = Counter[str](), dict[str, str](), Findings()
    for each in (each for each in sampled if each.line != OTHER_LINES):
        seconds[each.line] += each.value  # type: ignore[assignment]
        below.setdefault(each.line, each.within)
    kept = {line: below[line] for line, _ in seconds.most_common(most)}
    for each in sampled:
        line = each.line if each.line in kept else OTHER_LINES
        folded.add(each._replace(line=line, within=each.within * (each.within == kept.get(line))))
    return folded.all()


def gained(now: Iterable[Finding], earlier: Iterable[Finding]) -> Iterator[Finding]:
    """The findings, with those that add up reduced to what they have gained since `earlier`."""
    before = {_key(each): each.value for each in earlier if each.kind in ADDED_UP}
    for each in now:
        if _key(each) not in before:
            yield each
        elif (more := each.value - before[_key(each)]) > 0:
            yield each._replace(value=more)


def _key(finding: Finding) -> object:
    """The same for two sightings of one thing."""
    if finding.kind == "death":
        return finding
    subject: object = finding.url, finding.sample, finding.topic, finding.change
    if finding.kind in ("rival", "warning"):
        subject = finding.detail
    elif finding.kind in (*_SAMPLED, "long_step", "busy"):
        subject = finding.line, finding.within, finding.worker, finding.detail
    return finding.kind, finding.dataset, subject


def _weight(finding: Finding) -> float:
    return finding.time if finding.kind in _LATEST_FIRST else finding.value


def ranked(findings: Iterable[Finding]) -> list[Finding]:
    return sorted(findings, key=_weight, reverse=True)


class Ending(NamedTuple):
    # No record says "killed": that is an "unknown" whose reader finds that it is no longer being written.
    outcome: Literal["finished", "failed", "signal", "killed", "unknown"]
    time: float
    error: str = ""
    cause: str = "none"
    dataset: str = ""
    sample: str = ""
    url: str = ""
    signal: str = ""
    status: int | None = None  # that the process exited with, if it is known
    line: str = ""  # of the user's code, where the error was raised or the signal came


# By their text, since torch raises RuntimeError for everything, and we do not import the loader's errors.
_CAUSES_OF_ERRORS = {
    "credentials": r"^(Credentials|Denied|KeysRefused)Error",
    "throttled": r"^UnavailableError.*(throttl|Slow ?Down|HTTP 429)",
    "outage": r"^UnavailableError",
    "shared_memory": r"^RuntimeError.*(workers are out of shared memory|</torch_)",  # a GPU has its own kind
    "worker_died": r"^(WorkerDiedError|KillingSampleError|RuntimeError: DataLoader worker \(pid)",
    "memory": r"^MemoryError",
    "hang": r"^RuntimeError: DataLoader timed out",
}
_SAMPLE = re.compile(r"""(?:[Ss]ample|worked on|batch from) ('[^']*'|"[^"]*"|\d+) of (\S*[^\s.,:;])""")
_URL = re.compile(r"\b[a-z][a-z0-9]{0,15}://\S*[^\s.,:;)]")
# torch raises a worker's error again with its whole traceback for a message. The error itself comes last.
_FROM_A_WORKER = re.compile(
    r"Caught \w+ in .*\nOriginal Traceback(?s:.*)\n  File .*\n(?: .*\n)*(?:[\w<>]+\.)*(?P<error>(?s:.*))"
)


def ending_of(error: BaseException, time: float, dataset: str = "") -> Ending:
    if isinstance(error, KeyboardInterrupt):
        return Ending("signal", time, signal="SIGINT")
    text, line = type(error).__name__, ""
    with contextlib.suppress(Exception):  # a faulty `__str__` must not replace the user's error with another
        text = " ".join([f"{text}: {error}", *map(str, getattr(error, "__notes__", ()))])
        line = stacks.raising_line("".join(traceback.format_exception(error)))
    if wrapped := _FROM_A_WORKER.search(text):
        text = wrapped["error"]
    text = " ".join(redact(text).split())[:_MAX_ERROR_CHARACTERS]
    words = _URL.sub("", text)  # an object may have any name
    cause = next((name for name, sign in _CAUSES_OF_ERRORS.items() if re.search(sign, words, re.S)), "none")
    ending = Ending("failed", time, text, cause, dataset, line=line)
    if named := _SAMPLE.search(text):
        return ending._replace(sample=named[1].strip("'\""), url=named[2])
    url = _URL.search(text)
    return ending._replace(url=url[0] if url else "")
