"""Collates samples, and says which field of which sample is at fault when that fails."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from shardscope.errors import ConfigurationError
from shardscope.pipeline.calls import Caller
from shardscope.pipeline.items import Item, described
from shardscope_telemetry.emit import events

Collate = Callable[[Any], Any]


class CollateError(ConfigurationError, TypeError, RuntimeError, KeyError):
    """Also each of the errors that torch's own collation raises."""

    __str__ = Exception.__str__  # KeyError's would quote the message


@dataclass(frozen=True)
class Collation:
    function: Collate
    default: Collate  # torch's, which the user's function may call too
    batched: bool  # whether the function takes a list of samples, or one
    whole: bool = False  # each item is a list of samples already

    def __call__(self, items: list[Item], call: Caller) -> Any:
        one = self.whole or not self.batched
        try:
            batch = call.together((lambda values: self.function(values[0])) if one else self.function, items)
        except Exception as error:
            if self.whole:
                items = list(zip(items[0][0], items[0][1][-1], strict=False))
            fault = self._fault(items) if self.batched else None
            if fault and self.function is self.default:
                raise CollateError(fault) from error
            error.add_note(
                f"collate_fn failed on the batch that starts with the sample {described(items[0][1])}."
            )
            if fault and str(error) in fault:
                error.add_note(fault)
            raise
        if self.function is self.default and not one and isinstance(batch, dict):
            _warn_of_lost_fields(batch, items, call.dataset)
        return batch

    def _fault(self, items: list[Item]) -> str | None:
        values, path = [value for value, _ in items], ""
        if (error := self._error(values)) is None:
            return None
        while inner := next((each for each in fields_of(values) if self._error(each[1])), None):
            path, values = path + inner[0], inner[1]
        error = self._error(values) or error
        # A value that fails by itself, or else the first that does not go with the first of the batch.
        alone = next((at for at, value in enumerate(values) if self._error([value])), None)
        at = (
            alone
            if alone is not None
            else next((n for n, v in enumerate(values) if self._error([values[0], v])), 0)
        )
        where = f"The field {path} of the sample" if path else "The sample"
        other = "" if alone is not None else f", but in {described(items[0][1])} {_shown(values[0])}"
        return (
            f"{where} {described(items[at][1])} cannot be put in a batch: it is {_shown(values[at])}{other}. "
            f"{_advice(values[at], alone is not None)} ({type(error).__name__}: {error})"
        )

    def _error(self, values: list[Any]) -> Exception | None:
        try:
            self.default(values)
        except Exception as error:
            return error
        return None


def fields_of(values: list[Any]) -> list[tuple[str, list[Any]]]:
    """Each field that all the values have, as it would be written after their name, with its values."""
    with contextlib.suppress(TypeError):
        if all(isinstance(value, Mapping) for value in values):
            keys = [key for key in values[0] if all(key in value for value in values)]
            return [(f"[{key!r}]", [value[key] for value in values]) for key in keys]
        if all(isinstance(value, list | tuple) and len(value) == len(values[0]) for value in values):
            return [(f"[{at}]", list(column)) for at, column in enumerate(zip(*values, strict=True))]
    return []


def _shown(value: Any) -> str:
    kind = type(value).__name__
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        return f"a {kind} of shape {tuple(value.shape)} and type {value.dtype}"
    if isinstance(value, Mapping):
        return f"a {kind} with the fields {list(value)}"
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return f"a {kind} of {len(value)} items"
    return "None" if value is None else f"of type {kind}"


def _advice(value: Any, fails_alone: bool) -> str:
    if hasattr(value, "getbands"):
        return "Resize the image and make it an array in transform=, as in np.array(image.convert('RGB'))."
    if value is None:
        return "Fill it in or drop it in transform=, filter() such samples out, or pass a collate_fn."
    if fails_alone:
        return "Drop it or make it a number, text or an array in transform=, or pass a collate_fn."
    return "Make the samples alike in transform=, or pass a collate_fn that pads them."


def _warn_of_lost_fields(batch: dict[Any, Any], items: list[Item], dataset: str) -> None:
    """torch takes the fields of the first sample, and passes over any more that the others have."""
    for value, id in items:
        if len(value) > len(batch):
            events.note(
                "warning",
                "A field is left out of a batch, because the batch's first sample lacks it. Give all "
                "samples the same fields in transform=, or pass a collate_fn.",
                dataset=dataset,
                field=next(key for key in value if key not in batch),
                sample=id[0],
                url=id[1],
            )
            return
