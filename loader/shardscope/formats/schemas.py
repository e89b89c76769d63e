"""Warnings about Parquet and Arrow columns that will not come as the user expects."""

from collections import Counter
from typing import Any

from shardscope.decoding.arrow_values import nested_fields, pyarrow
from shardscope_telemetry.emit import events

Columns = dict[str, Any]  # Arrow types by name

# These come with all that they hold: Arrow's own extension types, and Hugging Face's nested lists.
_UNDERSTOOD = ("arrow.", "datasets.")


class SchemaCheck:
    """Compares each file with the first, and warns once about each column."""

    def __init__(self, format: str) -> None:
        self._format = format
        self._first: tuple[str, Columns] | None = None
        self._warned: set[tuple[str, str]] = set()

    def add(self, url: str, fields: list[Any]) -> None:
        columns = {field.name: field.type for field in fields}
        first_url, first = self._first = self._first or (url, columns)
        if len(columns) < len(fields):
            name = Counter(field.name for field in fields).most_common(1)[0][0]
            self._warn(
                f"One {self._format} file has two columns of one name, and only the last is read.",
                name,
                url=url,
            )
        names = first | columns if first != columns else ()
        if differing := [name for name in names if _shown(first, name) != _shown(columns, name)]:
            self._warn(
                f"{self._format} files differ in their columns, and so will their samples. Choose those that "
                "they share with columns=, or even them out in a transform.",
                ", ".join(differing),
                url=url,
                here=_shown(columns, differing[0]),
                other_url=first_url,
                there=_shown(first, differing[0]),
            )
        for field in fields:
            for name in map(_extension_name, nested_fields(field)):
                if name and not name.startswith(_UNDERSTOOD):
                    self._warn(
                        "A column has an extension type that is not known here, and comes as it is "
                        "stored: a tensor flat, say. Restore it with a function in decode=.",
                        field.name,
                        url=url,
                        type=name,
                    )

    def _warn(self, message: str, column: str, **details: str) -> None:
        if (message, column) not in self._warned:
            self._warned.add((message, column))
            events.note("warning", message, column=column, **details)


def _shown(columns: Columns, name: str) -> str:
    return _plain_name(columns[name]) if name in columns else "missing"


def _plain_name(kind: Any) -> str:
    """The same for types that give the same values, such as `string` and `large_string`."""
    types = pyarrow().types
    if types.is_dictionary(kind):
        return _plain_name(kind.value_type)
    if types.is_struct(kind):
        return f"struct<{', '.join(sorted(f'{field.name}: {_plain_name(field.type)}' for field in kind))}>"
    if types.is_map(kind):
        return f"map<{_plain_name(kind.key_type)}, {_plain_name(kind.item_type)}>"
    if types.is_list(kind) or types.is_large_list(kind):
        return f"list<{_plain_name(kind.value_type)}>"
    return str(kind).removeprefix("large_").removesuffix("_view")


def _extension_name(field: Any) -> str:
    stored = (field.metadata or {}).get(b"ARROW:extension:name", b"")
    return str(getattr(field.type, "extension_name", stored.decode(errors="replace")))
