"""Log-mel features from samples, in one layer."""

from __future__ import annotations

import math
from typing import Annotated, Literal, TypeAlias

from tflayers.errors import Error
from tflayers.layers.core.build_context import BuildContext
from tflayers.layers.core.checks import need_float32, own_axis
from tflayers.layers.core.infer_context import InferContext
from tflayers.layers.core.layer import Builtin
from tflayers.layers.core.reach import Reach, ReachContext
from tflayers.layers.core.sequence_layout import nonempty
from tflayers.layers.core.value import Value, without
from tflayers.layers.filterbank import MelScale, frequency_band, mel_filters
from tflayers.layers.kernels.sliding_window import Window
from tflayers.layers.window import spectra
from tflayers.lazy import tf
from tflayers.options import Limit, NonNegative, Positive, PositiveInt, option
from tflayers.tensor import Data, Dim, batch_dim

FramePadding: TypeAlias = Literal["valid", "reflect"]
LogBase: TypeAlias = Annotated[float, Limit("a number above 1", lambda x: x > 1)]


class LogMelLayer(Builtin, name="log_mel"):
    """Log-mel features from samples: the logarithm of the mel-filtered power spectrum under a Hann window.

    The source has a time axis and at most one feature. `n_out` is the number of filters.
    """

    sampling_rate: PositiveInt = option("The audio's sample rate, in Hz.", default=16000)
    frame_size: PositiveInt = option("The samples in a frame.", default=400)
    frame_shift: PositiveInt = option("The samples between frames.", default=160)
    fft_size: PositiveInt | None = option("The transform's size. By default `frame_size`.", default=None)
    padding: FramePadding = option(
        'With "valid", an incomplete frame is dropped. With "reflect", frame n is centred on the sample '
        "n * `frame_shift`, and the recording is mirrored at its ends.",
        default="valid",
    )
    pad_to: PositiveInt | None = option(
        "Adds zeros to each recording up to so many samples, which makes time a static axis. A longer one is an error.",
        default=None,
    )
    f_min: NonNegative | None = option("Where the first filter starts, in Hz. By default 0.", default=None)
    f_max: NonNegative | None = option("Where the last filter ends. By default half the sampling rate.", default=None)
    mel_scale: MelScale = option('"slaney" is linear up to 1 kHz, as in librosa.', default="htk")
    unit_area: bool = option('Each filter has the area 1, not the height 1: the norm "slaney".', default=False)
    floor: Positive = option("The least power, so that silence has a logarithm.", default=1e-10)
    log_base: LogBase = option("The base of the logarithm.", default=10.0)
    dynamic_range: Positive | None = option("Raises what lies further below the sequence's maximum.", default=None)

    def _window(self, samples: Dim) -> Window:
        padding: Literal["valid", "centered"] = "valid" if self.padding == "valid" else "centered"
        return Window(samples, self.frame_size, self.frame_shift, padding=padding)

    def infer(self, ctx: InferContext, x: Data) -> Data:
        need_float32(x)
        time = own_axis(x, "T")
        if any(dim.dimension != 1 for dim in without(x.dims, batch_dim, time)):
            raise Error(
                f"the source {x.name!r} {x} must be samples of one channel. Give the dataset 'features': 'raw'."
            )
        if (self.fft_size or self.frame_size) < self.frame_size:
            raise Error(f"option 'fft_size' is {self.fft_size}. Make it at least 'frame_size', {self.frame_size}.")
        frequency_band(self.sampling_rate, self.f_min, self.f_max)
        window = self._window(ctx.new_dim(self.pad_to, "samples") if self.pad_to else time)
        window.check("frame_size", "set 'padding' to 'reflect'")
        frames = ctx.new_dim(window.out_dim.dimension, "frames") if self.pad_to else window.out_dim
        return Data(x.name, [batch_dim, frames, ctx.out_feature()], time_dim=frames)

    def longest_source(self) -> int | None:
        return self.pad_to

    def reach(self, ctx: ReachContext, x: Data) -> Reach:
        if self.padding == "valid" and not (self.pad_to or self.dynamic_range):
            return self._window(own_axis(x, "T")).reach()
        return Reach.everything("'pad_to', 'dynamic_range' and 'reflect' read the whole recording. Leave them out.")

    def build(self, ctx: BuildContext, x: Value) -> Value:
        layout, time, (_, frames, filters) = ctx.layout, own_axis(x.data, "T"), ctx.out.dims
        samples = layout.reshaped(layout.leading(layout.masked(x), time).tensor, [batch_dim, time], False)
        lengths, count = layout.lengths(time), layout.width(frames)
        if self.pad_to:
            limit = f"{self.pad_to} ({self.pad_to / self.sampling_rate:g} s). Cut it into shorter ones."
            ctx.require(lengths <= self.pad_to, "the recording has ", lengths, f" samples, and 'pad_to' is {limit}")
            # The later frames hold only zeros, so their transform is spared.
            count = tf.minimum(count, (layout.width(time) + self.frame_size) // self.frame_shift + 1)
            lengths = tf.fill([layout.batch_size], self.pad_to)
        size, band = self.fft_size or self.frame_size, frequency_band(self.sampling_rate, self.f_min, self.f_max)
        samples = self._extended(samples, lengths, count)
        spectrum = spectra(layout.target, samples, count, self.frame_size, self.frame_shift, size)
        power = tf.square(tf.math.real(spectrum)) + tf.square(tf.math.imag(spectrum))
        matrix = mel_filters(self.sampling_rate, size, ctx.out.dim or 0, *band, self.mel_scale, self.unit_area)
        mel = tf.matmul(tf.reshape(power, [-1, size // 2 + 1]), matrix)
        mel = nonempty(tf.reshape(mel, [layout.batch_size, count, filters.dimension]), 1, frames.dimension or 0)
        logs = tf.math.log(tf.maximum(layout.reshaped(mel, ctx.out.dims, False), self.floor)) / math.log(self.log_base)
        if self.dynamic_range:
            real = layout.masked(ctx.value(logs, ctx.out.dims), math.log(self.floor, self.log_base)).tensor
            logs = tf.maximum(logs, tf.reduce_max(nonempty(real, 1), [1, 2], keepdims=True) - self.dynamic_range)
        return ctx.value(logs, ctx.out.dims)

    def _extended(self, samples: tf.Tensor, lengths: tf.Tensor, count: int | tf.Tensor) -> tf.Tensor:
        """The samples that `count` frames cover, if each row has so many `lengths`, with zeros beyond its own."""
        needed = (tf.maximum(count, 1) - 1) * self.frame_shift + self.frame_size
        samples = tf.pad(samples, [[0, 0], [0, tf.maximum(needed + 1 - tf.shape(samples)[1], 0)]])
        if self.padding == "valid":
            return samples
        period = tf.maximum(2 * lengths - 2, 1)[:, None]
        position = tf.abs(tf.range(needed) - self.frame_size // 2) % period
        return tf.gather(samples, tf.minimum(position, period - position), batch_dims=1)
