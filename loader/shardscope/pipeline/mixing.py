"""The one way to mix: each position of a blend is filled from the source that it belongs to."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from shardscope_telemetry import catalogue
from shardscope_telemetry.emit import events


class Part(Protocol):
    @property
    def lap(self) -> int:
        """0 until it has started over."""

    def take(self, count: int) -> list[Any]:
        """Fewer than `count` only at the end."""


class Mix:
    def __init__(
        self,
        parts: Sequence[Part],
        source_at: Callable[[int], int],
        position: int,
        # What ends it, of parts whose sizes are not known: the "first" to run out, or "all" having done so.
        until: str | None = None,
        names: Sequence[str] = (),  # under which to count what the parts repeat
    ) -> None:
        self.position = position
        self._parts, self._source_at, self._until, self._names = parts, source_at, until, names

    def take(self, count: int) -> tuple[list[int], list[Any]]:
        """Whose each item is, and the items."""
        if self._until:
            return self._take_singly(count)
        sources = [self._source_at(position) for position in range(self.position, self.position + count)]
        self.position += count
        taken = {source: iter(self._parts[source].take(n)) for source, n in Counter(sources).items()}
        return sources, [next(taken[source]) for source in sources]

    def _take_singly(self, count: int) -> tuple[list[int], list[Any]]:
        sources, items, repeats = [], list[Any](), Counter[int]()
        while len(items) < count:
            part = self._parts[source := self._source_at(self.position)]
            taken = part.take(1)
            if not taken or (self._until == "all" and part.lap and all(each.lap for each in self._parts)):
                break
            self.position += 1
            sources.append(source)
            items += taken
            if part.lap:
                repeats[source] += 1
        for source, repeated in repeats.items():
            reason = "mix" if self._until == "all" else "uneven"
            events.add(catalogue.SAMPLES_REPEATED, repeated, dataset=self._names[source], reason=reason)
        return sources, items
