"""Which source of a mix each position belongs to."""

import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any

from shardscope.plan import stable

_SCALE = 10**9


class Blend:
    """Spreads `counts` evenly over their sum, and repeats. Any stretch is close to the proportions."""

    def __init__(self, counts: Sequence[int], *seed: object) -> None:
        self.total = sum(counts)
        # Each source takes its share of the positions that those before it left.
        self._steps = []
        for source, count in enumerate(counts):
            among = max(sum(counts[source:]), 1)
            self._steps.append((count, among, stable.number(*seed, source) % among))

    def before(self, position: int) -> list[int]:
        """How many of the positions before this one belong to each source."""
        counts = []
        for count, among, phase in self._steps:
            counts.append((position * count + phase) // among)
            position -= counts[-1]
        return counts

    def source_at(self, position: int) -> int:
        for source, (count, among, phase) in enumerate(self._steps):
            earlier, leftover = divmod(position * count + phase, among)
            if leftover + count >= among:
                return source
            position -= earlier
        raise ValueError("An empty blend has no positions.")


class EndlessBlend:
    """A blend by weight that halves its sources again and again, so that a thousand cost little."""

    def __init__(self, weights: Mapping[str, float], *seed: object) -> None:
        # Rounded, so that 70:25:5 and 0.7:0.25:0.05 are the same.
        total, names = math.fsum(weights.values()), sorted(name for name in weights if weights[name])
        self._root = _halved([(name, max(round(weights[name] / total * _SCALE), 1)) for name in names], seed)

    def source_at(self, position: int) -> str:
        node = self._root
        while not isinstance(node, str):
            count, among, phase, left, right = node
            earlier, leftover = divmod(position * count + phase, among)
            node, position = (left, earlier) if leftover + count >= among else (right, position - earlier)
        return node

    def counts(self, start: int, end: int) -> dict[str, int]:
        """How many of these positions belong to each source."""
        counts, pending = {}, [(self._root, start, end)]
        while pending:
            node, start, end = pending.pop()
            if isinstance(node, str):
                counts[node] = end - start
                continue
            count, among, phase, left, right = node
            low, high = ((position * count + phase) // among for position in (start, end))
            pending += [(left, low, high), (right, start - low, end - high)]
        return counts


def _halved(shares: list[tuple[str, int]], seed: tuple[object, ...]) -> Any:
    """A source, or else the left half's share, that of both halves, a phase, and the halves."""
    if len(shares) == 1:
        return shares[0][0]
    halves = shares[: len(shares) // 2], shares[len(shares) // 2 :]
    count, among = (sum(share for _, share in each) for each in (halves[0], shares))
    phase = stable.number(*seed, shares[0][0], len(shares)) % among
    return count, among, phase, *(_halved(half, seed) for half in halves)


def whole_weights(weights: Sequence[float]) -> list[int]:
    """Counts for a `Blend` of sources whose sizes are not known."""
    return [max(round(weight / max(weights) * (1 << 30)), 1) for weight in weights]


def epoch_counts(sizes: Sequence[int], weights: Sequence[float], until: str) -> list[int]:
    """Samples from each source in an epoch that ends when the "first" source, or "all", have run out."""
    exact = [Fraction(weight) for weight in weights]
    scale = (min if until == "first" else max)(
        size / weight for size, weight in zip(sizes, exact, strict=True)
    )
    return [round(scale * weight) for weight in exact]
