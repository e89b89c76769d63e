"""What reading with and without a manifest have in common."""

import contextlib
from typing import Any

from shardscope.pytorch.recipe import Recipe
from shardscope.pytorch.samples import SampleMaker, Skipped
from shardscope.pytorch.windows import Feed
from shardscope_telemetry import catalogue
from shardscope_telemetry.emit import events, stages

ENDLESS = 1 << 60


class Reader:
    """Does no I/O before the first `take`. Built again from its `cursor`, it goes on where it stood."""

    def __init__(self, recipe: Recipe) -> None:
        self.gaps = 0  # positions of the last `take` whose own sample was skipped
        self._recipe = recipe
        self._makers = [SampleMaker(each) for each in recipe.ingredients]
        self._given_by = [events.tally(catalogue.SAMPLES, dataset=maker.name) for maker in self._makers]
        self._feeds = contextlib.ExitStack()
        self.may_skip = any(each.skip for each in recipe.ingredients)

    @property
    def cursor(self) -> Any:
        raise NotImplementedError

    def take(self, count: int) -> list[Any] | None:
        """The next `count` samples, or fewer where skipped ones leave gaps; None after the end."""
        clock = stages.clock()
        interrupted = clock.switch("parse", self._recipe.name)
        try:
            samples = self._take(count)
            if samples is None:
                for maker in self._makers:
                    maker.fail_if_nearly_all_bad()
            return samples
        finally:
            clock.switch(interrupted)

    def close(self) -> None:
        self._feeds.close()
        for each in self._recipe.ingredients:
            each.source.client.close_idle()

    def _take(self, count: int) -> list[Any] | None:
        raise NotImplementedError

    def _opened(self, feed: Feed) -> Feed:
        self._feeds.callback(feed.close)
        return feed

    def _made(self, sources: list[int] | None, records: list[Any]) -> list[Any]:
        """The samples that are not skipped. `sources` says whose each record is, in a mix."""
        if sources is None:
            return self._counted(0, self._makers[0].make(records), drop=True)
        made = {}
        for source in sorted(set(sources)):
            own = [record for owner, record in zip(sources, records, strict=True) if owner == source]
            made[source] = iter(self._counted(source, self._makers[source].make(own), drop=False))
        return [sample for source in sources if (sample := next(made[source])).__class__ is not Skipped]

    def _counted(self, source: int, samples: list[Any], drop: bool) -> list[Any]:
        good = [each for each in samples if each.__class__ is not Skipped] if self.may_skip else samples
        self._given_by[source].add(len(good))
        return good if drop else samples

    def _repeated(self, count: int, reason: str, dataset: str | None = None) -> None:
        if count:
            events.add(catalogue.SAMPLES_REPEATED, count, dataset=dataset or self._recipe.name, reason=reason)
