"""Layers that change a gradient, or give one as their output."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from tflayers.errors import Error
from tflayers.layers.core.build_context import BuildContext
from tflayers.layers.core.checks import need_float, need_same_dtype, need_subset, own_axes
from tflayers.layers.core.infer_context import InferContext
from tflayers.layers.core.layer import Builtin, LayerRef, idle_if
from tflayers.layers.core.reach import Reach, ReachContext
from tflayers.layers.core.value import Value
from tflayers.layers.kernels.custom_gradient import with_custom_gradient
from tflayers.lazy import tf
from tflayers.options import option
from tflayers.tensor import Data, Dim, batch_dim
from tflayers.tensor.axes import Axes


class ScaledGradLayer(Builtin, name="scaled_grad"):
    """Returns its source, and turns the gradient g into `scale * g + shift`. A negative scale reverses the gradient."""

    out_dim_selects_features = True

    scale: float | LayerRef = option("The factor on the gradient.")
    shift: float | LayerRef | None = option("Added to the gradient.", default=None)
    scale_shift_by_sum_over_axis: Axes | None = option(
        "Multiplies `shift` by the sum of abs(g) over this axis.", default=None
    )
    clip_max_axis: Axes | None = option("Clips the result to the largest abs(g) on this axis.", default=None)

    def infer(self, ctx: InferContext, x: Data) -> Data:
        need_float(x)
        self.reads_along(x)
        for name in ("scale", "shift"):
            if isinstance(ref := getattr(self, name), LayerRef):
                need_same_dtype([x, ctx.input(ref)])
                need_subset(ctx.input(ref), x, name)
        return x

    def idle_options(self) -> dict[str, str]:
        return idle_if(self.shift is None, "without 'shift'", "scale_shift_by_sum_over_axis")

    def is_identity(self) -> bool:
        return True

    def reads_along(self, x: Data) -> Sequence[Dim]:
        return [*own_axes(x, self.scale_shift_by_sum_over_axis), *own_axes(x, self.clip_max_axis)]

    def reach(self, ctx: ReachContext, x: Data) -> Reach:
        return Reach()

    def build(self, ctx: BuildContext, x: Value) -> Value:
        if not ctx.trace.differentiating:
            return x
        if self.scale == 0 and self.shift is None:
            return x.like(tf.stop_gradient(x.tensor), fill=x.fill)
        x = ctx.layout.masked(replace(x, fill=None))  # which keeps the shift out of the padding
        scale, shift = (
            ctx.aligned(ctx.input(given), ctx.out, x.dims) if isinstance(given, LayerRef) else given or 0.0
            for given in (self.scale, self.shift)
        )

        def over(reduce: Callable[..., tf.Tensor], values: tf.Tensor, axes: Axes) -> tf.Tensor:
            return reduce(values, [x.axis(dim) for dim in own_axes(x.data, axes)], keepdims=True)

        def gradient(g: tf.Tensor) -> tf.Tensor:
            g, along = tf.convert_to_tensor(g), self.scale_shift_by_sum_over_axis
            result = g * scale + (shift if along is None else shift * over(tf.reduce_sum, tf.abs(g), along))
            if self.clip_max_axis is None:
                return result
            limit = over(tf.reduce_max, tf.abs(g), self.clip_max_axis)
            return tf.minimum(tf.maximum(result, -limit), limit)

        return x.like(with_custom_gradient(lambda tensor: (tensor, gradient), x.tensor))


class GradientLayer(Builtin, name="gradient"):
    """The gradient of the sum of `y` with respect to `x`. It has the axes of `x`."""

    takes = "none"
    input_format = "own"
    stream_obstacle = "a gradient flows from later frames to earlier ones. Compute it on whole sequences."

    y: LayerRef = option("The layer to differentiate.")
    x: LayerRef = option("A layer that `y` depends on.")

    def infer(self, ctx: InferContext) -> Data:
        y, x = ctx.input(self.y), ctx.input(self.x)
        need_float(y)
        need_float(x)
        if ctx.in_loop or ctx.in_body:
            raise Error("a gradient cannot be taken inside a loop. Move the layer out of it.")
        if batch_dim in y.dims and batch_dim not in x.dims:
            raise Error(
                f"option 'x': {x.name!r} has no batch axis, so its gradient would be a sum over all sequences. "
                "Give it one, for example with 'add_batch_axis'."
            )
        return x

    def gradient_source(self) -> LayerRef:
        return self.x

    def build(self, ctx: BuildContext) -> Value:
        y, x = ctx.layout.masked(ctx.input(self.y)), ctx.input(self.x)
        (gradient,) = tf.gradients(y.tensor, x.tensor, unconnected_gradients="zero")
        return x.like(tf.convert_to_tensor(gradient))
