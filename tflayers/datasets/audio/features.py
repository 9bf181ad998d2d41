"""The option `audio` of a dataset: from samples to features."""

from __future__ import annotations

import functools
import inspect
import math
import os
from collections.abc import Callable, Iterable, Mapping
from numbers import Real
from types import MappingProxyType
from typing import Annotated, Any, Literal, TypeAlias

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tflayers.datasets.audio.log_mel import ENERGY_FLOOR, in_samples, mel_energies, mono, windows_of
from tflayers.datasets.base import Array, KeyInfo
from tflayers.datasets.description import POST_PROCESS
from tflayers.datasets.options import DataOptions
from tflayers.datasets.ordering import Ints, seeded
from tflayers.datasets.text.files import filled_lines
from tflayers.errors import Error, located, show
from tflayers.fingerprint import fingerprint
from tflayers.options import Limit, PositiveInt, Share, option
from tflayers.users_code import run_users_code

_Seconds: TypeAlias = Annotated[float, Limit("seconds, above 0 and below 10", lambda x: 0 < x < 10)]
_Filters: TypeAlias = Annotated[int, Limit("a whole number from 1 to 4096", lambda n: 1 <= n <= 4096)]
_Statistic: TypeAlias = float | str | os.PathLike[str] | tuple[float, ...] | None

DECIBEL_FLOOR = 1e-10
_MFCC_FILTERS = 128
_DELTA_REACH = 4
_PER_SEQUENCE = "per_seq"


class AudioOptions(DataOptions):
    unsupported = MappingProxyType(
        {"random_permute": False, "feature_options": {}, "raw_ogg_opts": {}, "num_channels": 1}
    )
    advice = MappingProxyType({"random_permute": "Augment with a function as 'pre_process'."})

    features: Literal["mfcc", "log_mel_filterbank", "db_mel_filterbank", "raw"] = option("Their kind.", default="mfcc")
    num_feature_filters: _Filters | None = option("Their number: 40, or 1 for raw samples.", default=None)
    window_len: _Seconds = option("The length of a window.", default=0.025)
    step_len: _Seconds = option("The step between windows.", default=0.010)
    sample_rate: PositiveInt | None = option("The rate that the audio is resampled to.", default=None)
    preemphasis: Share | None = option("The share of the sample before that is subtracted.", default=None)
    peak_normalization: bool = option("Scales the audio to peak 1.", default=True)
    with_delta: bool | Literal[2] = option("Appends the derivatives up to this order.", default=False)
    norm_mean: _Statistic = option('Numbers, a file of them, or "per_seq".', default=None)
    norm_std_dev: _Statistic = option('Numbers, a file of them, or "per_seq".', default=None)
    join_frames: _Filters = option("Joins this many frames into one.", default=1)
    pre_process: Callable[..., Any] | None = option("Changes the samples.", default=None)
    post_process: Callable[..., Any] | None = option("Changes the features.", default=None)

    @classmethod
    def conflicts(cls, given: Mapping[str, Any]) -> Iterable[str]:
        kind, count = given.get("features") or "mfcc", given.get("num_feature_filters")
        most = 1 if kind == "raw" else _MFCC_FILTERS if kind == "mfcc" else math.inf
        if isinstance(count, int) and count > most:
            yield f"'num_feature_filters' is at most {most} for {kind!r} features, not {count}."

    def idle(self) -> Iterable[str]:
        return self.left_idle("window_len step_len", "on 'raw' features") if self.features == "raw" else ()

    def named_files(self) -> list[str]:
        return [os.fspath(one) for one in (self.norm_mean, self.norm_std_dev) if isinstance(one, str | os.PathLike)]


class Features:
    def __init__(self, options: AudioOptions) -> None:
        self.options = options
        self._count = options.num_feature_filters or (1 if options.features == "raw" else 40)
        width = self._count * (1 + options.with_delta)
        self.dim = width * options.join_frames
        self.info = KeyInfo((None, self.dim), "float32", self.dim, sparse=False)
        self._mean, self._deviation = (_statistic(options, name, width) for name in ("norm_mean", "norm_std_dev"))
        if isinstance(self._deviation, np.ndarray) and not (self._deviation > 0).all():
            raise Error(f"'norm_std_dev' must be above 0, but holds {self._deviation.min()}.")

    def settings(self, rate: int | None = None) -> dict[str, Any]:
        """All that decides the features, as plain data. `pre_process` is left out: it is there to augment."""
        options = self.options
        names = ["features", "peak_normalization", "join_frames"]
        names += ["window_len", "step_len"] * (options.features != "raw")
        statistics = {"norm_mean": self._mean, "norm_std_dev": self._deviation}
        return {
            **({"sample_rate": known} if (known := rate or options.sample_rate) else {}),
            **{name: vars(options)[name] for name in names},
            "num_feature_filters": self._count,
            "preemphasis": options.preemphasis or 0.0,
            "with_delta": int(options.with_delta),
            POST_PROCESS: fingerprint(options.post_process, str),
            **{name: one.tolist() if isinstance(one, np.ndarray) else one for name, one in statistics.items()},
        }

    def lengths(self, samples: Ints, rate: int) -> Ints:
        frames = samples
        if self.options.features != "raw":
            window, step = self._window_and_step(rate)
            frames = np.where(samples, (samples - window % 2) // step + 1, 0)
        return -(-frames // self.options.join_frames)

    def __call__(self, samples: Array, rate: int, tag: str, noise: tuple[int, ...]) -> Array:
        options = self.options
        signal = samples.astype(np.float64)
        if options.preemphasis:
            signal[1:] -= options.preemphasis * signal[:-1]
        if options.peak_normalization and (peak := np.abs(signal).max(initial=0)):
            signal /= peak
        if options.pre_process is not None:
            state = np.random.RandomState(seeded(*noise).integers(2**32))
            result = _call("pre_process", options.pre_process, signal, sample_rate=rate, random_state=state)
            with located("the result of 'pre_process'"):
                signal = mono(result).astype(np.float64)
        features = self._finished(self._frames(signal, rate)) if len(signal) else np.zeros((0, self.dim))
        if options.post_process is not None:
            features = _call("post_process", options.post_process, features, seq_name=tag)
            if not isinstance(features, np.ndarray) or features.shape[1:] != (self.dim,):
                found = getattr(features, "shape", features)
                raise Error(f"'post_process' must return an array of shape (time, {self.dim}), not {show(found)}.")
        return np.asarray(features, np.float32)

    def _window_and_step(self, rate: int) -> tuple[int, int]:
        return in_samples("window_len", self.options.window_len, rate), in_samples(
            "step_len", self.options.step_len, rate
        )

    def _frames(self, signal: Array, rate: int) -> Array:
        kind = self.options.features
        if kind == "raw":
            return signal[:, None]
        windows = windows_of(signal, *self._window_and_step(rate))
        energies = mel_energies(windows, rate, _MFCC_FILTERS if kind == "mfcc" else self._count)
        if kind == "log_mel_filterbank":
            return np.log(np.maximum(energies, ENERGY_FLOOR))
        if kind == "db_mel_filterbank":
            return 20 * np.log10(np.maximum(energies, DECIBEL_FLOOR))
        decibels = 10 * np.log10(np.maximum(energies, DECIBEL_FLOOR))
        # Unlike a matrix multiplication, einsum wakes no threads of BLAS.
        cepstra: Array = np.einsum("tm,mc->tc", np.maximum(decibels, decibels.max() - 80), _cosines(self._count))
        cepstra[:, 0] = np.sqrt(np.einsum("ij,ij->i", windows, windows) / windows.shape[1])
        return cepstra

    def _finished(self, frames: Array) -> Array:
        frames = np.hstack([frames, *(_derivative(frames, order + 1) for order in range(self.options.with_delta))])
        if self._mean is not None:
            frames -= frames.mean(axis=0) if isinstance(self._mean, str) else self._mean
        if self._deviation is not None:
            frames /= np.maximum(frames.std(axis=0), 1e-2) if isinstance(self._deviation, str) else self._deviation
        if missing := -len(frames) % self.options.join_frames:
            frames = np.pad(frames, ((0, missing), (0, 0)), mode="edge")
        return frames.reshape(-1, self.dim)


def features_obstacle(settings: Mapping[str, Any]) -> str | None:
    """Why features with those settings of the option `audio` cannot be computed in a stream, if so."""
    whole, reasons = "reads the whole recording", []
    if settings["features"] == "mfcc":
        reasons.append("'features': 'mfcc' has a floor that depends on the whole recording. Use 'db_mel_filterbank'.")
    if settings["peak_normalization"]:
        reasons.append(f"'peak_normalization' {whole}. Set it to False.")
    for name in ("norm_mean", "norm_std_dev"):
        if isinstance(settings[name], str):
            reasons.append(f"{name!r}: 'per_seq' {whole}. Give numbers, or use a batch_norm layer.")
    if settings["with_delta"]:
        reasons.append("'with_delta' is not computed in a stream. Use a conv layer.")
    return f"in the datasets' option 'audio', {' Also, '.join(reasons)} Then train again." if reasons else None


def _call(name: str, function: Callable[..., Any], first: Array, **offered: object) -> Any:
    """Passes `first`, and those of `offered` that the function takes."""
    parameters = inspect.signature(function).parameters
    takes_all = any(one.kind is one.VAR_KEYWORD for one in parameters.values())
    named = {key: value for key, value in offered.items() if takes_all or key in parameters}
    head = next(iter(parameters.values()), None)
    if head is not None and head.kind in (head.KEYWORD_ONLY, head.VAR_KEYWORD):
        return run_users_code(repr(name), lambda: function(audio=first, **named))
    return run_users_code(repr(name), lambda: function(first, **named))


@functools.lru_cache(maxsize=4)
def _cosines(count: int) -> Array:
    """The orthonormal DCT-II. Its first column, which would need another scale, is not used."""
    angles = np.outer(np.arange(_MFCC_FILTERS) + 0.5, np.arange(count)) * np.pi / _MFCC_FILTERS
    return np.asarray(np.cos(angles) * math.sqrt(2 / _MFCC_FILTERS))


def _derivative(frames: Array, order: int) -> Array:
    """That of a polynomial fitted to the nine frames around each, or to the nearest nine."""
    width = min(2 * _DELTA_REACH + 1, len(frames))
    if width <= order:
        return np.zeros_like(frames)
    weights = np.linalg.pinv(np.vander(np.arange(width) - width // 2, order + 1))[0] * math.factorial(order)
    inner = sliding_window_view(frames, width, axis=0) @ weights
    return np.pad(inner, (((width - 1) // 2, width // 2), (0, 0)), mode="edge")


def _statistic(options: AudioOptions, name: str, width: int) -> Array | str | None:
    value = vars(options)[name]
    if value is None or value == _PER_SEQUENCE:
        return None if value is None else _PER_SEQUENCE
    numbers = np.array(value if isinstance(value, Real | tuple) else _read_numbers(os.fspath(value))).ravel()
    if len(numbers) not in (1, width) or not np.isfinite(numbers).all():
        raise Error(
            f"{name!r} needs a finite number for each of the {width} features, but {show(value)} has {len(numbers)}."
        )
    return numbers


def _read_numbers(path: str) -> list[float]:
    numbers: list[float] = []
    for number, line in filled_lines(path):
        try:
            numbers += map(float, line.partition("#")[0].split())
        except ValueError:
            raise Error(f"{path}, line {number}: {show(line)} is not numbers with spaces between them.") from None
    return numbers
