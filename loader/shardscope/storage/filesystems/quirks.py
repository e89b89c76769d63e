"""Where fsspec's filesystems differ from each other. Only this file uses fsspec's private parts."""

import hashlib
import re
import sys
from collections.abc import Mapping
from typing import Any

SECRET_OPTION = re.compile("secret|token|pass|key|credential|connection_string|authorization|cookie", re.I)

# What filesystems call the facts that change when a file does, in lower case.
_HASHES = ("etag", "generation", "sha", "blob_id", "xet_hash", "crc", "md5")
_TIMES = ("mtime", "lastmodified", "last_modified", "modificationtime", "modify", "updated", "created")


def path_on(filesystem: Any, url: str) -> str:
    path: str = filesystem._strip_protocol(url)
    return path


def version_in(facts: Mapping[str, Any]) -> str | None:
    stated = {name.lower(): value for name, value in facts.items() if value is not None}
    mark = next((stated[name] for name in (*_HASHES, *_TIMES) if name in stated), None)
    if hasattr(mark, "timestamp"):  # some give a time as a number in a listing, and as a datetime otherwise
        mark = mark.timestamp()  # type: ignore[union-attr]
    return None if mark is None else str(mark)


def fresh_listing(filesystem: Any, path: str) -> list[Mapping[str, Any]]:
    inner, inner_path = _innermost(filesystem, path)
    inner.invalidate_cache(inner_path.rstrip("/") or inner_path)
    return list(filesystem.ls(path, detail=True))


def fresh_facts(filesystem: Any, path: str) -> Mapping[str, Any]:
    """What `info` says of a file as it is now, and not from a cached listing of its folder."""
    inner, inner_path = _innermost(filesystem, path)
    is_hub = _is_a(inner, "huggingface_hub.hf_file_system", "HfFileSystem")
    if not (is_hub and _hub_listing_holds(inner, inner_path)):
        inner.invalidate_cache(inner_path)
        inner.invalidate_cache(inner._parent(inner_path))  # adlfs forgets only the very path that it is given
    facts: Mapping[str, Any] = filesystem.info(path)
    return facts


def read_range(filesystem: Any, path: str, start: int, end: int | None) -> bytes:
    # From offset 0, the wrapper of Arrow's filesystems would open a stream that cannot seek, and then seek.
    is_arrow = _is_a(_innermost(filesystem, path)[0], "fsspec.implementations.arrow", "ArrowFSWrapper")
    data: bytes = filesystem.cat_file(path, start=start, end=end, **({"seekable": True} if is_arrow else {}))
    return data


def name_of(filesystem: Any) -> str:
    """A hash of its class and arguments, which tells it from others and is the same in every run."""
    options = {name: _described(value) for name, value in filesystem.storage_options.items()}
    made_by = repr((type(filesystem), [*map(_described, filesystem.storage_args)], options))
    return hashlib.sha256(made_by.encode()).hexdigest()[:12]


def _described(value: Any) -> str:
    """The repr of a filesystem, fsspec's or Arrow's, would hold a memory address."""
    if hasattr(value, "storage_options"):
        return name_of(value)
    if _is_a(value, "pyarrow.fs", "FSSpecHandler"):
        return name_of(value.fs)
    if not _is_a(value, "pyarrow.fs", "FileSystem"):
        return repr(value)
    try:
        pickled = value.__reduce__()[1]  # the only account of its arguments
    except TypeError:
        return repr(value)
    arguments = [  # without the keys, which are those of the moment
        repr({name: each for name, each in argument.items() if not SECRET_OPTION.search(name)})
        if isinstance(argument, dict)
        else _described(argument)
        for argument in pickled
    ]
    return repr((value.type_name, arguments))


def _innermost(filesystem: Any, path: str) -> tuple[Any, str]:
    while _is_a(filesystem, "fsspec.implementations.dirfs", "DirFileSystem"):
        filesystem, path = filesystem.fs, filesystem._join(path)
    return filesystem, path


def _is_a(value: object, module: str, kind: str) -> bool:
    """Without importing a library that the user may not have."""
    return isinstance(value, getattr(sys.modules.get(module), kind, ()))


def _hub_listing_holds(filesystem: Any, path: str) -> bool:
    """HfFileSystem knows a file's hash only from a listing of its whole folder, so ask for just the file."""
    from huggingface_hub import HfApi

    place, api = filesystem.resolve_path(path), HfApi(filesystem.endpoint, filesystem.token)
    if hasattr(place, "repo_id"):
        found: list[Any] = api.get_paths_info(
            place.repo_id, place.path_in_repo, repo_type=place.repo_type, revision=place.revision
        )
    else:
        found = list(api.get_bucket_paths_info(place.bucket_id, [place.path]))
    try:
        listed = filesystem.info(path)
    except FileNotFoundError:
        return not found
    return version_in(listed) == (version_in(vars(found[0])) if found else None)
