"""Telling objects apart, and the names under which manifests and the cache keep them.

A URL's query may say which object it is, and may be a secret too. So what is stored holds only its hash.
"""

import functools
import os
from collections import Counter
from collections.abc import Callable, Container, Iterable, Sequence
from urllib.parse import unquote

from shardscope.plan import stable
from shardscope.storage import urls
from shardscope.storage.base import ObjectInfo


def query_tag(url: str) -> str:
    """`?` and a hash of the query without its signature; empty if nothing else is in it."""
    if "?" not in url or not urls.abilities(url).has_queries:
        return ""
    query = urls.identity(url).partition("?")[2]
    return f"?{stable.digest(query)[:16]}" if query else ""


def told_apart(names: list[str], files: Sequence[ObjectInfo]) -> list[str]:
    """The files' names, with the query's tag on those that several files share.

    Any other stays as it is, so that a signature of an unknown kind never changes a dataset's id.
    """
    uses = Counter(names)
    return [
        name + query_tag(file.url) if uses[name] > 1 else name
        for name, file in zip(names, files, strict=True)
    ]


def by_name(root: str, files: Sequence[ObjectInfo], known: Container[str] = ()) -> dict[str, ObjectInfo]:
    """The files by their names in a manifest. `known` are the names in one that exists already."""
    names = [urls.relative(root, file.url) for file in files]
    return {
        tagged if (tagged := name + query_tag(file.url)) in known else apart: file
        for name, apart, file in zip(names, told_apart(names, files), files, strict=True)
    }


def indexed_version(file: ObjectInfo) -> str | None:
    """What a manifest keeps, to see later whether it was made from this very object."""
    return file.version and file.version + query_tag(file.url)


def once_each(files: Iterable[ObjectInfo]) -> list[ObjectInfo]:
    """Each object in the place, and with the spelling, of its first mention."""
    key, unique = same_object_key(), dict[str, ObjectInfo]()
    for file in files:
        # A later mention of the same URL supplies the size. Dataset ids hash that, so keep this rule.
        if unique.setdefault(same := key(file.url), file).url == file.url:
            unique[same] = file
    return list(unique.values())


def same_object_key() -> Callable[[str], str]:
    """A function that gives one key for all the ways to spell or sign an object's URL."""
    real_folder = functools.cache(os.path.realpath)

    def key(url: str) -> str:
        abilities = urls.abilities(url)
        if abilities.has_queries:
            path, mark, query = urls.identity(url).partition("?")
            return unquote(path) + mark + query
        if not abilities.is_local:
            return url
        folder, name = os.path.split(url)
        return os.path.realpath(url) if os.path.islink(url) else os.path.join(real_folder(folder), name)

    return key
