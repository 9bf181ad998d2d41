"""The layers whose result depends on the whole batch. Each is an exception to the alone rule that a user asks for."""

from __future__ import annotations

import math
from typing import Literal

from tflayers.errors import Error
from tflayers.layers.core.build_context import BuildContext
from tflayers.layers.core.checks import (
    axes_of_one_sequence,
    need_float32,
    need_reducible,
    need_same_dtype,
    own_axes,
    with_batch_if_dynamic,
)
from tflayers.layers.core.infer_context import InferContext
from tflayers.layers.core.layer import Builtin, Layer, LayerFinder, LayerRef
from tflayers.layers.core.value import Value, scalar, without
from tflayers.layers.reduce import NEUTRAL
from tflayers.lazy import tf
from tflayers.options import Share, option
from tflayers.tensor import Data, Dim, batch_dim
from tflayers.tensor.axes import Axes, find_axes
from tflayers.tensor.data import batch_parts, dynamic_dims


class ReduceBatchLayer(Builtin, name="reduce_batch"):
    """Reduces over all sequences of the batch, and over further axes. Padding never counts; nothing at all gives 0.

    On several devices, a "sum" or "mean" of floats without a dynamic axis is that of the joined batch.
    """

    input_format = "own"

    mode: Literal["sum", "mean", "max", "min", "prod", "any", "all"] = option("The reduction.")
    axes: Axes = option("The axes to reduce besides the batch.", default=())

    def _reduced(self, x: Data) -> tuple[Dim, ...]:
        return tuple(dict.fromkeys((batch_dim, *batch_parts(x), *own_axes(x, self.axes))))

    def infer(self, ctx: InferContext, x: Data) -> Data:
        if ctx.in_loop:
            raise Error("inside a rec layer, the batch holds steps or hypotheses. Move it out, or use a while_loop.")
        need_reducible(x, self.mode)
        return with_batch_if_dynamic(x.with_dims(without(x.dims, *self._reduced(x))))

    def mixes_batch(self, out: Data) -> bool:
        return True

    def build(self, ctx: BuildContext, x: Value) -> Value:
        layout, neutral, stays_ragged = ctx.layout, NEUTRAL.get(self.mode, 0), bool(dynamic_dims(ctx.out))
        dims = self._reduced(x.data)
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
        _check_assignment(ctx.input(self.variable), x)
        return x

    def build(self, ctx: BuildContext, x: Value) -> Value:
        name, variable = _variable(ctx, self.variable, "variable")
        if ctx.training and name not in ctx.trace.frozen:
            ctx.trace.updates[name] = x.arranged(variable.dims).tensor
        return x


def _check_assignment(variable: Data, x: Data) -> None:
    need_same_dtype([variable, x])
    if set(x.dims) != set(variable.dims) or not all(dim.is_static() for dim in x.dims):
        raise Error(f"{x.name!r} {x} must have the static Dims of {variable.name!r} {variable}. Use reduce_batch.")


def _variable(ctx: BuildContext, ref: LayerRef, option: str) -> tuple[str, Value]:
    """The name of a variable's parameter, and its value at the start of the run."""
    variable = ctx.input(ref)
    name = next((name for name, tensor in ctx.trace.params.items() if tensor is variable.tensor), None)
    if name is None:
        raise Error(f"option {option!r}: {variable.data.name!r} is no variable layer")
    return name, variable


class _VariableAccess(Builtin):
    takes = "none"

    var: LayerRef = option('A `variable` layer that is not trained, as with `"trainable": False`.')
    control_dependencies: tuple[LayerRef, ...] | None = option(
        "Layers that must come first, such as a `variable_assign`.", default=None
    )

    def with_named_layers(self, find: LayerFinder) -> Layer:
        if (named := find(self.var.name, True)) is not None and not named.may_be_assigned:
            raise Error(f"option 'var': {self.var.name!r} is no variable layer. Name one.", option="var")
        return self

    def infer(self, ctx: InferContext) -> Data:
        if ctx.in_loop or ctx.in_body:
            raise Error("a variable cannot change inside a loop. Use 'prev:', or the state of a while_loop.")
        return ctx.input(self.var)

    def is_random(self, *, training: bool) -> bool | None:
        return None  # its value depends on the layers built before it, so an export must not compute it by itself

    def _current(self, ctx: BuildContext) -> tuple[str, Value]:
        name, variable = _variable(ctx, self.var, "var")
        return name, variable.like(ctx.trace.updates.get(name, variable.tensor))


class VariableReadLayer(_VariableAccess, name="variable_read"):
    """A variable's value after the `variable_assign` layers that this layer depends on.

    If it depends on none, that is the stored value. Otherwise every other assignment to the variable must depend on
    this layer, so that their order is defined.
    """

    def build(self, ctx: BuildContext) -> Value:
        return self._current(ctx)[1]


class VariableAssignLayer(_VariableAccess, name="variable_assign"):
    """Sets a variable for the `variable_read` layers that depend on this one. Its own output is 0.

    The last value outlasts a training step. Outside training, each run starts from the stored value.
    """

    value: LayerRef = option("A layer with the variable's Dims.")
    op: Literal["assign", "add"] = option("Whether `value` replaces the variable, or is added to it.", default="assign")

    def infer(self, ctx: InferContext) -> Data:
        _check_assignment(super().infer(ctx), ctx.input(self.value))
        return Data(ctx.path, [], "int32")

    def build(self, ctx: BuildContext) -> tf.Tensor:
        name, current = self._current(ctx)
        value = ctx.input(self.value).arranged(current.dims).tensor
        ctx.trace.updates[name] = current.tensor + value if self.op == "add" else value
        return tf.constant(0)


class AccumulateMeanLayer(Builtin, name="accumulate_mean"):
    """A running mean of the source over the training batches, such as a label prior. Parameter: `mean_1`.

    The output is the mean from before this step. It changes only in the training steps that need this layer.
    """

    input_format = "own"
    learns_statistics = True

    exp_average: Share = option("The weight of each batch's mean.")
    axes: Axes = option("The axes to average over, among them the batch and every dynamic one.", default="bt")
    initial_value: float | None = option("What the mean starts from. By default 0.", default=None)
    is_prob_distribution: bool | None = option("Starts from a uniform distribution by default.", default=None)

    def _mean(self, x: Data) -> ReduceBatchLayer:
        return ReduceBatchLayer(mode="mean", axes=axes_of_one_sequence(x, self.axes))

    def infer(self, ctx: InferContext, x: Data) -> Data:
        need_float32(x)
        out = self._mean(x).infer(ctx, x)
        if batch_dim in out.dims or batch_dim not in find_axes(x, self.axes):
            raise Error(f"option 'axes' must name the batch and every dynamic axis of {x.name!r} {x}")
        start = 1 / (out.dim or 1) if self.is_prob_distribution and self.initial_value is None else self.initial_value
        ctx.param("mean_1", [size or 0 for size in out.shape], start or 0.0, statistic=True)
        return out

    def build(self, ctx: BuildContext, x: Value) -> tf.Tensor:
        stored = ctx.param("mean_1")
        if ctx.training:
            mean = self._mean(x.data).build(ctx, x).arranged(ctx.out.dims).tensor
            ctx.update_param("mean_1", stored + self.exp_average * (mean - stored))
        return stored
