"""A dataset's epoch. It is in shared memory, because the workers of another library's loader have copies."""

import contextvars
import ctypes
import multiprocessing
import weakref
from typing import Any

from shardscope import checks
from shardscope_telemetry.process import pickling_for_child

_CURRENT, _CHOICES, _NEXT, _LENT_TO, _LENT_EPOCH, _LENT_CHOICES, _FIRST_NOTE = range(7)
_MOST_WORKERS = 256  # that keep a note; any more follow those
_PASSES, _TOKENS = 1 << 16, 1 << 16

# The token of the loader of torch's that is fetching a batch in this thread.
fetching_for = contextvars.ContextVar[int | None]("fetching_for", default=None)
_of_this_process: "set[weakref.ref[Epochs]]" = set()


class Epochs:
    def __init__(self, epoch: int) -> None:
        self._shared = multiprocessing.RawArray(ctypes.c_int64, _FIRST_NOTE + _MOST_WORKERS)
        self.move_to(epoch)
        _of_this_process.add(weakref.ref(self, _of_this_process.discard))

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has an epoch of its own, and a worker shares its parent's."""
        return (_sharing, (self._shared,)) if pickling_for_child() else (Epochs, (self.current,))

    @property
    def current(self) -> int:
        return int(self._shared[_CURRENT])

    @property
    def choices(self) -> int:
        """How often the user has chosen one, which overrules a loader's place."""
        return int(self._shared[_CHOICES])

    def move_to(self, epoch: int) -> None:
        """A loader's own move, which leaves other loaders' places alone."""
        self._shared[_CURRENT] = epoch

    def choose(self, epoch: int) -> None:
        self._shared[_CURRENT] = self._shared[_NEXT] = checks.whole_number("epoch", epoch)
        self._shared[_CHOICES] += 1

    def begin_pass(self, worker: int, token: int) -> int:
        """The epoch of a pass that nobody announces, for one of the workers that all have this `token`.

        A quick worker may `use_up` the epoch before a slow one begins. So each notes which pass it is in, and
        one that finds a later pass among its fellows' notes joins that.
        """
        upcoming, token = max(self.current, self._shared[_NEXT]), token % _TOKENS + 1
        notes = [(*divmod(each % (1 << 33), _PASSES), each >> 33) for each in self._shared[_FIRST_NOTE:]]
        own = notes[worker][1] if worker < _MOST_WORKERS and notes[worker][0] == token else 0
        number, epoch = max(((each[1], each[2]) for each in notes if each[0] == token), default=(0, 0))
        if number <= own:
            number, epoch = own % (_PASSES - 1) + 1, upcoming
        if worker < _MOST_WORKERS:
            self._shared[_FIRST_NOTE + worker] = (epoch << 33) + token * _PASSES + number  # one write
        self.move_to(epoch)
        return epoch

    def use_up(self, epoch: int, choices: int) -> None:
        """The next such pass takes the next epoch, unless the user has chosen one since `choices`."""
        if choices == self.choices:
            self._shared[_NEXT] = max(self._shared[_NEXT], epoch + 1)

    def lend(self, token: int, epoch: int, choices: int) -> None:
        """Leaves it to the trainer's process to use the epoch up, once it has had more than a look."""
        self._shared[_LENT_TO:_FIRST_NOTE] = [token, epoch, choices]


def lent_to(token: int) -> dict[Epochs, list[int]]:
    """The arguments of `use_up` for each dataset that this token's loader reads, however it is wrapped."""
    living = filter(None, (reference() for reference in _of_this_process.copy()))
    return {each: each._shared[_LENT_EPOCH:_FIRST_NOTE] for each in living if each._shared[_LENT_TO] == token}


def _sharing(shared: Any) -> Epochs:
    epochs = Epochs.__new__(Epochs)
    epochs._shared = shared
    return epochs
