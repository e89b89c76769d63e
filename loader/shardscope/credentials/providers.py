"""What the refresher asks for keys, and how one attempt is kept from hanging."""

import inspect
import os
import queue
import threading
from collections.abc import Callable
from typing import NamedTuple, Protocol

from shardscope.credentials.failures import Failure, failure_from
from shardscope.credentials.keys import Credentials
from shardscope.credentials.tokens import Keys
from shardscope.errors import ConfigurationError


class Files(NamedTuple):
    """Files that hold keys, and the state that they were in."""

    paths: tuple[str, ...] = ()
    stamps: tuple[tuple[int, int, int] | None, ...] = ()

    def now(self) -> "Files":
        return Files(self.paths, tuple(map(_stamp, self.paths)))


def _stamp(path: str) -> tuple[int, int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


class Issued(NamedTuple):
    keys: Keys
    provider: str
    lasting: bool = False  # the keys were written down, not issued: no expiry is assumed for them
    files: Files = Files()  # when one of these changes, the keys are fetched again
    may_outlive_expiry: bool = False  # while their issuer is down, the store may go on accepting them


class Provider(Protocol):
    name: str

    def fetch(self, timeout: float, previous: Issued | None) -> Issued: ...


class FromCallable:
    def __init__(self, function: Callable[[], Credentials]) -> None:
        self._function = function
        self.name: str = getattr(type(function), "provider_name", "callable")

    def fetch(self, timeout: float, previous: Issued | None) -> Issued:
        keys: object = self._function()
        if inspect.iscoroutine(keys):
            keys.close()
        if not isinstance(keys, Credentials):
            raise ConfigurationError(
                f"The credentials= callable must return a shardscope.Credentials, not {type(keys).__name__}."
            )
        return Issued(keys, self.name)


def attempt(provider: Provider, timeout: float, previous: Issued | None) -> Issued | Failure:
    """Ask once. A call cannot be interrupted, so it gets a thread that is left behind if it hangs."""
    answers: queue.SimpleQueue[Issued | Failure] = queue.SimpleQueue()

    def ask() -> None:
        try:
            answers.put(provider.fetch(timeout, previous))
        except BaseException as error:  # even sys.exit() in a callable must reach those who wait
            answers.put(failure_from(error))

    try:
        threading.Thread(target=ask, name="shardscope-credentials-attempt", daemon=True).start()
        return answers.get(timeout=timeout)
    except RuntimeError as error:  # out of threads, or the interpreter is exiting
        return Failure("unavailable", str(error))
    except queue.Empty:
        return Failure("unavailable", f"no answer within {timeout:.3g} s")
