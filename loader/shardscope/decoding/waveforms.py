"""Encoded sound to a waveform at a given rate."""

import io
import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardscope import checks
from shardscope.decoding import media
from shardscope.errors import CorruptDataError

Waveform = NDArray[np.float32]

MAX_SAMPLES = 2**29  # in all channels together, as stored and as resampled: 2 GiB

_BLOCK_SAMPLES = 2**18
# A line of libsndfile's log, with the length that a header declares and the length that is there.
_WRONG_LENGTH = re.compile(r"^\s*(?:data|SSND|Data Size|riff|Riff size)\s*: (\d+) \(should be (\d+)\)", re.M)
_PLACEHOLDER_LENGTH = 0x7F00_0000  # programs that write to a pipe declare a length of this or more
_UNKNOWN_FRAMES = 2**63 - 1
_NIST_COUNT = re.compile(rb"sample_count -i (\d+)")
_MP3_FRAME = re.compile(rb"\xff[\xe2-\xfd]")
_XING_HEADER = re.compile(rb"\xff[\xe2-\xfd].{2,4}\0{7,32}(Xing|Info)", re.DOTALL)  # states an MP3's length
_OGG_PAGE, _OGG_FIRST_PAGE, _OGG_LAST_PAGE_FLAG = b"OggS\0", b"OggS\0\x02", 4


def waveform(data: bytes, rate: int, mono: bool) -> Waveform:
    soxr = checks.optional_module("soxr", "audio", "Loading audio")
    with media.blaming_the_data("audio"), io.BytesIO(data) as buffer, _opened(buffer) as file:
        samples = _samples(file, rate)
        _check_whole(file, data, buffer.tell(), len(samples))
    if not np.isfinite(samples).all():
        raise CorruptDataError("The audio is damaged: some of its samples are infinite or not a number.")
    if mono and file.channels > 1:
        samples = sum(samples.T[1:], samples.T[0])[:, None] / file.channels  # faster than a mean along rows
    result = np.zeros((samples.shape[1], -(-len(samples) * rate // file.samplerate)), np.float32)
    if rate != file.samplerate:
        # soxr rounds the length to the nearest. A little silence lets it reach the last sample too.
        padded = np.pad(samples, ((0, file.samplerate // rate + 1), (0, 0)))
        samples = soxr.resample(padded, file.samplerate, rate, "HQ")
    result[:] = samples[: result.shape[1]].T
    return result[0] if mono else result


def _opened(buffer: io.BytesIO) -> Any:
    soundfile = checks.optional_module("soundfile", "audio", "Loading audio")
    try:
        file = soundfile.SoundFile(buffer)
    except soundfile.LibsndfileError as error:
        raise CorruptDataError(
            f"The audio is damaged, or in a format that soundfile does not read (it starts with "
            f"{buffer.getvalue()[:12]!r}): {error.error_string} It reads WAV, FLAC, MP3, Ogg Vorbis, "
            "Ogg Opus and AIFF, among others. Convert AAC, M4A and WebM to one of those."
        ) from None
    # Keeps soundfile from seeking after each read, which disturbs MP3 and fails in a FLAC of unknown length.
    file.seekable = lambda: False
    return file


def _samples(file: Any, rate: int) -> Waveform:
    """Frames by channels."""
    most = int(MAX_SAMPLES / file.channels / max(1, rate / file.samplerate))
    declared = 0 if file.frames == _UNKNOWN_FRAMES else file.frames
    blocks, frames = [], 0
    while max(declared, frames) <= most:
        wanted = min(_BLOCK_SAMPLES // file.channels, file.frames - frames)
        blocks.append(file.read(wanted, "float32", always_2d=True))
        if not len(blocks[-1]):
            return np.concatenate(blocks)
        frames += len(blocks[-1])
    raise CorruptDataError(
        f"The audio is too long: the limit of {MAX_SAMPLES:,} samples allows {most / file.samplerate:,.0f} s "
        "at its rate and channels. Store it in shorter pieces."
    )


def _check_whole(file: Any, data: bytes, position: int, frames: int) -> None:
    """libsndfile gives what it can of a file without complaint. `position` is where it stopped."""
    if frames < _declared_frames(file, data) or _ends_early(file, data):
        raise CorruptDataError("The audio is damaged or cut short: part of its sound is missing.")
    if not frames:
        raise CorruptDataError("The audio is empty, or its header was never finished.")
    if file.format == "MP3" and _MP3_FRAME.match(data, position):
        raise CorruptDataError(
            "The audio is an MP3 that goes on past the length that its first frame implies, and soundfile "
            "would drop the rest. It lacks a Xing header, or is several files joined. Encode it again."
        )
    if file.format == "OGG" and data.count(_OGG_FIRST_PAGE) > 1:
        raise CorruptDataError(
            "The audio is an Ogg file of several streams, and soundfile reads only one. Encode it again."
        )


def _declared_frames(file: Any, data: bytes) -> int:
    if file.format == "NIST" and (count := _NIST_COUNT.search(data, 0, 1024)):
        return int(count[1])
    is_a_guess = file.format == "MP3" and not _XING_HEADER.search(data)
    return 0 if is_a_guess or file.frames == _UNKNOWN_FRAMES else int(file.frames)


def _ends_early(file: Any, data: bytes) -> bool:
    if file.format == "OGG":
        page = data[data.rindex(_OGG_PAGE) :]  # its header has 27 bytes, and then the lengths of its parts
        if len(page) < 27 or not page[5] & _OGG_LAST_PAGE_FLAG:
            return True
        return len(page) < 27 + page[26] + sum(page[27 : 27 + page[26]])
    lengths = _WRONG_LENGTH.findall(file.extra_info)
    # One byte may be the padding that many writers leave out.
    return any(int(found) + 1 < int(declared) < _PLACEHOLDER_LENGTH for declared, found in lengths)
