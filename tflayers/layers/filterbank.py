"""Fixed filters on a spectrum."""

from __future__ import annotations

from typing import Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tflayers.errors import Error
from tflayers.layers.core.build_context import BuildContext
from tflayers.layers.core.checks import feature_of, need_float32
from tflayers.layers.core.infer_context import InferContext
from tflayers.layers.core.layer import AlongFeatures
from tflayers.layers.core.value import Value, as_rows, without
from tflayers.lazy import tf
from tflayers.options import NonNegative, PositiveInt, option
from tflayers.tensor import Data
from tflayers.tensor.data import batch_first

MelScale: TypeAlias = Literal["htk", "slaney"]
_MEL_BREAK_HZ = 700.0


class MelFilterbankLayer(AlongFeatures, name="mel_filterbank"):
    """Applies triangular mel filters of height 1 to a spectrum. It does not take the logarithm."""

    sampling_rate: PositiveInt = option("The audio's sample rate, in Hz.", default=16000)
    fft_size: PositiveInt = option("The transform's size. The source has `fft_size // 2 + 1` bins.", default=1024)
    nr_of_filters: PositiveInt = option("The number of output features.", default=80)
    f_min: NonNegative | None = option("Where the first filter starts, in Hz. By default 0.", default=None)
    f_max: NonNegative | None = option(
        "Where the last filter ends, in Hz. By default half the sampling rate.", default=None
    )

    @property
    def _band(self) -> tuple[float, float]:
        return frequency_band(self.sampling_rate, self.f_min, self.f_max)

    def infer(self, ctx: InferContext, x: Data) -> Data:
        if x.dtype == "complex64":
            raise Error(f"the source {x.name!r} is complex. Put an activation layer with 'abs' before this one.")
        need_float32(x)
        feature, bins = feature_of(x)
        if bins != self.fft_size // 2 + 1:
            raise Error(
                f"option 'fft_size' is {self.fft_size}, which gives {self.fft_size // 2 + 1} bins, but the source "
                f"{x.name!r} {x} has {bins}. Set it to the size of the transform."
            )
        frequency_band(self.sampling_rate, self.f_min, self.f_max)
        return x.replacing({feature: ctx.new_dim(self.nr_of_filters, "feature")})

    def build(self, ctx: BuildContext, x: Value) -> Value:
        feature, bins = feature_of(x.data)
        x = x.ending_in(feature)
        dims = (*without(x.dims, feature), feature_of(ctx.out)[0])
        y = tf.matmul(
            as_rows(x.tensor, bins), mel_filters(self.sampling_rate, self.fft_size, self.nr_of_filters, *self._band)
        )
        return ctx.value(ctx.layout.reshaped(y, dims, x.packed), dims, fill=0 if x.fill == 0 else None)


def frequency_band(sampling_rate: int, f_min: float | None, f_max: float | None) -> tuple[float, float]:
    low, high = f_min or 0.0, sampling_rate / 2 if f_max is None else f_max
    if low >= high:
        raise Error(f"option 'f_min' is {low:g}, but must be below 'f_max', which is {high:g}")
    return low, high


def mel_filters(
    sampling_rate: int,
    fft_size: int,
    count: int,
    low: float,
    high: float,
    scale: MelScale = "htk",
    unit_area: bool = False,
) -> NDArray[np.float32]:
    """[bins, filters]."""
    if scale == "htk":  # even steps in mel, log(1 + f / 700), are even ratios of f + 700
        edges = np.geomspace(low + _MEL_BREAK_HZ, high + _MEL_BREAK_HZ, count + 2) - _MEL_BREAK_HZ
    else:  # in units of 1 kHz, which are 15 mels. Above it, 27 mels are a factor of 6.4.
        growth, ends = 6.4 ** (15 / 27), np.array([low, high]) / 1000
        first, last = np.minimum(ends, 1) + np.log(np.maximum(ends, 1)) / np.log(growth)
        mels = np.linspace(first, last, count + 2)
        edges = 1000 * np.where(mels < 1, mels, growth ** (mels - 1))
    hertz = np.arange(fft_size // 2 + 1)[:, None] * sampling_rate / fft_size
    rising, falling = (hertz - edges[:-2]) / np.diff(edges[:-1]), (edges[2:] - hertz) / np.diff(edges[1:])
    heights = 2 / (edges[2:] - edges[:-2]) if unit_area else 1
    return np.asarray(np.maximum(np.minimum(rising, falling), 0) * heights, np.float32)


def dct_matrix(size: int, kind: int, *, orthonormal: bool) -> np.ndarray:
    """Rows of values times this are their transforms. As a matrix, the transform runs in every export."""
    n, k = np.arange(size)[:, None] + 0.5 * (kind in (2, 4)), np.arange(size) + 0.5 * (kind in (3, 4))
    matrix: np.ndarray = 2 * np.cos(np.pi * n * k / (size - (kind == 1)))
    matrix[{1: [0, -1], 3: [0]}.get(kind, [])] /= 2
    return matrix / np.linalg.norm(matrix, axis=int(kind == 3), keepdims=True) if orthonormal else matrix


class DctLayer(AlongFeatures, name="dct"):
    """The discrete cosine transform of the features, as `tf.signal.dct` defines it. It turns log-Mel into MFCC."""

    type: Literal[1, 2, 3, 4] = option("The type of the transform.", default=2)
    n: PositiveInt | None = option("Its length, to which the features are first cut or padded.", default=None)
    norm: Literal["ortho"] | None = option("Makes the transform orthonormal.", default=None)

    def infer(self, ctx: InferContext, x: Data) -> Data:
        need_float32(x)
        feature, size = feature_of(x)
        if self.type == 1 and (self.norm or min(size, self.n or size) < 2):
            raise Error("option 'type' is 1, which needs at least two features, and has no 'norm'")
        x = x.with_dims(batch_first([*without(x.dims, feature), feature]))
        return x if self.n is None else x.replacing({feature: ctx.new_dim(self.n, "feature")})

    def build(self, ctx: BuildContext, x: Value) -> Value:
        feature, size = feature_of(x.data)
        count = self.n or size
        basis = (np.eye(size, count) @ dct_matrix(count, self.type, orthonormal=bool(self.norm))).astype(np.float32)
        dims = (*without(x.dims, feature), feature_of(ctx.out)[0])
        rows = tf.matmul(as_rows(x.ending_in(feature).tensor, size), basis)
        return ctx.value(ctx.layout.reshaped(rows, dims, x.packed), dims)
