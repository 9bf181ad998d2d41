"""Layers that add, remove, split and merge axes."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Annotated, Literal

from tflayers.errors import Error, in_option, show
from tflayers.layers.batch_rows import with_rows
from tflayers.layers.core.build_context import BuildContext
from tflayers.layers.core.checks import (
    axes_of_one_sequence,
    need_fits_dtype,
    need_int,
    own_axes,
    own_axis,
    with_batch,
    with_batch_at,
    with_batch_if_dynamic,
    with_features_last,
    with_new_axis,
)
from tflayers.layers.core.infer_context import InferContext
from tflayers.layers.core.layer import AlongAxis, Builtin, LayerRef, Pointwise, idle_if
from tflayers.layers.core.reach import Reach, ReachContext
from tflayers.layers.core.sequence_layout import nonempty
from tflayers.layers.core.value import Value, is_huge, swapped, without
from tflayers.layers.kernels.reshaping import merge_axes, product_of, split_axis
from tflayers.layers.pad import padded
from tflayers.lazy import tf
from tflayers.options import Count, Limit, Offset, PositiveInt, option
from tflayers.tensor import Data, Dim, batch_dim
from tflayers.tensor.axes import Axes, find_axes, find_axis, permuted
from tflayers.tensor.data import batch_parts, dynamic_dims, in_fixed_order, row_order, spell
from tflayers.tensor.dim import alias, has_feature_kind, owned_dim


class ExpandDimsLayer(Pointwise, name="expand_dims"):
    """Adds an axis, and repeats the source along it.

    A feature axis goes after the source's features. A spatial one goes before the last axis, or after it if the source
    is sparse. A position counts with the batch first.
    """

    axis: Literal["spatial", "T", "time", "F", "feature"] | Offset = option("The kind of axis to add, or its position.")
    dim: PositiveInt | Dim = option("Its size, or a Dim.", default=1)

    def infer(self, ctx: InferContext, x: Data) -> Data:
        new = self.dim if isinstance(self.dim, Dim) else ctx.new_dim(self.dim, "expanded")
        if new == batch_dim:
            return with_batch(x)
        x = with_batch_at(x, 0) if isinstance(self.axis, int) else x
        if self.axis in ("F", "feature") and x.feature_dim is not None:
            out = x.with_dims(swapped(x.dims, x.feature_dim, x.feature_dim, new), feature_dim=new)
        elif self.axis in ("F", "feature", -1, len(x.dims) - len(batch_parts(x))):
            out = x.with_dims([*x.dims, new], feature_dim=new)
        elif isinstance(self.axis, int):
            out = with_features_last(x, with_new_axis(x, new, self.axis).dims)
        else:
            out = with_new_axis(x, new, -1 if x.sparse or not x.dims else -2)
            if x.time_dim is None:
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

    perm: Axes | Mapping[Axes, Axes] = option(
        "Every axis in the new order, with or without the batch. Or a dict that gives, for a place, the axis that "
        "moves there."
    )

    def infer(self, ctx: InferContext, x: Data) -> Data:
        if isinstance(self.perm, Mapping):
            with in_option("perm"):
                return in_fixed_order(x.with_dims(permuted(x, self.perm)))
        if set(named := find_axes(x, self.perm)) == set(x.dims) and batch_dim in named:
            return in_fixed_order(x.with_dims(named))
        dims = own_axes(x, self.perm)
        if missing := without(x.dims, batch_dim, *dims):
            raise Error(f"option 'perm' leaves out the axis {missing[0]} of {x.name!r} {x}")
        dims = (*without(x.dims, *dims), *dims)
        return in_fixed_order(Data(x.name, dims, x.dtype, sparse_dim=x.sparse_dim))

    def build(self, ctx: BuildContext, x: Value) -> Value:
        return x


class SqueezeLayer(Builtin, name="squeeze"):
    """Removes axes of size 1. On a dynamic axis, each sequence must have the length 1."""

    axis: Axes = option("The axes to remove.")
    enforce_batch_dim_axis: Count | None = option(
        "The batch axis's position, for counting the axes if `axis` is a number.", default=None
    )
    allow_no_op: bool = option("Allows `axis` to match no axis.", default=False)

    def infer(self, ctx: InferContext, x: Data) -> Data:
        dims = own_axes(with_batch_at(x, self.enforce_batch_dim_axis), self.axis)
        if not dims and not self.allow_no_op:
            raise Error(f"axis {show(self.axis)} names no axis of {x}. If that is meant, set allow_no_op.")
        if wide := [dim for dim in dims if dim.dimension not in (1, None)]:
            raise Error(f"the axis {wide[0]} of {x.name!r} {x} is not of size 1. Use gather, reduce or merge_dims.")
        return x.with_dims(without(x.dims, *dims))

    def reads_along(self, x: Data) -> Collection[Dim]:
        return own_axes(with_batch_at(x, self.enforce_batch_dim_axis), self.axis)

    def build(self, ctx: BuildContext, x: Value) -> Value:
        for dim in without(dynamic_dims(x.data), *ctx.out.dims):
            found = f"the axis {dim} of {x.data.name!r} has "
            ctx.require(tf.equal(ctx.lengths(dim), 1), found, ctx.lengths(dim), " frames, not 1. Use gather or reduce.")
            x = x.like(tf.gather(nonempty(x.tensor, x.axis(dim)), [0], axis=x.axis(dim)))
        axes = [axis for axis, dim in enumerate(x.dims) if dim not in ctx.out.dims]
        tensor = tf.squeeze(x.tensor, axes) if axes else x.tensor
        return x.like(tensor, [dim for dim in x.dims if dim in ctx.out.dims], fill=x.fill)


class SplitDimsLayer(AlongAxis, name="split_dims"):
    """Reshapes one axis into several, in row-major order.

    If the feature axis is split, the last new axis holds the features, or if `dims` holds only Dims, the last
    `FeatureDim`. But if `dims` only adds axes of size 1 beside the feature axis's own Dim, that Dim still holds them.

    The batch can be split only to undo a `merge_dims`: `dims` is then `batch_dim` or -1, and the merged axes.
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

    def _axis_and_sizes(self, x: Data) -> tuple[Dim, tuple[int | Dim, ...]]:
        if find_axis(x, self.axis) == batch_dim and len(batch_parts(x)) == 1 and self.dims[:1] in ((-1,), (batch_dim,)):
            return batch_parts(x)[0], self.dims[1:]
        return own_axis(x, self.axis), self.dims

    def _split(self, path: str, x: Data) -> tuple[Dim, list[Dim], int | None]:
        """The old dim, the new ones, and which of those takes what remains."""
        dim, given = self._axis_and_sizes(x)
        widths = [size.dimension or -1 if isinstance(size, Dim) else size for size in given]
        if widths.count(-1) > 1 or not widths:
            raise Error(f"option 'dims' must hold sizes, at most one of them -1, not {show(self.dims)}")
        block, rest = math.prod(map(abs, widths)), widths.index(-1) if -1 in widths else None
        if rest is None and block != dim.dimension:
            raise Error(f"option 'dims' {show(self.dims)} makes {block}, but the axis is {dim}. Use -1 for one size.")
        if dim.dimension is not None and dim.dimension % block and not self.pad_to_multiples:
            raise Error(f"the axis of size {dim} does not divide by {block}. Change 'dims', or set pad_to_multiples.")
        parts = {i: dim.ceildiv_right(block) if i == rest else size for i, size in enumerate(given)}
        new = [size if isinstance(size, Dim) else owned_dim(size, path, f"part{i}") for i, size in parts.items()]
        return dim, new, rest

    def infer(self, ctx: InferContext, x: Data) -> Data:
        dim, new, rest = self._split(ctx.path, x)
        need_fits_dtype(self.pad_value, x, "pad_value")
        if rest is not None and isinstance(own := self._axis_and_sizes(x)[1][rest], Dim):
            ctx.rename([new[rest]], own, "dims")
        marked = list(filter(has_feature_kind, new)) if all(isinstance(one, Dim) for one in self.dims) else []
        feature = None if dim != x.feature_dim else dim if dim in self.dims and dim in new else (marked or new)[-1]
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
        if dim.dimension is not None:
            if missing := math.prod(part.dimension or 0 for part in new) - dim.dimension:
                x, dim = padded(ctx.layout, x, dim, 0, missing, "constant", self.pad_value), dim + missing
            return split_axis(ctx.layout, x, dim, new)
        if self.pad_to_multiples is False:
            length, block = ctx.lengths(dim), math.prod(part.dimension or 1 for part in new)
            ctx.require(tf.equal(length % block, 0), "the length ", length, f" does not divide by {block}")
        y = split_axis(ctx.layout, x, dim, new, self.pad_value)
        return ctx.guarded(y) if is_huge(self.pad_value) else y


class MergeDimsLayer(Builtin, name="merge_dims", aliases=("combine_dims",)):
    """Flattens several axes into one, in row-major order. No padding is left inside the merged axis.

    If the batch is among them, the others become [rows of the batch](networks.md#the-batch-axis).
    """

    axes: Axes = option("The axes to merge.")
    keep_order: bool | None = option(
        "Merges the axes in the order of `axes`, not in the source's order. On by default from behavior_version 6.",
        default=None,
    )

    def _merged(self, x: Data, behavior_version: int) -> Sequence[Dim]:
        dims = axes_of_one_sequence(x, self.axes)
        keep_order = behavior_version >= 6 if self.keep_order is None else self.keep_order
        return dims if keep_order else sorted(dims, key=x.dims.index)

    def _joins_batch(self, x: Data) -> bool:
        return batch_dim in (dims := find_axes(x, self.axes)) and len(dims) > 1

    def infer(self, ctx: InferContext, x: Data) -> Data:
        dims = self._merged(x, ctx.behavior_version)
        if self._joins_batch(x):
            return with_rows(x, dims, product_of(dims))
        if len(dims) < 2:
            return x
        merged = ctx.distinct(product_of(dims), without(x.dims, *dims))
        ctx.rename_to_out_dim(merged)
        is_feature = x.feature_dim in dims
        place = x.feature_dim if is_feature else min(dims, key=x.dims.index)
        out_dims = [merged if dim == place else dim for dim in x.dims if dim == place or dim not in dims]
        is_time = x.time_dim in dims and not is_feature
        return x.with_dims(out_dims, feature_dim=merged if is_feature else None, time_dim=merged if is_time else None)

    def reads_along(self, x: Data) -> Collection[Dim]:
        return axes_of_one_sequence(x, self.axes)

    def reach(self, ctx: ReachContext, x: Data) -> Reach:
        dims = self._merged(x, ctx.behavior_version)
        if self._joins_batch(x):
            return Reach.everything("it merges axes into the batch. Remove it.")
        if ctx.time in dims[1:]:
            return Reach.everything("it puts one whole sequence after another. Name time first in 'axes'.")
        factor = math.prod(dim.dimension or 1 for dim in dims) if ctx.time in dims else 1
        return Reach(before=factor - 1, factor=factor)

    def build(self, ctx: BuildContext, x: Value) -> Value:
        dims = self._merged(x.data, ctx.behavior_version)
        if len(dims) < 2 and not self._joins_batch(x.data):
            return x
        (merged,) = without(ctx.out.dims, *without(x.dims, *dims))
        return merge_axes(ctx.layout, x, dims, merged)


class ReshapeLayer(Builtin, name="reshape"):
    """Replaces some axes by others that hold as many values, in row-major order. Padding is not counted."""

    in_dims: Axes = option("The axes to replace. The batch may be among them only as the first of both lists.")
    out_dims: tuple[Dim, ...] = option("The Dims that take their place.")
    extra_deps: tuple[LayerRef, ...] = option("Layers that give the lengths of dynamic `out_dims`.", default=())

    def _dims(self, x: Data) -> tuple[tuple[Dim, ...], tuple[Dim, ...]]:
        old, new = find_axes(x, self.in_dims), self.out_dims
        old, new = (old[1:], new[1:]) if old[:1] == new[:1] == (batch_dim,) else (old, new)
        if batch_dim in (*old, *new):
            raise Error("it would move values from one sequence to another. Leave the batch out, or name it first.")
        return old, new

    def infer(self, ctx: InferContext, x: Data) -> Data:
        old, new = self._dims(x)
        have, want = product_of(old).dimension, product_of(new).dimension
        if None not in (have, want) and have != want:
            raise Error(f"the 'in_dims' {spell(old)} hold {have} values, but the 'out_dims' {spell(new)} hold {want}")
        others = without(x.dims, *old)
        at = min(map(x.dims.index, old), default=len(others))
        return with_batch_if_dynamic(with_features_last(x, [*others[:at], *new, *others[at:]]))

    def reads_along(self, x: Data) -> Collection[Dim]:
        old, new = self._dims(x)
        return (*old, *new)

    def build(self, ctx: BuildContext, x: Value) -> Value:
        old, new = self._dims(x.data)
        flat = alias(product_of(old), ctx.path)
        if flat.is_dynamic() or product_of(new).is_dynamic():
            _require_as_many(ctx, flat, new, "'in_dims'", "'out_dims'")
        return split_axis(ctx.layout, merge_axes(ctx.layout, x, old, flat), flat, new)


def _require_as_many(ctx: BuildContext, flat: Dim, parts: Sequence[Dim], source: str, result: str) -> None:
    have, want = ctx.lengths(flat), ctx.lengths(product_of(parts))
    ctx.require(tf.equal(have, want), "there are ", have, f" values in {source}, but ", want, f" in {result}")


class UnflattenNdLayer(Builtin, name="unflatten_nd"):
    """Splits an axis into several whose lengths differ between sequences, such as the sides of flattened images."""

    sizes: LayerRef = option("A layer with `num_axes` whole numbers for each sequence.")
    num_axes: PositiveInt = option("The number of new axes.")
    in_dim: Axes = option("The axis to split.", default="T")
    out_dims: tuple[Dim, ...] | None = option("Your own Dims for the new axes.", default=None)
    declare_same_sizes_as: Mapping[Count, LayerRef] | None = option(
        "For the number of a new axis, a layer whose time dim that axis is.", default=None
    )

    def infer(self, ctx: InferContext, x: Data) -> Data:
        need_int(given := ctx.input(self.sizes), "sizes")
        if given.shape != (self.num_axes,):
            raise Error(f"option 'sizes': {given.name!r} {given} must hold 'num_axes' numbers for each sequence")
        new = [ctx.new_dim(None, f"part{i}") for i in range(self.num_axes)]
        ctx.rename(new, self.out_dims, "out_dims")
        for i, ref in (self.declare_same_sizes_as or {}).items():
            with in_option("declare_same_sizes_as"):
                if i >= self.num_axes:
                    raise Error(f"there is no new axis {i}: they count from 0 to {self.num_axes - 1}")
                ctx.rename([new[i]], find_axis(ctx.input(ref), "T"), "declare_same_sizes_as")
        return with_batch(x.with_dims(swapped(x.dims, own_axis(x, self.in_dim), *new)))

    def build(self, ctx: BuildContext, x: Value) -> Value:
        dim, new = own_axis(x.data, self.in_dim), list(ctx.new_dims)
        given = ctx.layout.batched(ctx.input(self.sizes)).starting_with(batch_dim).tensor
        # Wrong sizes are reported after the run, so they must not exhaust the memory before.
        given = tf.minimum(tf.maximum(tf.cast(given, tf.int32), 0), ctx.layout.width(dim) + 1)
        for part, lengths in zip(new, tf.unstack(given, axis=1), strict=True):
            ctx.set_lengths(part, lengths)
        _require_as_many(ctx, dim, new, "the source", "'sizes'")
        return split_axis(ctx.layout, x, dim, new)
