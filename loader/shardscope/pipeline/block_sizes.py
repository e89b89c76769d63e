"""How many inputs make a block, and how many a *run*: those that are taken, and seeded for, at a time."""

from shardscope.pipeline.blocks import Cut
from shardscope.pipeline.definition import Pipeline

# Random draws are seeded for each run, so these are part of a state's format.
_RUN_BYTES, _LONGEST_RUN = 256 << 10, 64


def run_size(pipeline: Pipeline) -> int:
    return max(min(_RUN_BYTES // pipeline.input_bytes, _LONGEST_RUN), 1)


def cut_of(pipeline: Pipeline) -> Cut | None:
    """How its inputs are cut into blocks; None if nothing depends on that."""
    if not (pipeline.stages or (pipeline.flat and pipeline.calls_user_code)):
        return None
    # A map_batches on a source of a flat mix gets its lists out of one run, so a run must be that long.
    run = max([run_size(pipeline), *(part.wanted_at_once for part in pipeline.parts if pipeline.flat)])
    if pipeline.first_recorded_stage < len(pipeline.stages):
        return Cut(max(pipeline.block_bytes // pipeline.input_bytes, 1), run)
    return Cut(max([run, *(stage.wanted_at_once for stage in pipeline.stages)]), run)
