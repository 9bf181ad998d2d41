"""The layers whose result depends on the whole batch. Each is an exception to the alone rule that a user asks for."""

from __future__ import annotations

import math
from typing import Literal

from tflayers.errors import Error
from tflayers.layers.core.build_context import BuildContext
from tflayers.layers.core.checks import need_reducible, need_same_dtype, own_axes, with_batch_if_dynamic
from tflayers.layers.core.infer_context import InferContext
from tflayers.layers.core.layer import Builtin, LayerRef
from tflayers.layers.core.value import Value, scalar, without
from tflayers.layers.reduce import NEUTRAL
from tflayers.lazy import tf
from tflayers.options import option
from tflayers.tensor import Data, batch_dim
from tflayers.tensor.axes import Axes
from tflayers.tensor.data import dynamic_dims


class ReduceBatchLayer(Builtin, name="reduce_batch"):
    """Reduces over all sequences of the batch, and over further axes. Padding never counts; nothing at all gives 0.

    On several devices, a "sum" or "mean" of floats without a dynamic axis is that of the joined batch.
    """

    input_format = "own"

    mode: Literal["sum", "mean", "max", "min", "prod", "any", "all"] = option("The reduction.")
    axes: Axes = option("The axes to reduce besides the batch.", default=())

    def infer(self, ctx: InferContext, x: Data) -> Data:
        if ctx.in_loop:
            raise Error("inside a rec layer, the batch holds steps or hypotheses. Move it out, or use a while_loop.")
        need_reducible(x, self.mode)
        return with_batch_if_dynamic(x.with_dims(without(x.dims, batch_dim, *own_axes(x, self.axes))))

    def mixes_batch(self, out: Data) -> bool:
        return True

    def build(self, ctx: BuildContext, x: Value) -> Value:
        layout, neutral, stays_ragged = ctx.layout, NEUTRAL.get(self.mode, 0), bool(dynamic_dims(ctx.out))
        dims = (batch_dim, *own_axes(x.data, self.axes))
        x = layout.masked(layout.batched(layout.padded(x) if stays_ragged else x), neutral)
        axes, kept = [x.axis(dim) for dim in dims], without(x.dims, *dims)
        y = getattr(tf, f"reduce_{'sum' if self.mode == 'mean' else self.mode}")(x.tensor, axes)
        joins = self.mode in ("sum", "mean") and y.dtype.is_floating and not stays_ragged
        y = ctx.trace.summed_over_replicas(y) if joins else y
        if self.mode == "mean" or math.isinf(neutral):
            count = tf.cast(layout.batch_size, tf.float32)
            if dynamic_dims(x.data):
                count = Value(tf.reduce_sum(tf.cast(layout.real(x), tf.float32), axes), x.data, kept).tensor
            count *= math.prod(dim.dimension or 1 for dim in dims)
            count = ctx.trace.summed_over_replicas(tf.reshape(count, [])) if joins else count
            if self.mode == "mean":
                y /= tf.cast(tf.maximum(count, 1), y.dtype)
            else:
                y = tf.where(count > 0, y, scalar(0, y.dtype))
        result = Value(y, ctx.out, kept)
        return layout.batched(result) if stays_ragged else result


class AssignLayer(Builtin, name="assign"):
    """Sets a `variable` layer to its source at the end of each training step that needs this layer.

    The output is the source. Outside training, nothing is set.
    """

    variable: LayerRef = option('A `variable` layer that is not trained, as with `"trainable": False`.')

    def infer(self, ctx: InferContext, x: Data) -> Data:
        variable = ctx.input(self.variable)
        need_same_dtype([variable, x])
        if set(x.dims) != set(variable.dims) or not all(dim.is_static() for dim in x.dims):
            raise Error(f"{x.name!r} {x} must have the static Dims of {variable.name!r} {variable}. Use reduce_batch.")
        return x

    def build(self, ctx: BuildContext, x: Value) -> Value:
        variable = ctx.input(self.variable)
        name = next((name for name, tensor in ctx.trace.params.items() if tensor is variable.tensor), None)
        if name is None:
            raise Error(f"option 'variable': {variable.data.name!r} is no variable layer")
        if ctx.training and name not in ctx.trace.frozen:
            ctx.trace.updates[name] = x.arranged(variable.dims).tensor
        return x
