"""A dataset's epoch, and how the workers of torch's own loader come to agree on it.

The trainer's process announces each pass's epochs before any worker hears of the pass. A worker counts on
from those by itself, and sends what it has begun along with its next batch. So neither a pass's epoch nor the
next one's depends on how far any worker has got.
"""

import contextvars
import ctypes
import multiprocessing
import os
import uuid
import weakref
from typing import Any

from shardscope import checks
from shardscope_telemetry.process import pickling_for_child

_CURRENT, _CHOICES, _NEXT = range(3)

# By a dataset's key: the epoch that a loader has begun, and the count of choices at that time.
Begun = dict[int, tuple[int, int]]

# Of the loader that is fetching a batch in this thread, and of the one that is starting its workers.
fetching_for = contextvars.ContextVar[Begun | None]("fetching_for", default=None)
starting = contextvars.ContextVar["Announcement | None"]("starting", default=None)
followed: "Announcement | None" = None  # in a worker, its loader's
_of_this_process: "dict[int, weakref.ref[Epochs]]" = {}


class Epochs:
    """In shared memory, so that a stage in any worker can ask for the epoch."""

    def __init__(self, epoch: int) -> None:
        self._enrol(uuid.uuid4().int, multiprocessing.RawArray(ctypes.c_int64, [epoch, 0, 0]), os.getpid())

    def _enrol(self, key: int, shared: Any, owner: int) -> None:
        self._key, self._shared, self._owner = key, shared, owner
        forget = _of_this_process.pop
        _of_this_process[key] = weakref.ref(self, lambda _: forget(key, None))

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has an epoch of its own, and a worker shares its parent's."""
        if pickling_for_child():
            return _sharing, (self._key, self._shared, self._owner, starting.get())
        return Epochs, (self.current,)

    @property
    def _values(self) -> Any:
        return followed.own_values(self) if followed else self._shared

    def _to_change(self) -> Any:
        """Ranks that one process has started with its dataset must not move each other's epochs."""
        if not followed and self._owner != os.getpid():
            self._shared, self._owner = multiprocessing.RawArray(ctypes.c_int64, self._shared[:]), os.getpid()
        return self._values

    @property
    def current(self) -> int:
        return int(self._values[_CURRENT])

    @property
    def upcoming(self) -> int:
        """That of the next pass under a loader other than ours."""
        return max(self.current, int(self._values[_NEXT]))

    @property
    def choices(self) -> int:
        """How often the user has chosen one, which overrules a loader's place."""
        return int(self._values[_CHOICES])

    def move_to(self, epoch: int) -> None:
        """A loader's own move, which leaves other loaders' places alone."""
        self._to_change()[_CURRENT] = epoch

    def choose(self, epoch: int) -> None:
        values = self._to_change()
        values[_CURRENT] = values[_NEXT] = checks.whole_number("epoch", epoch)
        values[_CHOICES] += 1

    def use_up(self, epoch: int, choices: int) -> None:
        """The upcoming epoch is a later one, unless the user has chosen one since `choices`."""
        if choices == self.choices:
            self._to_change()[_NEXT] = max(self._values[_NEXT], epoch + 1)

    def restore(self, epoch: int, is_used: bool) -> None:
        """Tells the trainer's process at once, since a state may have no batch left to send the news with."""
        self.move_to(epoch)
        self._shared[_CURRENT] = epoch
        if is_used:
            self._shared[_NEXT] = epoch + 1

    def lend(self, epoch: int, choices: int) -> None:
        """Leaves it to the loader that is reading to use the epoch up, once it has had more than a look."""
        if (begun := fetching_for.get()) is not None:
            begun[self._key] = epoch, choices
        if followed:
            followed.unsent[self._key] = epoch


class Announcement:
    """The epochs of a loader's latest pass, for all datasets, since any may be within a wrapper.

    A worker that lags may read those of a later pass than its own, whose batches are thrown away by then.
    """

    def __init__(self) -> None:
        self._at = {key: 1 + 2 * number for number, key in enumerate(_of_this_process.copy())}
        self._shared = multiprocessing.RawArray(ctypes.c_int64, 1 + 2 * len(self._at))  # the loops come first
        self._own: dict[int, list[int]] = {}
        self._is_first_pass = True
        self.unsent: dict[int, int] = {}  # the epochs that this worker has begun since its last batch
        self.was_a_loop = False  # the latest pass, rather than a look
        self.renew()

    def renew(self) -> None:
        self._shared[0], self.was_a_loop = self._shared[0] + self.was_a_loop, False
        for key, at in self._at.items():
            if epochs := _living(key):
                epochs._to_change()  # before workers share it
                self._shared[at : at + 2] = [epochs.upcoming, epochs.choices]

    def receive(self, sent: dict[int, int], begun: Begun) -> None:
        """In the trainer's process: adds what came with a batch to what the pass has begun."""
        for key, epoch in sent.items():
            if key in self._at and (epochs := _living(key)):
                begun[key] = epoch, choices = epoch, self._shared[self._at[key] + 1]
                if choices == epochs.choices:
                    epochs.move_to(epoch)

    def enter_pass(self) -> None:
        """In a worker. What `worker_init_fn` has chosen holds for the first pass."""
        if not self._is_first_pass:
            self._own, self.unsent = {}, {}
            for key in _of_this_process.copy().keys() - self._at.keys():  # those that it has made and kept
                if epochs := _living(key):
                    epochs.move_to(epochs.current + self._shared[0])
        self._is_first_pass = False

    def own_values(self, epochs: Epochs) -> list[int]:
        """In a worker: its private copy for this pass."""
        if (key := epochs._key) not in self._own:
            at = self._at.get(key)
            self._own[key] = epochs._shared[:] if at is None else [*self._shared[at : at + 2], 0]
        return self._own[key]


def use_up(begun: Begun) -> None:
    while begun:
        key, (epoch, choices) = begun.popitem()
        if epochs := _living(key):
            epochs.use_up(epoch, choices)


def _living(key: int) -> Epochs | None:
    reference = _of_this_process.get(key)
    return reference() if reference else None


def _follow(announcement: Announcement | None) -> None:
    global followed
    followed = announcement
    fetching_for.set(None)


def _sharing(key: int, shared: Any, owner: int, announcement: Announcement | None) -> Epochs:
    epochs = Epochs.__new__(Epochs)
    epochs._enrol(key, shared, owner)
    _follow(announcement)
    return epochs


os.register_at_fork(after_in_child=lambda: _follow(starting.get()))
