"""An encoded video to a clip of upright RGB frames."""

import bisect
import contextlib
import random
from typing import Any

import numpy as np

from shardscope.decoding import geometry, media
from shardscope.decoding.geometry import Box, Orientation, Pixels, Shape
from shardscope.decoding.video_frames import TOLERANCE, Playhead, pyav
from shardscope.errors import CorruptDataError

MAX_BYTES = 2**33  # of a clip


def clip(data: bytes, frames: int, fps: float | None, shape: Shape | None, start: float | None) -> Pixels:
    """A `start` of None is drawn at random."""
    with media.blaming_the_data("video"), contextlib.closing(Playhead(data)) as playhead:
        converter = _Converter(playhead.current.picture, playhead.stream.sample_aspect_ratio or 1, shape)
        height, width = converter.shape
        if frames * height * width * 3 > MAX_BYTES:
            raise CorruptDataError(
                f"The clip is too large: {frames:,} frames of {width} by {height} are over the limit of "
                f"{MAX_BYTES:,} bytes. Pass a smaller size, or fewer frames."
            )
        if start is None:
            start = _random_start(playhead.timeline(), frames, fps)
        result = np.empty((frames, height, width, 3), np.uint8)
        for number in range(frames):
            if not (playhead.step() if number and not fps else playhead.move_to(start + number / (fps or 1))):
                raise CorruptDataError(
                    f"The video is too short: it ends at {playhead.end:.2f} s, and from {start:g} s it gives "
                    f"{number:,} of the {frames:,} frames{f' at {fps:g} a second' if fps else ''}."
                )
            result[number] = converter.pixels(playhead.current.picture)
        return result


def _random_start(timeline: list[float], frames: int, fps: float | None) -> float:
    """The time of a frame from which the clip fits, or else of the first."""
    if fps:
        fitting = bisect.bisect_left(timeline, timeline[-1] - (frames - 1) / fps - 2 * TOLERANCE)
    else:
        fitting = len(timeline) - frames
    return timeline[random.randrange(max(1, fitting))]


class _Converter:
    """Gives every frame one shape, even if the stream changes its own on the way."""

    def __init__(self, first: Any, pixel_ratio: float, shape: Shape | None) -> None:
        self._orientation = _orientation(first)
        self._reformatter = pyav("av.video.reformatter").VideoReformatter()
        self.shape = shape or self._orientation.turned((first.height, first.width))
        self._stored_shape = height, width = self._orientation.turned(self.shape)
        self._ratio = width / height / (pixel_ratio if shape else 1)

    def pixels(self, picture: Any) -> Pixels:
        rgb = self._reformatter.reformat(picture, format="rgb24", threads=1).to_ndarray()
        upright = self._orientation.turned(rgb.shape[:2])
        box = geometry.center_box(upright, 1 / self._ratio if self._orientation.transpose else self._ratio)
        box = self._orientation.stored_box(box, upright)
        if rgb.shape[:2] != self._stored_shape or box != Box(0, 0, *self._stored_shape):
            rgb = geometry.resized(rgb, box, self._stored_shape)
        return self._orientation.upright(rgb)


def _orientation(picture: Any) -> Orientation:
    """From the display matrix, which shows a stored point (x, y) at (ax + cy, bx + dy)."""
    matrix = picture.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return Orientation()
    a, b, _, c, d = np.frombuffer(matrix, np.int32)[:5].tolist()
    return Orientation(True, c < 0, b < 0) if abs(b) > abs(a) else Orientation(False, a < 0, d < 0)
