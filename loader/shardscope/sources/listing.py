"""From what the user typed to the files that they mean."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from shardscope.errors import ConfigurationError, NotFoundError
from shardscope.formats import FORMATS
from shardscope.storage import urls
from shardscope.storage.base import ObjectInfo
from shardscope.storage.failures import ABSENT
from shardscope.stream.client import Client
from shardscope_telemetry.redact import public_url

Locations = urls.Location | Iterable[urls.Location]


@dataclass
class Selection:
    """Files under one root: all that a folder holds, or some that were named or matched."""

    root: str
    files: list[ObjectInfo] = field(default_factory=list)
    whole_folder: bool = False  # over HTTP its files are unknown, until a manifest names them
    named: set[str] = field(default_factory=set)  # one by one, so these are never passed over


def expand(source: Locations) -> list[str]:
    single = isinstance(source, str | bytes | os.PathLike) or not isinstance(source, Iterable)
    given = [source] if single else sorted(source, key=str) if isinstance(source, set | frozenset) else source
    locations = []
    for each in map(urls.normalize, given):  # type: ignore[arg-type]
        locations += [each] if _exists_locally(each) else urls.expand_braces(each)
    if not locations:
        raise ConfigurationError("The list of sources is empty. Name at least one folder, file or pattern.")
    return list(dict.fromkeys(locations))


def select(client: Client, locations: list[str]) -> list[Selection]:
    selections: list[Selection] = []
    folders_of_files: set[str] = set()
    for location in locations:
        # One request shows that the store works. After that, trust a name that looks like a shard's.
        trusted = has_shard_suffix(location) if selections else False
        trusted |= urls.parent(location) in folders_of_files
        if (
            trusted
            and not urls.abilities(location).is_local
            and not urls.glob(location)
            and not _is_folder(location)
        ):
            found = Selection(urls.parent(location), [ObjectInfo(location)], named={location})
        else:
            found = _look_up(client, location)
        if found.named:
            folders_of_files.add(found.root)
        found.files = [f for f in found.files if f.url in found.named or not is_hidden(found.root, f.url)]
        selections.append(found)
    return merged(selections, lambda root: root)


def merged(selections: list[Selection], by: Callable[[str], str] = urls.origin) -> list[Selection]:
    """Neighbours whose roots are alike `by` some measure, as one selection under their common folder."""
    result: list[Selection] = []
    for each in selections:
        last = result[-1] if result else None
        if last and not (last.whole_folder or each.whole_folder) and by(last.root) == by(each.root):
            last.files += each.files
            last.named |= each.named
            last.root = each.root if last.root == each.root else urls.common_folder(last.root, each.root)
        else:
            result.append(Selection(each.root, list(each.files), each.whole_folder, set(each.named)))
    return result


def has_shard_suffix(url: str) -> bool:
    return any(urls.base_name(url).lower().endswith(each.suffixes) for each in FORMATS.values())


def is_hidden(root: str, url: str) -> bool:
    """Such as `._a.tar`, or what lies in `.git/` or in Spark's `_temporary/`."""
    *folders, name = urls.relative(root, url).split("/")
    return name.startswith(".") or any(folder.startswith((".", "_")) for folder in folders)


def _exists_locally(location: str) -> bool:
    """Then it is a name, whatever braces or wildcards it holds."""
    return urls.abilities(location).is_local and os.path.exists(location)


def _is_folder(location: str) -> bool:
    return public_url(location).endswith("/")


def _look_up(client: Client, location: str) -> Selection:
    if not urls.abilities(location).lists:
        if _is_folder(location) or not (has_shard_suffix(location) or client.find(location, absent=ABSENT)):
            return Selection(urls.join(location, ""), whole_folder=True)
        return Selection(urls.parent(location), [client.stat(location)], named={location})
    if (pattern := urls.glob(location)) and not _exists_locally(location):
        prefix, expression = pattern
        matches = [file for file in client.list(prefix) if expression.fullmatch(file.url)]
        if matches:
            return Selection(urls.parent(prefix), matches)
    if not _is_folder(location) and (file := client.find(location, absent=ABSENT)):
        return Selection(urls.parent(location), [file], named={location})
    folder = urls.join(location, "")
    if files := client.list(folder):
        return Selection(folder, files, whole_folder=True)
    # On S3 a prefix may also be the start of the names, as in s3://bucket/shard-
    if urls.abilities(location).has_name_prefixes and folder != location:
        files = [file for file in client.list(location) if "/" not in file.url[len(location) :]]
        if files:
            return Selection(urls.parent(location), files)
    raise NotFoundError(f"There is nothing at {location}. Check the name, and the endpoint if it is on S3.")
