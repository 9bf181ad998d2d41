"""SpecAugment: hides random stretches of frames and of features in training."""

from __future__ import annotations

from typing import Annotated, TypeAlias

from tflayers.errors import Error
from tflayers.layers.core.build_context import BuildContext
from tflayers.layers.core.checks import feature_of, need_float
from tflayers.layers.core.infer_context import InferContext
from tflayers.layers.core.layer import Identity, idle_if
from tflayers.layers.core.value import Value, without
from tflayers.lazy import tf
from tflayers.options import Limit, PositiveInt, option
from tflayers.tensor import Data, batch_dim
from tflayers.tensor.axes import find_axis

Masks: TypeAlias = Annotated[int, Limit("a whole number from 0 to 1000", lambda n: 0 <= n <= 1000)]
Width: TypeAlias = PositiveInt | Annotated[float, Limit("a share between 0 and 1", lambda x: 0 < x < 1)]


class SpecAugmentLayer(Identity, name="specaugment"):
    """In training, replaces random stretches of frames and of features by each feature's mean over the sequence.

    Each sequence gets masks of its own. Outside training the source passes unchanged.
    """

    time_masks: Masks = option("The number of stretches of frames.", default=10)
    time_width: Width = option("The widest of those: in frames, or as a share of the sequence's length.", default=0.05)
    freq_masks: Masks = option("The number of stretches of features.", default=2)
    freq_width: Width = option("The widest of those: in features, or as a share of their number.", default=0.25)

    def idle_options(self) -> dict[str, str]:
        idle = idle_if(not self.time_masks, "without 'time_masks'", "time_width")
        return idle | idle_if(not self.freq_masks, "without 'freq_masks'", "freq_width")

    def infer(self, ctx: InferContext, x: Data) -> Data:
        need_float(x)
        if extra := without(x.dims, batch_dim, find_axis(x, "T"), feature_of(x)[0]):
            raise Error(
                f"the source {x.name!r} {x} has the further axis {extra[0]}. Put this layer before that is made."
            )
        return x

    def is_random(self, *, training: bool) -> bool:
        return training

    def build(self, ctx: BuildContext, x: Value) -> Value:
        if not ctx.training:
            return x
        time, (feature, size) = find_axis(x.data, "T"), feature_of(x.data)
        x = ctx.layout.masked(ctx.layout.padded(ctx.layout.batched(x))).arranged((batch_dim, time, feature))
        lengths = ctx.lengths(time)
        frames = _stretches(ctx.seed("time"), lengths, ctx.layout.width(time), self.time_masks, self.time_width)
        features = _stretches(
            ctx.seed("freq"), tf.fill(tf.shape(lengths), size), size, self.freq_masks, self.freq_width
        )
        mean = tf.reduce_sum(x.tensor, 1) / tf.cast(tf.maximum(lengths, 1), x.tensor.dtype)[:, None]
        hidden = frames[:, :, None] | features[:, None, :]
        return x.like(tf.where(hidden, tf.stop_gradient(mean)[:, None, :], x.tensor), fill=None)


def _stretches(seed: tf.Tensor, lengths: tf.Tensor, positions: tf.Tensor | int, count: int, widest: float) -> tf.Tensor:
    """[batch, positions]: true within any of `count` stretches, whose widths are uniform from 0 to `widest`."""
    total = tf.cast(lengths, tf.float32)[:, None]
    limit = tf.floor(total * widest) if widest < 1 else tf.minimum(float(widest), total)
    for_width, for_start = tf.unstack(tf.random.stateless_uniform([2, tf.size(lengths), count], seed))
    width = tf.floor(for_width * (limit + 1))
    start = tf.floor(for_start * (total - width + 1))
    offset = tf.cast(tf.range(positions), tf.float32)[:, None] - start[:, None, :]
    return tf.reduce_any((offset >= 0) & (offset < width[:, None, :]), 2)
