"""Lets an endless mix resume with other weights or sources. Every source goes on where it was."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from shardscope.errors import ConfigurationError
from shardscope.pipeline import layouts
from shardscope.pipeline.cursors import (
    BlockCursor,
    EarlierWeights,
    EndlessMixCursor,
    PartitionCursor,
    block_cursor,
    endless_mix_cursor,
    lap_cursor,
    partition_cursor,
)
from shardscope.pipeline.definition import Pipeline, Share
from shardscope.pipeline.streams import endless_blend
from shardscope.plan.state import PassState
from shardscope.plan.state_format import Checkpoint
from shardscope_telemetry.emit import events


def sources_of(pipeline: Pipeline) -> dict[str, list[Any]]:
    """What a state keeps of each source of an endless mix: a hash of its identity, and its share."""
    if pipeline.until != "forever":
        return {}
    shares = (float(f"{weight / sum(pipeline.weights):.12g}") for weight in pipeline.weights)
    return {part.name: [part.digest, share] for part, share in zip(pipeline.parts, shares, strict=True)}


def adapted(pipeline: Pipeline, saved: Checkpoint) -> Checkpoint:
    """The checkpoint, for the present sources and weights."""
    now = sources_of(pipeline)
    if now == saved.sources:
        return saved
    known = dict(saved.states[0].retired) | {name: digest for name, (digest, _) in saved.sources.items()}
    _expect_same_sources(pipeline, known)
    was = {name: float(share) for name, (_, share) in saved.sources.items()}
    before, after = (
        {name: f"{share:.6g}" for name, (_, share) in each.items()} for each in (saved.sources, now)
    )
    changes = "; ".join(
        f"{name}: {before.get(name, 'new')} to {after.get(name, 'removed')}"
        for name in {**before, **after}
        if before.get(name) != after.get(name)
    )
    events.note(
        "warning", "The mixture has changed since the state was saved.", dataset=pipeline.name, shares=changes
    )
    retired = {name: digest for name, digest in known.items() if name not in now}

    def moved(state: PassState) -> PassState:
        cursors = {
            key: _cut_short(
                pipeline, layouts.share_of(pipeline, state, state.rank or 0, int(key)), cursor, was
            )
            if key.isdecimal()
            else cursor
            for key, cursor in state.cursors.items()
        }
        return dataclasses.replace(state, cursors=cursors, retired=retired)

    return dataclasses.replace(saved, states=tuple(map(moved, saved.states)), sources=now)


def _expect_same_sources(pipeline: Pipeline, known: Mapping[str, str]) -> None:
    """`known` has the digest of each source that the state has a place for, by name."""
    afresh = "start without the state" if pipeline.is_repeat else "give it another name= to read it afresh"
    for part in pipeline.parts:
        if known.get(part.name, part.digest) != part.digest:
            raise ConfigurationError(
                f"The source {part.name!r} is not what it was when this state was saved: its data, seed, "
                f"shuffle or stages differ. Build it as it was, or {afresh}."
            )
    if pipeline.is_repeat and pipeline.name not in known:  # which in a mix would be a new source
        raise ConfigurationError(
            f"This state is from another dataset: it has a place in {', '.join(map(repr, known))}, and none "
            f"in {pipeline.name!r}. If the data has only moved, pass its earlier name as name=. Otherwise "
            "start without the state."
        )


def _cut_short(pipeline: Pipeline, share: Share, cursor: Any, weights: dict[str, float]) -> Any:
    """The open block was mixed by the earlier weights, so it ends where its stages had got to."""
    at = partition_cursor(cursor)
    laps = lap_cursor(at.laps)
    block = block_cursor(laps.block)
    if not block.delivered:
        return cursor
    position, cursors, earlier = endless_mix_cursor(block.start)
    weights = earlier.weights if earlier else weights
    one_for_one = all(stage.keeps_count for stage in pipeline.stages) and not any(
        each.skip for each in pipeline.inputs
    )
    names = {part.name for part in pipeline.parts}
    if not one_for_one and all(name in names for name, weight in weights.items() if weight):
        start = EndlessMixCursor(position, cursors, EarlierWeights(weights, position + block.drawn))
        return PartitionCursor(at.batches, laps._replace(block=block._replace(start=start, size=block.drawn)))
    if not one_for_one:
        events.note(
            "warning",
            "A source was removed, so the samples that waited in the mix's stages are lost. "
            "Resume once with its weight at 0 to lose none.",
            dataset=pipeline.name,
        )
    end = position + (block.delivered if one_for_one else block.drawn)
    for name, count in endless_blend(pipeline, share, weights).counts(position, end).items():
        own = lap_cursor(cursors.get(name))
        cursors[name] = own._replace(to_pass=own.to_pass + count)
    return PartitionCursor(at.batches, laps._replace(block=BlockCursor(EndlessMixCursor(end, cursors, None))))
