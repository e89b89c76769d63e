"""Stages that look at samples one by one: map, map_batches, decode, filter and flat_map."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from shardscope.errors import ConfigurationError, CorruptDataError
from shardscope.pipeline.calls import Caller, Skipped
from shardscope.pipeline.items import Item, described
from shardscope.pipeline.stages.base import Chunks, Stage, rechunked
from shardscope.sources.source import Source
from shardscope_telemetry import catalogue
from shardscope_telemetry.redact import public_url

_FLAT_RUN = 16  # outputs at a time, since each may be far larger than its input
_END = object()


@dataclass(frozen=True)
class Map(Stage):
    kind, keeps_count = "map", True
    function: Callable[[Any], Any]

    def run(self, chunks: Chunks, call: Caller, was_full: Callable[[], bool]) -> Chunks:
        return (call.each(self.function, chunk) for chunk in chunks)


@dataclass(frozen=True)
class Decode(Stage):
    kind, keeps_count, error = "decode", True, CorruptDataError
    sources: tuple[Source, ...]

    def run(self, chunks: Chunks, call: Caller, was_full: Callable[[], bool]) -> Chunks:
        # Each source has its own format and options, such as whether it may be unpickled.
        decoders = [source.format.value_decoder() for source in self.sources]
        if len(decoders) == 1:
            return (call.each(decoders[0], chunk) for chunk in chunks)

        def decoded(sample: Any) -> Any:
            return decoders[self._source_numbers[call.url_in_hand]](sample)

        return (call.each(decoded, chunk) for chunk in chunks)

    @functools.cached_property
    def _source_numbers(self) -> dict[str, int]:
        """By the URL of each shard."""
        return {public_url(file.url): at for at, source in enumerate(self.sources) for file in source.files}


@dataclass(frozen=True)
class MapBatches(Stage):
    kind, keeps_count = "map_batches", True
    function: Callable[[list[Any]], Sequence[Any]]
    size: int

    @property
    def wanted_at_once(self) -> int:
        return self.size

    def settings(self) -> list[Any]:
        return [self.kind, self.size]

    def run(self, chunks: Chunks, call: Caller, was_full: Callable[[], bool]) -> Chunks:
        for chunk in rechunked(chunks, self.size):
            chunk = call.without_fatal(chunk)
            good = [item for item in chunk if item[0].__class__ is not Skipped]
            results = iter(self._mapped(good, call) if good else ())
            yield [item if item[0].__class__ is Skipped else next(results) for item in chunk]

    def _mapped(self, items: list[Item], call: Caller) -> list[Item]:
        try:
            results = call.together(self._checked, items)
        except ConfigurationError:
            raise
        except Exception as error:
            return self._mapped_after(error, items, call)
        return [(result, id) for result, (_, id) in zip(results, items, strict=True)]

    def _mapped_after(self, error: Exception, items: list[Item], call: Caller) -> list[Item]:
        """Tries each sample alone, to find those at fault."""
        failures = call.failures
        results = call.each(lambda value: self._checked([value])[0], items)
        if call.failures == failures:  # so it is the list that it cannot take, and skipping would not help
            raise call.error(
                f"The {len(items)} samples from {described(items[0][1])} on {call.what}, though each alone "
                f"does not: {type(error).__name__}: {error}"
            ) from error
        return results

    def _checked(self, values: list[Any]) -> Sequence[Any]:
        # Copies, since after a failure each is tried again, and the function may have edited it in place.
        results = self.function([each.copy() if type(each) in (dict, list) else each for each in values])
        count = len(values)
        is_list = hasattr(results, "__len__") and not isinstance(results, Mapping | str | bytes)
        if not is_list or len(results) != count:
            got = f"{len(results)} results" if is_list else f"a {type(results).__name__}"
            raise ConfigurationError(
                f"The stage {self.name!r} got a list of {count} samples and returned {got}. map_batches "
                "must return a list with one result for each sample, as in tokenizer(texts)['input_ids']; "
                "filter and flat_map change the count."
            )
        return results


@dataclass(frozen=True)
class Filter(Stage):
    kind = "filter"
    function: Callable[[Any], Any]

    def run(self, chunks: Chunks, call: Caller, was_full: Callable[[], bool]) -> Chunks:
        filtered, function = (
            call.context.tally(catalogue.SAMPLES_FILTERED, dataset=call.dataset),
            self.function,
        )
        for chunk in chunks:
            verdicts = call.each(lambda value: bool(function(value)), chunk)
            kept = [
                item if keep is True else (keep, id)
                for item, (keep, id) in zip(chunk, verdicts, strict=True)
                if keep
            ]
            filtered.add(len(chunk) - len(kept))
            yield kept


@dataclass(frozen=True)
class FlatMap(Stage):
    kind = "flat_map"
    function: Callable[[Any], Iterable[Any]]

    def run(self, chunks: Chunks, call: Caller, was_full: Callable[[], bool]) -> Chunks:
        for chunk in chunks:
            ready: list[Item] = []
            call.seed()
            for item in chunk:
                for output in self._outputs_of(item, call):
                    ready.append(output)
                    if len(ready) == _FLAT_RUN:
                        call.let_go()
                        yield ready
                        ready = []
                        call.seed()
            call.let_go()
            yield ready

    def _outputs_of(self, item: Item, call: Caller) -> Iterator[Item]:
        """If the function fails on the way, or kills its worker, what it gave before that stands."""
        outputs = self._called(item, call)
        while not (skipped := call.pick_up(id := call.derived_id([item[1]]))):
            if (output := next(outputs, _END)) is _END:
                return
            yield output, id
        yield skipped, id

    def _called(self, item: Item, call: Caller) -> Iterator[Any]:
        value, id = item
        try:
            outputs = self.function(value)
            if isinstance(outputs, Mapping | str | bytes) or not isinstance(outputs, Iterable):
                raise ConfigurationError(
                    f"The stage {self.name!r} returned a {type(outputs).__name__}. flat_map must return a "
                    "list of samples, which may be empty, or yield them; map gives just one."
                )
            yield from outputs
        except Exception as cause:
            yield call.failed(id, cause, value)
