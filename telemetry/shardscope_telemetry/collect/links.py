"""Links reads to the pass they were made in, where the worker that made them could not know it."""

import math
import time
from collections import deque
from dataclasses import dataclass

from shardscope_telemetry.catalogue import CACHE_LOOKUP, EPOCH, STREAM
from shardscope_telemetry.wire.messages import SpanContext, SpanRecord


@dataclass
class _Pass:
    dataset: str
    context: SpanContext
    start: int
    end: float = math.inf


class EpochLinks:
    def __init__(self) -> None:
        self._passes: deque[_Pass] = deque(maxlen=32)

    def begin(self, dataset: str, context: SpanContext) -> None:
        self._passes.appendleft(_Pass(dataset, context, time.time_ns()))

    def complete(self, spans: list[SpanRecord]) -> None:
        passes = self._passes.copy()
        for span in spans:
            if span["name"] == EPOCH.name:
                for each in passes:
                    if each.context.span_id == span["span_id"]:
                        each.end = span["end"]
        for span in spans:
            if span["name"] in (STREAM.name, CACHE_LOOKUP.name) and not span["link"]:
                running = [each for each in passes if each.start <= span["start"] <= each.end]
                # A stream that a map-style dataset opens carries no dataset's name.
                own = [each for each in running if each.dataset == span["attributes"].get("dataset")]
                if found := own or running:
                    span["link"] = found[0].context

    def epoch_of(self, dataset: str) -> SpanContext | None:
        return next((each.context for each in self._passes.copy() if each.dataset == dataset), None)

    def current_trace(self) -> str | None:
        """The trace of the latest pass, if it is still under way."""
        return next((each.context.trace_id for each in self._passes.copy() if each.end == math.inf), None)
