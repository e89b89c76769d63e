"""Where each sample of a batch came from, and the way back to it."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from shardscope.errors import ConfigurationError
from shardscope.formats.numbered import NumberedFormat
from shardscope.pipeline.definition import Pipeline
from shardscope.pipeline.items import SampleId, is_derived
from shardscope.sources import lookup
from shardscope.sources.source import Source
from shardscope_telemetry.redact import public_url


class Origin(NamedTuple):
    source: str  # the dataset's name
    shard: str
    index: int | None  # type: ignore[assignment] # in the shard, from 0; None in a tar without a manifest
    key: str | None  # of a sample that has one


def origins_of(pipeline: Pipeline, ids: Sequence[SampleId]) -> list[list[Origin]]:
    """For each row of a batch. A packed row has several."""
    rows = ids[0][-1] if pipeline.gives_batches and ids else ids
    return [[_origin(pipeline, each) for each in _samples_in(row)] for row in rows]


def get(pipeline: Pipeline, where: Any, shard: str | None) -> Any:
    if isinstance(where, Mapping | list | tuple):
        try:
            origin = Origin(**where) if isinstance(where, Mapping) else Origin(*where)
        except TypeError:
            raise ConfigurationError(f"An origin is what loader.origins() gives, not {where!r}.") from None
        source = _source(pipeline, origin.source, origin.shard)
        if origin.index is None:
            return lookup.by_key(source, str(origin.key), origin.shard)
        return lookup.by_index(source, origin.shard, origin.index)
    if len(pipeline.inputs) > 1 and shard is None:
        raise ConfigurationError(
            f"{pipeline.name!r} is a mix. Pass an origin or shard=, or ask one of its datasets."
        )
    source = _source(pipeline, None, None if shard is None else str(shard))
    if isinstance(where, str):
        return lookup.by_key(source, where, shard)
    return lookup.by_position(source, where) if shard is None else lookup.by_index(source, shard, where)


def _samples_in(id: SampleId) -> Iterator[SampleId]:
    return itertools.chain.from_iterable(map(_samples_in, id[-1])) if is_derived(id) else iter([id])


def _origin(pipeline: Pipeline, id: SampleId) -> Origin:
    key, url, *more = id
    name, position = more or (None, None)
    source = _source(pipeline, name, url)
    if isinstance(source.format, NumberedFormat):
        return Origin(source.name, url, source.format.number_named(key), None)
    if position is None:
        return Origin(source.name, url, None, key)
    microshard, index = position
    earlier = slice(source.indexed.numbers_in(source.indexed.shard_number(microshard)).start, microshard)
    return Origin(source.name, url, int(np.sum(source.indexed.table["samples"][earlier])) + index, key)


def _source(pipeline: Pipeline, name: str | None, shard: str | None) -> Source:
    named = [each for each in pipeline.inputs if name in (None, each.source.name)] or pipeline.inputs
    if len(named) == 1 or shard is None:
        return named[0].source
    url = public_url(shard)
    holding = (each for each in named if url in each.urls or any(u.endswith(f"/{url}") for u in each.urls))
    return next(holding, named[0]).source
