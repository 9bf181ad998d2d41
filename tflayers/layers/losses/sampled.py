"""Losses for large vocabularies, which train on a sample of the classes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

from tflayers.errors import Error
from tflayers.layers.core.build_context import BuildContext
from tflayers.layers.core.checks import feature_of
from tflayers.layers.core.infer_context import InferContext
from tflayers.layers.core.layer import Builtin, Layer, LayerRef, idle_if
from tflayers.layers.core.value import Value, as_rows, without
from tflayers.layers.linear import LinearLayer
from tflayers.layers.losses import LOSSES, Loss, Prediction, Score
from tflayers.layers.losses.base import same_frames
from tflayers.layers.losses.sums import masked_total, with_unknown_wrong
from tflayers.lazy import tf
from tflayers.options import PositiveInt, option
from tflayers.tensor import Data, Dim, batch_dim

_EXCLUDED = -1e30


class SamplingLoss(Loss, name="sampling_loss"):
    """Sampled softmax or noise-contrastive estimation, for a `softmax` or `linear` layer with many classes.

    A training step draws one set of distinct classes for all its frames, and computes only their logits and those of
    the targets. That is fastest with `use_transposed_weights`. Outside training, score and error are those of `ce`.
    """

    reads_weights = True
    unsupported = ("num_splits", "sampler_args")

    num_sampled: PositiveInt = option("The number of classes to sample in each step.", default=128)
    sampler: Literal["log_uniform", "uniform"] = option(
        '"log_uniform" suits classes that are sorted by falling frequency.', default="log_uniform"
    )
    nce_loss: bool = option("Noise-contrastive estimation instead of the sampled softmax.", default=False)
    nce_log_norm_term: float = option(
        "With `nce_loss`, the logarithm of the normaliser. It is subtracted from each logit.", default=0.0
    )
    remove_accidental_hits: bool | None = option(
        "Whether a frame ignores a sampled class that equals its target. On by default, except with `nce_loss`.",
        default=None,
    )
    use_full_softmax: bool = option("Trains on the exact cross entropy instead.", default=False)

    def infer(self, ctx: InferContext, output: Data, target: Data, activation: str | None) -> list[tuple[Dim, Dim]]:
        if not target.sparse or len(target.shape) > 1:
            raise Error(f"the target {target.name!r} {target} must be class indices, one a frame. Declare it sparse.")
        return LOSSES["ce"]().infer(ctx, output, target, "softmax")

    def idle_options(self) -> dict[str, str]:
        sampling = ("num_sampled", "sampler", "nce_loss", "nce_log_norm_term", "remove_accidental_hits")
        return {
            **super().idle_options(),
            **idle_if(not self.nce_loss, "without 'nce_loss'", "nce_log_norm_term"),
            **idle_if(self.use_full_softmax, "with 'use_full_softmax'", *sampling),
        }

    def in_place_of(self, layer: Layer | None, sources: Sequence[Data]) -> FrameScores:
        """A layer that scores the sampled classes only, so that training never computes all logits."""
        if not isinstance(layer, LinearLayer) or sources[0].sparse:
            raise Error("it reads the weights of a softmax or linear layer with a dense source. Put it on that layer.")
        return FrameScores(loss=self, linear=layer)

    def score(self, ctx: BuildContext, prediction: Prediction, target: Value, unknown: int | None) -> Score:
        """`prediction` is the output of `FrameScores`."""
        scores = prediction.value.starting_with(batch_dim).ending_in(feature_of(prediction.value.data)[0])
        losses, wrong = tf.unstack(scores.tensor, 2, axis=-1)
        if unknown is not None:
            wrong = with_unknown_wrong(wrong, _labels(ctx, target, scores), unknown)
        total, errors = (masked_total(ctx, scores.like(one, scores.dims[:-1])) for one in (losses, wrong))
        frames = without(scores.dims[:-1], batch_dim)
        count = tf.reduce_sum(ctx.lengths(frames[0])) if frames else ctx.layout.batch_size
        return Score(total, tf.cast(count, tf.float32), None if self.samples(ctx) else errors)

    def samples(self, ctx: BuildContext) -> bool:
        return ctx.training and not self.use_full_softmax

    def sampled(self, ctx: BuildContext, layer: LinearLayer, frames: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        """The loss of each row of `frames`."""
        weights = ctx.param("W") if layer.use_transposed_weights else tf.transpose(ctx.param("W"))
        sampled, log_chance = self._draw(ctx.seed("samples"), weights.shape[0])
        wanted, counts = tf.concat([labels, sampled], 0), [tf.size(labels), tf.size(sampled)]
        offsets = -tf.gather(log_chance, wanted) - (self.nce_log_norm_term if self.nce_loss else 0.0)
        if layer.with_bias:
            offsets += tf.gather(ctx.param("b"), wanted)
        own_weights, other_weights = tf.split(tf.gather(weights, wanted), counts)
        own_offsets, other_offsets = tf.split(offsets, counts)
        own = tf.reduce_sum(frames * own_weights, 1) + own_offsets
        others = tf.matmul(frames, other_weights, transpose_b=True) + other_offsets
        if not self.nce_loss if self.remove_accidental_hits is None else self.remove_accidental_hits:
            others = tf.where(tf.equal(labels[:, None], sampled), _EXCLUDED, others)
        if self.nce_loss:
            return tf.nn.softplus(-own) + tf.reduce_sum(tf.nn.softplus(others), 1)
        return tf.reduce_logsumexp(tf.concat([own[:, None], others], 1), 1) - own

    def _draw(self, seed: tf.Tensor, classes: int) -> tuple[tf.Tensor, tf.Tensor]:
        """Distinct classes, and for every class the log of its chance to be among them.

        Each class arrives after a random time whose rate is its weight, and the first ones are taken. That equals
        drawing until enough differ, but needs no loop and no state.
        """
        if self.num_sampled >= classes:
            return tf.range(classes), tf.zeros([classes])
        rank = tf.range(1, classes + 1, dtype=tf.float32)
        rate = tf.math.log1p(1 / rank) if self.sampler == "log_uniform" else tf.ones_like(rank)
        arrival = -tf.math.log(tf.random.stateless_uniform([classes], seed)) / rate
        first = tf.math.top_k(-arrival, self.num_sampled + 1)
        return first.indices[:-1], tf.math.log(-tf.math.expm1(rate * first.values[-1]))


class FrameScores(Builtin):
    """For each frame of a linear layer's source: its loss, and 1 if its best class is wrong. It shares `W` and `b`."""

    input_format = "own"

    loss: SamplingLoss = option("The loss.")
    linear: LinearLayer = option("The layer that has it.")
    target: LayerRef = option("The labels.", default="target")

    def infer(self, ctx: InferContext, x: Data) -> Data:
        logits = self.linear.infer(ctx, x)
        return Data(x.name, [batch_dim, *without(logits.dims, batch_dim, logits.feature_dim), ctx.new_dim(2, "scores")])

    def build(self, ctx: BuildContext, x: Value) -> Value:
        feature, size = feature_of(x.data)
        x = ctx.layout.batched(ctx.layout.packed(x)).starting_with(batch_dim).ending_in(feature)
        frames, labels = as_rows(x.tensor, size), tf.reshape(_labels(ctx, ctx.input(self.target), x), [-1])
        if self.loss.samples(ctx):
            losses = self.loss.sampled(ctx, self.linear, frames, labels)
            wrong = tf.zeros_like(losses)
        else:
            logits = tf.matmul(frames, ctx.param("W"), transpose_b=self.linear.use_transposed_weights)
            logits = tf.nn.bias_add(logits, ctx.param("b")) if self.linear.with_bias else logits
            losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)
            wrong = tf.cast(tf.not_equal(tf.argmax(logits, 1, output_type=tf.int32), labels), tf.float32)
        dims = (*x.dims[:-1], feature_of(ctx.out)[0])
        return x.like(ctx.layout.reshaped(tf.stack([losses, wrong], 1), dims, x.packed), dims)


def _labels(ctx: BuildContext, target: Value, x: Value) -> tf.Tensor:
    """The target in the layout of `x`."""
    target = ctx.layout.batched(target)
    for time, own in zip(x.dims[1:-1], without(target.dims, batch_dim), strict=True):
        target = same_frames(ctx, target, own, time, "target", packed=x.packed)
    return ctx.class_indices(target.starting_with(batch_dim))
