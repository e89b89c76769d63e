"""Turns a folder of loose files into samples, and those into shards."""

import json
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from shardscope.errors import ConfigurationError, NotFoundError
from shardscope.plan import stable
from shardscope.storage import urls
from shardscope.stream.client import Client
from shardscope.writing.writer import ShardWriter, is_key

CLASSES_NAME = "_classes.json"

_CLUTTER = ("__MACOSX", "__pycache__", "Thumbs.db", "desktop.ini")
# Readers skip a top folder named like `__meta__`, so the keys of such a folder start with this.
_ESCAPE = "_/"


@dataclass
class Survey:
    samples: dict[str, dict[str, Path]] = field(default_factory=dict)  # by key, then by field
    classes: list[str] = field(default_factory=list)  # a label is a position in this
    class_of: dict[str, str] = field(default_factory=dict)  # by key
    left_out: dict[str, str] = field(default_factory=dict)  # each file's reason
    bytes: int = 0


def survey(client: Client, folder: str, out: str, labels: bool | None, first_dot: bool) -> Survey:
    root, out = (urls.join(urls.normalize(each), "") for each in (folder, out))
    if not os.path.isdir(root):
        raise NotFoundError(f"{folder} is not a local folder. Check the path.")
    if root.startswith(out):
        raise ConfigurationError(f"The shards would lie among the files of {folder}. Name another folder.")
    sizes = {
        urls.relative(root, file.url): file.size or 0
        for file in client.list(root)
        if not file.url.startswith(out)
    }
    names = [name for name in sizes if not any(p[0] == "." or p in _CLUTTER for p in name.split("/"))]
    loose = sum("/" not in name for name in names)
    if labels is None:  # a README beside the class folders does not make the dataset a flat one
        labels = loose < len(names) - loose and not any(name.lower().endswith(".cls") for name in names)

    found, stems = Survey(), dict[str, str]()
    plain_stems = {stem for stem, _ in map(_split, names)}
    for name in names:
        stem, extension = _split(name, first_dot=True)
        if not first_dot and stem not in plain_stems:  # beside 1.jpg, 1.seg.png is a field of the same sample
            stem, extension = _split(name)
        parent, slash, base = stem.rpartition("/")
        key = parent + slash + base.replace(".", "_")
        if parent and not is_key(key):
            key = _ESCAPE + key
        if reason := _reason_to_leave_out(key, extension, labels and not parent):
            found.left_out[name] = reason
            continue
        if labels:
            found.class_of[key] = parent.partition("/")[0]
        sample = found.samples.setdefault(key, {})
        if stems.setdefault(key, stem) != stem or extension in sample or (labels and extension == "cls"):
            raise ConfigurationError(
                f"{name!r} would be the field {extension!r} of the sample {key!r}, which clashes with "
                "another file or with its label. Rename it."
            )
        sample[extension] = Path(root, name)
        found.bytes += sizes[name]
    if not found.samples:
        raise NotFoundError(
            f"{folder} holds no files to pack. Each needs an extension, and with labels a class folder."
        )
    found.classes = sorted(set(found.class_of.values()))
    return found


def pack(
    client: Client, found: Survey, writer: ShardWriter, seed: int | None, advance: Callable[[int], None]
) -> None:
    """A seed shuffles the samples, without which each shard would hold just a few classes."""
    keys, labels = sorted(found.samples), {name: label for label, name in enumerate(found.classes)}
    with writer:
        for at in range(len(keys)) if seed is None else stable.permutation(len(keys), "pack", seed).tolist():
            key = keys[at]
            sample: dict[str, Any] = {name: path.read_bytes() for name, path in found.samples[key].items()}
            label = {"cls": labels[found.class_of[key]]} if labels else {}
            writer.write({"__key__": key, **sample, **label})
            advance(sum(map(len, sample.values())))
        classes = urls.join(writer.url, CLASSES_NAME)
        if labels:
            client.put(classes, json.dumps(found.classes).encode())
        elif client.find(classes):
            client.delete(classes)


def _reason_to_leave_out(key: str, extension: str, lacks_class: bool) -> str | None:
    if not extension:
        return "with no extension"
    if lacks_class:
        return "outside the class folders"
    return None if is_key(key) else "named like __meta__, which WebDataset keeps for metadata"


def _split(name: str, first_dot: bool = False) -> tuple[str, str]:
    folder, slash, base = name.rpartition("/")
    words = base.split(".")
    cut = 1 if first_dot else max(len(words) - (2 if words[-1].lower() == "gz" else 1), 1)
    return folder + slash + ".".join(words[:cut]), ".".join(words[cut:]).lower()
