"""Losses that score each frame by itself."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Literal, NamedTuple

from tflayers.errors import Error
from tflayers.layers.core.activations import safe_log
from tflayers.layers.core.build_context import BuildContext
from tflayers.layers.core.checks import feature_of, need_float32, need_number
from tflayers.layers.core.infer_context import InferContext
from tflayers.layers.core.sequence_layout import nonempty
from tflayers.layers.core.value import Value, swapped, without
from tflayers.layers.losses.base import (
    Loss,
    Prediction,
    Score,
    has_logits,
    same_frames,
    warn_if_no_probabilities,
    warn_if_probabilities,
)
from tflayers.layers.losses.sums import frame_count, total_of, with_unknown_wrong
from tflayers.lazy import tf
from tflayers.options import NonNegative, Rate, option
from tflayers.tensor import Data, Dim, batch_dim
from tflayers.tensor.data import dynamic_dims
from tflayers.tensor.dim import plain
from tflayers.tensor.matching import match_dims


class FrameLosses(NamedTuple):
    """The losses and the errors have the axes of the output `x` without its features."""

    x: Value
    losses: tf.Tensor
    wrong: tf.Tensor | None = None


class FrameWise(Loss):
    """Compares each frame of the output with the same frame of the target."""

    def _takes_numbers(self, target: Data) -> bool:
        """Whether each value of the target may be compared with a single feature."""
        return not target.sparse

    def _has_dynamic_classes(self, output: Data) -> bool:
        """Whether each sequence has its own number of classes, if the loss allows that."""
        return False

    def _is_single(self, output: Data, target: Data) -> bool:
        """Whether the output has one feature, for which the target has no axis."""
        is_flat = target.feature_dim is None and len(target.dims) < len(output.dims)
        return output.dim == 1 and is_flat and self._takes_numbers(target)

    def _pairs(self, output: Data, target: Data) -> dict[Dim, Dim]:
        """The output's dim for each dim of the target."""
        frames = output.with_dims(without(output.dims, output.feature_dim))
        pairs = match_dims(target, frames if target.sparse or self._is_single(output, target) else output)
        wanted, own = target.feature_dim, output.feature_dim
        if wanted and own and own.is_static() and wanted.dimension == own.dimension and own not in pairs.values():
            pairs.setdefault(wanted, own)  # a loss compares features with features, whichever Dims they have
        spare = [dim for dim in output.dims if dim not in pairs.values() and dim != output.feature_dim]
        for dim in target.dims:
            partner = next((other for other in spare if dim.is_dynamic() or other.is_dynamic()), None)
            if dim not in pairs and partner is not None and dim != target.feature_dim:
                pairs[dim] = partner
                spare.remove(partner)
        return pairs

    def infer(self, ctx: InferContext, output: Data, target: Data, activation: str | None) -> list[tuple[Dim, Dim]]:
        need_float32(output)
        pairs, is_single = self._pairs(output, target), self._is_single(output, target)
        if target.sparse and not self._has_dynamic_classes(output):
            feature_of(output)
        if None not in (output.dim, target.dim) and output.dim != target.dim and not is_single:
            raise Error(
                f"the output {output} has {output.dim} features, but the target {target.name!r} has {target.dim}. "
                "Make them equal; without n_out, a layer takes the target's size."
            )
        if len(pairs) != len(target.dims) or len(pairs) != len(output.dims) - (target.sparse or is_single):
            raise Error(
                f"the output {output} and the target {target.name!r} {target} must have the same axes. "
                "For one label a sequence, reduce over time and give the target the shape ()."
            )
        return [(own, other) for other, own in pairs.items() if plain(own) != plain(other)]

    def _beside(self, ctx: BuildContext, output: Value, target: Value) -> Value:
        """The target in the layout of `output`."""
        for dim, own in self._pairs(output.data, target.data).items():
            if plain(dim) == plain(own):
                target = target.like(target.tensor, swapped(target.dims, dim, own), fill=target.fill)
            else:
                target = same_frames(ctx, target, dim, own, "target", packed=output.packed)
        target = ctx.layout.packed(target) if output.packed else ctx.layout.padded(target)
        return ctx.layout.masked(target).arranged([dim for dim in output.dims if dim in target.dims])

    def _dense_pair(self, ctx: BuildContext, output: Value, target: Value) -> tuple[Value, tf.Tensor]:
        """The output with its features last, and the target as floats of the same shape."""
        feature = output.data.feature_dim
        output = output.ending_in(feature) if feature else output
        is_single, target = self._is_single(output.data, target.data), self._beside(ctx, output, target)
        values = ctx.class_indices(target) if target.data.sparse else target.tensor
        if target.data.sparse and not is_single:
            return output, tf.one_hot(values, output.data.dim)
        return output, tf.cast(values[..., None] if is_single else values, tf.float32)

    def frame_losses(
        self, ctx: BuildContext, prediction: Prediction, target: Value, unknown: int | None
    ) -> FrameLosses:
        raise NotImplementedError

    def score(self, ctx: BuildContext, prediction: Prediction, target: Value, unknown: int | None) -> Score:
        x, losses, wrong = self.frame_losses(ctx, prediction, target, unknown)
        dims = without(x.dims, x.data.feature_dim)
        once = batch_dim not in dims

        def total(values: tf.Tensor) -> tf.Tensor:
            return total_of(ctx, x.like(values, dims), once=once)

        return Score(total(losses), frame_count(ctx, dims, once=once), None if wrong is None else total(wrong))


def _over_features(x: Value, values: tf.Tensor, reduce: Callable[..., tf.Tensor]) -> tf.Tensor:
    return reduce(values, -1) if x.data.feature_dim else values


class CrossEntropy(FrameWise, name="ce"):
    """Cross-entropy against class indices or distributions. The error is the share of misclassified frames."""

    unsupported = ("label_smoothing_gaussian", "safe_log_opts", "debug_dump")

    label_smoothing: Rate = option("Moves that much probability from the label to the other classes.", default=0.0)
    focal_loss_factor: NonNegative = option(
        "Focal loss: weights each frame by (1 - p(label)) to this power.", default=0.0
    )
    fake_upper_bound: NonNegative | None = option("Caps each frame's loss, but not its gradient.", default=None)
    input_type: Literal["prob", "log_prob", "logits"] = option(
        "What the layer's output holds. It need not be set if the layer ends in log_softmax.", default="prob"
    )
    use_fused: bool = option("No effect: the compiler chooses the ops.", default=True)

    def _takes_numbers(self, target: Data) -> bool:
        return False

    def _has_dynamic_classes(self, output: Data) -> bool:
        return output.feature_dim is not None and output.feature_dim.is_dynamic() and not self.label_smoothing

    def reads_logits(self, activation: str | None) -> bool:
        return has_logits(activation, said_log_space=self.input_type != "prob")

    def infer(self, ctx: InferContext, output: Data, target: Data, activation: str | None) -> list[tuple[Dim, Dim]]:
        agreements = super().infer(ctx, output, target, activation)
        if not target.sparse:
            feature_of(output)
        if not target.sparse and (self.label_smoothing or self.focal_loss_factor):
            raise Error(
                f"label smoothing and the focal loss need class indices, but the target {target.name!r} is dense"
            )
        if self.input_type == "prob":
            warn_if_no_probabilities(ctx, activation, "ce")
        else:
            warn_if_probabilities(ctx, activation, "input_type")
        return agreements

    def frame_losses(
        self, ctx: BuildContext, prediction: Prediction, target: Value, unknown: int | None
    ) -> FrameLosses:
        x = prediction.value
        feature, classes = x.data.feature_dim, x.data.dim or 0
        assert feature is not None
        x = (ctx.layout.masked(ctx.layout.padded(x), -1e30) if feature.is_dynamic() else x).ending_in(feature)
        if prediction.is_logits or self.input_type != "prob":
            normalise = prediction.normalised if prediction.is_logits else self.input_type == "logits"
            log_probs = tf.nn.log_softmax(x.tensor) if normalise else ctx.guarded(x).tensor
        else:
            log_probs = safe_log(ctx.guarded(x, 1).tensor)
        target = self._beside(ctx, x, target)
        if target.data.sparse:
            labels = ctx.class_indices(target)
            if feature.is_dynamic():
                count = Value(ctx.lengths(feature), x.data, (batch_dim,)).spread_over(target.dims)
                is_outside = (labels < 0) | (labels >= count)
                ctx.require_none(target.like(is_outside), f"the target points beyond the end of the axis {feature}")
                labels, log_probs = tf.where(is_outside, 0, labels), nonempty(log_probs, len(x.dims) - 1)
            own = tf.gather(log_probs, labels, batch_dims=labels.shape.rank, axis=-1)
            losses = -own if not self.label_smoothing else self._smoothed(log_probs, own, classes)
            if self.focal_loss_factor:
                # The floor keeps the gradient finite at p = 1 for factors below 1.
                losses *= tf.maximum(1 - tf.exp(own), 1e-12) ** self.focal_loss_factor
        else:
            labels = tf.argmax(target.tensor, -1)
            losses = -tf.reduce_sum(tf.math.multiply_no_nan(log_probs, tf.cast(target.tensor, tf.float32)), -1)
        if self.fake_upper_bound is not None:
            losses += tf.stop_gradient(tf.minimum(losses, self.fake_upper_bound) - losses)
        wrong = tf.not_equal(tf.argmax(x.tensor, -1), tf.cast(labels, tf.int64))  # only the host compares int32
        return FrameLosses(x, losses, with_unknown_wrong(wrong, labels, unknown))

    def _smoothed(self, log_probs: tf.Tensor, own: tf.Tensor, classes: int) -> tf.Tensor:
        """The divergence from the smoothed label, which is 0 at its best."""
        high, low = 1 - self.label_smoothing, self.label_smoothing / max(classes - 1, 1)
        entropy = -(high * math.log(high) + (classes - 1) * low * math.log(low))
        return -(high - low) * own - low * tf.reduce_sum(log_probs, -1) - entropy


class BinaryCrossEntropy(FrameWise, name="bin_ce"):
    """Binary cross-entropy on logits, averaged over the features. The error is the share of wrongly signed logits.

    A single feature may have the labels 0 and 1 as its target.
    """

    pos_weight: NonNegative | None = option("A factor on the loss of positive targets.", default=None)

    def _takes_numbers(self, target: Data) -> bool:
        return not target.sparse or target.dim == 2

    def infer(self, ctx: InferContext, output: Data, target: Data, activation: str | None) -> list[tuple[Dim, Dim]]:
        if activation == "sigmoid":
            ctx.warn("the loss 'bin_ce' reads this layer as logits, so its sigmoid is applied twice. Remove it.")
        return super().infer(ctx, output, target, activation)

    def frame_losses(
        self, ctx: BuildContext, prediction: Prediction, target: Value, unknown: int | None
    ) -> FrameLosses:
        x, wanted = self._dense_pair(ctx, prediction.value, target)
        weight = 1.0 if self.pos_weight is None else self.pos_weight
        losses = weight * wanted * tf.nn.softplus(-x.tensor) + (1 - wanted) * tf.nn.softplus(x.tensor)
        wrong = tf.cast(tf.not_equal(x.tensor > 0, wanted > 0.5), tf.float32)
        losses, wrong = (_over_features(x, values, tf.reduce_mean) for values in (losses, wrong))
        if unknown is not None and x.data.dim == target.data.dim:
            wrong = with_unknown_wrong(wrong, tf.argmax(wanted, -1), unknown)
        return FrameLosses(x, losses, wrong)


class MeanSquaredError(FrameWise, name="mse"):
    """The squared error, averaged over the features."""

    def frame_losses(
        self, ctx: BuildContext, prediction: Prediction, target: Value, unknown: int | None
    ) -> FrameLosses:
        x, wanted = self._dense_pair(ctx, prediction.value, target)
        return FrameLosses(x, _over_features(x, tf.math.squared_difference(x.tensor, wanted), tf.reduce_mean))


class AbsoluteError(FrameWise, name="l1"):
    """The absolute error, summed over the features."""

    def frame_losses(
        self, ctx: BuildContext, prediction: Prediction, target: Value, unknown: int | None
    ) -> FrameLosses:
        x, wanted = self._dense_pair(ctx, prediction.value, target)
        return FrameLosses(x, _over_features(x, tf.abs(x.tensor - wanted), tf.reduce_sum))


class MeanAbsoluteError(FrameWise, name="mean_l1"):
    """The absolute error, averaged over the features."""

    def frame_losses(
        self, ctx: BuildContext, prediction: Prediction, target: Value, unknown: int | None
    ) -> FrameLosses:
        x, wanted = self._dense_pair(ctx, prediction.value, target)
        return FrameLosses(x, _over_features(x, tf.abs(x.tensor - wanted), tf.reduce_mean))


class AsIs(Loss, name="as_is"):
    """Uses the layer's output itself as the loss. The score is its sum divided by the number of frames.

    If the output is a sequence and the layer has a `target`, those are the target's frames.
    """

    needs_target = False

    as_error: bool = option("Only reports the value, as an error rate, and does not train on it.", default=False)
    once: bool | None = option(
        "Whether the loss is added once for each step, and not for each sequence. On by default if it has no batch "
        "axis.",
        default=None,
    )

    @property
    def is_trained(self) -> bool:
        return not self.as_error

    def counts_once(self, output: Data) -> bool:
        return super().counts_once(output) if self.once is None else self.once

    def counts_target(self, output: Data, target: Data) -> bool:
        own, other = dynamic_dims(output), dynamic_dims(target)
        return bool(own and other) and set(own) != set(other) and not (self.count or self.counts_once(output))

    def infer(
        self, ctx: InferContext, output: Data, target: Data | None, activation: str | None
    ) -> list[tuple[Dim, Dim]]:
        need_number(output)
        return []

    def score(self, ctx: BuildContext, prediction: Prediction, target: Value | None, unknown: int | None) -> Score:
        x = prediction.value
        once = self.counts_once(x.data)
        total = total_of(ctx, x, once=once)
        count = frame_count(ctx, dynamic_dims((target or x).data), once=once)
        return Score(total, count, total if self.as_error else None)
