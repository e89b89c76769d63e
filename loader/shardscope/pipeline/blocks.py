"""Cuts a stream into blocks, each of which stages turn into outputs.

A block is a fixed run of inputs, and the stages are pure functions of it. So a cursor need only say where
the block starts and how many of its outputs were delivered: a resume replays it, and holds no samples.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from shardscope.pipeline.cursors import BlockCursor
from shardscope.pipeline.items import Item
from shardscope.pipeline.stages.base import Chunks
from shardscope.plan.state_format import expect, in_range
from shardscope_telemetry.emit import events


class Stream(Protocol):
    """Does no I/O before the first `take`. Built again from its `cursor`, it goes on where it stood."""

    @property
    def cursor(self) -> Any: ...

    @property
    def share_read(self) -> float:
        """About how much of its input lies behind it."""

    def take(self, count: int) -> list[Item]:
        """Fewer than `count` only at the end."""

    def close(self) -> None: ...


class Inputs(Stream, Protocol):
    @property
    def seed_position(self) -> int:
        """The cursor as one number, from which random draws are seeded."""


class Cut(NamedTuple):
    size: int  # inputs in a block
    run: int  # inputs that are taken at a time


# Makes a block's outputs from its inputs, its `seed_position`, and `was_full` (see `Stage.run`).
Process = Callable[[Chunks, int, Callable[[], bool]], Chunks]


class Blocks:
    def __init__(
        self,
        inputs: Inputs,  # opened at `cursor.start`
        cursor: BlockCursor,
        cut: Callable[[], Cut | None],  # None if nothing depends on how the inputs are cut
        process: Process,
        keeps_count: bool,
        last: bool = False,  # end with this block
    ) -> None:
        _, drawn, size, run = map(in_range, cursor[1:])
        expect(drawn <= size and bool(run) == bool(size))
        self.cursor = cursor._replace(start=inputs.cursor)
        self._inputs, self._cut, self._process, self._keeps_count = inputs, cut, process, keeps_count
        self._last = last
        self._outputs: Chunks | None = None
        self._ready: list[Item] = []
        self._to_pass = cursor.delivered
        self._drawn = 0
        self._inputs_ended = False

    @property
    def share_read(self) -> float:
        return self._inputs.share_read

    def take(self, count: int) -> list[Item]:
        taken: list[Item] = []
        while (wanted := count - len(taken)) and (self._ready or self._refill(wanted)):
            items, self._ready = self._ready[:wanted], self._ready[wanted:]
            taken += items
            start, delivered, _, size, run = self.cursor
            self.cursor = BlockCursor(start, delivered + len(items), min(self._drawn, size), size, run)
            if not (size or self._ready):  # inputs that are not cut need no replay
                self.cursor, self._outputs = BlockCursor(self._inputs.cursor), None
        return taken

    def close(self) -> None:
        self._outputs, self._ready = None, []
        self._inputs.close()

    def _refill(self, wanted: int) -> bool:
        while not self._ready:
            self._outputs = self._outputs or self._open(wanted)
            if (chunk := next(self._outputs, None)) is not None:
                self._ready, self._to_pass = chunk[self._to_pass :], max(self._to_pass - len(chunk), 0)
                continue
            if self._to_pass and not self._keeps_count:
                self._to_pass = 0
                events.note(
                    "warning",
                    "The stages gave fewer outputs than when the state was saved, so some samples may be "
                    "lost or repeated. Their functions must give the same for the same sample, and draw "
                    "only from the global generators of random, NumPy and torch.",
                )
            if self._inputs_ended or self._last:
                return False
            self.cursor, self._outputs = BlockCursor(self._inputs.cursor, self._to_pass), None
        return True

    def _open(self, wanted: int) -> Chunks:
        cut = Cut(self.cursor.size, self.cursor.run) if self.cursor.size else self._cut()
        if cut:
            self.cursor = self.cursor._replace(size=cut.size, run=cut.run)
        self._drawn = 0
        seed_position = self._inputs.seed_position if cut else 0
        return self._process(self._chunks(cut or Cut(wanted, wanted)), seed_position, self._was_full)

    def _was_full(self) -> bool:
        usual = self._cut()
        return not self._inputs_ended and (usual is None or self._drawn >= usual.size)

    def _chunks(self, cut: Cut) -> Chunks:
        while (count := min(cut.run, cut.size - self._drawn)) and not self._inputs_ended:
            chunk = self._inputs.take(count)
            self._drawn += len(chunk)
            self._inputs_ended = len(chunk) < count
            if chunk:
                yield chunk
