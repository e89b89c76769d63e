"""Records become samples: decoding, the user's transform, and what happens when either fails."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from shardscope.errors import ConfigurationError, CorruptDataError, TransformError
from shardscope.formats.base import Damaged
from shardscope.plan import stable
from shardscope.plan.sequence import Piece, Window
from shardscope.pytorch.indexed_feed import indexed_feed
from shardscope.pytorch.scan_feed import ScanOrder, scan_feed
from shardscope.sources.source import Source
from shardscope_telemetry import catalogue
from shardscope_telemetry.emit import events, stages

_NEARLY_ALL = 0.9
_FIRST_SUSPICION = 100  # skipped samples
_PROBES, _PROBE_SAMPLES = 8, 32


@dataclass(frozen=True)
class Ingredient:
    """A source, and all that the user said about reading it."""

    source: Source
    transform: Callable[[Any], Any] | None
    skip: bool
    seed: int
    window_bytes: int | None


@dataclass(frozen=True)
class Skipped:
    """Holds the place of a sample that `on_error="skip"` left out."""

    reason: str
    message: str


class SampleMaker:
    def __init__(self, ingredient: Ingredient) -> None:
        self.name = ingredient.source.name
        self._ingredient = ingredient
        self._decode = ingredient.source.format.decoder()
        self._seen = self._skipped = 0
        self._suspicion_at = _FIRST_SUSPICION

    def make(self, records: list[Any]) -> list[Any]:
        """One sample or `Skipped` for each record. Call it in the parse stage."""
        samples = self._converted(records)
        skipped = (
            [sample for sample in samples if sample.__class__ is Skipped] if self._ingredient.skip else []
        )
        for each in skipped:
            events.add(catalogue.SAMPLES_SKIPPED, dataset=self.name, reason=each.reason)
            events.note(
                "warning", "Skipped a sample.", dataset=self.name, reason=each.reason, cause=each.message
            )
        self._seen, self._skipped = self._seen + len(samples), self._skipped + len(skipped)
        if self._skipped >= self._suspicion_at:
            self._suspicion_at *= 2
            self.fail_if_nearly_all_bad()
        return samples

    def fail_if_nearly_all_bad(self) -> None:
        if not self._skipped or self._skipped < _NEARLY_ALL * self._seen:
            return
        # One worker may simply have drawn the one bad shard, so look at the dataset elsewhere too.
        probed = self._converted(_records_from_all_over(self._ingredient.source))
        bad = [sample for sample in probed if isinstance(sample, Skipped)]
        if bad and len(bad) >= _NEARLY_ALL * len(probed):
            raise CorruptDataError(
                f'Nearly all samples of {self.name!r} are bad, which on_error="skip" will not hide: '
                f"{self._skipped} of {self._seen} so far, and {len(bad)} of {len(probed)} tried across the "
                f"dataset. For example: {bad[0].message}"
            )

    def _converted(self, records: list[Any]) -> list[Any]:
        samples = records
        if Damaged in set(map(type, records)):
            samples = [self._failed(r.error(r.message)) if isinstance(r, Damaged) else r for r in records]
        if self._decode:
            samples = self._each(self._decode, samples, records, CorruptDataError, "cannot be decoded")
        if self._ingredient.transform:
            clock = stages.clock()
            clock.switch("transform")
            samples = self._each(
                self._ingredient.transform, samples, records, TransformError, "failed in the transform"
            )
            clock.switch("parse")
        return samples

    def _each(
        self,
        function: Callable[[Any], Any],
        samples: list[Any],
        records: list[Any],
        kind: type[Exception],
        what: str,
    ) -> list[Any]:
        results, origin, clock = [], self._ingredient.source.format.origin, stages.clock()
        for sample, record in zip(samples, records, strict=True):
            if sample.__class__ is not Skipped:
                name, clock.url = _, url = origin(record)  # now, since the function may change the record
                try:
                    sample = function(sample)
                except ConfigurationError:
                    raise  # a missing extra, say: skipping would only hide it
                except Exception as cause:
                    error = kind(f"Sample {name!r} of {url} {what}: {type(cause).__name__}: {cause}")
                    if isinstance(cause, KeyError) and isinstance(record, dict) and "__key__" in record:
                        error = kind(
                            f"{error}. It has {list(record)}; do its other members lie apart in the tar?"
                        )
                    error.__cause__ = cause
                    if kind is CorruptDataError:
                        self._ingredient.source.doubt(url)
                    sample = self._failed(error)
            results.append(sample)
        return results

    def _failed(self, error: Exception) -> Skipped:
        if not self._ingredient.skip:
            raise error
        return Skipped("transform" if isinstance(error, TransformError) else "corrupt", str(error))


def _records_from_all_over(source: Source) -> list[Any]:
    records = []
    for number in stable.permutation(len(source.manifest or source.files), "probe")[:_PROBES].tolist():
        if source.manifest:
            chosen = stable.permutation(source.manifest.microshard(number).samples, "probe")[:_PROBE_SAMPLES]
            chosen.sort()
            feed = indexed_feed(source, iter([Window([Piece(number, chosen)], None, 0)]), budget=1)
        else:
            feed = scan_feed(source, ScanOrder([number], (), None, cycle=False), readers=_PROBES)
        with contextlib.closing(feed):
            records += feed.take(_PROBE_SAMPLES)
    return records
