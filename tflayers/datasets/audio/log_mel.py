"""Reading an audio file, and log-mel features in NumPy."""

from __future__ import annotations

import functools
import math
import os
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike, NDArray

from tflayers.datasets.audio.audio_io import decode
from tflayers.datasets.options import PathName
from tflayers.errors import Error, located, show
from tflayers.options import PositiveInt, convert_option

ENERGY_FLOOR = 1e-3
_SAMPLES_PER_BLOCK = 2**20


def read_wav(source: bytes | PathName) -> tuple[NDArray[np.float32], int]:
    """The samples of an audio file, with full scale at 1 and the channels averaged, and their rate in Hz."""
    if isinstance(source, bytes | bytearray | memoryview):
        return decode(bytes(source))
    if not isinstance(source, str | os.PathLike):
        raise Error(f"read_wav takes a path or the bytes of a file, not {show(source)}.")
    with located(os.fspath(source)):
        try:
            content = Path(source).read_bytes()
        except OSError as error:
            raise Error(f"the file cannot be read ({error.strerror}).") from None
        return decode(content)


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
    rate = convert_option("rate", rate, PositiveInt, "argument")
    num_filters = convert_option("num_filters", num_filters, PositiveInt, "argument")
    window, step = in_samples("window_len", window_len, rate), in_samples("step_len", step_len, rate)
    signal = mono(samples).astype(np.float64)
    if not len(signal):
        return np.zeros((0, num_filters), np.float32)
    if peak_normalization and (peak := np.abs(signal).max()):
        signal /= peak
    energies = mel_energies(windows_of(signal, window, step), rate, num_filters)
    return np.asarray(np.log(np.maximum(energies, ENERGY_FLOOR)), np.float32)


def windows_of(signal: NDArray[Any], window: int, step: int) -> NDArray[Any]:
    """A view of the windows that are centred on every multiple of `step`."""
    return sliding_window_view(np.pad(signal, (window // 2, window // 2)), window)[::step]


def hann_window(size: int) -> NDArray[np.float64]:
    return np.hanning(size + 1)[:-1]


def mel_energies(frames: NDArray[Any], rate: int, num_filters: int) -> NDArray[np.float64]:
    window = frames.shape[1]
    taper = hann_window(window)
    bins, weights, starts = _mel_bands(rate, window, num_filters)
    energies = np.empty((len(frames), num_filters))
    block = max(_SAMPLES_PER_BLOCK // window, 1)  # the spectra of a long recording would not fit in memory at once
    for start in range(0, len(frames), block):
        spectra = np.fft.rfft(frames[start : start + block] * taper)
        power = spectra.real**2 + spectra.imag**2
        energies[start : start + block] = np.add.reduceat(power.take(bins, axis=1) * weights, starts, axis=1)
    return energies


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
def _mel_bands(rate: int, window: int, num_filters: int) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
    """The filters' frequency bins and weights, end to end, and where each filter starts.

    A matrix multiplication would wake the threads of BLAS, which then spin and take the cores from training.
    """
    filters = slaney_filters(rate, window, num_filters).T
    is_used = filters > 0
    is_used[:, 0] |= ~is_used.any(axis=1)  # a filter may lie between two bins
    owners, bins = np.nonzero(is_used)
    return bins, filters[owners, bins], np.searchsorted(owners, np.arange(num_filters))


def slaney_filters(rate: int, window: int, num_filters: int) -> NDArray[np.float64]:
    """Triangles of equal area, evenly spaced on Slaney's mel scale: linear up to 1 kHz (15 mel), then logarithmic."""
    hz_per_mel, log_step = 1000 / 15, math.log(6.4) / 27
    top = rate / 2
    mels = np.linspace(0, top / hz_per_mel if top < 1000 else 15 + math.log(top / 1000) / log_step, num_filters + 2)
    corners = np.where(mels < 15, mels * hz_per_mel, 1000 * np.exp((mels - 15) * log_step))
    left, centre, right = corners[:-2], corners[1:-1], corners[2:]
    hz = np.fft.rfftfreq(window, 1 / rate)[:, None]
    triangles = np.maximum(np.minimum((hz - left) / (centre - left), (right - hz) / (right - centre)), 0)
    return np.asarray(triangles * 2 / (right - left), np.float64)
