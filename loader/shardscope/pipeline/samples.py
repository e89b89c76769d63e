"""Records become samples: decoding, the user's transform, and the stages that keep the count."""

import contextlib
import dataclasses
import itertools
import operator
from collections.abc import Callable, Iterable
from typing import Any

from shardscope.errors import CorruptDataError
from shardscope.formats.base import Damaged
from shardscope.formats.numbered import NumberedFormat
from shardscope.pipeline.calls import Caller, Skipped
from shardscope.pipeline.context import Context
from shardscope.pipeline.definition import Pipeline
from shardscope.pipeline.indexed_feed import indexed_feed
from shardscope.pipeline.items import Item, SampleId
from shardscope.pipeline.memory import Memory
from shardscope.pipeline.readers import Reader
from shardscope.pipeline.scan_feed import ScanOrder, scan_feed
from shardscope.pipeline.stages.running import FIRST_SUSPICION, NEARLY_ALL, StageRunner
from shardscope.pipeline.stages.subset import Subset
from shardscope.plan import stable
from shardscope.plan.sequence import Piece, Window
from shardscope.sources.source import Source
from shardscope_telemetry import catalogue
from shardscope_telemetry.emit import stages

_PROBES, _PROBE_SAMPLES = 8, 32
_UNKNOWN: SampleId = ("", "")
_OTHER_PART = Skipped("", "It belongs to another part of a split.")


def runners_of(pipeline: Pipeline, context: Context) -> list[StageRunner]:
    inputs = pipeline.inputs

    def skips(id: SampleId) -> bool:
        return all(each.skip for each in inputs) or any(each.skip and id[1] in each.urls for each in inputs)

    shards = sum(len(each.source.files) for each in inputs) if pipeline.stages else 0
    return [StageRunner(stage, context, pipeline.name, skips, shards) for stage in pipeline.stages]


class SampleMaker:
    """Makes the items of a flat pipeline: one for each record, and `Skipped` for a bad one.

    With `without_stages`, the pipeline's own stages are left to the caller.
    """

    def __init__(self, pipeline: Pipeline, context: Context, without_stages: bool = False) -> None:
        own = dataclasses.replace(pipeline, stages=()) if without_stages else pipeline
        counted = not (without_stages and pipeline.input and pipeline.stages)  # else after the stages
        subsets = [stage for stage in pipeline.stages if isinstance(stage, Subset)]
        self.may_skip = bool(subsets) or any(each.skip for each in pipeline.inputs)
        self._name = pipeline.name
        self._makers = [_InputMaker(each, context, counted, subsets) for each in own.parts or (own,)]
        self._stages = runners_of(own, context) if own.parts else []

    def take(self, reader: Reader, count: int) -> list[Item]:
        sources, records = reader.take(count)
        if sources is None:
            items = self._makers[0].make(records, reader, 0)
        else:
            by_source: dict[int, list[Any]] = {}
            for source, record in zip(sources, records, strict=True):
                by_source.setdefault(source, []).append(record)
            made = {
                source: iter(self._makers[source].make(by_source[source], reader, source))
                for source in sorted(by_source)
            }
            items = [next(made[source]) for source in sources]
        for stage in self._stages:
            before, items = items, stage.apply(items)
            for (was, _), (now, _) in zip(before, items, strict=True) if self.may_skip else ():
                if now.__class__ is Skipped and now is not was:
                    now.report(self._name)
        return items

    def fail_if_nearly_all_bad(self) -> None:
        for maker in self._makers:
            maker.fail_if_nearly_all_bad()


class _InputMaker:
    def __init__(self, pipeline: Pipeline, context: Context, counted: bool, subsets: list[Subset]) -> None:
        assert pipeline.input
        self._input, self._name = pipeline.input, pipeline.name
        self._origin, self._decode = self._input.source.format.origin, self._input.source.format.decoder()
        self._subsets, self._is_one_of_several = subsets, context.several_inputs
        self._needs_locations = bool(self._input.source.manifest) and not isinstance(
            self._input.source.format, NumberedFormat
        )
        skip = self._input.skip
        self._decoding = Caller(context, self._name, "cannot be decoded", lambda _: skip, CorruptDataError)
        self._transforming = Caller(context, self._name, "failed in the transform", lambda _: skip)
        self._stages = runners_of(pipeline, context)
        self._given = context.tally(catalogue.SAMPLES, dataset=self._name) if counted else None
        self._seen = self._skipped = 0
        self._suspicion_at = FIRST_SUSPICION

    def make(self, records: list[Any], reader: Reader, input: int) -> list[Item]:
        more: Iterable[SampleId] | None = None  # what an origin needs, besides the sample's name and shard
        if self._needs_locations:
            more = zip(itertools.repeat(self._input.source.name), reader.locations(input, len(records)))
        elif self._is_one_of_several:
            more = itertools.repeat((self._input.source.name, None))
        items = self._converted(records, more)
        skipped = (
            [v for v, _ in items if v.__class__ is Skipped and v is not _OTHER_PART]
            if self._input.skip
            else []
        )
        for each in skipped:
            each.report(self._name)
        if self._given:
            self._given.add(len(items) - len(skipped))
        others = sum(value is _OTHER_PART for value, _ in items) if self._subsets else 0
        self._seen, self._skipped = self._seen + len(items) - others, self._skipped + len(skipped)
        if self._skipped >= self._suspicion_at:
            self._suspicion_at *= 2
            self.fail_if_nearly_all_bad()
        return items

    def fail_if_nearly_all_bad(self) -> None:
        if not self._skipped or self._skipped < NEARLY_ALL * self._seen:
            return
        # One worker may simply have drawn the one bad shard, so look at the dataset elsewhere too.
        probed = [
            v for v, _ in self._converted(_records_from_all_over(self._input.source)) if v is not _OTHER_PART
        ]
        bad = [value for value in probed if isinstance(value, Skipped)]
        if bad and len(bad) >= NEARLY_ALL * len(probed):
            raise CorruptDataError(
                f'Nearly all samples of {self._name!r} are bad, which on_error="skip" will not hide: '
                f"{self._skipped} of {self._seen} so far, and {len(bad)} of {len(probed)} tried across the "
                f"dataset. For example: {bad[0].message}"
            )

    def _converted(self, records: list[Any], more: Iterable[SampleId] | None = None) -> list[Item]:
        ids: Iterable[SampleId] = map(self._origin, records)
        if Damaged in set(map(type, records)):
            ids = [_UNKNOWN if isinstance(each, Damaged) else self._origin(each) for each in records]
            records = [
                self._decoding.refused(_UNKNOWN, each.error(each.message))
                if isinstance(each, Damaged)
                else each
                for each in records
            ]
        items = list(zip(records, map(operator.add, ids, more) if more else ids, strict=True))
        for subset in self._subsets:
            items = [
                (v if v.__class__ is Skipped or subset.holds(id) else _OTHER_PART, id) for v, id in items
            ]
        items = self._transforming.without_fatal(items)
        if self._decode:
            items = self._decoded(self._decode, items)
        if self._input.transform:
            clock = stages.clock()
            interrupted = clock.switch("transform")
            items = self._transforming.each(self._input.transform, items)
            clock.switch(interrupted)
        for stage in self._stages:
            items = stage.apply(items)
        return items

    def _decoded(self, decode: Callable[[Any], Any], items: list[Item]) -> list[Item]:
        """A shard with a sample that cannot be decoded may have been damaged on its way to the cache."""
        failures = self._decoding.failures
        try:
            items = self._decoding.each(decode, items)
        except CorruptDataError:
            self._input.source.doubt(self._decoding.failed_url)
            raise
        for value, id in items if failures != self._decoding.failures else ():
            if value.__class__ is Skipped:
                self._input.source.doubt(id[1])
        return items


def _records_from_all_over(source: Source) -> list[Any]:
    records, memory = [], Memory(source.client.read_ahead.budget_bytes, 0, _PROBES)
    for number in stable.permutation(len(source.manifest or source.files), "probe")[:_PROBES].tolist():
        if source.manifest:
            chosen = stable.permutation(source.manifest.microshard(number).samples, "probe")[:_PROBE_SAMPLES]
            chosen.sort()
            feed = indexed_feed(source, iter([Window([Piece(number, chosen)], None, 0)]), memory)
        else:
            feed = scan_feed(source, ScanOrder([number], (), None, cycle=False), memory)
        with contextlib.closing(feed):
            records += feed.take(_PROBE_SAMPLES)
    return records
