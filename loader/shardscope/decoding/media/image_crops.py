"""An encoded image to an upright RGB crop, decoded no finer than the crop needs."""

import contextlib
import functools
import io
import math
import re
import threading
from typing import Any, NamedTuple

import numpy as np

from shardscope import checks
from shardscope.decoding import geometry, images
from shardscope.decoding.crops import Cropping
from shardscope.decoding.geometry import Box, Orientation, Pixels, Shape
from shardscope.decoding.media import bare_jpegs, inputs, jpeg_headers
from shardscope.errors import CorruptDataError
from shardscope_telemetry.emit import events, stages

MAX_PIXELS = 175_000_000  # just under what Pillow refuses
_PROGRESSIVE = (
    "Most of its JPEGs are progressive, which are slow to decode.",
    "baseline JPEGs: jpegtran converts them without loss",
)
_were_progressive: list[bool] = []
MAX_SCANS = 1000  # of a progressive JPEG. Each is a pass over all pixels, and ten are usual

_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM")
_LEAST_REDUCED_SIDE = 16  # below this, several of libjpeg's scales give one shape
_START_OF_SCAN, _END_OF_IMAGE = b"\xff\xda", b"\xff\xd9"
_LOST_PIXELS = re.compile(r"premature end|bad (Huffman|arithmetic) code|instead of RST|progression", re.I)
_LEFT_OVER = re.compile(r"(\d+) extraneous bytes before marker 0xd[0-79]")
_TIFF_BITS = 258
_latest = threading.local()  # its `image`, of which more views may follow


class _Header(NamedTuple):
    shape: Shape  # as it is stored
    orientation: Orientation = Orientation()
    is_cmyk: bool = False
    is_progressive: bool = False
    picture: Any = None  # loaded by Pillow; None for a JPEG


class View(NamedTuple):
    """A crop, in terms of the stored pixels."""

    box: Box
    shape: Shape  # that the box is resized to
    orientation: Orientation  # applied last
    reduction: int  # the pixels are first shrunk by this, as libjpeg can while it decodes


class Image:
    """Several views share its decoding.

    Each reduction is decoded apart, so that the pixels of a view do not depend on the views before it.
    """

    def __init__(self, data: bytes, header: _Header) -> None:
        self.data, self._header = data, header
        self.upright = header.orientation.turned(header.shape)
        self._reduced: dict[int, Any] = {}

    def view(self, shape: Shape, cropping: Cropping) -> View:
        crop, stored = cropping.drawn(self.upright, shape[1] / shape[0]), self._header.orientation
        box, shape = stored.stored_box(Box(*crop[:4]), self.upright), stored.turned(shape)
        return View(
            box, shape, stored.flipped(crop.flip), 1 if self._header.picture else _reduction(box, shape)
        )

    def pixels(self, view: View) -> Pixels:
        header, box = self._header, view.box.reduced(view.reduction)
        suits_a_gpu = not (header.picture or header.is_cmyk or header.is_progressive)
        _count_progressive(header.is_progressive)
        with stages.timed_in_a_stage("jpeg_decode") if suits_a_gpu else contextlib.nullcontext():
            with inputs.blaming_the_data("image"):
                if (whole := header.picture or self._reduced.get(view.reduction)) is None:
                    whole = self._reduced[view.reduction] = _decoded_jpeg(self.data, header, view.reduction)
                pixels, box = (whole, box) if isinstance(whole, np.ndarray) else _pillow_pixels(whole, box)
            return view.orientation.upright(geometry.resized(pixels, box, view.shape))

    @functools.cached_property
    def bare(self) -> bare_jpegs.BareJpeg | None:
        """What the GPU is given, if it can take this image."""
        return None if self._header.picture else bare_jpegs.bare(self.data, self._header.shape)


def opened(data: Any) -> Image:
    if not isinstance(data, bytes) and isinstance(data, images.pillow().Image):
        with inputs.blaming_the_data("image"):
            return Image(b"", _loaded(data))
    encoded = inputs.file_bytes(data, "image")
    image: Image | None = getattr(_latest, "image", None)
    if image is None or image.data != encoded:
        image = _latest.image = None  # first, so that its memory serves the next
        with inputs.blaming_the_data("image"):
            image = _latest.image = Image(encoded, _header(encoded))
    return image


def _count_progressive(is_progressive: bool) -> None:
    """For the verdict. A few among many are of no matter."""
    _were_progressive.append(is_progressive)
    if len(_were_progressive) >= 32:
        if sum(_were_progressive) > 24 and (own := stages.clock_in_a_stage()):
            events.circumstance(own.dataset, "code", *_PROGRESSIVE)
        _were_progressive.clear()


def _header(data: bytes) -> _Header:
    shape = jpeg_headers.plain_shape(data)
    if shape and math.prod(shape) <= min(images.pillow().MAX_IMAGE_PIXELS or MAX_PIXELS, MAX_PIXELS):
        return _Header(shape)
    picture = checked_picture(data)
    if picture.format in ("JPEG", "MPO"):
        is_progressive = bool(picture.info.get("progressive"))
        return _Header(picture.size[::-1], orientation_of(picture), picture.mode == "CMYK", is_progressive)
    return _loaded(picture)


def _loaded(picture: Any) -> _Header:
    picture.load()  # first, since Pillow turns a TIFF upright as it loads
    return _Header(picture.size[::-1], orientation_of(picture), picture=picture)


def checked_picture(data: bytes) -> Any:
    """Only the header is read, so that a huge image costs nothing."""
    pillow = images.pillow()
    try:
        picture = pillow.open(io.BytesIO(data), formats=_FORMATS)
    except pillow.UnidentifiedImageError:
        raise CorruptDataError(
            f"The image is damaged, or is none of {', '.join(_FORMATS)} (it starts with {data[:12]!r}). "
            "For another format, open it with Pillow and pass the result."
        ) from None
    except (pillow.DecompressionBombError, pillow.DecompressionBombWarning) as error:
        raise CorruptDataError(f"The image is too large: {error}") from None
    if picture.width * picture.height > MAX_PIXELS:
        raise CorruptDataError(
            f"The image is too large: {picture.width} by {picture.height} is over the limit of "
            f"{MAX_PIXELS:,} pixels."
        )
    if picture.info.get("progressive") and data.count(_START_OF_SCAN) > MAX_SCANS:
        raise CorruptDataError(f"The image is a progressive JPEG over the limit of {MAX_SCANS:,} scans.")
    if picture.format == "PNG":
        picture.verify()  # decoding alone ignores the pixels' checksums
        return pillow.open(io.BytesIO(data), formats=_FORMATS)
    return picture


def orientation_of(picture: Any) -> Orientation:
    try:
        return geometry.BY_EXIF.get(picture.getexif().get(images.ORIENTATION), Orientation())
    except Exception:  # broken EXIF is common, and viewers show such an image as it is stored
        return Orientation()


def _reduction(box: Box, shape: Shape) -> int:
    """Only powers of two: libjpeg's other scales are slower than a whole decode."""
    most = min(box.height / shape[0], box.width / shape[1], max(box.height, box.width) / _LEAST_REDUCED_SIDE)
    return next((factor for factor in (8, 4, 2) if factor <= most), 1)


def _decoded_jpeg(data: bytes, header: _Header, factor: int) -> Any:
    """At 1 / `factor` of its size: RGB pixels, or a PIL image."""
    simplejpeg = checks.optional_module("simplejpeg", "images", "Decoding JPEGs")
    height, width = header.shape[0] / factor, header.shape[1] / factor
    least = {"min_height": math.ceil(height), "min_width": math.ceil(width)} if factor > 1 else {}
    try:
        pixels = simplejpeg.decode_jpeg(data, "CMYK" if header.is_cmyk else "RGB", strict=True, **least)
    except ValueError as complaint:
        if _is_damage(str(complaint), data):
            raise
        # Cameras write many harmless oddities, and rare subsamplings, which Pillow takes.
        picture = checked_picture(data)
        picture.draft(None, (int(width), int(height)))
        picture.load()
        return picture
    if header.is_cmyk:  # stored inverted, as Adobe does
        return images.pillow().frombytes("CMYK", pixels.shape[1::-1], ~pixels)
    return pixels


def _is_damage(complaint: str, data: bytes) -> bool:
    """Bytes left over after the pixels mean that the decoder lost its place, unless they are padding."""
    if left_over := _LEFT_OVER.search(complaint):
        return bytes(int(left_over[1])) + _END_OF_IMAGE not in data
    return _LOST_PIXELS.search(complaint) is not None


def _pillow_pixels(picture: Any, box: Box) -> tuple[Pixels, Box]:
    """The pixels that the box touches, and where it lies in them."""
    top, left, bottom, right = box.in_whole_pixels()
    part = picture.crop((left, top, right, bottom))
    box = box._replace(top=box.top - top, left=box.left - left)
    if part.mode.startswith("I;16") or (part.mode == "I" and picture.format in ("PNG", "PPM")):
        bits = picture.tag_v2[_TIFF_BITS][0] if picture.format == "TIFF" else 16
        grey = (np.asarray(part) >> (bits - 8)).astype(np.uint8)  # Pillow would clip all above 255 to white
        part = images.pillow().fromarray(grey)
    elif part.mode in ("I", "F"):
        raise CorruptDataError(
            "The image holds signed, 32-bit or floating-point values, which have no fixed black and white. "
            "Scale them to 8 bits yourself."
        )
    part.info.pop("transparency", None)  # alpha is dropped, and Pillow would warn of that for a palette
    return np.asarray(part if part.mode == "RGB" else part.convert("RGB")), box
