"""The node for a stage that holds items on their way, such as `pack`.

Its input is cut into *spans*, and the stage is a pure function of each. So a cursor need only say where the
span starts and how many of its outputs were given: a resume runs it again, and a state holds no samples.
A stage draws no input before it must, so a span that is closed at its last draw gives the same up to there.
"""

import itertools
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from shardscope.errors import ConfigurationError
from shardscope.pipeline.items import Item, chunk_size, is_derived, samples_in
from shardscope.pipeline.nodes.base import Allotment, Node, Stream, serial_of, serials
from shardscope.pipeline.nodes.stages import Gaps, OverInput
from shardscope.pipeline.stages import exclusions
from shardscope.pipeline.stages.base import Chunks, SpanStage
from shardscope.pipeline.stages.calls import Skipped
from shardscope.pipeline.stages.context import Context
from shardscope.pipeline.stages.running import Placed, without_gaps
from shardscope.plan.damage import in_range


class Span(NamedTuple):
    start: Any  # the input's cursor
    drawn: int  # inputs
    given: int  # outputs
    check: int | None  # a hash of those outputs' names; None if they were passed without being read
    excluded: str = ""  # what `exclude` kept from it: see `exclusions`


class SpanCursor(NamedTuple):
    serial: int
    input: Any  # its cursor at the last draw
    open: Span | None = None
    carried: tuple[Span, ...] = ()  # closed at their last draw by a change of layout; these come first


class SpanNode(OverInput):
    def __init__(self, input: Node[Any], stage: Placed[SpanStage], gaps: Gaps, span_bytes: int) -> None:
        super().__init__(input, [stage], gaps)
        self.stage, self.span_bytes = stage, span_bytes
        self._keeps_count = stage.stage.keeps_count

    def whole(self, lap: int) -> SpanCursor:
        return _before(self.input.whole(lap))

    def between(self, start: int, end: int) -> SpanCursor:
        return _before(self.input.between(start, end))

    def again(self, cursor: SpanCursor) -> SpanCursor:
        """What the lap's last batches left in the open span comes first."""
        spans = (*cursor.carried, cursor.open) if cursor.open else cursor.carried
        return SpanCursor(cursor.serial, self.input.again(cursor.input), None, spans)

    def deal(self, cursors: Sequence[SpanCursor]) -> Callable[[Allotment], SpanCursor]:
        inputs, carried, serial = [], list[Span](), serials(cursors)
        for cursor in cursors:
            input, spans = self._closed(cursor)
            inputs.append(input)
            carried += spans
        dealt = self.input.deal(inputs)
        return lambda allotment: SpanCursor(
            serial(allotment), dealt(allotment), None, tuple(carried[slice(*allotment.of(len(carried)))])
        )

    def left(self, cursor: SpanCursor) -> int | None:
        return self.input.left(self._closed(cursor)[0]) if self._keeps_count else None

    def advance(self, cursor: SpanCursor, count: int) -> SpanCursor:
        start, given = (cursor.open.start, cursor.open.given) if cursor.open else (cursor.input, 0)
        spans, given = divmod(given + count, size := self.stage.stage.span_size or 1)
        start = self.input.advance(start, spans * size)
        return SpanCursor(cursor.serial + count, start, Span(start, 0, given, None) if given else None)

    def parsed(self, stored: Any) -> SpanCursor:
        def span(start: Any, drawn: Any, given: Any, check: Any, excluded: Any = "") -> Span:
            exclusions.from_text(excluded)
            counts = in_range(drawn), in_range(given), check and in_range(check)
            return Span(self.input.parsed(start), *counts, excluded)

        serial, input, open, carried = stored
        spans = tuple(span(*each) for each in carried)
        return SpanCursor(in_range(serial), self.input.parsed(input), span(*open) if open else None, spans)

    def open(self, cursor: SpanCursor, context: Context) -> Stream:
        return _Spans(self, cursor, context)

    def _closed(self, cursor: SpanCursor) -> tuple[Any, list[Span]]:
        """The input's cursor, and the spans that hold the other outputs which are left."""
        input, spans, span = cursor.input, [*cursor.carried], cursor.open
        if span and (span.check is None or (self._keeps_count and self.input.is_counted)):
            input = self.input.advance(span.start, span.given)
        elif span:
            spans.append(span)
        if not all(self.input.can_replay(each.start) for each in spans):
            raise ConfigurationError(
                f"The stage {self.stage.stage.name!r} still holds samples of a source that was removed, and "
                "without it the others' samples would be lost or repeated. Resume with that source at "
                "weight 0, and remove it at a later checkpoint."
            )
        return input, spans

    def of_source(self, cursor: SpanCursor) -> Any:
        return self.input.of_source(self._closed(cursor)[0])

    def can_replay(self, cursor: SpanCursor) -> bool:
        starts = [each.start for each in (*cursor.carried, cursor.open) if each]
        return all(map(self.input.can_replay, [cursor.input, *starts]))


def _before(input: Any) -> SpanCursor:
    return SpanCursor(serial_of("span", input.serial), input)


class _Run:
    """One span on its way through the stage."""

    def __init__(self, node: SpanNode, input: Stream, span: Span, is_closed: bool, context: Context) -> None:
        self.input, self.drawn, self.given, self.check = input, 0, 0, 0
        self.has_ended = False  # the input has
        self._node, self._span, self._context = node, span, context
        self._limit = span.drawn if is_closed else node.stage.stage.span_size
        self._scope = scope = serial_of("stage", span.start.serial)
        self._excluded, self._last_excluded = "", 0
        self._outputs = node.runner(node.stage, context).run(self._chunks(), scope, node.gaps.may_occur)
        self._ready: list[Item] = []

    @property
    def span(self) -> Span | None:
        """None if it is known to have given everything."""
        if self._node.stage.stage.keeps_count and self.given == self.drawn:
            return None
        return Span(self._span.start, self.drawn, self.given, self.check, self._excluded)

    def replay(self) -> None:
        """Passes over what was given before, which takes nothing more from any outer span."""
        span, volume = self._span, self._context.volume
        while (wanted := span.given - self.given) and self._take(min(wanted, 16)):
            pass
        self._context.volume = volume
        if span.check is not None and (self.given, self.check) != (span.given, span.check):
            if self._context.exclusions.has_overtaken:
                raise ConfigurationError(
                    f"The stage {self._node.stage.stage.name!r} of {self._node.stage.dataset!r} gives other "
                    "outputs than when the state was saved, so a resume would lose or repeat some. A longer "
                    "list for exclude() does that where packed rows are divided or grouped again. Keep the "
                    "list and the functions as they were until the epoch's end, or start without the state."
                )
            raise ConfigurationError(
                f"The stage {self._node.stage.stage.name!r} of {self._node.stage.dataset!r} gives other "
                "outputs than when the state was saved, so a resume would lose or repeat samples. It and the "
                "functions before it must be unchanged, and draw only from the global generators of random, "
                "NumPy and torch. Undo the change until the epoch's end, or start without the state."
            )

    def take(self, count: int) -> list[Item]:
        """Some outputs; none only at the span's end."""
        while (items := self._take(count)) and self._context.exclusions.has_overtaken:
            cleared = map(self._cleared, items, itertools.count(self._scope + self.given - len(items)))
            if items := list(filter(None, cleared)):
                break
        return items

    def _cleared(self, item: Item, number: int) -> Item | None:
        """Without the samples that were excluded after they had been drawn."""
        id = item[1]
        if not _is_overtaken(id, any):
            return item
        if not _is_overtaken(id, all):
            return self._node.stage.stage.without(item, [_is_overtaken(each, all) for each in id[-1]])
        if not self._context.exclusions.leaves_out(number):
            return item
        return (Skipped(), id) if self._node.is_counted else None

    def _take(self, count: int) -> list[Item]:
        while not self._ready:
            if (chunk := next(self._outputs, None)) is None:
                return []
            may_occur, are_kept = self._node.gaps
            self._ready = without_gaps(chunk) if may_occur and not are_kept else chunk
        items, self._ready = self._ready[:count], self._ready[count:]
        self.given += len(items)
        name_of = _name_with_cuts if self._context.exclusions.has_overtaken else _name_of
        names = "".join([name_of(id) if is_derived(id) else id[0] for _, id in items])
        self.check = zlib.crc32(names.encode(errors="replace"), self.check)
        return items

    def _chunks(self) -> Chunks:
        """A replay must ask for the same, since where a mix without counts ends depends on that."""
        node, context, volume, most = self._node, self._context, 0, self._node.stage.stage.span_size
        size, excluded_before = most or 1, exclusions.from_text(self._span.excluded)
        drawn_before = self._span.given if self._span.check is None else self._span.drawn
        while not self.has_ended and (
            volume < node.span_bytes if self._limit is None else self.drawn < self._limit
        ):
            before, wanted = context.volume, min(size, most - self.drawn) if most else size
            as_before = excluded_before if self.drawn < drawn_before else None
            chunk, excluded = context.exclusions.drawing(self.input.take, wanted, as_before)
            if excluded:
                self._excluded += exclusions.as_text(excluded, self._last_excluded)
                self._last_excluded = excluded[-1]
            self.drawn, self.has_ended = self.drawn + len(chunk), len(chunk) < wanted
            volume += context.volume - before
            if chunk:
                size = min(2 * size, chunk_size(chunk[-1]))
                yield chunk


def _is_overtaken(id: Any, quantifier: Callable[[Iterable[bool]], bool]) -> bool:
    return quantifier(type(each) is exclusions.Overtaken for each in samples_in(id))


def _name_of(id: Any) -> str:
    return "".join([each[0] for each in id[-1]])


def _name_with_cuts(id: Any) -> str:
    """Cutting a document out of a row moves its other tokens, and so changes all that is made of that row."""
    return _name_of(id) + "".join(cut for input in id[-1] for cut in _cuts_in(input))


def _cuts_in(id: Any) -> Iterator[str]:
    """The names that `Pack.without` has left behind, at any depth."""
    for each in filter(is_derived, id[-1] if is_derived(id) else ()):
        yield from _cuts_in(each) if each[-1] else [each[0]]


class _Spans:
    def __init__(self, node: SpanNode, cursor: SpanCursor, context: Context) -> None:
        self.serial, self._node, self._context = cursor.serial, node, context
        self._waiting = cursor  # the spans that have not been run here yet
        self._input: Stream | None = None
        self._run: _Run | None = None
        self._has_ended = False
        node.runner(node.stage, context)

    @property
    def cursor(self) -> SpanCursor:
        _, input, open, carried = self._waiting
        span = self._run.span if self._run else None
        if self._input:
            return SpanCursor(self.serial, self._input.cursor, span)
        return SpanCursor(self.serial, input, open, (span, *carried) if span else carried)

    def take(self, count: int) -> list[Item]:
        taken: list[Item] = []
        while (wanted := count - len(taken)) and (run := self._run or self._next_run()):
            if items := run.take(wanted):
                taken += items
                continue
            self._run, self._has_ended = None, run.input is self._input and run.has_ended
            if run.input is not self._input:
                run.input.close()
        self.serial += len(taken)
        return taken

    def close(self) -> None:
        for stream in {self._input, self._run and self._run.input}:
            if stream:
                stream.close()
        self._run = None

    def _next_run(self) -> _Run | None:
        node, context, waiting = self._node, self._context, self._waiting
        if self._has_ended:
            return None
        if waiting.carried:
            span, self._waiting = waiting.carried[0], waiting._replace(carried=waiting.carried[1:])
            self._run = _Run(node, node.input.open(span.start, context), span, True, context)
        else:
            start = waiting.open.start if waiting.open else waiting.input
            self._input = self._input or node.input.open(start, context)
            span, self._waiting = (
                waiting.open or Span(self._input.cursor, 0, 0, None),
                waiting._replace(open=None),
            )
            self._run = _Run(node, self._input, span, False, context)
        self._run.replay()
        return self._run
