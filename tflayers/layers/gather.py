"""Layers that read an axis where another layer says."""

from __future__ import annotations

import math
from typing import Literal

from tflayers.errors import Error
from tflayers.layers.core.build_context import BuildContext
from tflayers.layers.core.checks import (
    need_fits_dtype,
    need_int,
    need_number,
    need_same_dtype,
    need_subset,
    own_axis,
    resampled,
    with_batch,
    with_batch_if_dynamic,
    with_features_last,
)
from tflayers.layers.core.infer_context import InferContext
from tflayers.layers.core.layer import AlongAxis, Builtin, LayerRef, idle_if
from tflayers.layers.core.reach import Reach, ReachContext
from tflayers.layers.core.sequence_layout import nonempty
from tflayers.layers.core.value import Value, is_huge, swapped, without
from tflayers.layers.kernels.gather import gather_along, length_like
from tflayers.lazy import tf
from tflayers.options import Count, Offset, PositiveInt, option
from tflayers.tensor import Data, Dim, batch_dim
from tflayers.tensor.axes import Axes
from tflayers.tensor.data import batch_first, dynamic_dims
from tflayers.tensor.dim import alias, owned_dim
from tflayers.tensor.matching import match_dims

_MAX_LENGTH = 10**9


def _as_int32(tensor: tf.Tensor) -> tf.Tensor:
    """A number beyond every length stays beyond it, where a plain cast would wrap it around."""
    if tensor.dtype == tf.int64:
        tensor = tf.clip_by_value(tensor, -_MAX_LENGTH - 1, _MAX_LENGTH + 1)
    return tf.cast(tensor, tf.int32)


def _paired(index: Data, x: Data, dim: Dim) -> dict[Dim, Dim]:
    """The dims of `index` that `x` has too, `dim` aside. Static ones pair up only if they are the same Dim."""
    pairs = match_dims(index, x.with_dims(without(x.dims, dim)))
    return {own: other for own, other in pairs.items() if own == other or own.is_dynamic()}


def _as_index(ctx: BuildContext, given: int | LayerRef, x: Value, dim: Dim) -> Value:
    if isinstance(given, int):
        return Value(tf.constant(given), x.data, ())
    index = ctx.layout.masked(ctx.input(given))
    pairs = _paired(index.data, x.data, dim)
    # The positions may lie along `dim` itself, so that axis goes by a stand-in while they are gathered.
    dims = [alias(own, ctx.path) if own == dim else pairs.get(own, own) for own in index.dims]
    return index.like(_as_int32(index.tensor), dims)


def _restored(ctx: BuildContext, y: Value, dim: Dim) -> Value:
    return y.like(y.tensor, swapped(y.dims, alias(dim, ctx.path), dim))


def _index_dims(ctx: InferContext, given: int | LayerRef, x: Data, dim: Dim, option: str) -> tuple[Dim, ...]:
    """The axes that the positions bring in."""
    if isinstance(given, int):
        return ()
    index = ctx.input(given)
    need_int(index, option)
    return without(index.dims, *_paired(index, x, dim))


class GatherLayer(AlongAxis, name="gather"):
    """Selects the entries at given positions of an axis, like `tf.gather`. A position out of range is an error.

    The axes of `position` replace that axis. Those that `position` shares with the source come first in the output, and
    the last static axis becomes the feature axis.
    """

    axis: Axes = option("The axis to read.")
    position: Offset | LayerRef = option("One position, or a layer of them.")
    clip_to_valid: bool = option("Moves a position out of range to the nearest end instead.", default=False)
    fill_value: bool | int | float | None = option(
        "The result for a position out of range, instead of an error.", default=None
    )

    @property
    def _must_be_inside(self) -> bool:
        return not self.clip_to_valid and self.fill_value is None

    def infer(self, ctx: InferContext, x: Data) -> Data:
        dim = own_axis(x, self.axis)
        if self.clip_to_valid and self.fill_value is not None:
            raise Error("give 'clip_to_valid' or 'fill_value', not both")
        need_fits_dtype(self.fill_value or 0, x, "fill_value")
        fixed = self.position if isinstance(self.position, int) and self._must_be_inside else 0
        if fixed < 0 or (dim.dimension is not None and fixed >= dim.dimension):
            raise Error(f"option 'position' is {fixed}, outside the axis {dim}. To count from the end, use slice.")
        new = _index_dims(ctx, self.position, x, dim, "position")
        shared = () if isinstance(self.position, int) else _paired(ctx.input(self.position), x, dim).values()
        dims = sorted(swapped(x.dims, dim, *new), key=lambda one: one not in shared)
        return with_features_last(x, batch_first(dims) if batch_dim in new else dims)

    def build(self, ctx: BuildContext, x: Value) -> Value:
        dim = own_axis(x.data, self.axis)
        if isinstance(self.position, int) and 0 <= self.position < (dim.dimension or 0):
            return x.like(tf.gather(x.tensor, self.position, axis=x.axis(dim)), without(x.dims, dim), fill=x.fill)
        index = _as_index(ctx, self.position, x, dim)
        index = ctx.layout.batched(index) if dim.is_dynamic() else index
        length = length_like(ctx.layout, dim, index)
        if self.clip_to_valid:
            index = index.like(tf.minimum(tf.maximum(index.tensor, 0), length - 1))
        elif self._must_be_inside:
            outside = index.like((index.tensor < 0) | (index.tensor >= length))
            ctx.require_none(outside, f"a position is outside the axis {dim}. To allow that, set clip_to_valid.")
        y = gather_along(ctx.layout, x, dim, index, self.fill_value or 0, ctx.trace.sharing)
        y = _restored(ctx, ctx.value(y.tensor, y.dims), dim)
        y = y.starting_with(batch_dim, dynamic_dims(ctx.out)[0]) if ctx.packed else y
        return ctx.guarded(y) if is_huge(self.fill_value or 0) else y


class SliceNdLayer(Builtin, name="slice_nd"):
    """Reads `size` frames from `start` on, for each start. Frames outside the sequence are zero."""

    size: PositiveInt | Dim | LayerRef | None = option(
        "A size, a Dim, a layer with one size a sequence, or None for all frames to the end."
    )
    start: Offset | LayerRef | None = option("One position, or a layer of them. By default 0.", default=None)
    min_size: Count | None = option("The minimum size, if `size` is None.", default=None)
    axis: Axes = option("The axis to read.", default="T")
    out_spatial_dim: Dim | None = option("Your own Dim for the slice.", default=None)

    def infer(self, ctx: InferContext, x: Data) -> Data:
        dim = own_axis(x, self.axis)
        starts = _index_dims(ctx, self.start or 0, x, dim, "start")
        if isinstance(self.size, LayerRef):
            need_int(ctx.input(self.size), "size")
            need_subset(ctx.input(self.size), Data("", [batch_dim]), "size")
        elif self.size is None and isinstance(self.start, LayerRef):
            need_subset(ctx.input(self.start), Data("", [batch_dim]), "start")
        elif self.size is not None and self.min_size is not None:
            raise Error("option 'min_size' is for a 'size' that is None. Remove it.")
        new = self._slice_dim(ctx.path)
        if new.is_dynamic() and not isinstance(self.size, Dim):
            ctx.new_dim(None, "slice")
        ctx.rename([new], self.out_spatial_dim, "out_spatial_dim")
        dims = swapped(x.dims, dim, *starts, new)
        time = new if dim == x.time_dim and new.is_dynamic() else None
        order = batch_first(dims) if isinstance(self.start, LayerRef) else dims
        out = x.with_dims(order, feature_dim=new if dim == x.feature_dim else None, time_dim=time)
        if dim != x.feature_dim:
            out = out.with_dims(out.dims, feature_dim=with_features_last(x, out.dims).feature_dim)
        return with_batch_if_dynamic(out)

    def idle_options(self) -> dict[str, str]:
        return idle_if(self.size is not None, "unless 'size' is None", "min_size")

    def _slice_dim(self, path: str) -> Dim:
        if isinstance(self.size, Dim):
            return self.size
        return owned_dim(self.size if isinstance(self.size, int) else None, path, "slice")

    def reach(self, ctx: ReachContext, x: Data) -> Reach:
        if own_axis(x, self.axis).is_static():
            return Reach()
        return Reach.everything("it may read any frame. Use slice or window.")

    def build(self, ctx: BuildContext, x: Value) -> Value:
        dim, new = own_axis(x.data, self.axis), self._slice_dim(ctx.path)
        start = _as_index(ctx, self.start or 0, x, dim)
        if new in ctx.new_dims:
            given = _as_int32(ctx.input(self.size).tensor) if isinstance(self.size, LayerRef) else start.tensor
            given = tf.broadcast_to(tf.reshape(given, [-1]), [ctx.layout.batch_size])
            size, least = (ctx.lengths(dim) - given, self.min_size or 0) if self.size is None else (given, 0)
            ctx.set_lengths(new, tf.maximum(size, least))
        steps = alias(new, ctx.path) if new == dim else new
        index = start.like(start.tensor[..., None] + tf.range(ctx.layout.width(new)), (*start.dims, steps))
        return _restored(
            ctx, gather_along(ctx.layout, x, dim, ctx.layout.batched(index) if new.is_dynamic() else index), dim
        )


class RepeatLayer(Builtin, name="repeat"):
    """Repeats each frame."""

    repetitions: PositiveInt | LayerRef = option(
        "How often: one number, or a layer with a count for each frame, which may be 0."
    )
    axis: Axes = option("The axis to lengthen.", default="T")

    def infer(self, ctx: InferContext, x: Data) -> Data:
        dim = own_axis(x, self.axis)
        if isinstance(self.repetitions, int):
            new = dim * self.repetitions
        else:
            need_int(ctx.input(self.repetitions), "repetitions")
            need_subset(ctx.input(self.repetitions), Data(x.name, [batch_dim, dim]), "repetitions")
            new = ctx.new_dim(None, "repeated")
        ctx.rename_to_out_dim(new)
        return resampled(x, dim, new)

    def reach(self, ctx: ReachContext, x: Data) -> Reach:
        if not isinstance(self.repetitions, int):
            return Reach.everything("its frame rate depends on the values. Give a number in 'repetitions'.")
        factor = self.repetitions if own_axis(x, self.axis) == ctx.time else 1
        return Reach(before=factor - 1, factor=factor)

    def build(self, ctx: BuildContext, x: Value) -> Value:
        dim, count = own_axis(x.data, self.axis), self.repetitions
        if isinstance(count, int):
            return ctx.layout.remap(x, dim, dim * count, lambda position, _: position // count)
        (new,) = ctx.new_dims
        order = (batch_dim, dim)
        given = ctx.aligned(ctx.input(count), Data("", order), order)
        counts = ctx.layout.masked(ctx.value(ctx.filled_out(_as_int32(given), order), order))
        ctx.require_none(counts.like(counts.tensor < 0), "option 'repetitions' holds a negative count")
        repeats = nonempty(tf.maximum(counts.tensor, 0), 1)
        fits = tf.reduce_sum(tf.cast(repeats, tf.int64), 1) <= _MAX_LENGTH
        ctx.require(fits, f"option 'repetitions' adds up to more than {_MAX_LENGTH:,} frames")
        repeats = tf.where(fits[:, None], repeats, 0)
        ctx.set_lengths(new, tf.reduce_sum(repeats, 1))
        positions = ctx.filled_out(tf.range(ctx.layout.width(new)), (batch_dim, new))
        index = tf.searchsorted(tf.cumsum(repeats, 1), positions, side="right")
        return gather_along(ctx.layout, x, dim, ctx.value(index, (batch_dim, new)))


class SearchSortedLayer(Builtin, name="search_sorted"):
    """For each of `values`, the position at which it would be inserted into a sorted axis, like `np.searchsorted`."""

    takes = "none"

    sorted_sequence: LayerRef = option("A layer that ascends along `axis`. `values` must have its other axes too.")
    values: LayerRef = option(
        "The values to look up. The output has their axes. If `sorted_sequence` shares all but one, that one is last."
    )
    axis: Axes = option("The sorted axis.", default="T")
    side: Literal["left", "right"] = option("Whether a value goes before or after equal ones.", default="left")

    def _others(self, x: Data) -> Data:
        return x.with_dims(without(x.dims, own_axis(x, self.axis)))

    def infer(self, ctx: InferContext) -> Data:
        x, values = ctx.input(self.sorted_sequence), ctx.input(self.values)
        need_number(x)
        need_same_dtype([x, values])
        out = (with_batch(values) if batch_dim in x.dims else values).with_type("int32")
        need_subset(self._others(x), out, "sorted_sequence")
        pairs = match_dims(self._others(x), out)
        shared = [pairs[own] for own in x.dims if own in pairs]
        rest = without(out.dims, *shared)
        return out.with_dims([*shared, *rest]) if len(rest) == 1 else out

    def build(self, ctx: BuildContext) -> Value:
        x, values = ctx.layout.masked(ctx.input(self.sorted_sequence), math.inf), ctx.input(self.values)
        dim, pairs = own_axis(x.data, self.axis), match_dims(self._others(x.data), ctx.out)
        shared = [pairs[own] for own in x.dims if own in pairs]
        order = (*shared, *without(ctx.out.dims, *shared))
        shape = ctx.layout.shape(order, False)
        rows = math.prod(shape[: len(shared)])
        table = nonempty(tf.reshape(x.ending_in(dim).tensor, [rows, ctx.layout.width(dim)]), 1)
        wanted = tf.reshape(ctx.filled_out(values.spread_over(order), order), [rows, math.prod(shape[len(shared) :])])
        y = ctx.value(tf.reshape(tf.searchsorted(table, wanted, self.side), shape), order)
        return y.like(tf.minimum(y.tensor, length_like(ctx.layout, dim, y)))
