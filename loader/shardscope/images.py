"""Images for training. Needs the `images` extra."""

import random
from typing import Any, Literal

from shardscope import checks
from shardscope.decoding import geometry, image_crops

__all__ = ["load"]

_CROPS = {"center": geometry.center_box, "random": geometry.random_box}


def load(
    data: Any, size: int | tuple[int, int], crop: Literal["center", "random"] = "center", flip: bool = False
) -> geometry.Pixels:
    """An upright RGB crop as `uint8`, height by width by 3.

    `data` is a file's bytes, Hugging Face's `{"bytes", "path"}`, or a PIL image. `size` is the side of a
    square, or a height and a width. `crop="center"` takes the largest part of that shape, and `"random"` is
    the usual random resized crop. `flip=True` mirrors half of the images, at random.

    A damaged or huge image raises `CorruptDataError`.
    """
    shape = geometry.shape_of(size)
    checks.one_of("crop", crop, _CROPS)
    checks.one_of("flip", flip, (False, True))
    return image_crops.crop(data, shape, _CROPS[crop], bool(flip) and random.random() < 0.5)
