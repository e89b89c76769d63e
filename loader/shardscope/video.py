"""Video for training. Needs the `video` extra."""

import math
import numbers
from typing import Any, Literal

from shardscope import checks
from shardscope.decoding import geometry, media, video_clips
from shardscope.errors import ConfigurationError

__all__ = ["load"]


def load(
    data: Any,
    frames: int,
    fps: float | None = None,
    size: int | tuple[int, int] | None = None,
    start: float | Literal["random"] = 0,
) -> geometry.Pixels:
    """A clip of upright RGB frames as `uint8`, frames by height by width by 3.

    `data` is a file's bytes, or Hugging Face's `{"bytes", "path"}`. `start` is in seconds after the first
    frame. With `fps`, the clip holds the frames that are on screen at that rate; without, consecutive ones.
    `size`, the side of a square or a height and a width, takes the largest centre crop of that shape.

    A video that is damaged, huge or too short for the clip raises `CorruptDataError`.
    """
    frames = checks.whole_number("frames", frames, 1)
    fps = None if fps is None else checks.positive("fps", fps)
    shape = None if size is None else geometry.shape_of(size)
    return video_clips.clip(media.file_bytes(data, "video"), frames, fps, shape, _seconds(start))


def _seconds(start: object) -> float | None:
    if isinstance(start, str) and start == "random":
        return None
    if isinstance(start, bool) or not isinstance(start, numbers.Real) or not 0 <= float(start) < math.inf:
        raise ConfigurationError(f'start must be "random" or a number of seconds from 0 up, not {start!r}.')
    return float(start)
