"""Turns a folder of loose files, in any store, into shards."""

import functools
import json
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from shardscope.errors import ConfigurationError, NotFoundError
from shardscope.formats.grouping import Grouping, grouped
from shardscope.formats.headers import size_of
from shardscope.plan import stable
from shardscope.storage import urls
from shardscope.storage.base import ObjectInfo
from shardscope.stream.client import Client
from shardscope.stream.operation import Cancellation
from shardscope.stream.prefetch import Prefetcher
from shardscope.stream.tasks import Task
from shardscope.writing.writer import ShardWriter
from shardscope_telemetry.redact import public_url

CLASSES_NAME = "_classes.json"

_AHEAD_BYTES = 64 << 20
_AT_ONCE = 64  # loose files are small, so they cost mostly their latency


@dataclass
class Survey:
    grouping: Grouping
    files: dict[str, ObjectInfo]  # by name

    def bytes_of(self, key: str) -> int:
        return sum(size_of(self.files[name]) for name in self.grouping.samples[key].values())


def survey(client: Client, folder: str, out: str, labels: bool | None, first_dot: bool) -> Survey:
    root, out = (urls.join(urls.normalize(each), "") for each in (folder, out))
    shown = public_url(folder)
    if urls.abilities(root).is_local and not os.path.isdir(root):
        raise NotFoundError(f"{shown} is not a local folder. Check the path.")
    if public_url(root).startswith(public_url(out)):
        raise ConfigurationError(f"The shards would lie among the files of {shown}. Name another folder.")
    listed = (file for file in client.list(root) if not public_url(file.url).startswith(public_url(out)))
    files = {urls.relative(root, file.url): file for file in listed}
    grouping = grouped(shown, files, labels, first_dot)
    for name in (name for sample in grouping.samples.values() for name in sample.values()):
        if files[name].size is None:  # as for a broken link, which this makes an error
            files[name] = client.stat(files[name].url)
    return Survey(grouping, files)


def pack(
    client: Client,
    out: Client,
    found: Survey,
    writer: ShardWriter,
    seed: int | None,
    advance: Callable[[int], None],
) -> None:
    """A seed shuffles the samples, without which each shard would hold just a few classes.

    `client` reaches the files, and `out` the writer's folder.
    """
    client = client.accepting("none")
    grouping, keys = found.grouping, sorted(found.grouping.samples)
    if seed is not None:
        keys = [keys[at] for at in stable.permutation(len(keys), "pack", seed).tolist()]

    def read(key: str, within: Cancellation) -> dict[str, Any]:
        files = {field: found.files[name] for field, name in grouping.samples[key].items()}
        sample = {
            field: bytes(client.read(file, 0, file.size, within)) if file.size else b""
            for field, file in files.items()
        }
        return {"__key__": key, **sample, **({"cls": grouping.labels[key]} if grouping.labels else {})}

    tasks = (Task(key, found.bytes_of(key), functools.partial(read, key)) for key in keys)
    with writer, Prefetcher(tasks, _AHEAD_BYTES, _AT_ONCE) as samples:
        for sample in samples:
            writer.write(sample)
            advance(found.bytes_of(sample["__key__"]))
        classes = urls.join(writer.url, CLASSES_NAME)
        if grouping.classes:
            out.put(classes, json.dumps(grouping.classes).encode())
        elif out.find(classes):
            out.delete(classes)
