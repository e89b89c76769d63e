"""Notices held-out data that is about to be read together with training data."""

import re
from collections.abc import Sequence
from urllib.parse import unquote

from shardscope.formats.split_names import SPLIT_OF
from shardscope.storage import urls
from shardscope.storage.base import ObjectInfo
from shardscope_telemetry.emit import events
from shardscope_telemetry.redact import public_url

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_HINT = re.compile("|".join(SPLIT_OF).encode())
_DIGITS_TO_ZERO = bytes.maketrans(b"123456789", b"0" * 9)


def warn_of_several(locations: Sequence[str], files: Sequence[ObjectInfo]) -> None:
    if found := several_in(locations, files):
        events.note(
            "warning",
            "Several splits are read as one dataset. Choose one by its folder, or with a glob like *train*.",
            url=public_url(locations[0]),
            splits=", ".join(found),
        )


def several_in(locations: Sequence[str], files: Sequence[ObjectInfo]) -> list[str]:
    """The splits that the files' names speak of. The folder that holds all the sources may have any name."""
    names = [urls.identity(file.url) if "?" in file.url else file.url for file in files]
    everything = [*names, *(public_url(each) + "/" for each in locations)]
    common = urls.common_folder(min(everything), max(everything))
    # Ignore the folders between the first one where the sources differ and each source itself.
    passed_through = {
        folder
        for parent in {public_url(each).rstrip("/").rpartition("/")[0] for each in locations}
        for folder in _folders_above(parent, len(common))[1:]
    }
    if passed_through:
        names = [_without(passed_through, name, len(common)) for name in names]
    # Without their numbers, a million shards have a handful of names.
    shapes = {name[len(common) :].encode(errors="replace").translate(_DIGITS_TO_ZERO) for name in names}
    labels = {_splits_in(shape.decode()) for shape in shapes if _HINT.search(shape.lower())}
    labels.discard(frozenset())
    return sorted(frozenset().union(*labels)) if len(labels) > 1 else []


def _splits_in(name: str) -> frozenset[str]:
    words = map(str.lower, _WORD.findall(unquote(name)))
    return frozenset(SPLIT_OF[word] for word in words if word in SPLIT_OF)


def _folders_above(path: str, start: int) -> list[str]:
    return [path[: slash.start()] for slash in re.finditer("/", path) if slash.start() >= start]


def _without(folders: set[str], name: str, start: int) -> str:
    for folder in reversed(_folders_above(name, start)):
        if folder in folders:
            name = folder.rpartition("/")[0] + name[len(folder) :]
    return name
