"""Layers that reduce or scan along axes. Padding never counts."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal

from tflayers.errors import Error
from tflayers.layers.core.build_context import BuildContext
from tflayers.layers.core.checks import (
    axes_of_one_sequence,
    feature_of,
    means_loop_time,
    need_fits_dtype,
    need_float,
    need_int,
    need_number,
    need_reducible,
    need_subset,
    one_of,
    own_axes,
    own_axis,
    with_batch,
    with_batch_at,
    with_batch_if_dynamic,
)
from tflayers.layers.core.infer_context import InferContext
from tflayers.layers.core.layer import AlongAxis, AlongFeatures, Builtin, LayerRef, State
from tflayers.layers.core.reach import Reach, ReachContext
from tflayers.layers.core.sequence_layout import nonempty
from tflayers.layers.core.value import Value, scalar, without
from tflayers.layers.kernels.gather import length_like
from tflayers.layers.kernels.reshaping import merge_axes, product_of
from tflayers.lazy import tf
from tflayers.options import Count, Positive, PositiveInt, option
from tflayers.tensor import Data, Dim, batch_dim
from tflayers.tensor.axes import Axes, find_axes
from tflayers.tensor.data import row_order, spell
from tflayers.tensor.dim import alias, constant_dim, owned_dim

NEUTRAL = {"max": -math.inf, "logsumexp": -math.inf, "argmax": -math.inf, "min": math.inf, "argmin": math.inf}
NEUTRAL |= {"prod": 1, "all": 1}


class ReduceLayer(Builtin, name="reduce"):
    """Reduces axes. An empty sequence gives 0, or 1 for "prod" and "all". "argmax" and "argmin" give class indices.

    The batch among the axes means [each sequence's own rows](networks.md#the-batch-axis).
    """

    stream_obstacle = "it reduces the whole time axis. Use pool, cumsum or a forward rec layer."

    mode: Literal["sum", "mean", "avg", "max", "min", "prod", "logsumexp", "argmax", "argmin", "any", "all"] = option(
        "The reduction."
    )
    axes: Axes | None = option("The axes to reduce.", default=None)
    axis: Axes | None = option("The same as `axes`.", default=None)
    keep_dims: bool = option("Keeps each reduced axis, with size 1.", default=False)
    enforce_batch_dim_axis: Count | None = option(
        "The batch axis's position, for counting the axes if `axes` holds numbers. By default 0.", default=None
    )
    use_time_mask: bool | None = option("No effect: padding never counts.", default=True, recorded=False)

    def reads_along(self, x: Data) -> Sequence[Dim]:
        return axes_of_one_sequence(*self._named(x))

    def _named(self, x: Data) -> tuple[Data, Axes]:
        axes, batch_axis = one_of(axes=self.axes, axis=self.axis), self.enforce_batch_dim_axis
        has_numbers = any(isinstance(one, int) for one in (axes if isinstance(axes, tuple) else [axes]))
        return with_batch_at(x, 0 if batch_axis is None and has_numbers else batch_axis), axes

    def _kept(self, path: str, x: Data) -> dict[Dim, Dim]:
        return {dim: owned_dim(1, path, f"reduced{i}") for i, dim in enumerate(self.reads_along(x))}

    def infer(self, ctx: InferContext, x: Data) -> Data:
        dims = self.reads_along(x)
        need_reducible(x, self.mode)
        if batch_dim in find_axes(*self._named(x)):
            if not dims:
                raise Error("a sequence's result must not depend on its neighbours. To mix them, use reduce_batch.")
            ctx.warn("it names the batch axis, but reduces each sequence by itself. To mix them, use reduce_batch.")
        x = self._named(x)[0]
        out = x.replacing(self._kept(ctx.path, x)) if self.keep_dims else x.with_dims(without(x.dims, *dims))
        if not self.mode.startswith("arg"):
            return out
        if len(dims) != 1:
            raise Error(f"mode {self.mode!r} takes one axis, not {spell(dims)}. Merge them with merge_dims first.")
        return out.with_type("int32", sparse_dim=dims[0])

    def build(self, ctx: BuildContext, x: Value) -> Value:
        dims = self.reads_along(x.data)
        dynamic, neutral = [dim for dim in dims if dim.is_dynamic()], NEUTRAL.get(self.mode, 0)
        x = ctx.layout.masked(x, neutral) if dynamic else ctx.guarded(x) if self.mode == "prod" else x
        axes, y = [x.axis(dim) for dim in dims], x.like(x.tensor, without(x.dims, *dims))
        if self.mode.startswith("arg"):
            tensor, dtype = nonempty(x.tensor, axes[0]), x.tensor.dtype
            if ctx.layout.target.converted and dtype.is_floating:  # to TensorFlow, the worst number ties with infinity
                tensor = tf.maximum(tensor, dtype.min) if self.mode == "argmax" else tf.minimum(tensor, dtype.max)
            y = y.like(getattr(tf, self.mode)(tensor, axes[0], output_type=tf.int32))
        elif self.mode in ("mean", "avg"):
            count = math.prod(length_like(ctx.layout, dim, y) for dim in dims)
            y = y.like(tf.reduce_sum(x.tensor, axes) / tf.cast(tf.maximum(count, 1), x.tensor.dtype))
        else:
            y = y.like(getattr(tf, f"reduce_{self.mode}")(x.tensor, axes))
            if dynamic and math.isinf(neutral):
                count = math.prod(length_like(ctx.layout, dim, y) for dim in dynamic)
                y = ctx.guarded(y.like(tf.where(count > 0, y.tensor, scalar(0, y.tensor.dtype))))
        if not self.keep_dims:
            return y
        order = [self._kept(ctx.path, x.data).get(dim, dim) for dim in x.dims]
        return y.like(y.spread_over(order), order, fill=y.fill)


class MathNormLayer(Builtin, name="math_norm"):
    """The p-norm, `sum(abs(x) ** p) ** (1 / p)`."""

    stream_obstacle = ReduceLayer.stream_obstacle

    p: Positive = option("The exponent: 2 gives the Euclidean length.")
    axes: Axes | None = option("The axes to reduce. Numbers count with the batch first.", default=None)
    axis: Axes | None = option("The same as `axes`.", default=None)
    keep_dims: bool = option("Keeps each reduced axis, with size 1.", default=False)

    @property
    def _sum(self) -> ReduceLayer:
        return ReduceLayer(mode="sum", axes=self.axes, axis=self.axis, keep_dims=self.keep_dims)

    def reads_along(self, x: Data) -> Sequence[Dim]:
        return self._sum.reads_along(x)

    def infer(self, ctx: InferContext, x: Data) -> Data:
        need_float(x)
        return self._sum.infer(ctx, x)

    def build(self, ctx: BuildContext, x: Value) -> Value:
        def power(base: Value, exponent: float) -> Value:
            """At 0 the slope may be infinite, so the gradient there is 0."""
            is_zero, one = tf.equal(base.tensor, 0), scalar(1, base.tensor.dtype)
            return base.like(tf.where(is_zero, 0 * one, tf.abs(tf.where(is_zero, one, base.tensor)) ** exponent))

        return power(self._sum.build(ctx, power(ctx.guarded(x), self.p)), 1 / self.p)


class ReduceOutLayer(AlongFeatures, name="reduce_out"):
    """Reduces each group of consecutive features to one feature. With "max", this is maxout."""

    mode: Literal["max", "min", "sum", "mean", "avg"] = option("The reduction.")
    num_pieces: PositiveInt = option("The number of features in a group.")

    def infer(self, ctx: InferContext, x: Data) -> Data:
        need_float(x)
        feature, size = feature_of(x)
        if size % self.num_pieces:
            raise Error(f"option 'num_pieces' is {self.num_pieces}, which does not divide the {size} features")
        return x.replacing({feature: ctx.new_dim(size // self.num_pieces, "feature")})

    def build(self, ctx: BuildContext, x: Value) -> Value:
        old, new = feature_of(x.data)[0], feature_of(ctx.out)[0]
        dims = (*without(x.dims, old), new)
        runs = ctx.layout.reshaped(x.ending_in(old).tensor, (*dims, constant_dim(self.num_pieces)), x.packed)
        return x.like(getattr(tf, f"reduce_{'mean' if self.mode == 'avg' else self.mode}")(runs, -1), dims)


class CumsumLayer(AlongAxis, name="cumsum"):
    """The running sum along an axis. Inside a loop, by default, over its steps."""

    sums_from_initial_output = True

    axis: Axes = option("The axis to sum along.", default="T")
    reverse: bool = option("Sums from each sequence's end.", default=False)
    additional_left_summand_per_element: float | None = option("Added to each element first.", default=None)

    def infer(self, ctx: InferContext, x: Data) -> Data:
        need_number(x)
        need_fits_dtype(self.additional_left_summand_per_element or 0, x, "additional_left_summand_per_element")
        if ctx.in_loop and means_loop_time(x, self.axis):
            if self.reverse:
                raise Error("option 'reverse' needs later steps, which a loop does not have yet. Sum outside the loop.")
            ctx.keeps_state()
            return with_batch(x)
        self.reads_along(x)
        return x

    def first_state(self, ctx: BuildContext, x: Data) -> State:
        return {"sum": ctx.filled_out(tf.zeros([], x.dtype), row_order(ctx.out))}

    def step(self, ctx: BuildContext, state: State, x: Value) -> tuple[Value, State]:
        order = row_order(ctx.out)
        total = (
            state["sum"] + x.spread_over(order) + scalar(self.additional_left_summand_per_element or 0, x.tensor.dtype)
        )
        return ctx.value(total, order), {"sum": total}

    def reach(self, ctx: ReachContext, x: Data) -> Reach:
        if own_axis(x, self.axis) != ctx.time:
            return Reach()
        if self.reverse:
            return Reach(after=None, obstacle="it sums from the sequence's end. Remove 'reverse'.")
        return Reach(before=None, resumes=True)

    def resume(self, ctx: BuildContext, state: State, x: Value) -> tuple[Value, State]:
        time = own_axis(x.data, self.axis)
        order = row_order(ctx.out.with_dims(without(ctx.out.dims, time)))
        y = self.build(ctx, x).arranged([time, *order])
        total = y.tensor + state["sum"]
        return y.like(total), {"sum": total[-1]}

    def build(self, ctx: BuildContext, x: Value) -> Value:
        dim = own_axis(x.data, self.axis)
        if self.additional_left_summand_per_element:
            x = x.like(x.tensor + scalar(self.additional_left_summand_per_element, x.tensor.dtype))
        x = ctx.layout.masked(x) if self.reverse and dim.is_dynamic() else x
        return x.like(tf.cumsum(x.tensor, x.axis(dim), reverse=self.reverse))


class TopKLayer(Builtin, name="top_k"):
    """The k largest values along an axis, largest first. The sub-layer `<layer>/indices` holds their positions.

    For a list of axes, the sub-layers are `indices0`, `indices1`, ..., with the positions on each.
    """

    axis: Axes = option("The axis or axes to choose from. A sequence shorter than k gives all that it has.")
    k: PositiveInt | LayerRef = option("How many to keep: a number, or a layer with one for each sequence.")
    k_dim: Dim | None = option("Your own Dim for the new axis.", default=None)
    sorted: bool = option("No effect: the result is always sorted.", default=True, recorded=False)

    def reads_along(self, x: Data) -> Sequence[Dim]:
        return [*own_axes(x, self.axis), *[batch_dim] * isinstance(self.k, LayerRef)]

    def _index_names(self, dims: Sequence[Dim]) -> dict[str, Dim]:
        numbered = {f"indices{i}": dim for i, dim in enumerate(dims)} if isinstance(self.axis, tuple) else {}
        return numbered | ({"indices": dims[0]} if len(dims) == 1 else {})

    def infer(self, ctx: InferContext, x: Data) -> Data:
        need_number(x)
        dims = own_axes(x, self.axis) if isinstance(self.axis, tuple) else (own_axis(x, self.axis),)
        dim = product_of(dims)
        if isinstance(self.k, LayerRef):
            need_int(ctx.input(self.k), "k")
            need_subset(ctx.input(self.k), Data("", [batch_dim]), "k")
            new = ctx.new_dim(None, "best")
        elif dim.dimension is not None and self.k > dim.dimension:
            raise Error(f"option 'k' is {self.k}, but the axis of {x.name!r} {x} has only {dim}")
        elif self.k_dim is not None and self.k_dim.dimension not in (None, self.k):
            raise Error(f"option 'k_dim' must be of size {self.k}")
        else:
            new = dim - (dim - self.k) if dim.is_dynamic() else ctx.new_dim(self.k, "best")
        if self.k_dim is not None and (self.k_dim.is_static() or self.k_dim not in ctx.known_dims):
            if self.k_dim.is_dynamic():
                ctx.declared.new_dims[:] = [self.k_dim]
            new = self.k_dim
        elif self.k_dim is not None:
            raise Error(f"option 'k_dim': {self.k_dim!r} has its lengths already. Give a new Dim.")
        out = with_batch_if_dynamic(x.with_dims([*without(x.dims, *dims), new]))
        for name, one in self._index_names(dims).items():
            ctx.sub_output(name, out.with_type("int32", sparse_dim=one))
        return out

    def build(self, ctx: BuildContext, x: Value) -> Value:
        layout, parts, new = ctx.layout, own_axes(x.data, self.axis), ctx.out.dims[-1]
        dim = parts[0] if len(parts) == 1 else alias(product_of(parts), ctx.path)
        x = layout.batched(x) if new.is_dynamic() else x
        x = x if len(parts) == 1 else merge_axes(layout, x, parts, dim)
        if ctx.new_dims:
            wanted = tf.reshape(ctx.input(self.k).tensor, [-1]) if isinstance(self.k, LayerRef) else self.k
            ctx.set_lengths(new, tf.minimum(tf.maximum(tf.cast(wanted, tf.int32), 0), ctx.lengths(dim)))
        elif new.is_static() and dim.is_dynamic():
            have = ctx.lengths(dim)
            ctx.require(have >= self.k, "it has ", have, f" values, too few to fill the 'k_dim' of size {self.k}")
        width = layout.width(new)
        k = width if isinstance(self.k, LayerRef) else self.k
        x = (layout.masked(x, -math.inf) if dim.is_dynamic() else x).ending_in(dim)
        tensor = x.tensor
        if dim.is_dynamic():  # the op needs k values to choose from
            widths = [[0, 0]] * (len(x.dims) - 1) + [[0, tf.maximum(k - layout.width(dim), 0)]]
            tensor = tf.pad(tensor, widths, constant_values=scalar(-math.inf, tensor.dtype))
        values, rest = tf.math.top_k(tensor, k)
        y = x.like(values[..., :width] if dim.is_dynamic() else values, (*x.dims[:-1], new))
        rest, positions = rest[..., :width], {}
        for part in reversed(parts[1:]):
            length = tf.maximum(length_like(layout, part, y), 1)
            rest, positions[part] = rest // length, rest % length
        ctx.sub_values.update(
            {name: y.like(positions.get(one, rest)) for name, one in self._index_names(parts).items()}
        )
        return ctx.guarded(y) if dim.is_dynamic() else y
