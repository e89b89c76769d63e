"""Tells telemetry a loader's settings, so that it never advises what is set already."""

from typing import Any

from torch.utils.data import DataLoader

from shardscope.pipeline.definition import Pipeline
from shardscope.plan.deal import Layout
from shardscope_telemetry.emit import trainer
from shardscope_telemetry.loaders import LoaderSettings

_SLOW_CODECS = ("gz", "bz", "bz2", "xz")  # also as in .tgz


def describe(loader: DataLoader[Any], pipeline: Pipeline, layout: Layout) -> None:
    sources = [each.source for each in pipeline.inputs]
    client = min((each.client for each in sources), key=lambda each: each.read_ahead.connections)
    unsplit = [len(each.files) for each in sources if each.manifest is None]
    setup = LoaderSettings(
        workers=min(loader.num_workers, layout.workers),
        partitions=layout.workers if pipeline.partitions else None,
        shards=max(min(unsplit) // layout.ranks, 1) if unsplit else None,
        persistent=loader.persistent_workers,
        prefetch=loader.prefetch_factor or 0,
        connections=client.read_ahead.connections,
        budget_bytes=client.read_ahead.budget_bytes,
        range_bytes=client.read_ahead.range_bytes,
        window_bytes=sum(each.window_bytes or 0 for each in pipeline.inputs),
        cached=all(each.fetcher.has_cache for each in sources),
        outage_seconds=client.policy.retry.outage_seconds,
        slow_to_decompress=any(
            file.url.endswith(_SLOW_CODECS) for each in sources for file in each.files[:1]
        ),
    )
    trainer.describe(pipeline.name, setup)
