"""Layers whose output is a loss for each frame. To train on one, give it `"loss": "as_is"`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

from tflayers.errors import Error, in_option
from tflayers.layers.core.build_context import BuildContext
from tflayers.layers.core.checks import feature_of, need_int, own_axis
from tflayers.layers.core.infer_context import InferContext
from tflayers.layers.core.layer import Builtin, LayerRef
from tflayers.layers.core.value import Value, without
from tflayers.layers.losses import LOSSES, Prediction
from tflayers.layers.losses.frame_wise import CrossEntropy, FrameWise
from tflayers.lazy import tf
from tflayers.options import from_mapping, option
from tflayers.tensor import Data
from tflayers.tensor.axes import Axes
from tflayers.tensor.data import renamed

_ON_LOGITS = CrossEntropy(input_type="logits")


def _frames(ctx: InferContext, loss: FrameWise, x: Data, target: Data) -> Data:
    loss.infer(ctx, x, target, None)
    return x.with_dims(without(x.dims, x.feature_dim))


def _scored(ctx: BuildContext, loss: FrameWise, x: Value, target: Value, *, errors: bool = False) -> Value:
    x, losses, wrong = loss.frame_losses(ctx, Prediction(x, False, True), target, None)
    return x.like(tf.cast(wrong, tf.float32) if errors else losses * loss.scale, without(x.dims, x.data.feature_dim))


class _FrameLoss(Builtin):
    input_format = "own"
    stream_obstacle = "it reads a target. Stream the layer that it scores."


class LossLayer(_FrameLoss, name="loss"):
    """The value of a frame-wise [loss](#losses) on each frame of the source."""

    loss_: Literal["ce", "bin_ce", "mse", "l1", "mean_l1"] = option("The loss. For CTC, use the class `ctc_loss`.")
    loss_opts_: Mapping[str, Any] | None = option("Its options.", default=None)
    target_: str = option('A data key, or `"layer:<name>"`.', default="classes")
    use_error: bool = option('For "ce" and "bin_ce": gives each frame\'s error instead.', default=False)

    @property
    def _target(self) -> LayerRef:
        return LayerRef(self.target_[6:] if self.target_.startswith("layer:") else f"data:{self.target_}")

    @property
    def _loss(self) -> FrameWise:
        with in_option("loss_opts_"):
            loss = from_mapping(LOSSES[self.loss_], self.loss_opts_ or {})
            if loss.use_normalized_loss or loss.count:
                raise Error("this layer sums nothing, so it cannot divide by a count. Use a reduce layer after it.")
        assert isinstance(loss, FrameWise)
        return loss

    def further_refs(self) -> list[LayerRef]:
        return [self._target]

    def infer(self, ctx: InferContext, x: Data) -> Data:
        if self.use_error and not self.loss_.endswith("ce"):
            raise Error(f"option 'use_error': the loss {self.loss_!r} has no error. Remove it.")
        return _frames(ctx, self._loss, x, ctx.input(self._target))

    def build(self, ctx: BuildContext, x: Value) -> Value:
        return _scored(ctx, self._loss, x, ctx.input(self._target), errors=self.use_error)


class SparseSoftmaxCrossEntropyLayer(_FrameLoss, name="sparse_softmax_cross_entropy_with_logits"):
    """The cross-entropy between the softmax of `logits` and class indices, for each frame."""

    takes = "none"

    logits: LayerRef = option("The scores before the softmax.")
    targets: LayerRef = option("The class indices.")
    axis: Axes = option("The axis of the classes in `logits`.", default="F")

    def _templates(self, logits: Data, targets: Data) -> tuple[Data, Data]:
        logits = logits.with_dims(logits.dims, feature_dim=own_axis(logits, self.axis))
        # Under another name, so that an input's indices are checked against this number of classes too.
        return logits, renamed(targets.with_type(targets.dtype, sparse_dim=feature_of(logits)[0]), "targets")

    def infer(self, ctx: InferContext) -> Data:
        need_int(ctx.input(self.targets), "targets")
        return _frames(ctx, _ON_LOGITS, *self._templates(ctx.input(self.logits), ctx.input(self.targets)))

    def build(self, ctx: BuildContext) -> Value:
        logits, targets = ctx.input(self.logits), ctx.input(self.targets)
        first, second = self._templates(logits.data, targets.data)
        return _scored(ctx, _ON_LOGITS, replace(logits, data=first), replace(targets, data=second))
