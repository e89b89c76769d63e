"""Groups many members into samples at once, where all have plain keys and the same fields in the same order.

Like `bulk`, it only ever confirms: anything else is left to the member-by-member way in `samples`.
"""

import itertools
import operator
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple


class RegularSamples(NamedTuple):
    """The samples that the members from `first` up to `stop` make. The last may have more members to come."""

    first: int
    stop: int
    keys: list[str]
    samples: list[dict[str, Any]]
    ends: Sequence[int]


def regular_samples(
    names: list[str], contents: Sequence[bytes], ends: Sequence[int], url: str
) -> RegularSamples | None:
    # The first members may belong to an earlier sample, so the second key sets the pattern.
    groups = itertools.groupby((name.partition(".") for name in names), operator.itemgetter(0))
    leading = [[extension for _, _, extension in group] for _, group in itertools.islice(groups, 3)]
    if len(leading) < 3:
        return None
    first, extensions = len(leading[0]), leading[1]
    width, fields = len(extensions), [extension.lower() for extension in extensions]
    stop = len(names) - (len(names) - first) % width
    if len({"", "__key__", "__url__", *fields}) != 3 + width or "/" in "".join(fields):
        return None

    # Joined by a character that no name holds, a whole column is checked by one comparison.
    columns = ["\0".join(names[first + at : stop : width]) + "\0" for at in range(width)]
    keys = columns[0].split(f".{extensions[0]}\0")[:-1]
    joined = "\0" + "\0".join(keys) + "\0"
    if (
        not 2 <= len(set(keys)) == (stop - first) // width
        or any(unusual in joined for unusual in (".", "\0\0", "/\0", "\0_"))
        or columns != [joined[1:].replace("\0", f".{extension}\0") for extension in extensions]
    ):
        return None

    samples: list[dict[str, Any]] = [{"__key__": key, "__url__": url} for key in keys]
    for at, field in enumerate(fields, first):
        deque(map(operator.setitem, samples, itertools.repeat(field), contents[at:stop:width]), maxlen=0)
    return RegularSamples(first, stop, keys, samples, ends[first + width - 1 : stop : width])
