"""Any fsspec filesystem: one that is given as `filesystem=`, or the one that fsspec has for a scheme.

Its requests are its own, so nothing here can cut one off, or count those that one call makes.
"""

import contextlib
import copy
import os
import re
import threading
import time
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from shardscope.errors import ConfigurationError, NotFoundError, ShardscopeError
from shardscope.storage import failures, logins
from shardscope.storage.base import (
    Abilities,
    Attempt,
    Buffer,
    ObjectInfo,
    Response,
    Store,
    StoreOptions,
    TransientError,
)
from shardscope.storage.filesystems import quirks
from shardscope_telemetry.emit import events, stages
from shardscope_telemetry.process import PerProcess
from shardscope_telemetry.redact import public_url, redact, remember_secret

PATH_SCHEME = "fsspec://"  # marks a plain path as one on the given filesystem

_PIECE_BYTES = 16 << 20
_QUEUED_SECONDS = 0.25
_ONE_AT_A_TIME = (
    "Reads queue for their fsspec filesystem, which is not asynchronous and so gets one call at a time.",
    "the store's own URL or an asynchronous filesystem, or else more workers: each has one call under way",
)


class _Mount(NamedTuple):
    filesystem: Any
    # Many that are not asynchronous share one connection or open file between all their calls.
    lock: contextlib.AbstractContextManager[Any]


class FilesystemStore(Store):
    schemes = ()
    abilities = Abilities(lists=True, writes=True, can_cut_off=False)
    option_names = ("filesystem",)
    root_noun = None

    def __init__(self, options: StoreOptions) -> None:
        self._given, self._pid = options.get("filesystem"), os.getpid()
        self._mounts: PerProcess[dict[str, _Mount]] = PerProcess(dict)
        if self._given is not None:
            self.namespace = quirks.name_of(self._given)

    @classmethod
    def serves(cls, scheme: str) -> bool:
        return True

    @classmethod
    def normalize(cls, url: str) -> str:
        if url.startswith(PATH_SCHEME):
            return url
        refuse_chain(url)
        logins.check(url, "The URL")
        # Only with a login is what follows `://` sure to be a server, and not a file.
        return f"{url}/" if url.count("/") == 2 and "@" in url else url

    @classmethod
    def check_options(cls, options: StoreOptions) -> None:
        if (given := options.get("filesystem")) is not None:
            import fsspec

            if not isinstance(given, fsspec.AbstractFileSystem):
                raise ConfigurationError(
                    f"filesystem must be an fsspec filesystem, not {type(given).__name__}. "
                    "One of pyarrow's goes into fsspec.implementations.arrow.ArrowFSWrapper."
                )

    def get(self, url: str, start: int, end: int | None, version: str | None, attempt: Attempt) -> Response:
        info = self.head(url, attempt)
        return Response(_Body(self, info, start, end, attempt), start, info.size, info.version)

    def head(self, url: str, attempt: Attempt) -> ObjectInfo:
        with self._using(url, attempt) as (mount, path):
            facts = quirks.fresh_facts(mount.filesystem, path)
        if facts["type"] == "directory" or url.endswith("/"):
            raise NotFoundError(f"{public_url(url)} is a folder, not a file.")
        return self._info(url, facts)

    def read(self, info: ObjectInfo, start: int, end: int | None, attempt: Attempt) -> bytes:
        with self._using(info.url, attempt) as (mount, path):
            data = quirks.read_range(mount.filesystem, path, start, end)
        if self.head(info.url, attempt) != info:
            raise failures.changed(info.url)
        if end is not None and len(data) > end - start:
            raise ConfigurationError(
                f"The filesystem of {public_url(info.url)} gave {len(data):,} bytes for a range of "
                f"{end - start:,}. Its cat_file() must honour start= and end=."
            )
        return data

    def list_page(self, prefix: str, token: str | None, attempt: Attempt) -> tuple[list[ObjectInfo], None]:
        # Not fsspec's find(), which passes over a folder that it fails to list.
        found, folders = list[ObjectInfo](), [prefix[: prefix.rfind("/") + 1]]
        while folders:
            folder, entries = folders.pop(), list[Any]()
            with contextlib.suppress(NotFoundError), self._using(folder, attempt) as (mount, path):
                entries = quirks.fresh_listing(mount.filesystem, path)
            for facts in entries:
                name = facts["name"].strip("/")
                url = folder + name.rpartition("/")[2]
                if name == path.strip("/") or not url.startswith(prefix):  # ls() of a file gives that file
                    continue
                if facts["type"] == "directory":
                    folders.append(f"{url}/")
                elif facts["type"] == "file" and quirks.version_in(facts) and not facts.get("islink"):
                    found.append(self._info(url, facts))
                else:
                    found.append(self.head(url, attempt))  # a link, or a listing that tells less
        return found, None

    def put(self, url: str, data: Buffer, attempt: Attempt) -> None:
        with self._using(url, attempt) as (mount, path):
            if folder := path.rpartition("/")[0]:
                mount.filesystem.makedirs(folder, exist_ok=True)
            mount.filesystem.pipe_file(path, bytes(data))

    def delete(self, url: str, attempt: Attempt) -> None:
        with contextlib.suppress(NotFoundError), self._using(url, attempt) as (mount, path):
            mount.filesystem.rm_file(path)

    def _info(self, url: str, facts: Mapping[str, Any]) -> ObjectInfo:
        # With the filesystem's name, so that the cache never takes a file for one at its path on another.
        version = quirks.version_in(facts)
        return ObjectInfo(url, facts.get("size"), version and f"{self.namespace or ''}@{version}")

    @contextlib.contextmanager
    def _using(self, url: str, attempt: Attempt) -> Iterator[tuple[_Mount, str]]:
        """The filesystem and the path on it, with its errors translated."""
        attempt.waiting = False  # the watchdog could not end this call, so it must not judge it
        shown = public_url(url)
        try:
            mount = self._mount(url)
            asked = time.monotonic()
            with mount.lock:
                if time.monotonic() - asked > _QUEUED_SECONDS:
                    events.circumstance(stages.clock().dataset, "storage", *_ONE_AT_A_TIME)
                yield mount, quirks.path_on(mount.filesystem, url.removeprefix(PATH_SCHEME))
        except ShardscopeError:
            raise
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError, KeyError):
            attempt.answered = True
            raise NotFoundError(f"{shown} does not exist. Check the name.") from None
        except PermissionError as error:
            raise failures.DeniedError(
                f"Access to {shown} was denied ({error}). Check the filesystem's login."
            ) from None
        except (OSError, EOFError) as error:
            reason = "timeout" if isinstance(error, TimeoutError) else "reset"
            raise TransientError(reason, redact(f"{type(error).__name__}: {error}")) from None
        except Exception as error:
            raise ConfigurationError(
                f"The filesystem failed on {shown}: {type(error).__name__}: {error}"
            ) from None
        attempt.answered = True

    def _mount(self, url: str) -> _Mount:
        mounts = self._mounts.get()
        server = "/".join(url.split("/", 3)[:3]) if self._given is None else ""
        if server not in mounts:
            if self._given is None:
                filesystem = _filesystem_for(url)
            else:
                # A worker must not share its parent's connections. fsspec copies by calling the constructor.
                filesystem = self._given if os.getpid() == self._pid else copy.deepcopy(self._given)
            mounts.setdefault(server, _mounted(filesystem))
        return mounts[server]


class _Body:
    """A range, fetched a piece at a time."""

    def __init__(
        self, store: FilesystemStore, info: ObjectInfo, start: int, end: int | None, attempt: Attempt
    ):
        self._store, self._info, self._attempt = store, info, attempt
        self._offset = start
        self._end = min((each for each in (end, info.size) if each is not None), default=None)
        self._piece = memoryview(b"")

    def readinto(self, view: memoryview, /) -> int:
        if not self._piece and (self._end is None or self._offset < self._end):
            end = None if self._end is None else min(self._end, self._offset + _PIECE_BYTES)
            self._piece = memoryview(self._store.read(self._info, self._offset, end, self._attempt))
            self._offset += len(self._piece)
        count = min(len(view), len(self._piece))
        view[:count], self._piece = self._piece[:count], self._piece[count:]
        return count

    def close(self) -> None:
        self._piece = memoryview(b"")


def refuse_chain(url: str) -> None:
    if re.search(r"::\w+://", url):
        raise ConfigurationError(
            "A chain of filesystems, such as simplecache::s3://bucket/, cannot be given as a URL. Build it "
            "with fsspec.core.url_to_fs(), and pass its path with filesystem=."
        )


def _filesystem_for(url: str) -> Any:
    import fsspec

    scheme = url.partition("://")[0]
    if url.startswith(PATH_SCHEME):
        raise ConfigurationError(f"{url} is a path on a filesystem. Pass that as filesystem=.")
    try:
        fsspec.get_filesystem_class(scheme)
    except ImportError as error:
        raise ConfigurationError(
            f"{scheme}:// needs a package that is missing. fsspec says: {error}"
        ) from None
    except ValueError:
        raise ConfigurationError(
            f"{scheme}:// is not supported. Use s3://, gs://, az://, abfss://, hf://, http(s)://, a path or "
            "a scheme that fsspec knows; for R2 or MinIO use s3:// with endpoint_url= or AWS_ENDPOINT_URL."
        ) from None
    return fsspec.core.url_to_fs(url)[0]


def _remember_secrets(options: Mapping[Any, Any]) -> None:
    """At any depth, since keys also come in `client_kwargs` and `headers`."""
    for name, value in options.items():
        if isinstance(value, Mapping):
            _remember_secrets(value)
        elif isinstance(value, str) and quirks.SECRET_OPTION.search(str(name)):
            remember_secret(value)


def _mounted(filesystem: Any) -> _Mount:
    _remember_secrets(filesystem.storage_options)
    lock = contextlib.nullcontext() if filesystem.async_impl else threading.Lock()
    return _Mount(filesystem, lock)
