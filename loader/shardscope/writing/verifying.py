"""Checks every microshard against its manifest."""

from collections.abc import Callable
from dataclasses import dataclass

from shardscope.errors import CorruptDataError, NotFoundError, ObjectChangedError
from shardscope.formats.base import FormatOptions
from shardscope.sources import listing
from shardscope.sources.discovery import ManifestChoice
from shardscope.sources.source import Source
from shardscope.stream.client import Client
from shardscope.stream.prefetch import Prefetcher
from shardscope.stream.settings import Options


@dataclass(frozen=True)
class Verification:
    microshards: int
    without_hash: int  # fetched, but their format keeps no hash to check
    problems: list[str]
    added: list[str]


def indexed_source(
    source: listing.Locations, manifest: ManifestChoice, reading: FormatOptions, options: Options
) -> Source:
    found = Source(Client(options), listing.expand(source), manifest, reading)
    if found.manifest is None:
        raise NotFoundError("These shards have no manifest. Make one with `shardscope index`, or name it.")
    return found


def verify(source: Source, progress: Callable[[int, int], None]) -> Verification:
    manifest, settings = source.indexed, source.client.read_ahead
    problems, done, total, without_hash = [], 0, int(manifest.table["length"].sum()), 0
    tasks = map(source.fetching, range(len(manifest)))
    with Prefetcher(tasks, settings.budget_bytes, settings.connections) as results:
        for number in range(len(manifest)):
            try:
                next(results)
            except (CorruptDataError, NotFoundError, ObjectChangedError) as error:
                problems.append(str(error))
            _, shard, microshard = source.locate(number)
            without_hash += not source.format.expected_hash(shard, microshard)
            done += microshard.length
            progress(done, total)
    return Verification(len(manifest), without_hash, problems, list(source.added))
