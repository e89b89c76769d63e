"""Records for the formats whose samples have a number rather than a name."""

import itertools
from collections.abc import Callable, Iterable
from typing import Any, ClassVar

from shardscope.formats.base import Damaged, Format

# How to decode it, what to decode, its shard and its number. A bare tuple is the cheapest to make.
Record = tuple[Callable[[Any], Any], Any, str, int]


def numbered(decode: Callable[[Any], Any], payloads: Iterable[Any], url: str, first: int) -> list[Any]:
    return list(zip(itertools.repeat(decode), payloads, itertools.repeat(url), itertools.count(first)))


def unchanged(payload: Any) -> Any:
    return payload


def _decoded(record: Record) -> Any:
    return record[0](record[1])


class NumberedFormat(Format):
    unit = "number"  # as in "Sample 'line 12' of ..."
    first_number: ClassVar[int] = 0  # in such a name

    def decoder(self) -> Callable[[Any], Any]:
        return _decoded

    def origin(self, record: Record) -> tuple[str, str]:
        return f"{self.unit} {record[3]}", record[2]

    def number(self, record: Record | Damaged) -> int | None:
        return None if isinstance(record, Damaged) else record[3] - self.first_number

    def number_named(self, key: str) -> int | None:
        """The index that a name from `origin` stands for; None if it is no such name."""
        unit, _, digits = key.partition(" ")
        return int(digits) - self.first_number if unit == self.unit and digits.isdecimal() else None
