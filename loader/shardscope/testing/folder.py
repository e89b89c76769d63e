"""Objects kept as files, root/bucket/key. The store's process and its owner both use them."""

import errno
import os
import time
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path

# S3 allows "", "." and ".." between the slashes of a key. On disk, such a name starts with this.
_MARK = "\x01"


def etag(stat: os.stat_result) -> str:
    return f'"{stat.st_ino:x}-{stat.st_mtime_ns:x}-{stat.st_size:x}"'


def _file_name(part: str) -> str:
    return _MARK + part if part in ("", ".", "..") or part.startswith(_MARK) else part


class Folder:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.incoming = root / ".incoming"
        self.incoming.mkdir(parents=True, exist_ok=True)

    def has_bucket(self, bucket: str) -> bool:
        return not bucket.startswith(".") and self.path(bucket).is_dir()

    def path(self, bucket: str, key: str | None = None) -> Path:
        parts = [] if key is None else key.split("/")
        return self.root.joinpath(*map(_file_name, [bucket, *parts]))

    def write(self, target: Path, pieces: Iterable[bytes], *, replace: bool = True) -> str:
        """Store a file atomically and return its ETag."""
        draft = self.incoming / uuid.uuid4().hex
        try:
            with draft.open("wb") as file:
                file.writelines(pieces)
            # The file system's own clock is too coarse to tell two quick writes apart.
            now = time.time_ns()
            os.utime(draft, ns=(now, now))
            tag = etag(draft.stat())
            try:
                target.parent.mkdir(parents=True, exist_ok=True)
            except FileExistsError as error:
                raise NotADirectoryError(errno.ENOTDIR, "A key cannot lie under another key") from error
            (os.replace if replace else os.link)(draft, target)
            return tag
        finally:
            draft.unlink(missing_ok=True)

    def delete(self, bucket: str, key: str) -> None:
        if self.path(bucket, key).is_file():
            self.path(bucket, key).unlink(missing_ok=True)

    def keys(self, bucket: str, prefix: str) -> Iterator[str]:
        parent, slash, _ = prefix.rpartition("/")
        for directory, _, names in os.walk(self.path(bucket, parent if slash else None), followlinks=True):
            parts = Path(directory).relative_to(self.path(bucket)).parts
            for name in names:
                key = "/".join(part.removeprefix(_MARK) for part in (*parts, name))
                if key.startswith(prefix):
                    yield key
