"""Calls a function on samples, and deals with its failures."""

import contextlib
import difflib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, cast

from shardscope.errors import ConfigurationError, ShardscopeError, TransformError
from shardscope.pipeline.items import Item, SampleId, derived_id, described, short_id
from shardscope.pipeline.stages import seeding
from shardscope.pipeline.stages.context import Context
from shardscope_telemetry import catalogue
from shardscope_telemetry.emit import events, stages
from shardscope_telemetry.wire.status import ALL_ITEMS, NO_ITEM


class KillingSampleError(TransformError, RuntimeError):
    """Also a RuntimeError, which is what torch raises when a worker dies."""


class Skipped:
    """Holds the place of a sample that `on_error="skip"` left out: a *gap*."""


@dataclass
class Failures:
    count: int = 0
    example: str = ""
    url: str = ""  # of the latest


@dataclass
class Caller:
    context: Context
    dataset: str
    what: str  # as in "Sample 'a' of URL failed in the transform"
    skips: Callable[[SampleId], bool]
    error: type[ShardscopeError] = TransformError
    failures: Failures = field(default_factory=Failures)
    scope: int | None = None  # what its random draws are seeded from; None if they have been seeded already
    mixing_seed: int | None = None  # for a stage that mixes its outputs; None keeps them in order
    _calls: int = 0
    _derived: int = 0

    def for_span(self, scope: int, is_shuffled: bool) -> "Caller":
        return replace(self, scope=scope, mixing_seed=scope if is_shuffled else None)

    def seed(self) -> None:
        """Before each run of the user's code, since other code draws in between."""
        if self.scope is not None:
            seeding.seed(self.scope, self._calls)
            self._calls += 1

    def derived_id(self, ids: list[SampleId]) -> SampleId:
        """For a stage's next output. A replay of the span gives it the same, and no other output has it."""
        self._derived += 1
        return derived_id(ids, (self.scope or 0) + self._derived)

    def each(self, function: Callable[[Any], Any], items: list[Item]) -> list[Item]:
        """One result or `Skipped` for each item."""
        items, index = self.without_fatal(items), self.context.in_hand.index
        self.context.in_hand.hold(items)
        self.seed()
        results, at = items.copy(), 0
        for value, id in items:
            index[0] = at
            try:
                # Most functions edit the sample in place, and then its item can stay.
                if type(value) is not Skipped and (result := function(value)) is not value:
                    results[at] = result, id
            except Exception as cause:
                results[at] = self.failed(id, cause, value), id
            at += 1  # noqa: SIM113 (enumerate would make this loop a tenth slower)
        self.let_go()
        return results

    @property
    def id_in_hand(self) -> SampleId:
        """For the function that `each` is calling."""
        in_hand = self.context.in_hand
        return cast(SampleId, in_hand.items[in_hand.index[0]][1])

    def together(self, function: Callable[[list[Any]], Any], items: list[Item]) -> Any:
        """One call for all. If that has killed workers, each is first tried alone, to find which."""
        in_hand = self.context.in_hand
        if self.context.fatal and (short_id(items[0][1]), True) in self.context.fatal:
            self.each(lambda value: _ignoring_errors(function, [value]), items)
        in_hand.hold(items)
        self.seed()
        in_hand.index[0], stages.clock().url = ALL_ITEMS, items[0][1][1]
        try:
            return function([value for value, _ in items])
        finally:
            self.let_go()

    def pick_up(self, id: SampleId) -> Skipped | None:
        """For a stage that calls the user's code itself, which it must not if this gives `Skipped`."""
        items = self.without_fatal([(None, id)])
        self.context.in_hand.hold(items)
        self.context.in_hand.index[0], stages.clock().url = 0, id[1]
        return cast(Skipped | None, items[0][0])

    def let_go(self) -> None:
        self.context.in_hand.index[0], self.context.in_hand.items = NO_ITEM, ()

    def without_fatal(self, items: list[Item]) -> list[Item]:
        """Samples that kill workers never get as far as the user's code again."""
        fatal = self.context.fatal

        def checked(value: Any, id: SampleId) -> Item:
            if value.__class__ is Skipped or (how := fatal.get((short_id(id), False))) is None:
                return value, id
            return self.refused(id, KillingSampleError(f"Sample {described(id)} {how}")), id

        return [checked(*item) for item in items] if fatal else items

    def failed(self, id: SampleId, cause: Exception, value: Any = None) -> Skipped:
        if isinstance(cause, ConfigurationError):
            raise cause  # a missing extra, say: skipping would only hide it
        message = f"Sample {described(id)} {self.what}: {type(cause).__name__}: {cause}"
        if isinstance(cause, KeyError) and isinstance(value, dict):
            message += f". It has {list(value)}"
            if alike := difflib.get_close_matches(str(cause).strip("'"), list(map(str, value)), 1):
                message += f", so it may call that field {alike[0]!r}."
            elif "__key__" in value:
                message += ". If the field's name is right, the sample's members may lie apart in the tar."
        error = self.error(message)
        error.__cause__ = cause
        return self.refused(id, error)

    def refused(self, id: SampleId, error: Exception) -> Skipped:
        """Raises the error, unless the sample's dataset skips bad ones."""
        self.failures.count += 1
        self.failures.example, self.failures.url = str(error), id[1]
        if not self.skips(id):
            self.let_go()
            raise error
        if not self.context.is_aside:
            reason = "transform" if isinstance(error, TransformError) else "corrupt"
            events.add(catalogue.SAMPLES_SKIPPED, dataset=self.dataset, reason=reason)
            events.note(
                "warning", catalogue.SKIPPED_A_SAMPLE, dataset=self.dataset, reason=reason, cause=str(error)
            )
        return Skipped()


def _ignoring_errors(function: Callable[[Any], Any], argument: Any) -> None:
    with contextlib.suppress(Exception):
        function(argument)
