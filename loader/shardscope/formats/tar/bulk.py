"""Reads many small, ordinary tar members at once, checking their headers with numpy.

It only ever confirms: at the first header that is unusual or wrong it stops, and `members` goes on.
"""

import functools
import struct
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

BLOCK = 512
SMALL = 8 << 10
_MAGIC = int.from_bytes(b"usta", "little")
_SIZE_PLACES = 8 ** np.arange(10, -1, -1)
_SUM_PLACES = 8 ** np.arange(5, -1, -1)


def ordinary_members(
    view: memoryview, base: int, max_bytes: int
) -> tuple[list[str], Sequence[bytes], Sequence[int]]:
    """Names, data and end offsets of the members from the start of `view`, which lies at `base`."""
    blocks = np.frombuffer(view[: len(view) & -BLOCK], np.uint8).reshape(-1, BLOCK)
    at = np.flatnonzero(blocks[:, 257:261].view("<u4")[:, 0] == _MAGIC)
    headers = blocks.take(at, axis=0)
    # A row for each byte from the size to the type, since NumPy is slow along short rows.
    numbers = np.ascontiguousarray(headers[:, 124:157].T)
    size_digits, sum_field, kinds = numbers[:11] - 48, numbers[24:32], numbers[32]
    sum_digits = sum_field[:6] - 48
    sizes = _SIZE_PLACES @ size_digits
    ends = at + 1 + (sizes + BLOCK - 1) // BLOCK
    # Sixteen bits are quicker, and a header whose sum needs more is left to the careful way.
    sums = headers.sum(axis=1, dtype=np.uint16) - sum_field.sum(axis=0, dtype=np.uint16) + 8 * ord(" ")
    ordinary = (
        (at == np.concatenate([[0], ends[:-1]]))  # not a header inside some member's data
        & (ends <= len(blocks))
        & (sizes <= min(max_bytes, SMALL))
        & (sums == _SUM_PLACES @ sum_digits)
        & (size_digits.max(axis=0) < 8)
        & (sum_digits.max(axis=0) < 8)
        & (kinds == ord("0"))
        & ((numbers[11] | sum_field[6]) & ~np.uint8(ord(" ")) == 0)  # the numbers end there
        & (headers[:, 345] == 0)  # no prefix to the name
    )
    count = len(at) if ordinary.all() else int(ordinary.argmin())
    width = 100 if headers[:count, 32:100].any() else 32  # most names are short, and padding costs time
    raw_names = headers[:count, :width].view(f"S{width}")[:, 0].tolist()
    names = b"\0".join(raw_names).decode("utf-8", "surrogateescape").split("\0")
    if len(names) != count:  # there are none, or one has litter after its end
        return [], [], []
    contents = struct.Struct(_layouts().take(sizes[:count]).tobytes()).unpack_from(view)
    return names, contents, (ends[:count] * BLOCK + base).data  # few of which are ever looked at


@functools.cache
def _layouts() -> NDArray[np.bytes_]:
    """For each size, the `struct` format of a member. One call then copies out just the data."""
    return np.array([b"%dx%4ds%3dx" % (BLOCK, size, -size % BLOCK) for size in range(SMALL + 1)])
