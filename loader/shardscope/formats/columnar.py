"""What Parquet and Arrow share: a sample is a row, of the columns that were asked for."""

import base64
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

from shardscope.decoding import hugging_face
from shardscope.decoding.arrow_values import pyarrow
from shardscope.errors import ConfigurationError
from shardscope.formats.arrow_rows import Row, row_decoder
from shardscope.formats.base import FormatOptions, names_in, own_decoders
from shardscope.formats.headers import HeaderReader, RemoteFile
from shardscope.formats.numbered import NumberedFormat, unchanged
from shardscope.formats.schemas import SchemaCheck
from shardscope.plan.manifest import Entry, Shard
from shardscope.storage.base import ObjectInfo


class ColumnarFormat(NumberedFormat):
    title: ClassVar[str]  # in messages
    options = ("columns", "decode")
    unit = "row"

    def __init__(self, options: FormatOptions) -> None:
        super().__init__(options)
        pyarrow()
        self.columns = names_in("columns", options.get("columns"), "text")
        self._decoders = own_decoders(options)

    def entry(self, file: RemoteFile) -> tuple[Any, Entry]:
        """The file's Arrow schema, and its entry in the manifest."""
        raise NotImplementedError

    def own_entries(
        self, headers: HeaderReader, files: Sequence[ObjectInfo], index: bytes | None
    ) -> Iterator[Entry]:
        check = SchemaCheck(self.title)
        for url, fields, entry in headers.each(files, self._examined):
            if entry[1]:
                check.add(url, fields)
            yield entry

    def value_decoder(self) -> Callable[[Any], Any]:
        return hugging_face.row_with_images

    def expect_columns(self, schema: Any, url: str) -> None:
        if missing := [name for name in self.columns or () if name not in schema.names]:
            raise ConfigurationError(f"{url} has no column {missing[0]!r}. It has {schema.names}.")

    def row_decoder(self, schema: Any) -> Callable[[Row], Row]:
        if self._decoders is None:
            return row_decoder(schema)
        declared = hugging_face.image_columns(schema.metadata)
        decoders: dict[str, Callable[[Any], Any]] = {
            field.name: functools.partial(hugging_face.with_images, declared=field.name in declared)
            for field in schema
            if "bytes: " in str(field.type)
        }
        decoders |= self._decoders
        return row_decoder(
            schema, lambda row: {name: decoders.get(name, unchanged)(value) for name, value in row.items()}
        )

    def _examined(self, file: RemoteFile) -> tuple[str, list[Any], Entry]:
        """The file's URL, the fields that will be read, and its entry."""
        if not file.size:
            return file.url, [], (Shard(file.name, 0), [])
        schema, entry = self.entry(file)
        return file.url, [field for field in schema if not self.columns or field.name in self.columns], entry


def schema_text(schema: Any) -> str:
    return base64.b64encode(schema.serialize()).decode()


@functools.lru_cache(maxsize=8)
def schema_from(text: str) -> Any:
    return pyarrow().ipc.read_schema(pyarrow().py_buffer(base64.b64decode(text)))
