"""`mix`."""

from collections.abc import Callable, Mapping
from typing import Any

from shardscope import checks
from shardscope.errors import ConfigurationError
from shardscope.formats.base import ScannedFormat
from shardscope.plan import stable
from shardscope.pytorch.dataset import StreamingDataset
from shardscope.pytorch.recipe import Recipe
from shardscope.sources.discovery import UNUSED_MANIFESTS
from shardscope_telemetry.emit import events
from shardscope_telemetry.loaders import loaders
from shardscope_telemetry.redact import printable


def mix(
    datasets: Mapping[StreamingDataset, float],
    seed: int = 0,
    *,
    until: str = "first",
    batch_size: int | None = None,
    uneven: str | None = None,
    batches_per_epoch: int | None = None,
    name: str = "mix",
) -> StreamingDataset:
    """Blend datasets by weight, sample by sample.

    An epoch ends when the `"first"` dataset runs out; with `until="all"` the smaller ones start over until
    each has been read once. Settings left out here are taken from the datasets.
    """
    checks.one_of("until", until, ("first", "all"))
    if (
        not isinstance(datasets, Mapping)
        or not datasets
        or not all(isinstance(d, StreamingDataset) for d in datasets)
    ):
        raise ConfigurationError(
            "mix() takes a dict of StreamingDatasets and their weights, as in mix({a: 3, b: 1})."
        )
    weights = tuple(
        checks.positive(f"The weight of {each.name!r}", weight) for each, weight in datasets.items()
    )
    for each in datasets:
        if (
            len(each._recipe.ingredients) > 1
            or each._lease
            or type(each).__iter__ is not StreamingDataset.__iter__
        ):
            raise ConfigurationError(
                f"{each.name!r} is a mix, has a lease or has its own __iter__. "
                "Mix plain datasets, all in one call."
            )

    def agreed(setting: str, given: Any, of: Callable[[StreamingDataset], Any]) -> Any:
        values = {of(each) for each in datasets} - {None}
        if given is None and len(values) > 1:
            raise ConfigurationError(
                f"The datasets of a mix disagree on {setting}: {sorted(values)}. Make them agree."
            )
        return next(iter(values), None) if given is None else given

    batches = agreed("batches_per_epoch", batches_per_epoch, lambda each: each._recipe.batches_per_epoch)
    mixed = StreamingDataset.__new__(StreamingDataset)
    mixed._configure(
        agreed("batch_size", batch_size, lambda each: each._batch_size),
        agreed("uneven", uneven, lambda each: each._uneven),
        batches,
        agreed("rank", None, lambda each: each._place[0]),
        agreed("world_size", None, lambda each: each._place[1]),
    )
    ingredients = tuple(each._recipe.ingredients[0] for each in datasets)
    view = stable.digest([each._recipe.view_id for each in datasets])[:32]
    recipe = Recipe(
        printable(name), view, ingredients, weights, checks.whole_number("seed", seed), until, batches
    )
    if not recipe.indexed and not all(isinstance(each.source.format, ScannedFormat) for each in ingredients):
        missing = next(each.source.name for each in ingredients if each.source.manifest is None)
        raise ConfigurationError(
            f"{missing!r} needs a manifest to join this mix. Run `shardscope index` on it."
        )
    if not recipe.indexed and any(each.source.manifest is not None for each in ingredients):
        events.note("warning", UNUSED_MANIFESTS, dataset=recipe.name)
    mixed._view = mixed._lease = None
    events.announce(recipe.name)
    loaders.get().parts[recipe.name].update(each.name for each in datasets)
    mixed._use(recipe)
    return mixed
