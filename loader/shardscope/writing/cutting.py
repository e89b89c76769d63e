"""Cuts one shard into microshards, hashing its bytes as the format reads them."""

import contextlib
import dataclasses
import hashlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence

from shardscope.errors import CorruptDataError
from shardscope.formats.base import Damaged, Position, ScannedFormat
from shardscope.plan.manifest import BLOCK_BYTES, Blocks, Entry, Microshard
from shardscope.storage.base import ObjectInfo
from shardscope.stream.client import Client
from shardscope.stream.operation import Cancellation
from shardscope.stream.read_ahead import ChunkedObjects
from shardscope.writing.blocks import BlockRecorder
from shardscope_telemetry.emit import events

SHARDS_AT_ONCE = 4
_STEP = 1 << 20  # the most that a microshard runs over its size, unless its last sample is larger


def cut(
    client: Client,
    format: ScannedFormat,
    file: ObjectInfo,
    count: int,
    skip: bool,
    advance: Callable[[int], None],
    within: Cancellation,
) -> tuple[list[Microshard], Blocks | None]:
    settings = dataclasses.replace(
        client.read_ahead, budget_bytes=client.read_ahead.share(None, SHARDS_AT_ONCE)
    )
    with contextlib.closing(ChunkedObjects(client, [(file, 0)], settings, within=within)) as objects:
        tap = Tap(objects.next_object(), advance)
        recorder = BlockRecorder(BLOCK_BYTES)
        microshards = microshards_of(format, tap, file.url, file.size or 0, count, skip, recorder)
    return microshards, recorder.blocks() if _is_worth_blocks(microshards) else None


def lacks_blocks(entry: Entry) -> bool:
    """Whether it is a large compressed shard that the first release indexed, without block hashes."""
    return entry[0].blocks is None and _is_worth_blocks(entry[1])


def _is_worth_blocks(microshards: Sequence[Microshard]) -> bool:
    return any(each.plain and each.length > 2 * BLOCK_BYTES for each in microshards)


class Tap:
    """Passes chunks on, and keeps those that have not been hashed yet."""

    def __init__(self, chunks: Iterable[memoryview], advance: Callable[[int], None]) -> None:
        self._chunks = iter(chunks)
        self._advance = advance
        self._kept: deque[memoryview] = deque()
        self._hashed = 0
        self.recorder: BlockRecorder | None = None  # gets the bytes too, as they are hashed
        self._digest = hashlib.sha256()

    def __iter__(self) -> Iterator[memoryview]:
        return self

    def __next__(self) -> memoryview:
        chunk = next(self._chunks)
        self._kept.append(chunk)
        self._advance(len(chunk))
        return chunk

    def hash_up_to(self, offset: int) -> None:
        while self._kept and self._hashed < offset:
            chunk = self._kept.popleft()
            part, rest = chunk[: offset - self._hashed], chunk[offset - self._hashed :]
            self._digest.update(part)
            if self.recorder:
                self.recorder.update(part)
            self._hashed += len(part)
            if rest:
                self._kept.appendleft(rest)

    def take_hash(self) -> str:
        digest, self._digest = self._digest, hashlib.sha256()
        return digest.hexdigest()


def microshards_of(
    format: ScannedFormat,
    tap: Tap,
    url: str,
    size: int,
    count: int,
    skip: bool,
    recorder: BlockRecorder | None = None,
) -> list[Microshard]:
    """At most `count`, which cover the shard to its last byte. A compressed shard makes just one."""
    microshards: list[Microshard] = []
    first = reached = Position()
    samples = 0

    def close(end: int, plain: int = 0) -> None:
        microshards.append(
            Microshard(first.offset, end - first.offset, samples, 0, first.mark, plain, tap.take_hash())
        )

    step, on_frame = min(max(size // count // 8, 1), _STEP), recorder.frame_at if recorder else None
    for run in format.for_indexing().scan(tap, url, Position(), step, on_frame=on_frame):
        records = [record for record in run.records if _keeps_its_place(record, skip)]
        if (
            records
            and samples
            and not reached.compressed
            and reached.offset >= size * (len(microshards) + 1) / count
        ):
            close(reached.offset)
            first, samples = reached, 0
        samples, reached = samples + len(records), run.end
        if recorder and reached.compressed:
            tap.recorder = recorder
            recorder.record_at(reached, samples)
        tap.hash_up_to(size if reached.compressed else reached.offset)
    tap.hash_up_to(size)
    for _ in tap:
        tap.hash_up_to(size)
    close(size, reached.offset if reached.compressed else 0)
    return microshards


def _keeps_its_place(record: object, skip: bool) -> bool:
    if not isinstance(record, Damaged):
        return True
    if record.spoils_shard:
        raise CorruptDataError(record.message)
    if not skip:
        raise CorruptDataError(f"{record.message} Mend the shard, or index the rest with --on-error skip.")
    if record.ends_shard:
        events.note("warning", "The rest of a shard is left out of the manifest.", cause=record.message)
    return not record.ends_shard
