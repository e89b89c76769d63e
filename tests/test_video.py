"""`shardscope.video.load`, held against a decode of every frame."""

import functools
import io
import random
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

import shardscope
from shardscope import ConfigurationError, CorruptDataError
from shardscope.video import load

RATE, COUNT = 30, 90
TEXTURE = np.random.default_rng(0).integers(0, 256, (6, 60, 3), np.uint8).repeat(8, 0).repeat(8, 1)


def encoded(format="mp4", codec="libx264", ticks=range(COUNT), prepare=None, container=None, **options):
    """A texture that slides by, with a frame at each of `ticks`, which are thirtieths of a second."""
    buffer = io.BytesIO()
    with av.open(buffer, "w", format, options=container) as file:
        stream = file.add_stream(codec, RATE, {"g": "12", "bf": "2", **options}, width=64, height=48)
        stream.thread_count = 1
        if prepare:
            prepare(stream)
        for number, tick in enumerate(ticks):
            frame = av.VideoFrame.from_ndarray(TEXTURE[:, 2 * number : 2 * number + 64].copy())
            frame = frame.reformat(format="yuv420p", threads=1)
            frame.pts, frame.time_base = tick, Fraction(1, RATE)
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    return buffer.getvalue()


def every_frame(data):
    with av.open(io.BytesIO(data)) as file:
        return np.array([frame.to_ndarray(format="rgb24", threads=1) for frame in file.decode(video=0)])


KINDS = {
    "mp4": {},
    "open groups": {"x264-params": "open-gop=1:b-adapt=0:scenecut=0"},
    "one key frame": {"g": "999", "x264-params": "scenecut=0"},
    "fragmented": {"container": {"movflags": "frag_keyframe+empty_moov"}},
    "late start": {"ticks": range(300, 300 + COUNT)},
    "trimmed by an edit list": {"ticks": range(-5, COUNT)},
    "matroska": {"format": "matroska"},
    "late matroska": {"format": "matroska", "ticks": range(301, 301 + COUNT)},
    "webm": {"format": "webm", "codec": "libvpx-vp9", "cpu-used": "8", "deadline": "realtime"},
    "mpeg-ts": {"format": "mpegts", "ticks": range(42, 42 + COUNT)},
    "mpeg-2": {"format": "mpegts", "codec": "mpeg2video"},
    "mpeg-ps": {"format": "mpeg", "codec": "mpeg2video"},
    "flv": {"format": "flv"},
    "avi": {"format": "avi", "codec": "mpeg4", "bf": "0"},
    "avi, reordered": {"format": "avi", "codec": "mpeg4"},
    "avi, h.264": {"format": "avi"},
    "bare h.264": {"format": "h264"},
}


@functools.cache
def video(kind):
    data = encoded(**KINDS[kind])
    return data, every_frame(data)


@pytest.mark.parametrize("kind", KINDS)
def test_a_clip_from_any_start_has_exactly_the_frames_of_a_full_decode(kind):
    data, frames = video(kind)
    assert len(frames) == COUNT
    whole = load(data, COUNT)
    assert np.array_equal(whole, frames) and whole.flags.writeable and whole.flags.c_contiguous
    for first in (1, 11, 12, 13, 23, 35, 47, 59, 71, 86):
        assert np.array_equal(load(data, 4, start=first / RATE), frames[first : first + 4]), first
    assert np.array_equal(load(data, 9, fps=10, start=2), frames[60:87:3])
    assert np.array_equal(load(data, 3, fps=0.75, start=0.11), frames[3::40])
    assert np.array_equal(load(data, 6, fps=60, start=2.9), frames[87:].repeat(2, 0))


@pytest.mark.parametrize("kind", KINDS)
def test_a_random_start_is_any_from_which_the_clip_fits(kind):
    data, frames = video(kind)
    for count, fps, step in ((88, None, 1), (4, RATE / 29, 29)):
        starts = set()
        for seed in (0, 1, 5, 0):
            random.seed(seed)
            clip = load(data, count, fps, start="random")
            (first,) = (n for n in range(3) if np.array_equal(clip, frames[n::step][:count]))
            starts.add((seed, first))
        assert sorted(first for _, first in starts) == [0, 1, 2]


@pytest.mark.parametrize("format", ["mp4", "matroska"])
def test_at_a_variable_rate_each_frame_is_the_one_on_screen(format):
    ticks = np.cumsum(np.random.default_rng(0).choice([1, 1, 2, 9], 50)).tolist()
    data = encoded(format, ticks=ticks, bf="0")
    frames = every_frame(data)
    for first in (0, 17, 60):
        shown = np.searchsorted(ticks, ticks[0] + first + 5 * np.arange(12), "right") - 1
        assert np.array_equal(load(data, 12, fps=6, start=first / RATE), frames[shown])


@pytest.mark.parametrize("kind", ["mp4", "matroska"])
def test_frames_that_the_clip_does_not_rest_on_are_not_decoded(kind):
    data, frames = video(kind)
    with av.open(io.BytesIO(data)) as file:
        packets = [bytes(packet) for packet in file.demux(video=0)]
    for packet in packets[48:52]:
        data = data.replace(packet, b"\x7f" * len(packet))
    with pytest.raises(CorruptDataError, match="damaged"):
        load(data, COUNT)
    assert np.array_equal(load(data, 5, start=80 / RATE), frames[80:85])
    assert np.array_equal(load(data, 2, fps=0.5, start=0.7), frames[21::60])


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("quarters", range(4))
def test_a_rotated_video_comes_out_upright_and_is_cropped_like_an_image(quarters, mirrored):
    data = encoded(
        ticks=range(3), prepare=lambda stream: stream.set_display_rotation(90 * quarters, mirrored)
    )
    upright = np.rot90(every_frame(data), quarters, (1, 2))[:, :, :: -1 if mirrored else 1]
    assert np.array_equal(load(data, 3), upright)
    expected = shardscope.images.load(Image.fromarray(upright[2]), (20, 30))
    assert abs(load(data, 3, size=(20, 30))[2].astype(int) - expected).max() <= 1


def test_a_title_that_is_not_utf_8_is_no_damage():
    data = encoded("matroska", prepare=lambda stream: stream.metadata.update(title="Zurich"))
    assert b"Zurich" in data
    assert np.array_equal(load(data.replace(b"Zurich", "Zürich".encode("latin-1")), 2), load(data, 2))


def test_wide_pixels_are_made_square_by_a_size():
    data = encoded(
        ticks=range(2), prepare=lambda s: setattr(s.codec_context, "sample_aspect_ratio", Fraction(2))
    )
    assert np.array_equal(load(data, 2), every_frame(data))
    expected = every_frame(data)[:, :, 20:44].repeat(2, 2)
    assert abs(load(data, 2, size=48).astype(int) - expected).mean() < 6


@pytest.mark.parametrize(
    "clip",
    [
        {"frames": 91},
        {"frames": 91, "start": "random"},
        {"frames": 4, "fps": 1},
        {"frames": 4, "fps": 1, "start": "random"},
        {"frames": 1, "start": 3},
        {"frames": 1, "start": 1e30},
    ],
    ids=str,
)
@pytest.mark.parametrize("kind", ["mp4", "matroska", "mpeg-ts"])
def test_a_video_that_is_too_short_says_how_long_it_is(kind, clip):
    with pytest.raises(CorruptDataError, match=r"too short: it ends at 3\.00 s"):
        load(video(kind)[0], **clip)


@pytest.mark.parametrize("kind", ["mp4", "fragmented", "matroska", "mpeg-ts", "avi"])
def test_a_clip_that_needs_what_was_cut_off_is_an_error(kind):
    data, _ = video(kind)
    for length in (0, 30, len(data) // 3, len(data) * 2 // 3):
        with pytest.raises(CorruptDataError):
            load(data[:length], COUNT)


def test_an_absurd_length_in_the_index_is_damage_and_no_lack_of_memory():
    data, _ = video("mp4")
    tenth_length = data.index(b"stsz") + 16 + 4 * 10
    with pytest.raises(CorruptDataError):
        load(data[:tenth_length] + b"\x3f\xff\xff\xff" + data[tenth_length + 4 :], COUNT)


def test_no_frame_of_a_high_speed_video_is_passed_over():
    data = b"YUV4MPEG2 W2 H2 F2000:1 Cmono\n" + b"".join(
        b"FRAME\n" + bytes([50 * n] * 4) for n in range(1, 5)
    )
    assert np.array_equal(load(data, 4), every_frame(data))
    assert np.array_equal(load(data, 2, fps=1000), every_frame(data)[::2])


def test_what_is_no_video_or_is_huge_says_so():
    sound = b"RIFF\x28\0\0\0WAVEfmt \x10\0\0\0\1\0\1\0\x40\x1f\0\0\x80\x3e\0\0\2\0\x10\0data\4\0\0\0\0\0\0\0"
    for data, frames, words in [
        (b"<html>Not found</html>", 1, "starts with b'<html>"),
        (sound, 1, "no stream of video"),
        (b"YUV4MPEG2 W16000 H16000 F30:1 C420\nFRAME\n", 1, "over the limit"),
        (video("mp4")[0], 10**7, "clip is too large"),
    ]:
        with pytest.raises(CorruptDataError, match=words):
            load(data, frames)


def test_a_playlist_does_not_open_the_files_that_it_names(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.mp4").write_bytes(video("mp4")[0])
    with pytest.raises(CorruptDataError):
        load(b"ffconcat version 1.0\nfile other.mp4\n", 1)


@pytest.mark.parametrize(
    "mistake", [{"frames": 0}, {"fps": 0}, {"size": -1}, {"start": -1}, {"start": "end"}, {"data": "a.mp4"}]
)
def test_a_wrong_argument_is_a_configuration_error(mistake):
    with pytest.raises(ConfigurationError):
        load(**{"data": b"video", "frames": 1, **mistake})
