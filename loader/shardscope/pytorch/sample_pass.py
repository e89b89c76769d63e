"""A worker's pass as single samples, for loaders other than ours."""

import contextlib
import dataclasses
import time
from collections.abc import Iterator
from typing import Any

from shardscope.plan.state import Progress
from shardscope.pytorch.readers.base import Reader

_MOST_AT_ONCE = 64


class SamplePass:
    def __init__(self, progress: Progress, worker: int, reader: Reader, batch_size: int | None) -> None:
        self._start, self._worker, self._batch_size = progress, str(worker), batch_size
        self._reader: Reader | None = reader
        # Samples are made several at once, so the place is a cursor and how many were given beyond it.
        self._cursor, self._beyond = reader.cursor, progress.cursors.get("beyond", 0)

    def progress(self) -> Progress:
        return dataclasses.replace(self._start, cursors={self._worker: self._cursor, "beyond": self._beyond})

    def samples(self) -> Iterator[Any]:
        reader, self._reader = self._reader, None  # only the iterator may keep it alive
        assert reader
        return self._generate(reader)

    def _generate(self, reader: Reader) -> Iterator[Any]:
        count, given_before = self._batch_size or 1, self._beyond
        with contextlib.closing(reader):
            while True:
                cursor, began = reader.cursor, time.perf_counter()
                samples = reader.take(count)
                if samples is None:
                    return
                # Cheap samples come many at once, unless the count would decide what fills a gap.
                if not self._batch_size and not reader.may_skip:
                    count = (
                        min(2 * count, _MOST_AT_ONCE)
                        if time.perf_counter() - began < 0.002
                        else max(count // 2, 1)
                    )
                for at in range(given_before, len(samples)):
                    self._cursor, self._beyond = cursor, at + 1
                    yield samples[at]
                given_before = max(given_before - len(samples), 0)
