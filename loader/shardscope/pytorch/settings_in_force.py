"""Tells telemetry a loader's settings, so that it never advises what is set already."""

import dataclasses
import math
from typing import Any

from torch.utils.data import DataLoader

from shardscope.formats.columnar.parquet import Parquet
from shardscope.pipeline.nodes.tree import Tree
from shardscope.pipeline.spec.definition import Pipeline
from shardscope.pipeline.stages.bucketing import Bucket
from shardscope.pipeline.stages.mapping import MapBatches
from shardscope.pipeline.stages.subset import Subset
from shardscope.plan.deal import Job
from shardscope.pytorch.probes import note_options
from shardscope.sources.joins.by_key import KeyJoinedSource
from shardscope_telemetry.emit import trainer
from shardscope_telemetry.loaders import LoaderSettings

_SLOW_CODECS = ("gz", "bz", "bz2", "xz")  # also as in .tgz
_FILES_SIZED, _MANY_BATCHES = 64, 4


def describe(loader: DataLoader[Any], tree: Tree, job: Job, steps_before: int) -> None:
    partitions, name = len(job.partitions), tree.pipeline.name
    workers, prefetch = min(loader.num_workers, partitions), loader.prefetch_factor or 0
    fixed = partitions if tree.pipeline.partitions else None
    setup = settings_of(tree, workers, fixed, loader.persistent_workers, prefetch)
    setup = setup._replace(
        unused_workers=loader.num_workers - workers,
        ranks=job.ranks,
        steps_may_differ=job.layout.uneven == "keep",
        steps_before=steps_before,
        readers_a_shard=_readers_a_shard(tree, job),
        pass_ended_by=_pass_ended_by(tree.pipeline),
        gathering=_gathering(tree.pipeline, job.layout.batch_size),
    )
    trainer.describe(name, setup)
    note_options(loader, name)


def settings_of(
    tree: Tree, workers: int, partitions: int | None, persistent: bool, prefetch: int
) -> LoaderSettings:
    pipeline = tree.pipeline
    sources = [each.source for each in pipeline.inputs]
    client = min((each.client for each in sources), key=lambda each: each.read_ahead.connections or math.inf)
    supplies = [tree.order(path, input).supply_of(0) for path, input in pipeline.sources()]
    is_counted = all(each.is_counted for each in supplies)
    some = sources[0].files[:_FILES_SIZED] if len(sources) == 1 else ()
    settings = {
        "read_ahead": client.read_ahead,
        "retry": client.policy.retry,
        "watchdog": client.policy.watchdog,
    }
    return LoaderSettings(
        workers=workers,
        partitions=partitions,
        persistent=persistent,
        prefetch=prefetch,
        connections=client.read_ahead.connections or 0,
        budget_bytes=client.read_ahead.budget_bytes,
        range_bytes=client.read_ahead.range_bytes,
        window_bytes=sum(tree.cuttings[path].window_bytes for path, _ in pipeline.sources()),
        cached=all(each.fetcher.has_cache for each in sources),
        outage_seconds=client.policy.retry.outage_seconds,
        slow_to_decompress=any(
            file.url.endswith(_SLOW_CODECS) for each in sources for file in each.files[:1]
        ),
        reads_all_columns=any(
            isinstance(each.format, Parquet) and not each.format.columns for each in sources
        ),
        stored_samples=sum(each.total for each in supplies) if is_counted else None,
        chosen_sample_bytes=_chosen_sample_bytes(pipeline),
        split_share=max(_split_share(each) for each in pipeline.walk() if each.input),
        object_bytes=sum(file.size or 0 for file in some) / max(len(some), 1),
        changed={name: text for name, each in settings.items() if (text := _unlike_default(each))},
    )


def _readers_a_shard(tree: Tree, job: Job) -> float:
    """Of a single source whose shards can only be read from their start."""
    (path, input), *others = tree.pipeline.sources()
    files, pieces = input.source.files, len(tree.order(path, input).supply_of(0).units)
    if others or not files or (pieces > len(files) and not files[0].url.endswith((*_SLOW_CODECS, "zst"))):
        return 0.0
    return job.layout.partitions / len(files)


def _pass_ended_by(pipeline: Pipeline) -> str:
    if pipeline.batches_per_epoch:
        return f"batches_per_epoch={pipeline.batches_per_epoch}"
    is_cut = any(len(each.parts) > 1 and each.until == "first" for each in pipeline.walk())
    return 'mix(until="first")' * is_cut


def _gathering(pipeline: Pipeline, batch_size: int) -> tuple[str, ...]:
    for stage in (stage for each in pipeline.walk() for stage in each.stages):
        if isinstance(stage, Bucket):
            return stage.name, "block_bytes="
        if isinstance(stage, MapBatches) and stage.size > _MANY_BATCHES * batch_size:
            return f"{stage.name} (size={stage.size})", "size="
    return ()


def _split_share(pipeline: Pipeline) -> float:
    return math.prod(each.high - each.low for each in pipeline.stages if isinstance(each, Subset))


def _unlike_default(settings: Any) -> str:
    fields = ((each, getattr(settings, each.name)) for each in dataclasses.fields(settings))
    changed = ", ".join(f"{each.name}={value}" for each, value in fields if value != each.default)
    return changed and f"{type(settings).__name__}({changed})"


def _chosen_sample_bytes(pipeline: Pipeline) -> float:
    input = pipeline.input
    if not (input and pipeline.keeps_count):
        return 0.0
    source = input.source
    if isinstance(source, KeyJoinedSource):
        weight = source.weight
    elif pipeline.sampling or input.chosen is not None:
        weight = 1.0
    else:
        return 0.0
    stored, manifest = source.stored_bytes, source.manifest
    return weight * stored / max(manifest.samples, 1) if stored and manifest else 0.0
