"""The native libraries behind images, audio and video: absent, and in forked workers."""

import sys

import numpy as np
import pytest

import shardscope
from shardscope.decoding import geometry
from tests.support import run_python
from tests.test_audio import SECOND, saved
from tests.test_images import JPEG, KINDS
from tests.test_video import encoded

# It counts threads while a video is open too, since FFmpeg ends its own with the file.
IN_A_FORK = """
import os, pathlib, sys, psutil, shardscope

def load_all():
    counts, threads = set(), psutil.Process().num_threads
    sys.setprofile(lambda frame, *_: frame.f_code.co_name == "pixels" and counts.add(threads()))
    read = lambda name: pathlib.Path(name).read_bytes()
    results = [
        *(shardscope.images.load(read(name), 512) for name in ("jpg", "webp")),
        shardscope.audio.load(read("flac"), 16_000),
        shardscope.video.load(read("mp4"), 2, size=256),
    ]
    sys.setprofile(None)
    assert counts
    return max(*counts, threads()), [result.tobytes() for result in results]

_, in_parent = load_all()
if not os.fork():
    threads, in_child = load_all()
    print(threads, in_child == in_parent, "torch" in sys.modules, flush=True)
    os._exit(0)
os.wait()
"""


def test_a_worker_forked_after_use_gets_the_same_results_on_one_thread(tmp_path):
    files = {"jpg": JPEG, "webp": KINDS["webp"], "flac": saved(SECOND, 48_000, "FLAC"), "mp4": encoded()}
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    assert run_python(IN_A_FORK, cwd=tmp_path).stdout == "1 True False\n"


@pytest.mark.parametrize(
    ("extra", "module"),
    [
        ("images", "PIL.Image"),
        ("images", "simplejpeg"),
        ("audio", "soundfile"),
        ("audio", "soxr"),
        ("video", "av"),
    ],
)
def test_a_missing_library_names_its_install_command(extra, module, monkeypatch):
    arguments = {"images": (JPEG, 8), "audio": (b"RIFF", 8000), "video": (encoded(ticks=[0]), 1, None, 8)}
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(shardscope.ConfigurationError, match=rf"pip install 'shardscope\[{extra}\]'"):
        getattr(shardscope, extra).load(*arguments[extra])


def test_a_platform_without_the_simd_resizer_gets_the_same_crops(monkeypatch):
    sizes = [(20, 30), 64, (200, 150)]
    expected = [shardscope.images.load(JPEG, size) for size in sizes]
    monkeypatch.setitem(sys.modules, "cykooz_resizer", None)
    monkeypatch.setattr(geometry, "simd_resizer", geometry.simd_resizer.__wrapped__)
    for size, crop in zip(sizes, expected, strict=True):
        assert np.allclose(shardscope.images.load(JPEG, size), crop, rtol=0, atol=1)
