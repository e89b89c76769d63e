"""Runs a stage with its time and items counted, and its failures dealt with."""

from collections.abc import Callable
from time import perf_counter

from shardscope.errors import CorruptDataError
from shardscope.pipeline.calls import Caller, Skipped
from shardscope.pipeline.context import Context
from shardscope.pipeline.items import Item, SampleId
from shardscope.pipeline.stages.base import Chunks, Stage
from shardscope_telemetry import catalogue
from shardscope_telemetry.emit import events, stages

# on_error="skip" gives up when this share of the samples is bad, and at least this many.
NEARLY_ALL, FIRST_SUSPICION = 0.9, 100
_SHARDS_TO_BE_SURE = 8
# Inputs without one output. On an endless dataset such a stage would otherwise look like a hang.
_SUSPICIOUSLY_MANY = 10_000


class StageRunner:
    """One stage in one partition."""

    def __init__(
        self, stage: Stage, context: Context, dataset: str, skips: Callable[[SampleId], bool], shards: int
    ) -> None:
        self._stage, self._context, self._dataset, self._skips = stage, context, dataset, skips
        labels = {"dataset": dataset, "name": stage.name}
        self._seconds = context.tally(catalogue.PIPELINE_SECONDS, **labels)
        self._in, self._out = (
            context.tally(catalogue.PIPELINE_ITEMS, **labels, direction=way) for way in ("in", "out")
        )
        self._entered, self._interrupted = 0.0, ""
        self._seen = self._skipped = 0
        self._may_keep_nothing = True
        self._bad_shards: set[str] = set()
        self._enough_shards = min(shards, _SHARDS_TO_BE_SURE)
        self._apply_caller = self._caller(None)

    def apply(self, items: list[Item]) -> list[Item]:
        """For a stage that keeps the count. `Skipped` items stay in their places."""
        call, failures = self._apply_caller, self._apply_caller.failures
        self._enter()
        try:
            results: list[Item] = []
            for chunk in self._stage.run(iter([items]), call, lambda: False):
                results += chunk
        finally:
            self._leave()
        self._in.add(len(items))
        self._out.add(len(results) - (call.failures - failures))
        return results

    def run(self, chunks: Chunks, scope: int, was_full: Callable[[], bool]) -> Chunks:
        """Over a block. What is skipped is reported and left out."""
        call, failures = self._caller(scope), 0
        outputs = self._stage.run(self._drawn(chunks), call, was_full)
        while True:
            self._enter()
            try:
                chunk = next(outputs, None)
            finally:
                self._leave()
            if chunk is None:
                return
            if call.failures > failures:
                chunk, failures = self._without_skipped(chunk), call.failures
            self._out.add(len(chunk))
            if chunk:
                self._may_keep_nothing = False
                yield chunk
            elif self._may_keep_nothing and self._seen >= _SUSPICIOUSLY_MANY:
                events.note_once(
                    "warning",
                    f"A stage has kept none of its first {_SUSPICIOUSLY_MANY:,} samples. Check its function.",
                    dataset=self._dataset,
                    stage=self._stage.name,
                )
                self._may_keep_nothing = False

    def _drawn(self, chunks: Chunks) -> Chunks:
        """The stage's inputs. The time that they take is not its own."""
        while True:
            self._leave()
            try:
                chunk = next(chunks, None)
            finally:
                self._enter()
            if chunk is None:
                return
            self._in.add(len(chunk))
            self._seen += len(chunk)
            yield chunk

    def _without_skipped(self, chunk: list[Item]) -> list[Item]:
        for value, id in chunk:
            if value.__class__ is Skipped:
                value.report(self._dataset)
                self._skipped += 1
                self._bad_shards.add(id[1])
                # Several shards, since one worker may simply have drawn the one bad shard.
                nearly_all = self._skipped >= max(FIRST_SUSPICION, NEARLY_ALL * self._seen)
                if nearly_all and len(self._bad_shards) >= self._enough_shards:
                    raise CorruptDataError(
                        f'Nearly all samples of {self._dataset!r} are bad, which on_error="skip" will not '
                        f"hide: {self._skipped} of {self._seen} so far. For example: {value.message}"
                    )
        return [item for item in chunk if item[0].__class__ is not Skipped]

    def _caller(self, scope: int | None) -> Caller:
        what = f"failed in the stage {self._stage.name!r}"
        return Caller(self._context, self._dataset, what, self._skips, self._stage.error, scope)

    def _enter(self) -> None:
        self._interrupted, self._entered = stages.clock().switch("transform", self._dataset), perf_counter()

    def _leave(self) -> None:
        self._seconds.add(perf_counter() - self._entered)
        stages.clock().switch(self._interrupted)
