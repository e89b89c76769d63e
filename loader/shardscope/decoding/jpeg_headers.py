"""The shape of a plain JPEG. For a small one, opening it with Pillow would add a tenth to the decoding."""

import struct

from shardscope.decoding.geometry import Shape

_SEGMENT = struct.Struct(">HH")  # its marker and length
_FRAME = struct.Struct(">BHHB")  # bits, height, width and components
_BASELINE_FRAME, _SCAN = 0xFFC0, 0xFFDA
# Tables, the restart interval, JFIF, ICC, Photoshop and comments. Not APP1, which may hold an orientation.
_OF_NO_CONSEQUENCE = frozenset((0xFFC4, 0xFFDB, 0xFFDD, 0xFFE0, 0xFFE2, 0xFFED, 0xFFFE))


def plain_shape(data: bytes) -> Shape | None:
    """Of a baseline JPEG in grey or colour, without EXIF. It only ever confirms: the rest is for Pillow."""
    at, shape = 2, None
    while data.startswith(b"\xff\xd8") and at + _SEGMENT.size + _FRAME.size <= len(data):
        marker, length = _SEGMENT.unpack_from(data, at)
        if marker == _SCAN:
            return shape
        if marker == _BASELINE_FRAME and shape is None:
            bits, height, width, components = _FRAME.unpack_from(data, at + _SEGMENT.size)
            if bits != 8 or components not in (1, 3) or not (height and width):
                return None
            shape = height, width
        elif marker not in _OF_NO_CONSEQUENCE:
            return None
        at += 2 + length
    return None
