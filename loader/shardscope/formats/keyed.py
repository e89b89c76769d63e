"""What tars and loose files share: a sample is a dict of bytes by extension, with a key of its own."""

import operator
import re
from collections.abc import Callable
from typing import Any

from shardscope.decoding.fields import Decode, FieldDecoder
from shardscope.formats.base import Format, FormatOptions, allows_pickle, own_decoders
from shardscope.formats.compression import inflated

# A key ends at the first dot of the base name, and readers pass over names such as `__meta__`.
_KEY = re.compile(r"(?!__[^/]*__(/|$))((?!\.\.?/)[^/\0]+/)*[^/.\0]+")


def is_key(key: object) -> bool:
    return isinstance(key, str) and _KEY.fullmatch(key) is not None


class KeyedFormat(Format):
    # Not a method, which would cost more: it is asked of every sample.
    origin = staticmethod(operator.itemgetter("__key__", "__url__"))  # type: ignore[assignment]

    def __init__(self, options: FormatOptions) -> None:
        super().__init__(options)
        self._decoders, self._allow_pickle = own_decoders(options), allows_pickle(options)

    def decoder(self) -> Callable[[Any], Any] | None:
        return None if self._decoders is None else self._field_decoder(self._decoders)

    def value_decoder(self) -> Callable[[Any], Any]:
        # Under `decode=`, bytes in a `.gz` field have been unpacked already.
        return self._field_decoder({} if self._decoders is None else {"gz": bytes})

    def _field_decoder(self, own: dict[str, Decode]) -> FieldDecoder:
        limit = self.max_sample_bytes
        return FieldDecoder(own, self._allow_pickle, limit, lambda data: inflated(data, limit, "it"))
