"""Layers that add, remove, split and merge axes."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Collection, Sequence
from typing import Annotated, Literal

from tflayers.errors import Error, show
from tflayers.layers.core.build_context import BuildContext
from tflayers.layers.core.checks import (
    need_fits_dtype,
    own_axes,
    own_axis,
    with_batch,
    with_batch_at,
    with_batch_if_dynamic,
    with_new_axis,
)
from tflayers.layers.core.infer_context import InferContext
from tflayers.layers.core.layer import AlongAxis, Builtin, Pointwise, idle_if
from tflayers.layers.core.reach import Reach, ReachContext
from tflayers.layers.core.value import Value, is_huge, sizes, swapped, without
from tflayers.layers.kernels.gather import gather_along, length_like, positions_like
from tflayers.layers.pad import padded
from tflayers.lazy import tf
from tflayers.options import Count, Limit, Offset, PositiveInt, option
from tflayers.tensor import Data, Dim, batch_dim
from tflayers.tensor.axes import Axes
from tflayers.tensor.data import in_fixed_order, row_order
from tflayers.tensor.dim import alias, owned_dim


class ExpandDimsLayer(Pointwise, name="expand_dims"):
    """Adds an axis, and repeats the source along it."""

    axis: Literal["spatial", "T", "time", "F", "feature"] | Offset = option("The kind of axis to add, or its position.")
    dim: PositiveInt | Dim = option("Its size, or a Dim.", default=1)

    def infer(self, ctx: InferContext, x: Data) -> Data:
        new = self.dim if isinstance(self.dim, Dim) else ctx.new_dim(self.dim, "expanded")
        if new == batch_dim:
            return with_batch(x)
        if self.axis in ("F", "feature", -1, len(x.dims)):
            out = x.with_dims([*x.dims, new], feature_dim=new)
        else:
            out = with_new_axis(x, new, self.axis if isinstance(self.axis, int) else None)
            if isinstance(self.axis, str) and x.time_dim is None:
                out = Data(x.name, out.dims, x.dtype, feature_dim=x.feature_dim, sparse_dim=x.sparse_dim, time_dim=new)
        return with_batch_if_dynamic(out)

    def build(self, ctx: BuildContext, x: Value) -> Value:
        order = row_order(ctx.out)
        tensor = x.spread_over(order)
        if self.dim == 1:
            return ctx.value(tensor, order, fill=x.fill)
        return ctx.value(ctx.filled_out(tensor, order), order)


class TransposeLayer(Builtin, name="transpose"):
    """Reorders the axes. If the layer is an output of the network, its result has this order after the batch axis."""

    stream_obstacle = None
    input_format = "own"

    perm: Axes = option("Every axis but the batch, in the new order.")

    def infer(self, ctx: InferContext, x: Data) -> Data:
        dims = own_axes(x, self.perm)
        if missing := without(x.dims, batch_dim, *dims):
            raise Error(f"option 'perm' leaves out the axis {missing[0]} of {x.name!r} {x}")
        dims = (*without(x.dims, *dims), *dims)
        return in_fixed_order(Data(x.name, dims, x.dtype, sparse_dim=x.sparse_dim))

    def build(self, ctx: BuildContext, x: Value) -> Value:
        return x


class SqueezeLayer(Pointwise, name="squeeze"):
    """Removes axes of size 1."""

    axis: Axes = option("The axes to remove.")
    enforce_batch_dim_axis: Count | None = option(
        "The batch axis's position, for counting the axes if `axis` is a number.", default=None
    )
    allow_no_op: bool = option("Allows `axis` to match no axis.", default=False)

    def infer(self, ctx: InferContext, x: Data) -> Data:
        dims = own_axes(with_batch_at(x, self.enforce_batch_dim_axis), self.axis)
        if not dims and not self.allow_no_op:
            raise Error(f"axis {show(self.axis)} names no axis of {x}. If that is meant, set allow_no_op.")
        if wide := [dim for dim in dims if dim.dimension != 1]:
            raise Error(f"the axis {wide[0]} of {x.name!r} {x} is not of size 1. Use gather, reduce or merge_dims.")
        return x.with_dims(without(x.dims, *dims))

    def build(self, ctx: BuildContext, x: Value) -> Value:
        axes = [axis for axis, dim in enumerate(x.dims) if dim not in ctx.out.dims]
        tensor = tf.squeeze(x.tensor, axes) if axes else x.tensor
        return x.like(tensor, [dim for dim in x.dims if dim in ctx.out.dims], fill=x.fill)


class SplitDimsLayer(AlongAxis, name="split_dims"):
    """Reshapes one axis into several, in row-major order.

    If the feature axis is split, the last new axis holds the features. But if `dims` only adds axes of size 1 beside
    the feature axis's own Dim, that Dim still holds them.
    """

    axis: Axes = option("The axis to split.")
    dims: tuple[Annotated[int, Limit("a size from 1, or -1", lambda n: n == -1 or 0 < n <= 2**30)] | Dim, ...] = option(
        "The new sizes. One may be -1, or a dynamic Dim, for what remains."
    )
    pad_to_multiples: bool | None = option(
        "Pads the axis to a multiple of the new sizes. On by default for a dynamic axis.", default=None
    )
    pad_value: float = option("What it is padded with.", default=0)

    def idle_options(self) -> dict[str, str]:
        return idle_if(self.pad_to_multiples is False, "without 'pad_to_multiples'", "pad_value")

    def _split(self, path: str, x: Data) -> tuple[Dim, list[Dim], int | None]:
        """The old dim, the new ones, and which of those takes what remains."""
        dim = own_axis(x, self.axis)
        widths = [size.dimension or -1 if isinstance(size, Dim) else size for size in self.dims]
        if widths.count(-1) > 1 or not widths:
            raise Error(f"option 'dims' must hold sizes, at most one of them -1, not {show(self.dims)}")
        block, rest = math.prod(map(abs, widths)), widths.index(-1) if -1 in widths else None
        if rest is None and block != dim.dimension:
            raise Error(f"option 'dims' {show(self.dims)} makes {block}, but the axis is {dim}. Use -1 for one size.")
        if dim.dimension is not None and dim.dimension % block and not self.pad_to_multiples:
            raise Error(f"the axis of size {dim} does not divide by {block}. Change 'dims', or set pad_to_multiples.")
        parts = {i: dim.ceildiv_right(block) if i == rest else size for i, size in enumerate(self.dims)}
        new = [size if isinstance(size, Dim) else owned_dim(size, path, f"part{i}") for i, size in parts.items()]
        return dim, new, rest

    def infer(self, ctx: InferContext, x: Data) -> Data:
        dim, new, rest = self._split(ctx.path, x)
        need_fits_dtype(self.pad_value, x, "pad_value")
        if rest is not None and isinstance(own := self.dims[rest], Dim):
            ctx.rename([new[rest]], own, "dims")
        feature = None if dim != x.feature_dim else dim if dim in self.dims and dim in new else new[-1]
        time = new[rest or 0] if dim == x.time_dim else None
        return x.with_dims(swapped(x.dims, dim, *new), feature_dim=feature, time_dim=time)

    def reach(self, ctx: ReachContext, x: Data) -> Reach:
        dim, new, rest = self._split(ctx.path, x)
        if dim != ctx.time:
            return Reach()
        if rest != 0:
            return Reach.everything("each frame has parts from all over the sequence. Put the -1 first in 'dims'.")
        block = math.prod(part.dimension or 1 for part in new)
        return Reach(after=block - 1, stride=block)

    def build(self, ctx: BuildContext, x: Value) -> Value:
        dim, new, _ = self._split(ctx.path, x.data)
        dims = swapped(x.dims, dim, *new)
        if dim.dimension is not None:
            if missing := math.prod(part.dimension or 0 for part in new) - dim.dimension:
                x = padded(ctx.layout, x, dim, 0, missing, "constant", self.pad_value)
            return x.like(ctx.layout.reshaped(x.tensor, dims, x.packed), dims, fill=x.fill)
        if self.pad_to_multiples is False:
            length, block = ctx.lengths(dim), math.prod(part.dimension or 1 for part in new)
            ctx.require(tf.equal(length % block, 0), "the length ", length, f" does not divide by {block}")
        # A part may be the old dim itself, so the parts go by stand-ins while they are gathered.
        parts = [alias(part, ctx.path) for part in new]
        grid = Value(tf.constant(0), x.data, (batch_dim, *parts))
        index = tf.zeros([ctx.layout.batch_size, *[1] * len(parts)], tf.int32)
        for part in parts:
            index = index * length_like(ctx.layout, part, grid) + positions_like(ctx.layout, part, grid)
        y = gather_along(ctx.layout, x, dim, grid.like(index), self.pad_value)
        y = y.like(y.tensor, [new[parts.index(other)] if other in parts else other for other in y.dims])
        return ctx.guarded(y) if is_huge(self.pad_value) else y


class MergeDimsLayer(Builtin, name="merge_dims"):
    """Flattens several axes into one, in row-major order. No padding is left inside the merged axis."""

    axes: Axes = option("The axes to merge.")
    keep_order: bool | None = option(
        "Merges the axes in the order of `axes`, not in the source's order. On by default from behavior_version 6.",
        default=None,
    )

    def _merged(self, x: Data, behavior_version: int) -> Sequence[Dim]:
        dims = own_axes(x, self.axes)
        keep_order = behavior_version >= 6 if self.keep_order is None else self.keep_order
        return dims if keep_order else sorted(dims, key=x.dims.index)

    def infer(self, ctx: InferContext, x: Data) -> Data:
        dims = self._merged(x, ctx.behavior_version)
        if len(dims) < 2:
            return x
        merged = ctx.distinct(functools.reduce(operator.mul, dims), without(x.dims, *dims))
        ctx.rename_to_out_dim(merged)
        is_feature = x.feature_dim in dims
        place = x.feature_dim if is_feature else min(dims, key=x.dims.index)
        out_dims = [merged if dim == place else dim for dim in x.dims if dim == place or dim not in dims]
        is_time = x.time_dim in dims and not is_feature
        return x.with_dims(out_dims, feature_dim=merged if is_feature else None, time_dim=merged if is_time else None)

    def reads_along(self, x: Data) -> Collection[Dim]:
        return own_axes(x, self.axes)

    def reach(self, ctx: ReachContext, x: Data) -> Reach:
        dims = self._merged(x, ctx.behavior_version)
        if ctx.time in dims[1:]:
            return Reach.everything("it puts one whole sequence after another. Name time first in 'axes'.")
        factor = math.prod(dim.dimension or 1 for dim in dims) if ctx.time in dims else 1
        return Reach(before=factor - 1, factor=factor)

    def build(self, ctx: BuildContext, x: Value) -> Value:
        dims = self._merged(x.data, ctx.behavior_version)
        if len(dims) < 2:
            return x
        others = without(x.dims, *dims)
        (merged,) = without(ctx.out.dims, *others)
        if not any(dim.is_dynamic() for dim in dims[1:]):
            at = min(map(x.axis, dims))
            tensor = x.arranged([*others[:at], *dims, *others[at:]]).tensor
            out_dims = [*others[:at], merged, *others[at:]]
            return x.like(ctx.layout.reshaped(tensor, out_dims, x.packed), out_dims, fill=x.fill)
        x, to = x.starting_with(batch_dim, *dims), ctx.layout.frames(merged, False)
        index, rest, width = 0, to.position, 1
        for dim in reversed(dims):  # from a position among real frames to one in the padded array
            length = tf.maximum(ctx.lengths(dim), 1)[:, None]
            index, rest, width = index + rest % length * width, rest // length, width * ctx.layout.width(dim)
        flat = tf.reshape(x.tensor, [ctx.layout.batch_size, width, *sizes(x.tensor)[len(dims) + 1 :]])
        tensor = ctx.layout.take(flat, to.sequence * width, width, tf.where(to.real, index, -1), 0)
        return x.like(tensor, [batch_dim, merged, *without(others, batch_dim)])
