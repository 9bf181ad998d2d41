"""From the bytes of an audio file to samples. Plain WAV needs no further package."""

from __future__ import annotations

import io
import struct
from typing import Any

import numpy as np

from tflayers.datasets.audio import mono, read_wav
from tflayers.datasets.base import Array
from tflayers.errors import Error

MAX_BYTES = 2**30
_MAX_SAMPLES = 2**28  # over four hours at 16 kHz


def decode(content: bytes) -> tuple[Array, int]:
    """The samples, with the channels averaged, and their rate."""
    if _is_plain_wav(content):
        return read_wav(content)
    with _opened(io.BytesIO(content)) as file:
        try:
            samples = file.read(dtype="float32", always_2d=True)
        except RuntimeError as error:
            raise Error(f"the audio is damaged ({error}).") from None
        return mono(samples.mean(axis=1, dtype=np.float32)), int(file.samplerate)


def measure(path: str) -> tuple[int, int]:
    """The number of samples and their rate, from the header where it can be read alone."""
    try:
        import soundfile  # noqa: F401
    except (ImportError, OSError):
        samples, rate = decode(read_bytes(path))
        return len(samples), rate
    with _opened(path) as file:
        return int(file.frames), int(file.samplerate)


def read_bytes(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            if file.seek(0, io.SEEK_END) > MAX_BYTES:
                raise Error(f"the file is larger than {MAX_BYTES >> 20} MB. Cut it into utterances.")
            file.seek(0)
            return file.read()
    except OSError as error:
        raise Error(f"the file cannot be read ({error.strerror}).") from None


def _is_plain_wav(content: bytes) -> bool:
    at = content.find(b"fmt ", 12, 2**16)
    if content[:4] != b"RIFF" or not 0 <= at <= len(content) - 10:
        return content[:4] == b"RIFF"  # so that `read_wav` says what is wrong
    return struct.unpack_from("<H", content, at + 8)[0] in (1, 3, 0xFFFE)


def _opened(source: str | io.BytesIO) -> Any:
    try:
        import soundfile
    except (ImportError, OSError):
        raise Error(
            'audio other than plain WAV needs the package soundfile. In a clone, run: pip install ".[audio]"'
        ) from None
    try:
        file = soundfile.SoundFile(source)
    except (RuntimeError, TypeError) as error:
        reason = str(getattr(error, "error_string", error)).rstrip(".")
        raise Error(f"this is damaged, or no audio in WAV, FLAC, Ogg or MP3 ({reason}).") from None
    if file.frames * file.channels > _MAX_SAMPLES:
        file.close()
        raise Error(f"the audio is truncated, or has more than {_MAX_SAMPLES:,} samples. Cut it into utterances.")
    return file
