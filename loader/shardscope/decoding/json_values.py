"""JSON text to values, and back."""

import decimal
import json
import math
import re
from typing import Any

_LONG_EXPONENT = re.compile(r"e[+-]?\d{3}")


def _number(text: str) -> float | decimal.Decimal:
    """A float, unless that would be infinite or zero and the number is not."""
    value = float(text)
    if (value and -math.inf < value < math.inf) or text == "0.0":
        return value
    return decimal.Decimal(text) or value


_checking_numbers = json.JSONDecoder(parse_float=_number).decode


def from_text(text: str) -> Any:
    # Where floats are many, as in an embedding, one search of the text is far quicker than a call for each.
    middle = len(text) // 2
    many_floats = middle > 128 and text.count(".", middle, middle + 128) > 4
    if many_floats and not _LONG_EXPONENT.search(text.replace("E", "e")):
        return json.loads(text)
    return _checking_numbers(text)


def from_bytes(data: bytes) -> Any:
    return from_text(data.decode(json.detect_encoding(data), "surrogatepass"))


def encoded(value: Any) -> bytes:
    data = json.dumps(value, default=_as_list).encode()
    _check_keys(value)
    return data


def _as_list(value: Any) -> Any:
    is_time = getattr(getattr(value, "dtype", None), "kind", "") in ("m", "M")  # `tolist` drops the unit
    if is_time or not hasattr(value, "tolist"):
        raise TypeError(f"JSON has no form for {value.dtype if is_time else type(value).__name__}")
    return value.tolist()


def _check_keys(value: Any) -> None:
    if isinstance(value, dict):
        for key in value:
            if not isinstance(key, str):
                raise TypeError(f"JSON would turn the key {key!r} into text; make it text yourself")
        value = list(value.values())
    if isinstance(value, list | tuple):
        for item in value:
            if isinstance(item, dict | list | tuple):
                _check_keys(item)
