"""What the store's threads share: the faults in force, which of them strikes next, the counts and the log."""

import random
import threading
import time
from collections import Counter, defaultdict, deque
from typing import NamedTuple

from shardscope.testing.faults import RANDOM_BODY_FAULTS, Faults
from shardscope.testing.records import LoggedRequest

_COUNTERS = {
    "reset": "resets",
    "truncate": "truncations",
    "stall": "stalls",
    "hang": "stalls",
    "slow": "slowdowns",
    "corrupt": "corruptions",
    "throttle": "throttles",
}


class Scripted(NamedTuple):
    fault: str | int
    after: int


class Minefield:
    """Faults laid along the bytes that the store sends, over all its connections.

    Each stretch of `per_bytes` holds each kind with its chance, at a random byte. So a seed fixes how many
    faults a number of bytes meets, however they are cut into requests.
    """

    def __init__(self, faults: Faults, seed: int) -> None:
        self._chances = {kind: getattr(faults, kind) for kind in RANDOM_BODY_FAULTS if getattr(faults, kind)}
        self._stretch = faults.per_bytes
        self._random = random.Random(seed)
        self._position = self._laid = 0
        self._ahead: deque[tuple[int, str]] = deque()

    def advance(self, count: int) -> tuple[int, str | None]:
        """How many of `count` bytes may be sent, and the fault that stops the rest."""
        while self._chances and self._laid < self._position + count:
            kinds = [kind for kind, chance in self._chances.items() if self._random.random() < chance]
            self._ahead += sorted(
                (self._laid + self._random.randrange(self._stretch), kind) for kind in kinds
            )
            self._laid += self._stretch
        fault = None
        if self._ahead and self._ahead[0][0] < self._position + count:
            at, fault = self._ahead.popleft()
            count = at - self._position
        self._position += count
        return count, fault


class State:
    def __init__(self, faults: Faults, seed: int) -> None:
        self.faults = faults
        self.log: deque[LoggedRequest] = deque(maxlen=20_000)
        self.download_host = ""  # where the hub's signed URLs lead
        self._lock = threading.Lock()
        self._counts: Counter[str] = Counter()
        self._scripts: defaultdict[tuple[str, str], deque[Scripted]] = defaultdict(deque)
        self._seeds = random.Random(seed)
        self.set_faults(faults)

    def set_faults(self, faults: Faults) -> None:
        with self._lock:
            self.faults = faults
            self._minefield = Minefield(faults, self._seeds.getrandbits(64))
            self._windows: dict[bool, tuple[float, int]] = {}  # when each ends, and the requests in it
            self._throttling = random.Random(self._seeds.getrandbits(64))

    def script(self, method: str, url: str, faults: list[str | int], after: int) -> None:
        with self._lock:
            self._scripts[method, url] += [Scripted(fault, after) for fault in faults]

    def fault_for_request(self, method: str, url: str) -> Scripted:
        with self._lock:
            if waiting := self._scripts.get((method, url)):
                return waiting.popleft()
            return Scripted("throttle" if self._throttling.random() < self.faults.throttle else "ok", 0)

    def over_quota(self, is_resolve: bool) -> float:
        """Count a request to the hub. Returns the seconds until its quota is renewed, if that is used up."""
        with self._lock:
            limit = self.faults.resolve_limit if is_resolve else self.faults.api_limit
            now, (ends, used) = time.monotonic(), self._windows.get(is_resolve, (0.0, 0))
            if now >= ends:
                ends, used = now + self.faults.limit_window, 0
            self._windows[is_resolve] = ends, used + 1
            return ends - now if limit is not None and used >= limit else 0.0

    def fault_within(self, count: int) -> tuple[int, str | None]:
        with self._lock:
            return self._minefield.advance(count)

    def struck(self, entry: LoggedRequest, fault: str | int) -> None:
        entry.fault = fault
        self.add("errors" if isinstance(fault, int) else _COUNTERS[fault])

    def add(self, counter: str, amount: int = 1) -> None:
        with self._lock:
            self._counts[counter] += amount

    def counts(self) -> dict[str, int]:
        with self._lock:
            return dict(self._counts)
