"""The header that every stored JSON format starts with."""

import contextlib
import dataclasses
import json
import typing
from collections.abc import Iterator
from typing import Any, TypeVar

from shardscope.errors import ConfigurationError, CorruptDataError

T = TypeVar("T")


def header(kind: str, version: int) -> dict[str, Any]:
    return {"shardscope": kind, "version": version}


def check_header(document: object, kind: str, newest: int, what: str) -> dict[str, Any]:
    """The document, if it is of this kind and of a version that this release can read."""
    if not isinstance(document, dict) or document.get("shardscope") != kind:
        raise ConfigurationError(f"{what} is not a shardscope {kind}.")
    if document.get("version") not in range(1, newest + 1):
        raise ConfigurationError(
            f"{what} is a {kind} of version {document.get('version')!r}, and this release reads up to "
            f"version {newest}. Upgrade shardscope."
        )
    return document


@contextlib.contextmanager
def parsing(text: str | bytes, kind: str, newest: int) -> Iterator[dict[str, Any]]:
    """The fields of a JSON document. Whatever goes wrong in the block is put down to the document."""
    try:
        fields = check_header(json.loads(text), kind, newest, "This document")
        yield {name: value for name, value in fields.items() if name not in ("shardscope", "version")}
    except (ValueError, LookupError, TypeError) as error:
        raise CorruptDataError(f"This {kind} is damaged: {error}.") from None


def typed(document: T, but_for: str | None = None) -> T:
    """A dataclass just read from JSON, if its plain fields are of the types that it declares."""
    for field in dataclasses.fields(typing.cast(Any, document)):
        if field.name == but_for:
            continue
        value, wanted = getattr(document, field.name), int | float if field.type is float else field.type
        if typing.get_origin(wanted) is not tuple and not isinstance(value, typing.cast(type, wanted)):
            raise TypeError(f"{field.name} cannot be {value!r}")
    return document
