"""Reading WAV files, and log-mel features, in NumPy."""

from __future__ import annotations

import functools
import math
import os
import struct
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike, NDArray

from tflayers.datasets.options import PathName, whole_number
from tflayers.errors import Error, located, show

_PCM, _FLOAT, _EXTENSIBLE = 1, 3, 0xFFFE
_OTHER_ENCODINGS = {2: "ADPCM", 6: "A-law", 7: "mu-law", 0x11: "IMA ADPCM", 0x31: "GSM", 0x55: "MP3"}
_OPEN_ENDED_SIZES = (0xFFFFFFFF, 0x7FFFFFFF, 0x7FFFF000)  # from programs that wrote to a pipe and could not go back
_MAX_RATE = 1_000_000

ENERGY_FLOOR = 1e-3
_SAMPLES_PER_BLOCK = 2**20


def read_wav(source: bytes | PathName) -> tuple[NDArray[np.float32], int]:
    """The samples of a WAV file, with full scale at 1 and the channels averaged, and their rate in Hz."""
    if isinstance(source, bytes | bytearray | memoryview):
        return _parse_wav(memoryview(source))
    if not isinstance(source, str | os.PathLike):
        raise Error(f"read_wav takes a path or the bytes of a file, not {show(source)}.")
    with located(os.fspath(source)):
        try:
            content = Path(source).read_bytes()
        except OSError as error:
            raise Error(f"the file cannot be read ({error.strerror}).") from None
        return _parse_wav(memoryview(content))


def _parse_wav(content: memoryview) -> tuple[NDArray[np.float32], int]:
    header, data = _format_and_data(content)
    encoding, channels, rate, _, frame_bytes, bits = struct.unpack_from("<HHIIHH", header)
    if encoding == _EXTENSIBLE and len(header) >= 26:
        (encoding,) = struct.unpack_from("<H", header, 24)
    if encoding not in (_PCM, _FLOAT):
        name = _OTHER_ENCODINGS.get(encoding, f"{encoding:#06x}")
        raise Error(f"the WAV encoding {name} is not supported. Convert the file to PCM.")
    if not channels or not 0 < rate <= _MAX_RATE or frame_bytes % channels:
        raise Error(f"the WAV header is damaged: {channels} channels at {rate} Hz, {frame_bytes} bytes a frame.")
    width = frame_bytes // channels
    if width not in ((1, 2, 3, 4) if encoding == _PCM else (4, 8)):
        raise Error(f"WAV samples of {bits} bits in {width} bytes are not supported. Convert the file to 16-bit PCM.")
    if len(data) % frame_bytes:
        raise Error("the WAV file is truncated: it ends within a sample.")
    with np.errstate(over="ignore", invalid="ignore"):
        samples = _decode(data, encoding, width).reshape(-1, channels).mean(axis=1, dtype=np.float32)
    if not np.isfinite(samples).all():
        raise Error("the WAV file holds samples that are NaN or infinite.")
    return samples, rate


def _format_and_data(content: memoryview) -> tuple[memoryview, memoryview]:
    if bytes(content[:4]) != b"RIFF" or bytes(content[8:12]) != b"WAVE":
        raise Error(f"this is not a RIFF WAV file: it starts with {bytes(content[:12])!r}. Convert it to PCM WAV.")
    chunks: dict[bytes, memoryview] = {}
    position = 12
    while len(chunks) < 2:
        if position + 8 > len(content):
            missing = "samples" if b"fmt " in chunks else "format"
            raise Error(f"the WAV file is truncated: it ends before its {missing}.")
        name, size = struct.unpack_from("<4sI", content, position)
        body = content[position + 8 : position + 8 + size]
        if len(body) < size and not (name == b"data" and size in _OPEN_ENDED_SIZES):
            raise Error(
                f"the WAV file is truncated: its chunk {name.decode('latin-1')!r} has {len(body)} of {size} bytes."
            )
        if name in (b"fmt ", b"data"):
            chunks[name] = body
        position += 8 + size + size % 2
    if len(chunks[b"fmt "]) < 16:
        raise Error("the WAV header is damaged: its format chunk is too short.")
    return chunks[b"fmt "], chunks[b"data"]


def _decode(data: memoryview, encoding: int, width: int) -> NDArray[np.float32]:
    if encoding == _FLOAT:
        return np.frombuffer(data, f"<f{width}").astype(np.float32)
    if width == 1:
        return (np.frombuffer(data, np.uint8).astype(np.float32) - np.float32(128)) / np.float32(128)
    if width == 3:  # as the upper three bytes of four
        data, width = np.pad(np.frombuffer(data, np.uint8).reshape(-1, 3), ((0, 0), (1, 0))).ravel().data, 4
    return np.frombuffer(data, f"<i{width}").astype(np.float32) / np.float32(2 ** (8 * width - 1))


def log_mel(
    samples: ArrayLike,
    rate: int,
    *,
    num_filters: int = 40,
    window_len: float = 0.025,
    step_len: float = 0.010,
    peak_normalization: bool = True,
) -> NDArray[np.float32]:
    """Log energies of mel filters, of shape (frames, num_filters), as RETURNN's `log_mel_filterbank` gives them.

    A Hann window of `window_len` seconds is centred on every multiple of `step_len`; empty audio has no frames.
    With `peak_normalization` the audio is first scaled to peak 1, so that its volume does not matter.
    """
    rate, num_filters = whole_number("rate", rate), whole_number("num_filters", num_filters)
    window, step = in_samples("window_len", window_len, rate), in_samples("step_len", step_len, rate)
    signal = mono(samples)
    if not len(signal):
        return np.zeros((0, num_filters), np.float32)
    peak = float(np.abs(signal).max())
    scale = 1 / peak if peak_normalization and peak else 1.0
    energies = mel_energies(windows_of(signal, window, step), rate, num_filters, scale)
    return np.asarray(np.log(np.maximum(energies, ENERGY_FLOOR)), np.float32)


def windows_of(signal: NDArray[Any], window: int, step: int) -> NDArray[Any]:
    """A view of the windows that are centred on every multiple of `step`."""
    return sliding_window_view(np.pad(signal, (window // 2, window // 2)), window)[::step]


def mel_energies(frames: NDArray[Any], rate: int, num_filters: int, scale: float = 1.0) -> NDArray[np.float64]:
    window = frames.shape[1]
    taper = np.hanning(window + 1)[:-1] * scale
    filters = _mel_filters(rate, window, num_filters)
    energies = np.empty((len(frames), num_filters))
    block = max(_SAMPLES_PER_BLOCK // window, 1)  # the spectra of a long recording would not fit in memory at once
    for start in range(0, len(frames), block):
        power = np.abs(np.fft.rfft(frames[start : start + block] * taper)) ** 2
        energies[start : start + block] = power @ filters
    return energies


def normalized(features: NDArray[np.float32]) -> NDArray[np.float32]:
    """Each feature of one utterance with mean 0 and variance 1 over time. A constant feature becomes 0."""
    if not len(features):
        return features
    centred = features - features.mean(axis=0, dtype=np.float64)
    return np.asarray(centred / np.maximum(centred.std(axis=0), 1e-2), np.float32)


def mono(samples: ArrayLike) -> NDArray[np.float32]:
    try:
        signal = np.asarray(samples, np.float32)
    except (TypeError, ValueError):
        raise Error(f"samples must be an array of numbers, not {show(samples)}.") from None
    if not signal.ndim or signal.shape[1:] not in ((), (1,)):
        raise Error(f"samples must have shape (time,), not {signal.shape}. Average the channels first.")
    if not np.isfinite(signal).all():
        raise Error("samples holds values that are NaN or infinite.")
    return signal.ravel()


def in_samples(name: str, seconds: object, rate: int) -> int:
    # The small term keeps a product such as 0.29 * 100 from rounding down.
    if not isinstance(seconds, Real) or not 1 <= (count := float(seconds) * rate + 1e-9) < 10 * rate:
        raise Error(f"{name} is in seconds, from one sample (1/{rate}) to less than 10, not {show(seconds)}.")
    return int(count)


@functools.lru_cache(maxsize=8)
def _mel_filters(rate: int, window: int, num_filters: int) -> NDArray[np.float64]:
    """Triangles of equal area, evenly spaced on Slaney's mel scale: linear up to 1 kHz (15 mel), then logarithmic."""
    hz_per_mel, log_step = 1000 / 15, math.log(6.4) / 27
    top = rate / 2
    mels = np.linspace(0, top / hz_per_mel if top < 1000 else 15 + math.log(top / 1000) / log_step, num_filters + 2)
    corners = np.where(mels < 15, mels * hz_per_mel, 1000 * np.exp((mels - 15) * log_step))
    left, centre, right = corners[:-2], corners[1:-1], corners[2:]
    hz = np.fft.rfftfreq(window, 1 / rate)[:, None]
    triangles = np.maximum(np.minimum((hz - left) / (centre - left), (right - hz) / (right - centre)), 0)
    return np.asarray(triangles * 2 / (right - left), np.float64)
