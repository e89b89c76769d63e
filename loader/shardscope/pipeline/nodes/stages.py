"""What the nodes that run stages have in common, and the node for those that look at one sample at a time."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from shardscope.pipeline.items import Item, weight_of
from shardscope.pipeline.nodes.base import Allotment, Node, Stream
from shardscope.pipeline.nodes.source import SourceNode
from shardscope.pipeline.stages import seeding
from shardscope.pipeline.stages.base import SampleStage, Stage
from shardscope.pipeline.stages.calls import Skipped
from shardscope.pipeline.stages.context import Context
from shardscope.pipeline.stages.decoding import Records
from shardscope.pipeline.stages.running import Placed, ProbedEnough, StageRunner, without_gaps
from shardscope_telemetry import catalogue

_PROBES = 8
_CHUNK_BYTES = 2 << 20


class Gaps(NamedTuple):
    """What becomes of the samples that `on_error="skip"` leaves out."""

    may_occur: bool
    are_kept: bool  # each holds its sample's place, so that counts stay known


class OverInput(Node[Any]):
    def __init__(self, input: Node[Any], stages: Sequence[Placed[Stage]], gaps: Gaps) -> None:
        self.input, self.gaps = input, gaps
        keeps_count = all(each.stage.keeps_count for each in stages) and (gaps.are_kept or not gaps.may_occur)
        self.is_counted = input.is_counted and keeps_count
        self.size = input.size if self.is_counted else None
        self.draws = input.draws or any(each.stage.draws for each in stages)
        self.carries, self.pieces = input.carries, input.pieces

    def runner(self, placed: Placed[Stage], context: Context) -> StageRunner:
        return StageRunner.of(placed, context, self._probe)

    def _probe(self, context: Context, placed: Placed[Stage]) -> list[Context]:
        dealt, contexts = self.deal([self.whole(0)]), [context.aside(placed) for _ in range(_PROBES)]
        for number, own in enumerate(contexts):
            stream = self.open(dealt(Allotment.evenly(number, _PROBES)), own)
            with contextlib.closing(stream), contextlib.suppress(ProbedEnough):
                while stream.take(_PROBES):
                    pass
        return contexts


class SampleStages(OverInput):
    """It draws no more inputs than outputs are wanted, so it holds nothing, and its cursor is its input's."""

    counted_as: str | None = None  # the dataset whose samples these outputs are

    def __init__(self, input: Node[Any], stages: Sequence[Placed[SampleStage]], gaps: Gaps) -> None:
        super().__init__(input, stages, gaps)
        self.stages = stages

    def whole(self, lap: int) -> Any:
        return self.input.whole(lap)

    def between(self, start: int, end: int) -> Any:
        return self.input.between(start, end)

    def again(self, cursor: Any) -> Any:
        return self.input.again(cursor)

    def deal(self, cursors: Sequence[Any]) -> Callable[[Allotment], Any]:
        return self.input.deal(cursors)

    def left(self, cursor: Any) -> int | None:
        return self.input.left(cursor)

    def advance(self, cursor: Any, count: int) -> Any:
        return self.input.advance(cursor, count)

    def parsed(self, stored: Any) -> Any:
        return self.input.parsed(stored)

    def of_source(self, cursor: Any) -> Any:
        return self.input.of_source(cursor)

    def can_replay(self, cursor: Any) -> bool:
        return self.input.can_replay(cursor)

    def open(self, cursor: Any, context: Context) -> Stream:
        return _Samples(self, self.input.open(cursor, context), context)


class _Samples:
    def __init__(self, node: SampleStages, input: Stream, context: Context) -> None:
        self._node, self._input, self.close = node, input, input.close
        self._runners = [node.runner(each, context) for each in node.stages]
        self._draws = any(each.stage.draws for each in node.stages)
        self._is_chunked = not all(isinstance(each.stage, Records) for each in node.stages)
        # Other chunks would end a mix elsewhere, or give stages that draw in turn other random numbers.
        drawing = sum(each.stage.draws for each in node.stages)
        self._any_size_will_do = self._is_chunked and isinstance(node.input, SourceNode) and drawing <= 1
        self._first_size = 1
        name = node.counted_as
        self._given = None if name is None else context.tally(catalogue.SAMPLES, dataset=name)

    @property
    def cursor(self) -> Any:
        return self._input.cursor

    @property
    def serial(self) -> int:
        return self._input.serial

    def take(self, count: int) -> list[Item]:
        """In chunks, so that large samples which a stage makes small do not all wait for it at once.

        Where the results depend on their size, each call finds it anew, as the first after a resume must.
        """
        taken, (may_occur, are_kept), must_seed = list[Item](), self._node.gaps, self._draws
        size, is_sized = (self._first_size, False) if self._is_chunked else (count, True)
        while wanted := min(count - len(taken), size):
            items, weights = self._input.take(wanted), []
            has_ended = len(items) < wanted
            if items and must_seed:
                later = len(items) - 1 if self._any_size_will_do else 0  # so the size changes no seed
                seeding.seed(self._input.serial - later, 0)
                must_seed = self._node.input.draws
            for runner in self._runners:
                if not items:
                    break
                if not is_sized and items[0][0].__class__ is not Skipped:
                    weights.append(weight_of(items[0][0]))
                items = runner.apply(items, may_occur)
            taken += without_gaps(items) if may_occur and not are_kept else items
            if has_ended:
                break
            if not is_sized:
                is_sized = len(weights) == len(self._runners)
                fit = _CHUNK_BYTES // (max(weights, default=0) + 1) + 1
                size = fit if is_sized else min(2 * size, fit)
                if is_sized and self._any_size_will_do:
                    self._first_size = size
        if self._given:
            self._given.add(len(without_gaps(taken) if may_occur and are_kept else taken))
        return taken
