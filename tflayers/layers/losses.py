"""The losses that a layer's `loss` option names. Each is summed over real frames and sequences."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from tflayers.errors import Error
from tflayers.layers.core.activations import safe_log
from tflayers.layers.core.build_context import BuildContext
from tflayers.layers.core.checks import feature_of, need_float32, need_number
from tflayers.layers.core.geometry import nonempty
from tflayers.layers.core.infer_context import InferContext
from tflayers.layers.core.value import Value, swapped, without
from tflayers.layers.kernels.ctc import as_sparse, ctc_decode, ctc_loss, repeats
from tflayers.lazy import tf
from tflayers.options import NonNegative, Options, PositiveInt, Rate, option
from tflayers.tensor import Data, Dim, batch_dim
from tflayers.tensor.data import dynamic_dims
from tflayers.tensor.dim import constant_dim, plain
from tflayers.tensor.matching import match_dims

LOSSES: dict[str, type[Loss]] = {}


@dataclass(frozen=True)
class Score:
    """One loss on one batch."""

    total: tf.Tensor
    count: tf.Tensor  # the frames or labels that a reported score is divided by
    errors: tf.Tensor | None = None
    infeasible: tf.Tensor | None = None  # for each sequence, whether its target cannot fit


@dataclass(frozen=True)
class Prediction:
    """A layer's output or, for a loss that `reads_logits`, what comes before its softmax, log_softmax or exp."""

    value: Value
    is_logits: bool
    normalised: bool  # whether the activation divides by the sum


class Loss(Options):
    """The entries of `loss_opts`."""

    class_name: ClassVar[str]
    needs_target: ClassVar[bool] = True
    reads_logits: ClassVar[bool] = False
    extra_classes: ClassVar[int] = 0

    scale: float = option("Multiplies the loss, as `loss_scale` does.", default=1.0)
    use_normalized_loss: bool = option("Trains on the mean over the batch's frames, not the sum.", default=False)

    def __init_subclass__(cls, name: str | None = None) -> None:
        super().__init_subclass__()
        if name is not None:
            cls.class_name, LOSSES[name] = name, cls

    def check(self, ctx: InferContext, output: Data, target: Any, activation: str | None) -> list[tuple[Dim, Dim]]:
        """Refuses what does not fit. Returns the pairs of dims whose lengths each batch must show to agree."""
        raise NotImplementedError

    def build(self, ctx: BuildContext, prediction: Prediction, target: Any) -> Score:
        raise NotImplementedError


def _total(ctx: BuildContext, x: Value) -> tf.Tensor:
    return tf.reduce_sum(tf.cast(ctx.geo.masked(x).tensor, tf.float32))


def _frame_count(ctx: BuildContext, dims: Sequence[Dim]) -> tf.Tensor:
    per_sequence = math.prod(
        (ctx.geo.length(dim) for dim in without(dims, batch_dim)), start=ctx.lengths(constant_dim(1))
    )
    return tf.cast(tf.reduce_sum(per_sequence), tf.float32)


def _warn_if_no_probabilities(ctx: InferContext, activation: str | None, loss: str) -> None:
    if activation == "identity":
        ctx.warn(f"the loss {loss!r} reads this layer as probabilities, but it has no activation. Use class 'softmax'.")


class _FrameWise(Loss):
    """Compares each frame of the output with the same frame of the target."""

    def _pairs(self, output: Data, target: Data) -> dict[Dim, Dim]:
        """The output's dim for each dim of the target."""
        pairs = match_dims(
            target, output.with_dims(without(output.dims, output.feature_dim)) if target.sparse else output
        )
        spare = [dim for dim in output.dims if dim not in pairs.values() and dim != output.feature_dim]
        for dim in target.dims:
            partner = next((other for other in spare if dim.is_dynamic() or other.is_dynamic()), None)
            if dim not in pairs and partner is not None and dim != target.feature_dim:
                pairs[dim] = partner
                spare.remove(partner)
        return pairs

    def check(self, ctx: InferContext, output: Data, target: Data, activation: str | None) -> list[tuple[Dim, Dim]]:
        need_float32(output)
        pairs = self._pairs(output, target)
        if target.sparse:
            feature_of(output)
        if None not in (output.dim, target.dim) and output.dim != target.dim:
            raise Error(
                f"the output {output} has {output.dim} features, but the target {target.name!r} has {target.dim}. "
                "Make them equal; without n_out, a layer takes the target's size."
            )
        if len(pairs) != len(target.dims) or len(pairs) != len(output.dims) - target.sparse:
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
                fix = "A frame-wise loss needs them equal: check the data, and the strides and padding."
                ctx.require_same_lengths(own, dim, "the output", f"the target {target.data.name!r}", fix)
                target = ctx.geo.remap(target, dim, own, packed=output.packed)
        target = ctx.geo.packed(target) if output.packed else ctx.geo.padded(target)
        return ctx.geo.masked(target).arranged([dim for dim in output.dims if dim in target.dims])

    def _dense_pair(self, ctx: BuildContext, output: Value, target: Value) -> tuple[Value, tf.Tensor]:
        """The output with its features last, and the target as floats of the same shape."""
        feature = output.data.feature_dim
        output = output.ending_in(feature) if feature else output
        target = self._beside(ctx, output, target)
        if target.data.sparse:
            return output, tf.one_hot(ctx.class_indices(target), output.data.dim)
        return output, tf.cast(target.tensor, tf.float32)

    def _score(self, ctx: BuildContext, x: Value, losses: tf.Tensor, wrong: tf.Tensor | None = None) -> Score:
        """Sums `losses`, which has the axes of `x` without its features."""
        dims = without(x.dims, x.data.feature_dim)
        errors = None if wrong is None else _total(ctx, x.like(wrong, dims))
        return Score(_total(ctx, x.like(losses, dims)), _frame_count(ctx, dims), errors)


def _over_features(x: Value, values: tf.Tensor, reduce: Callable[..., tf.Tensor]) -> tf.Tensor:
    return reduce(values, -1) if x.data.feature_dim else values


class CrossEntropy(_FrameWise, name="ce"):
    """Cross entropy against class indices or distributions. The error counts frames whose best class is wrong."""

    reads_logits = True
    unsupported = ("label_smoothing_gaussian", "safe_log_opts", "debug_dump")

    label_smoothing: Rate = option("Moves that much probability from the label to the other classes.", default=0.0)
    focal_loss_factor: NonNegative = option("Weighs a frame by (1 - p(label)) to this power.", default=0.0)
    fake_upper_bound: NonNegative | None = option("Caps each frame's loss, but not its gradient.", default=None)
    input_type: Literal["prob", "log_prob", "logits"] = option(
        "What the layer gives, if it does not end in softmax or log_softmax.", default="prob"
    )
    use_fused: bool = option("No effect: the compiler chooses the ops.", default=True)

    def check(self, ctx: InferContext, output: Data, target: Data, activation: str | None) -> list[tuple[Dim, Dim]]:
        agreements = super().check(ctx, output, target, activation)
        feature_of(output)
        if not target.sparse and (self.label_smoothing or self.focal_loss_factor):
            raise Error(
                f"label smoothing and the focal loss need class indices, but the target {target.name!r} is dense"
            )
        if self.input_type == "prob":
            _warn_if_no_probabilities(ctx, activation, "ce")
        return agreements

    def build(self, ctx: BuildContext, prediction: Prediction, target: Value) -> Score:
        x = prediction.value
        feature, classes = feature_of(x.data)
        x = x.ending_in(feature)
        if prediction.is_logits or self.input_type != "prob":
            normalise = prediction.normalised if prediction.is_logits else self.input_type == "logits"
            log_probs = tf.nn.log_softmax(x.tensor) if normalise else x.tensor
        else:
            log_probs = safe_log(ctx.guarded(x, 1).tensor)
        target = self._beside(ctx, x, target)
        if target.data.sparse:
            labels = ctx.class_indices(target)
            own = tf.gather(log_probs, labels, batch_dims=labels.shape.rank, axis=-1)
            losses = -own if not self.label_smoothing else self._smoothed(log_probs, own, classes)
            if self.focal_loss_factor:
                # The floor keeps the gradient finite at p = 1 for factors below 1.
                losses *= tf.maximum(1 - tf.exp(own), 1e-12) ** self.focal_loss_factor
        else:
            labels = tf.argmax(target.tensor, -1, output_type=tf.int32)
            losses = -tf.reduce_sum(tf.math.multiply_no_nan(log_probs, tf.cast(target.tensor, tf.float32)), -1)
        if self.fake_upper_bound is not None:
            losses += tf.stop_gradient(tf.minimum(losses, self.fake_upper_bound) - losses)
        return self._score(ctx, x, losses, tf.not_equal(tf.argmax(x.tensor, -1, output_type=tf.int32), labels))

    def _smoothed(self, log_probs: tf.Tensor, own: tf.Tensor, classes: int) -> tf.Tensor:
        """The divergence from the smoothed label, which is 0 at its best."""
        high, low = 1 - self.label_smoothing, self.label_smoothing / max(classes - 1, 1)
        entropy = -(high * math.log(high) + (classes - 1) * low * math.log(low))
        return -(high - low) * own - low * tf.reduce_sum(log_probs, -1) - entropy


class BinaryCrossEntropy(_FrameWise, name="bin_ce"):
    """Binary cross entropy on logits, averaged over the features. The error is the share of wrong signs."""

    pos_weight: NonNegative | None = option("A factor on the loss of positive targets.", default=None)

    def check(self, ctx: InferContext, output: Data, target: Data, activation: str | None) -> list[tuple[Dim, Dim]]:
        if activation == "sigmoid":
            ctx.warn("the loss 'bin_ce' reads this layer as logits, so its sigmoid is applied twice. Remove it.")
        return super().check(ctx, output, target, activation)

    def build(self, ctx: BuildContext, prediction: Prediction, target: Value) -> Score:
        x, wanted = self._dense_pair(ctx, prediction.value, target)
        weight = 1.0 if self.pos_weight is None else self.pos_weight
        losses = weight * wanted * tf.nn.softplus(-x.tensor) + (1 - wanted) * tf.nn.softplus(x.tensor)
        wrong = tf.cast(tf.not_equal(x.tensor > 0, wanted > 0.5), tf.float32)
        return self._score(ctx, x, *(_over_features(x, values, tf.reduce_mean) for values in (losses, wrong)))


class MeanSquaredError(_FrameWise, name="mse"):
    """The squared error, averaged over the features."""

    def build(self, ctx: BuildContext, prediction: Prediction, target: Value) -> Score:
        x, wanted = self._dense_pair(ctx, prediction.value, target)
        return self._score(ctx, x, _over_features(x, tf.math.squared_difference(x.tensor, wanted), tf.reduce_mean))


class AbsoluteError(_FrameWise, name="l1"):
    """The absolute error, summed over the features."""

    def build(self, ctx: BuildContext, prediction: Prediction, target: Value) -> Score:
        x, wanted = self._dense_pair(ctx, prediction.value, target)
        return self._score(ctx, x, _over_features(x, tf.abs(x.tensor - wanted), tf.reduce_sum))


class MeanAbsoluteError(_FrameWise, name="mean_l1"):
    """The absolute error, averaged over the features."""

    def build(self, ctx: BuildContext, prediction: Prediction, target: Value) -> Score:
        x, wanted = self._dense_pair(ctx, prediction.value, target)
        return self._score(ctx, x, _over_features(x, tf.abs(x.tensor - wanted), tf.reduce_mean))


class AsIs(Loss, name="as_is"):
    """The layer's own values, summed. The score is that sum for each frame."""

    needs_target = False
    unsupported = ("as_error",)

    def check(self, ctx: InferContext, output: Data, target: None, activation: str | None) -> list[tuple[Dim, Dim]]:
        need_number(output)
        return []

    def build(self, ctx: BuildContext, prediction: Prediction, target: None) -> Score:
        x = ctx.geo.batched(
            prediction.value
        )  # a value without a batch counts once for each sequence, as it would alone
        return Score(_total(ctx, x), _frame_count(ctx, dynamic_dims(x.data)))


class CtcOpts(Options):
    ctc_merge_repeated: bool = option("Whether a path's repeated labels merge.", default=True)
    preprocess_collapse_repeated: bool = option("The same as `target_collapse_repeated`.", default=False)
    ignore_longer_outputs_than_inputs: bool = option("No effect: they never stop the run.", default=True)
    logits_normalize: Literal[True] = option("Frames are always normalised.", default=True)


class Ctc(Loss, name="ctc"):
    """Connectionist temporal classification. The blank is one more, last class. The error is the label error rate.

    A target that cannot fit its frames is counted and reported, and adds 0 to the loss and the gradient.
    """

    reads_logits = True
    extra_classes = 1
    unsupported = ("auto_clip_target_len", "use_viterbi")

    beam_width: PositiveInt = option("The beam for the reported error. 1 is the best path.", default=1)
    output_in_log_space: bool = option("Whether the layer gives logits or log-probabilities.", default=False)
    target_collapse_repeated: bool = option("Merges the target's repeated labels first.", default=False)
    ctc_opts: CtcOpts | None = option(
        "`ctc_merge_repeated`, `preprocess_collapse_repeated` and `ignore_longer_outputs_than_inputs`.", default=None
    )
    use_native: bool = option("No effect: there is one implementation.", default=False)

    def check(self, ctx: InferContext, output: Data, target: Data, activation: str | None) -> list[tuple[Dim, Dim]]:
        need_float32(output)
        if not target.sparse or len(target.dims) != 2 or batch_dim not in target.dims:
            raise Error(f"the target {target.name!r} {target} must be a sequence of class indices. Declare it sparse.")
        if len(output.dims) != 3 or batch_dim not in output.dims:
            raise Error(f"the output {output} must be [batch, time, classes]. Merge its other axes with merge_dims.")
        if feature_of(output)[1] - 1 not in (target.dim, (target.dim or 0) - 1):
            raise Error(
                f"the output has {output.dim} classes, but needs the target's {target.dim} and a blank. Remove n_out."
            )
        if self.beam_width > 1 and self.ctc_opts and not self.ctc_opts.ctc_merge_repeated:
            raise Error("a 'beam_width' above 1 needs 'ctc_merge_repeated'. Set it to 1.")
        if not self.output_in_log_space:
            _warn_if_no_probabilities(ctx, activation, "ctc")
        return []

    def build(self, ctx: BuildContext, prediction: Prediction, target: Value) -> Score:
        opts = self.ctc_opts or CtcOpts()
        x = ctx.geo.padded(prediction.value)
        feature, classes = feature_of(x.data)
        x = ctx.geo.masked(x).starting_with(batch_dim).ending_in(feature)
        logits = nonempty(x.tensor if prediction.is_logits or self.output_in_log_space else safe_log(x.tensor), 1)
        target = ctx.geo.padded(target).starting_with(batch_dim)
        labels = ctx.class_indices(target)
        if target.data.dim == classes:  # the target's own classes include the blank
            ctx.require_none(target.like(labels >= classes - 1), f"the target holds the blank, class {classes - 1}")
            labels = tf.minimum(labels, classes - 2)
        labels, frames = nonempty(labels, 1), ctx.lengths(x.dims[1])
        keep = tf.sequence_mask(ctx.lengths(target.dims[1]), tf.shape(labels)[1])
        if self.target_collapse_repeated or opts.preprocess_collapse_repeated:
            wanted = tf.sparse.to_dense(as_sparse(labels, keep := keep & ~repeats(labels)))
            labels, keep = wanted, tf.sequence_mask(tf.reduce_sum(tf.cast(keep, tf.int32), 1), tf.shape(labels)[1])
        losses, feasible = ctc_loss(logits, frames, labels, keep, merge_repeated=opts.ctc_merge_repeated)
        count = tf.reduce_sum(tf.cast(keep, tf.float32))
        if ctx.training:  # decoding would slow every step
            return Score(tf.reduce_sum(losses), count, infeasible=~feasible)
        found = ctc_decode(logits, frames, merge_repeated=opts.ctc_merge_repeated, beam_width=self.beam_width)
        errors = tf.reduce_sum(tf.edit_distance(found, as_sparse(labels, keep), normalize=False))
        return Score(tf.reduce_sum(losses), count, errors, ~feasible)
