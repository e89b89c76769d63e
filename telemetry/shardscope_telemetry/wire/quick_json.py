"""JSON for spans, which are written twice and read once on their way out, with the GIL held each time.

orjson is several times as quick as the standard library, but refuses file names that are not UTF-8.
"""

import json
from typing import Any

import orjson


def _plain(value: Any) -> Any:
    return list(value) if isinstance(value, tuple) else float(value)  # named tuples, and numpy's numbers


def line(document: object) -> bytes:
    try:
        return orjson.dumps(document, _plain, orjson.OPT_APPEND_NEWLINE)
    except orjson.JSONEncodeError:
        return json.dumps(document, separators=(",", ":"), default=_plain).encode() + b"\n"


def loads(text: bytes | bytearray) -> Any:
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError:
        return json.loads(text)
