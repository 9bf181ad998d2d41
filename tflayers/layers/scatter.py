"""Layers that move values to other positions or axes: `gather_nd`, its inverses, and `swap_axes`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal

from tflayers.errors import Error, in_option
from tflayers.layers.core.build_context import BuildContext
from tflayers.layers.core.checks import need_int, need_number, own_axes, own_axis, with_features_last
from tflayers.layers.core.infer_context import InferContext
from tflayers.layers.core.layer import Builtin, LayerRef, Pointwise
from tflayers.layers.core.value import Value, swapped, without
from tflayers.layers.gather import GatherLayer
from tflayers.layers.kernels.gather import length_like
from tflayers.lazy import tf
from tflayers.options import option
from tflayers.tensor import Data, Dim, batch_dim
from tflayers.tensor.axes import Axes, find_axis
from tflayers.tensor.matching import clash, match_dims


class GatherNdLayer(Builtin, name="gather_nd"):
    """A `gather` on the first axis other than the batch."""

    position: LayerRef = option("The positions to read.")
    clip_to_valid: bool = option("Moves a position out of range to the nearest end.", default=False)

    def _gather(self, x: Data) -> GatherLayer:
        if not (dims := without(x.dims, batch_dim)):
            raise Error(f"the source {x.name!r} {x} has no axis to read. Add one with expand_dims.")
        return GatherLayer(axis=dims[0], position=self.position, clip_to_valid=self.clip_to_valid)

    def infer(self, ctx: InferContext, x: Data) -> Data:
        return self._gather(x).infer(ctx, x)

    def build(self, ctx: BuildContext, x: Value) -> Value:
        return self._gather(x.data).build(ctx, x)


class ScatterNdLayer(Builtin, name="scatter_nd"):
    """Adds each frame of the source at a given position of a new axis. Where no frame goes, the result is zero."""

    position: LayerRef = option("Where each frame goes.")
    position_axis: Axes = option("The axis of `position` that the new axis replaces.")
    output_dim_via_time_from: LayerRef | None = option("A layer whose time is the new axis.", default=None)
    out_spatial_dim: Dim | None = option("The new axis, instead of `output_dim_via_time_from`.", default=None)
    filter_invalid_indices: bool = option(
        "Drops a frame whose position is out of range. Otherwise that stops the run.", default=False
    )

    def _axes(self, x: Data, position: Data) -> tuple[Dim, tuple[Dim, ...], dict[Dim, Dim]]:
        """The scattered axis, the other axes of `position`, and what the dims of `x` are called there."""
        with in_option("position_axis"):
            dim = own_axis(position, self.position_axis)
        # Features are a frame's content, and pair only with the very same dim.
        frames = [own for own in x.dims if own != x.feature_dim or own in position.dims]
        pairs = match_dims(Data(x.name, frames, feature_dim=None), Data(x.name, position.dims, feature_dim=None))
        if x.shape == (1,) and x.feature_dim and dim.dimension == 1:  # one number, for one position
            pairs.setdefault(x.feature_dim, dim)
        if dim not in pairs.values() and x.time_dim and x.time_dim not in pairs:
            raise clash(x, position, x.time_dim, dim)
        return dim, (batch_dim, *without(position.dims, batch_dim, dim)), pairs

    def infer(self, ctx: InferContext, x: Data) -> Data:
        need_number(x)
        need_int(position := ctx.input(self.position), "position")
        dim, outer, pairs = self._axes(x, position)
        rest = without(x.dims, batch_dim, *pairs)
        with in_option("output_dim_via_time_from"):
            time = find_axis(ctx.input(base), "T") if (base := self.output_dim_via_time_from) else None
        if (new := time or self.out_spatial_dim) is None:
            raise Error("give 'out_spatial_dim' or 'output_dim_via_time_from', to say what the new axis is")
        new = ctx.distinct(new, [*outer, *rest])
        ctx.rename([new], time and self.out_spatial_dim, "out_spatial_dim")
        dims = [batch_dim, *swapped(without(position.dims, batch_dim), dim, new), *rest]
        feature = x.feature_dim if x.feature_dim in rest else None
        return Data(x.name, dims, x.dtype, sparse_dim=x.sparse_dim, feature_dim=feature)

    def build(self, ctx: BuildContext, x: Value) -> Value:
        position = ctx.layout.batched(ctx.input(self.position))
        dim, outer, pairs = self._axes(x.data, ctx.input(self.position).data)
        rest = without(x.dims, batch_dim, *pairs)
        (new,) = without(ctx.out.dims, *outer, *rest)
        x = x.like(x.tensor, [pairs.get(own, own) for own in x.dims])
        fix = None if self.filter_invalid_indices else "To drop such frames, set filter_invalid_indices."
        return _scattered(ctx, x, position, [dim], new, "sum", fix)


class ScatterLayer(Builtin, name="scatter"):
    """Writes each value to a given position of a new axis. Positions that receive no value are zero.

    Values with the same position are reduced by `mode`. The axes of the source and of `position` match only if they
    have the same Dim, and all others are broadcast.
    """

    position: LayerRef = option("Where each value goes.")
    axes: Axes = option("The axes of `position` that the new axis replaces.")
    out_spatial_dim: Dim = option("The new axis.")
    mode: Literal["sum", "max", "min"] = option("The reduction.", default="sum")
    filter_invalid_indices: bool = option(
        "Drops a value whose position is out of range. Otherwise that stops the run.", default=False
    )

    def infer(self, ctx: InferContext, x: Data) -> Data:
        need_number(x)
        need_int(position := ctx.input(self.position), "position")
        outer = without(position.dims, batch_dim, *own_axes(position, self.axes))
        return x.with_dims([batch_dim, *outer, self.out_spatial_dim, *without(x.dims, batch_dim, *position.dims)])

    def build(self, ctx: BuildContext, x: Value) -> Value:
        position = ctx.layout.batched(ctx.input(self.position))
        fix = None if self.filter_invalid_indices else "Check the indices."
        return _scattered(ctx, x, position, own_axes(position.data, self.axes), self.out_spatial_dim, self.mode, fix)


def _scattered(
    ctx: BuildContext, x: Value, position: Value, dims: Sequence[Dim], new: Dim, mode: str, fix: str | None
) -> Value:
    """A position out of range stops the run with the advice `fix`. Without one, its value is dropped."""
    outer, rest = without(position.dims, *dims), without(x.dims, *position.dims)
    position = position.arranged((*outer, *dims))
    index = tf.cast(position.tensor, tf.int64)
    inside = (index >= 0) & (index < tf.cast(length_like(ctx.layout, new, position), tf.int64))
    if fix is not None:
        ctx.require_none(position.like(~inside), f"a position is outside the axis {new}. {fix}")
    *shape, width = ctx.layout.shape((*outer, new), False)
    count = math.prod(shape) * width
    starts = tf.reshape(tf.range(math.prod(shape)) * width, [*shape, *[1] * len(dims)])
    # Dropped frames go to a spare cell. The op would drop -1 itself, but its gradient then fails on no cells.
    cell = tf.where(inside & ctx.layout.real(position), starts + tf.cast(index, tf.int32), count)
    order = (*position.dims, *rest)
    frames = ctx.filled_out((x if mode == "sum" else ctx.layout.masked(x)).spread_over(order), order)
    y = getattr(tf.math, f"unsorted_segment_{mode}")(frames, cell, count + 1)[:-1]
    if mode != "sum":
        reached = tf.math.unsorted_segment_sum(tf.ones_like(cell), cell, count + 1)[:-1] > 0
        y = tf.where(reached[(..., *[None] * len(rest))], y, tf.zeros([], y.dtype))
    return ctx.value(ctx.layout.reshaped(y, (*outer, new, *rest), False), (*outer, new, *rest))


class SwapAxesLayer(Pointwise, name="swap_axes"):
    """Swaps two axes. If the last static axis held the features, then the new last static axis holds them."""

    axis1: Axes = option("One axis.")
    axis2: Axes = option("The other.")

    def infer(self, ctx: InferContext, x: Data) -> Data:
        with in_option("axis1"):
            first = find_axis(x, self.axis1)
        with in_option("axis2"):
            second = find_axis(x, self.axis2)
        dims = [{first: second, second: first}.get(dim, dim) for dim in x.dims]
        return with_features_last(x, dims)

    def build(self, ctx: BuildContext, x: Value) -> Value:
        return x
