"""What each producer of batches is doing this instant, where the rank can see it without asking.

A worker's status is in shared memory, so it can be read while the worker is stuck in native code.
"""

import struct
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from shardscope_telemetry.catalogue import STAGE_SECONDS
from shardscope_telemetry.findings import Ending
from shardscope_telemetry.process import PerProcess
from shardscope_telemetry.stacks import Frame

PAGE_BYTES = 2048
STAGES = ("", *STAGE_SECONDS.labels["stage"])
CODES = {stage: float(code) for code, stage in enumerate(STAGES)}
STAGE, ENTERED, FOR_KEYS = range(3)
NO_ITEM, ALL_ITEMS = -1, -2
TRIFLE_SECONDS = 1e-4  # a batch that is ready takes a tenth of this, and thousands may come in a second
FIRST = 0  # the number of a pass's first wait
_NUMBERS_BYTES = 24
_URL = struct.Struct(f"{PAGE_BYTES - _NUMBERS_BYTES}s")


class InHand(Protocol):
    """The samples that the user's code is working on."""

    index: Any  # its first entry is a place among the items, or NO_ITEM or ALL_ITEMS
    items: Sequence[tuple[Any, tuple[Any, ...]]]  # each with its name and URL; only in their own process

    def read(self) -> tuple[tuple[Any, ...] | None, bool]: ...


class Status:
    def __init__(self, page: Any = None, in_hand: InHand | None = None) -> None:
        self._page = memoryview(bytearray(PAGE_BYTES) if page is None else page).cast("B")
        self.numbers: Any = self._page[:_NUMBERS_BYTES].cast("d")
        self.in_hand = in_hand

    @property
    def stage(self) -> str:
        stage = STAGES[int(self.numbers[STAGE])]
        return "credentials" if stage == "storage" and self.numbers[FOR_KEYS] else stage

    @property
    def awaited_url(self) -> str:
        return bytes(self._page[_NUMBERS_BYTES:]).rstrip(b"\0").decode(errors="replace")

    @awaited_url.setter
    def awaited_url(self, url: str) -> None:
        _URL.pack_into(self._page, _NUMBERS_BYTES, url.encode(errors="backslashreplace"))


@dataclass(eq=False)
class Producer:
    """What makes batches: a worker of ours or, if `number` is None, the trainer's own thread."""

    dataset: str
    status: Status
    pid: int
    number: int | None = None
    thread: int | None = None
    ready: Callable[[], int] = int  # batches that have arrived and wait for the trainer
    dump_stack: Callable[[], list[Frame]] = list  # see `dumps.fetch`
    stepping: Callable[[], float] = float  # the seconds of the step under way, if the trainer is in one
    long_step: Callable[[], float] = float  # the same, if that is far longer than usual
    replaces_dead: bool = False
    ended: bool = False


class Wait(NamedTuple):
    """For one batch; finished, or under way."""

    key: tuple[int, int]  # the same for all sightings of one wait
    dataset: str
    step: int
    seconds: float
    activity: str = ""  # where the trainer itself knows it
    producer: Producer | None = None
    unsure: float = 0.0  # the seconds at its start that a device may turn out to have worked through

    @property
    def is_first(self) -> bool:
        """Of its pass."""
        return self.key[1] == FIRST


class _Counting(NamedTuple):
    """How a loader's batches make optimizer steps, from a first batch and its step on."""

    batches_per_step: int = 1
    batch: int = 0
    step: int = 0


_FROM_THE_START = _Counting()


class Live:
    """What a rank's training threads leave for its observer."""

    def __init__(self) -> None:
        self.producers: set[Producer] = set()
        self.loop: tuple[int, str] | None = None  # the thread that last built or read a dataset, and its name
        self.passes: set[Callable[[], Wait | None]] = set()  # each gives its wait under way
        # The fields of a `Wait`, and the seconds that it cost.
        self.finished_waits: deque[tuple[tuple[Any, ...], float]] = deque(maxlen=1 << 16)
        # The latest, for the trace: see `record.Timings`. The rank holds the GIL to write them.
        self.turns: deque[tuple[Any, ...]] = deque(maxlen=1024)
        self.stays: deque[tuple[Any, ...]] = deque(maxlen=2048)
        self.batches: dict[str, int] = {}  # by dataset, in the order of first use
        self.rows = Counter[str]()  # that our loaders have handed over, by dataset
        self.batches_per_step = 1  # from `observe()`, which overrules a framework's setting
        self._counting: dict[str, _Counting] = {}
        self.memory: dict[tuple[str, int | None], int] = {}  # as last read, by dataset and worker
        self.failure: Ending | None = None  # of the latest pass
        self.last_failure: Ending | None = None  # of any pass
        self.on_pass_end: Callable[[], None] = lambda: None

    def step(self, dataset: str) -> int:
        """The optimizer step that the loader's next batch is for."""
        each, batch, step = self._counting.get(dataset) or _FROM_THE_START
        each = self.batches_per_step if self.batches_per_step > 1 else each
        return step + (self.batches.get(dataset, 0) - batch) // each

    def start_a_step(self, dataset: str, batches_per_step: int) -> None:
        """Frameworks begin a new optimizer step with each pass, even if the last one was short of batches."""
        if self.batches_per_step == 1:
            each, batch, _ = self._counting.get(dataset) or _FROM_THE_START
            is_open = (self.batches[dataset] - batch) % each > 0
            self._counting[dataset] = _Counting(
                batches_per_step, self.batches[dataset], self.step(dataset) + is_open
            )


live = PerProcess(Live)
