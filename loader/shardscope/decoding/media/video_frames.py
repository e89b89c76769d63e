"""Finding a video's frames by time, decoding only from the key frame before each."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from shardscope import checks
from shardscope.decoding.media import containers
from shardscope.decoding.media.containers import MAX_PIXELS
from shardscope.errors import CorruptDataError
from shardscope_telemetry.emit import events, stages

TOLERANCE = 0.001  # seconds. Matroska rounds every frame's time to this

_SHORTEST_SEEK = 0.25  # seconds. Over less, decoding on costs about the same
_MANY_PASSED = 32


class Frame(NamedTuple):
    time: float  # seconds after the first frame
    picture: Any


def pyav(module: str = "av") -> Any:
    return checks.optional_module(module, "video", "Loading video")


class Playhead:
    """Moves forward through a video. `current` is the frame on screen."""

    current: Frame
    _next: Frame | None

    def __init__(self, data: bytes) -> None:
        self._data = data
        self._open()

    def _open(self) -> None:
        self._container, self.stream = _opened(self._data)
        codec, format = self.stream.codec_context, self._container.format
        codec.thread_count, codec.options = 1, {"max_pixels": str(MAX_PIXELS)}
        self._period = float(1 / (self.stream.guessed_rate or self.stream.average_rate))
        self._tick = float(self.stream.time_base)
        # AVI stores only the order of decoding, and a bare stream no times at all. Their frames are counted.
        is_bare = format.flags & pyav().format.Flags.no_timestamps.value
        self._has_times = not (is_bare or (format.name == "avi" and codec.has_b_frames))
        # In an MPEG program stream, the frames after a seek can get their neighbours' times.
        self._can_seek = self._has_times and format.name != "mpeg"
        self._has_sought = False
        pictures = self._pictures(self._container.demux(self.stream))
        if (first := next(pictures, None)) is None:
            raise CorruptDataError("The video is damaged or empty: it has no frame that can be decoded.")
        self._origin = first.pts
        self._play(first, pictures)

    def close(self) -> None:
        self._container.close()

    @property
    def end(self) -> float:
        """When the current frame leaves the screen."""
        if self._next is not None:
            return self._next.time
        return self.current.time + self._duration(self.current.picture)

    def step(self) -> bool:
        """Go to the next frame, if there is one."""
        if self._next is None:
            return False
        self.current, self._next = self._next, next(self._frames, None)
        return True

    def move_to(self, time: float) -> bool:
        """Go to the frame that is on screen at that time, unless the video has ended by then."""
        time += min(TOLERANCE, self._period / 2)
        if self._can_seek and self._key_frame_is_ahead(time):
            self._seek(time)
        passed = 0
        while self.end <= time:
            if not self.step():
                return False
            passed += 1
        if passed >= _MANY_PASSED and self._can_seek and (own := stages.clock_in_a_stage()):
            fact = f"A video's frame took decoding {passed:,} others, which were then dropped."
            change = (
                "videos with more key frames (ffmpeg -g 16), or at a frame rate near the one that is used"
            )
            events.circumstance(own.dataset, "code", fact, change)
        return True

    def timeline(self) -> list[float]:
        """The time of every frame, and then the end. Nothing is decoded."""
        container, stream = _opened(self._data)
        with container:
            shown = (packet for packet in container.demux(stream) if packet.size and not packet.is_discard)
            if not self._has_times:
                return [number * self._period for number in range(sum(1 for _ in shown) + 1)]
            durations = {self._time(each): self._duration(each) for each in shown if each.pts is not None}
        times = sorted(time for time in durations if time >= 0)
        return [*times, times[-1] + durations[times[-1]]]

    def _time(self, timed: Any) -> float:
        return float((timed.pts - self._origin) * self._tick)

    def _duration(self, timed: Any) -> float:
        return float(timed.duration * self._tick) if self._has_times and timed.duration else self._period

    def _timestamp(self, time: float) -> int:
        return int(self._origin + min(time / self._tick, 2**62))

    def _key_frame_is_ahead(self, time: float) -> bool:
        if time - self.current.time < _SHORTEST_SEEK:
            return False
        if not self._has_sought:  # some containers load their index only at the first seek
            return True
        index = self.stream.index_entries
        found = index.search_timestamp(self._timestamp(time), backward=True, any_frame=False)
        return bool(found >= 0 and index[found].timestamp > self._timestamp(self.end + _SHORTEST_SEEK))

    def _seek(self, time: float) -> None:
        """A seek may land too late, as in MPEG-TS, which has no index. Then it is tried from further back."""
        back = 0.0
        while back < time:
            try:
                self._container.seek(self._timestamp(time - back), stream=self.stream)
            except pyav().FFmpegError:
                break
            packets = self._container.demux(self.stream)
            key = next((packet for packet in packets if packet.is_keyframe and packet.pts is not None), None)
            if key is not None and self._time(key) <= time:
                pictures = self._pictures(itertools.chain([key], packets), since=key.pts)
                if (first := next(pictures, None)) is not None and self._time(first) <= time:
                    self._play(first, pictures)
                    self._has_sought = True
                    return
            back = max(1, 2 * back)
        self.close()
        self._open()
        self._has_sought = True

    def _play(self, first: Any, rest: Iterator[Any]) -> None:
        self._frames = self._timed(itertools.chain([first], rest))
        self.current, self._next = next(self._frames), next(self._frames, None)

    def _timed(self, pictures: Iterator[Any]) -> Iterator[Frame]:
        time = -self._period
        for picture in pictures:
            time = self._time(picture) if self._has_times and picture.pts is not None else time + self._period
            yield Frame(time, picture)

    def _pictures(self, packets: Iterator[Any], since: int | None = None) -> Iterator[Any]:
        for packet in packets:
            if packet.is_corrupt:
                raise CorruptDataError("The video is damaged or cut short: part of a frame is missing.")
            for picture in packet.decode():
                if since is not None and picture.pts is not None and picture.pts < since:
                    continue  # it is shown before the key frame, and may rest on frames that were skipped
                if picture.is_corrupt:
                    raise CorruptDataError("The video is damaged: a frame was decoded only in part.")
                yield picture


def _opened(data: bytes) -> tuple[Any, Any]:
    """The container, and its first stream of video."""
    av = pyav()
    container = containers.opened(av, data, "video")
    cover_art = av.stream.Disposition.attached_pic
    stream = next((each for each in container.streams.video if not each.disposition & cover_art), None)
    if stream is None or stream.codec_context is None:
        problem = "The file has no stream of video that FFmpeg can decode."
    elif not 0 < stream.codec_context.width * stream.codec_context.height <= MAX_PIXELS:
        problem = f"The video is damaged, or its frames are over the limit of {MAX_PIXELS:,} pixels."
    else:
        return container, stream
    container.close()
    raise CorruptDataError(problem)
