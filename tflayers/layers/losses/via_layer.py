"""A loss whose gradient another layer gives."""

from __future__ import annotations

from typing import Literal

from tflayers.errors import Error
from tflayers.layers.core.build_context import BuildContext
from tflayers.layers.core.checks import feature_of, need_float32, need_number, one_of
from tflayers.layers.core.infer_context import InferContext
from tflayers.layers.core.layer import LayerRef
from tflayers.layers.kernels.custom_gradient import with_custom_gradient
from tflayers.layers.losses.base import VALUE, Loss, Prediction, Score, has_logits
from tflayers.layers.losses.sums import frame_count, total_of
from tflayers.lazy import tf
from tflayers.options import option
from tflayers.tensor import Data, Dim, batch_dim
from tflayers.tensor.data import dynamic_dims, outer_order


class ViaLayer(Loss, name="via_layer"):
    """Takes its gradient from another layer, usually a `fast_bw`. Its value is that layer's sub-layer `loss`."""

    needs_target = False

    align_layer: LayerRef | None = option(
        "A soft alignment. The gradient is this layer's probabilities minus it, and 0 where a whole frame of it is 0.",
        default=None,
    )
    error_signal_layer: LayerRef | None = option("The gradient itself, in place of `align_layer`.", default=None)
    loss_wrt_to_act_in: bool | Literal["softmax", "log_softmax", "exp"] = option(
        "Makes it the gradient of what comes before the layer's activation, which must be one of these.", default=False
    )
    loss_layer: LayerRef | None = option("A layer whose sum is reported as the value instead.", default=None)

    @property
    def _signal(self) -> LayerRef:
        return one_of(align_layer=self.align_layer, error_signal_layer=self.error_signal_layer)

    def value_layer(self) -> tuple[LayerRef | None, str, str] | None:
        fix = "Name the layer to report with 'loss_layer', or give a formula of fast_bw layers 'eval_for_output_loss'."
        return None if self.loss_layer else (self._signal, "loss", fix)

    def reads_logits(self, activation: str | None) -> bool:
        return bool(self.loss_wrt_to_act_in)

    def infer(self, ctx: InferContext, output: Data, target: None, activation: str | None) -> list[tuple[Dim, Dim]]:
        signal, wanted = ctx.input(self._signal), self.loss_wrt_to_act_in
        need_float32(output)
        need_float32(signal)
        need_number(ctx.input(self.loss_layer or VALUE))
        feature_of(output)
        if wanted and not (has_logits(activation, said_log_space=False) and wanted in (True, activation)):
            name = "'softmax', 'log_softmax' or 'exp'" if wanted is True else repr(wanted)
            raise Error(f"option 'loss_wrt_to_act_in': the layer must end in the activation {name}. Add that.")
        own, given = ([dim.dimension for dim in outer_order(x)] for x in (output, signal))
        if own != given or batch_dim not in output.dims:
            raise Error(f"the layer {signal.name!r} {signal} must have the axes of the output {output}, with a batch")
        return self._frame_pairs(output, signal)

    def score(self, ctx: BuildContext, prediction: Prediction, target: None, unknown: int | None) -> Score:
        output = prediction.value
        x, signal = (self._for_build(ctx, one, output.data).tensor for one in (output, ctx.input(self._signal)))
        if self.align_layer:
            probs = x if not prediction.is_logits else tf.nn.softmax(x) if prediction.normalised else tf.exp(x)
            signal = tf.where(tf.reduce_any(tf.not_equal(signal, 0), -1, keepdims=True), probs - signal, 0.0)
        value = total_of(ctx, ctx.input(self.loss_layer or VALUE), once=False)
        total = with_custom_gradient(lambda _: (value, lambda dy: dy * signal), x)
        return Score(total, frame_count(ctx, dynamic_dims(output.data), once=False))
