"""Groups items by size: into full sequences, and into batches that need little padding."""

import bisect
from collections.abc import Iterator, Sequence

_MOST_TRIED = 256  # candidates for one bin; an exact fit usually comes within a few dozen
# A bin is done within 1/16 of its capacity. An exact fit would use up the small items that later bins need.
_NEAR_ENOUGH = 16


def fill(sizes: Sequence[int], capacity: int) -> list[list[int]]:
    """Bins of indices. Each starts with the largest item left, and is filled with the next largest."""
    left = sorted(range(len(sizes)), key=sizes.__getitem__)
    bins = []
    while left:
        chosen = [left.pop()]
        room = capacity - sizes[chosen[0]]
        # Large items first, while there is no doubt that smaller ones can fill the rest.
        while left and room >= 4 * sizes[left[-1]]:
            chosen.append(left.pop())
            room -= sizes[chosen[-1]]
        fitting = bisect.bisect_right(left, room, key=sizes.__getitem__)
        places = range(fitting - 1, -1, -(fitting // _MOST_TRIED + 1))
        for at in _best_subset([sizes[left[place]] for place in places], room, capacity // _NEAR_ENOUGH):
            chosen.append(left.pop(places[at]))
        bins.append(chosen)
    return bins


def _best_subset(sizes: list[int], room: int, slack: int) -> list[int]:
    """The indices, ascending, of the fullest subset of the first items that come within `slack` of `room`."""
    sums, mask = [1], (2 << room) - 1  # bit n of each says that the items so far can add up to n
    for size in sizes:
        sums.append((sums[-1] | sums[-1] << size) & mask)
        if sums[-1] >> max(room - slack, 1):
            break
    total, chosen = sums[-1].bit_length() - 1, []
    for at in range(len(sums) - 2, -1, -1):
        if not sums[at] >> total & 1:
            chosen.append(at)
            total -= sizes[at]
    return chosen[::-1]


def similar(sizes: Sequence[float], max_size: float, max_count: int) -> Iterator[list[int]]:
    """Batches of indices, the largest items first, whose count times largest size is at most `max_size`."""
    order = sorted(range(len(sizes)), key=lambda at: -sizes[at])
    start = 0
    while start < len(order):
        largest = sizes[order[start]]
        count = min(int(max_size // largest), max_count) if largest else max_count
        yield order[start : start + count]
        start += count
