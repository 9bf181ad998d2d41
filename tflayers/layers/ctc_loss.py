"""The CTC loss as a value, for networks that go on to compute with it."""

from __future__ import annotations

from tflayers.errors import Error
from tflayers.layers.core.build_context import BuildContext
from tflayers.layers.core.checks import feature_of, need_float32, need_int
from tflayers.layers.core.infer_context import InferContext
from tflayers.layers.core.layer import Builtin, LayerRef
from tflayers.layers.core.sequence_layout import nonempty
from tflayers.layers.core.value import Value, without
from tflayers.layers.kernels.ctc import ctc_loss
from tflayers.lazy import tf
from tflayers.options import Offset, option
from tflayers.tensor import Data, batch_dim


class CtcLossLayer(Builtin, name="ctc_loss"):
    """Each sequence's CTC loss, from logits. It is 0 for a target that cannot fit its frames."""

    targets: LayerRef = option("The labels, as indices of the source's features.")
    blank_index: Offset = option("The blank's index among the features.", default=-1)

    def infer(self, ctx: InferContext, x: Data) -> Data:
        need_float32(x)
        need_int(targets := ctx.input(self.targets), "targets")
        if len(x.shape) != 2 or len(targets.shape) != 1:
            raise Error(f"the source {x} must be [batch, time, classes], and the targets {targets} [batch, labels]")
        if not -(classes := feature_of(x)[1]) <= self.blank_index < classes or classes < 2:
            raise Error(f"option 'blank_index' is {self.blank_index}, but the source has {classes} classes")
        return Data(x.name, [batch_dim])

    def build(self, ctx: BuildContext, x: Value) -> tf.Tensor:
        feature, classes = feature_of(x.data)
        x, targets = (ctx.layout.masked(ctx.layout.batched(one)) for one in (x, ctx.input(self.targets)))
        x, targets = x.starting_with(batch_dim).ending_in(feature), targets.starting_with(batch_dim)
        blank, labels = self.blank_index % classes, tf.cast(targets.tensor, tf.int32)
        wrong = (labels < 0) | (labels >= classes) | tf.equal(labels, blank)
        ctx.require_none(targets.like(wrong), f"a target is the blank, {blank}, or outside the {classes} classes")
        labels = nonempty(tf.where(wrong, 0, labels - tf.cast(labels > blank, tf.int32)), 1)
        logits = tf.concat([x.tensor[..., :blank], x.tensor[..., blank + 1 :], x.tensor[..., blank : blank + 1]], -1)
        keep = tf.sequence_mask(ctx.lengths(without(targets.dims, batch_dim)[0]), tf.shape(labels)[1])
        return ctc_loss(nonempty(logits, 1), ctx.lengths(x.dims[1]), labels, keep, merge_repeated=True)[0]
