"""Collates samples, and says which field of which sample is at fault when that fails."""

import contextlib
import itertools
import numbers
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any

from shardscope.errors import ConfigurationError
from shardscope.pipeline.items import Item, described
from shardscope.pipeline.stages.calls import Caller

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
    draws: bool = True  # the function is the user's, who may draw from the global generators

    def __call__(self, items: list[Item], call: Caller) -> Any:
        one = self.whole or not self.batched
        try:
            batch = call.together((lambda values: self.function(values[0])) if one else self.function, items)
        except Exception as error:
            if self.whole:
                items = _samples_in(items[0])
            fault = self._fault(items) if self.batched or self.whole else None
            if fault and self.function is self.default:
                raise CollateError(fault) from error
            error.add_note(
                f"collate_fn failed on the batch that starts with the sample {described(items[0][1])}."
            )
            if fault and str(error) in fault:
                error.add_note(fault)
            raise
        if self.function is self.default and (self.batched or self.whole):
            items = _samples_in(items[0]) if self.whole else items
            return self._checked(batch, [value for value, _ in items], "", items)
        return batch

    def _checked(self, batch: Any, values: Sequence[Any], path: str, items: list[Item]) -> Any:
        """torch goes by the first value: it drops the fields that this lacks, and lets all follow text."""
        types, first = set(map(type, values)), values[0]
        if len(types) > 1 and len(set(map(_kind, types))) > 1:
            at = next(at for at, value in enumerate(values) if _kind(type(value)) != _kind(type(first)))
            raise CollateError(_unlike(path, items, values, at))
        if int in types and float in types:  # as JSON writes 1.0; after an int, torch would round to float32
            return self.default(list(map(float, values)))
        if isinstance(first, Mapping):
            if len(set(map(len, values))) > 1:
                at = next(at for at, value in enumerate(values) if len(value) != len(first))
                raise CollateError(_unlike(path, items, values, at))
            columns = [(key, [value[key] for value in values]) for key in first]
        elif isinstance(first, list | tuple) and not _is_one_plain_type(values):
            columns = list(enumerate(map(list, zip(*values, strict=True))))
        else:
            return batch
        for key, column in columns:
            checked = self._checked(batch[key], column, f"{path}[{key!r}]", items)
            if checked is not batch[key] and isinstance(batch, MutableMapping | list):
                batch[key] = checked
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
        return f"{_unlike(path, items, values, at, alone is not None)} ({type(error).__name__}: {error})"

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


def _advice(value: Any, usual: Any, fails_alone: bool) -> str:
    if hasattr(value, "getbands"):
        return "Resize the image and make it an array in transform=, as in np.array(image.convert('RGB'))."
    if value is None:
        return "Fill it in or drop it in transform=, filter() such samples out, or pass a collate_fn."
    if fails_alone:
        return "Drop it or make it a number, text or an array in transform=, or pass a collate_fn."
    if getattr(value, "ndim", None) != getattr(usual, "ndim", None):
        return "Give them the same dimensions in transform=: for images, use image.convert('RGB')."
    return "Make the samples alike in transform=, or pass a collate_fn that pads them."


def _unlike(path: str, items: list[Item], values: Sequence[Any], at: int, fails_alone: bool = False) -> str:
    where = f"The field {path} of the sample" if path else "The sample"
    other = "" if fails_alone else f", but in {described(items[0][1])} {_shown(values[0])}"
    return (
        f"{where} {described(items[at][1])} cannot be put in a batch: it is {_shown(values[at])}{other}. "
        f"{_advice(values[at], values[0], fails_alone)}"
    )


def _samples_in(batch: Item) -> list[Item]:
    return list(zip(batch[0], batch[1][-1], strict=False))


def _kind(of: type) -> object:
    """The same for types that may share a column."""
    if issubclass(of, str | bytes):
        return str if issubclass(of, str) else bytes
    if issubclass(of, numbers.Number) or hasattr(of, "dtype"):
        return numbers.Number
    return next((kind for kind in (Mapping, Sequence) if issubclass(of, kind)), of)


def _is_one_plain_type(lists: Sequence[Any]) -> bool:
    """Spares long lists of tokens a look at each position."""
    return set(map(type, itertools.chain.from_iterable(lists))) in ({int}, {float}, {str})
