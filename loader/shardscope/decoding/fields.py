"""The values of named fields, such as `jpg` or `meta.json.gz`: from bytes by extension, and back."""

import functools
import gzip
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from shardscope.decoding import arrays, images, json_values, pickles, sizes
from shardscope.errors import ConfigurationError
from shardscope_telemetry.emit import stages

Decode = Callable[[bytes], Any]
_LARGE_BYTES = 4096  # a smaller field takes less time to decode than to tell of


def dict_decoder(names: Sequence[Any], decoders: Sequence[Decode]) -> Callable[[list[bytes]], dict[Any, Any]]:
    return lambda values: dict(zip(names, map(operator.call, decoders, values), strict=False))


class FieldDecoder:
    """Decodes the fields of a tar sample that are bytes. Those with an unknown extension stay so."""

    def __init__(self, own: Mapping[str, Decode], allow_pickle: bool, max_bytes: int, unzip: Decode) -> None:
        self._unzip, self._max_bytes = unzip, max_bytes
        self._by_extension: dict[str, Decode] = {
            **dict.fromkeys(images.EXTENSIONS, images.image),
            **dict.fromkeys(("txt", "text"), functools.partial(bytes.decode, encoding="utf-8-sig")),
            **dict.fromkeys(("npy", "npz"), lambda data: arrays.load(data, allow_pickle, max_bytes)),
            **dict.fromkeys(("pkl", "pickle", "pyd"), lambda data: pickles.load(data, allow_pickle)),
            "cls": int,
            "json": json_values.from_bytes,
            **{name.lower().lstrip("."): function for name, function in own.items()},
        }
        self._for_field = functools.lru_cache(1024)(self._choose)

    def __call__(self, record: Any) -> Any:
        if not isinstance(record, dict):  # an earlier stage has made something else of it
            return record
        sample, unpacked = dict(record), 0
        for field, data in record.items():
            if data.__class__ is bytes and (decode := self._for_field(field)):
                if len(data) >= _LARGE_BYTES:
                    stages.name_the_work(f"decoding the field {field}")
                try:
                    sample[field] = decode(data)
                except ConfigurationError as error:
                    where = f"sample {record.get('__key__', '?')!r} of {record.get('__url__', 'a shard')}"
                    raise ConfigurationError(f"Field {field!r} of {where}: {error}") from None
                except Exception as error:
                    raise ValueError(f"field {field!r}: {error}") from error
                if str(field).lower().endswith(("gz", "npz")):
                    unpacked += sizes.data_bytes(sample[field])
                    if unpacked > self._max_bytes:
                        raise ValueError(f"its fields unpack to more than max_sample_bytes={self._max_bytes}")
        return sample

    def _choose(self, field: object) -> Decode | None:
        """The longest ending wins, so `seg.png` can have a decoder of its own."""
        words = str(field).lower().split(".")
        for start in range(len(words)):
            if found := self._by_extension.get(".".join(words[start:])):
                return found
        if words[-1] != "gz":
            return None
        inner = self._choose(".".join(words[:-1])) or bytes
        return lambda data: inner(self._unzip(data))


def encoded(field: str, value: Any) -> bytes:
    """What `FieldDecoder` turns back into the value. Bytes are taken to be encoded already."""
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    rest, _, extension = field.rpartition(".")
    if extension == "gz":
        return gzip.compress(encoded(rest, value), mtime=0)
    if extension == "json":
        return json_values.encoded(value)
    if extension == "cls":
        return _label(value)
    if extension == "npy":
        return arrays.npy(value)
    if extension == "npz":
        return arrays.npz(value)
    if extension in images.EXTENSIONS:
        return images.encoded(extension, value)
    if isinstance(value, str):
        return value.encode()
    raise TypeError("pass bytes or text, or end the field's name in cls, json, npy, npz, png or jpg")


def _label(value: Any) -> bytes:
    number = int(value) if isinstance(value, str) else operator.index(value)
    if isinstance(value, str) and value.strip() != str(number):
        raise ValueError(f"{value!r} would be read back as {number}; pass a number, or end the name in txt")
    return b"%d" % number
