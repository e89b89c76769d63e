"""Which source of a mix each position belongs to."""

import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any, cast

from shardscope.plan import stable

_SCALE = 10**9


class Blend:
    """Any `sum(counts)` positions in a row hold exactly `counts`, and shorter runs nearly their proportions.

    It halves its sources again and again, so that a thousand cost little.
    """

    def __init__(self, counts: Mapping[str, int], *seed: object) -> None:
        shares = sorted(each for each in counts.items() if each[1])
        self._root = _halved(shares, seed) if shares else ""
        self._period = sum(counts.values()) or 1

    def source_at(self, position: int) -> str:
        node, position = self._root, position % self._period  # small numbers are quicker
        while type(node) is tuple:
            count, among, phase, left, right = node
            if (scaled := position * count + phase) % among + count >= among:
                node, position = left, scaled // among
            else:
                node, position = right, position - scaled // among
        return cast(str, node)

    def counts(self, start: int, end: int) -> dict[str, int]:
        """How many of these positions belong to each source that has any."""
        counts, pending = {}, [(self._root, start, end)]
        while pending:
            node, start, end = pending.pop()
            if start == end:
                continue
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


def whole_weights(weights: Mapping[str, float]) -> dict[str, int]:
    """Counts for a `Blend`. They are rounded, so that 70:25:5 and 0.7:0.25:0.05 are the same."""
    total = math.fsum(weights.values())
    return {name: max(round(each / total * _SCALE), 1) if each else 0 for name, each in weights.items()}


def epoch_counts(sizes: Sequence[int], weights: Sequence[float], until: str) -> list[int]:
    """Samples from each source in an epoch that ends when the "first" source, or "all", have run out."""
    exact = [Fraction(weight) for weight in weights]
    scale = (min if until == "first" else max)(
        size / weight for size, weight in zip(sizes, exact, strict=True)
    )
    return [round(scale * weight) for weight in exact]
