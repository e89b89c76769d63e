"""The hub's repositories, kept as files. The store's owner commits, and its process reads."""

import functools
import hashlib
import json
import re
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from shardscope.errors import ConfigurationError
from shardscope.testing.folder import Folder

_URL = re.compile(r"hf://((?:datasets/)?+[^/@]+/[^/@]+)(?:/(.*))?", re.S)


class File(NamedTuple):
    sha256: str
    size: int


def split(url: str) -> tuple[str, str]:
    """The repository, as in datasets/org/name, and the path in it."""
    if not (match := _URL.fullmatch(url)):
        raise ConfigurationError(
            f"The fault store takes URLs such as hf://datasets/org/name/path, not {url!r}."
        )
    return match[1], match[2] or ""


class Repositories:
    """Each has one branch, main. A commit is a JSON file that maps paths to hashes, and never changes."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder

    def head(self, repository: str) -> str | None:
        main = self._path(repository, "main")
        return main.read_text() if main.exists() else None

    def files(self, repository: str, commit: str | None) -> dict[str, File] | None:
        path = self._path(repository, f"{commit}.json")
        return _files_in(path) if path.exists() else None

    def blob(self, sha256: str) -> Path:
        return self._path("blobs", sha256)

    def commit(self, repository: str, path: str, data: bytes | None) -> None:
        """Add or replace a file, or with None remove it."""
        parent = self.head(repository)
        files = {name: file for name, file in (self.files(repository, parent) or {}).items() if name != path}
        if data is not None:
            files[path] = File(hashlib.sha256(data).hexdigest(), len(data))
            self._folder.write(self.blob(files[path].sha256), [data])
        content = json.dumps(files, sort_keys=True).encode()
        commit = hashlib.sha256(f"{parent}".encode() + content).hexdigest()[:40]
        self._folder.write(self._path(repository, f"{commit}.json"), [content])
        self._folder.write(self._path(repository, "main"), [commit.encode()])

    def _path(self, *names: str) -> Path:
        return self._folder.root.joinpath(".hub", *(quote(name, safe="") for name in names))


@functools.lru_cache(maxsize=16)
def _files_in(commit: Path) -> dict[str, File]:
    return {path: File(*facts) for path, facts in json.loads(commit.read_bytes()).items()}
