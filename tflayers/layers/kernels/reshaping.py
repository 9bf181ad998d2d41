"""Merges and splits axes so that no padding ends up between real values, and adds overlapping windows up."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

from tflayers.layers.core.sequence_layout import SequenceLayout
from tflayers.layers.core.value import Value, sizes, swapped, without
from tflayers.layers.kernels.gather import gather_along, length_like, positions_like
from tflayers.lazy import tf
from tflayers.tensor import Dim, batch_dim
from tflayers.tensor.dim import alias, constant_dim


def product_of(dims: Sequence[Dim]) -> Dim:
    return functools.reduce(operator.mul, dims) if dims else constant_dim(1)


def merge_axes(layout: SequenceLayout, x: Value, dims: Sequence[Dim], merged: Dim) -> Value:
    """`dims` in row-major order as the one axis `merged`. If one of them is dynamic, `x` must be padded."""
    others = without(x.dims, *dims)
    if not any(dim.is_dynamic() for dim in dims[1:]):
        at = min(map(x.axis, dims), default=len(others))
        tensor = x.arranged([*others[:at], *dims, *others[at:]]).tensor
        out_dims = [*others[:at], merged, *others[at:]]
        return x.like(layout.reshaped(tensor, out_dims, x.packed), out_dims, fill=x.fill)
    x, to = x.starting_with(batch_dim, *dims), layout.frames(merged, False)
    index, rest, width = 0, to.position, 1
    for dim in reversed(dims):  # from a position among real frames to one in the padded array
        length = tf.maximum(layout.lengths(dim), 1)[:, None]
        index, rest, width = index + rest % length * width, rest // length, width * layout.width(dim)
    flat = tf.reshape(x.tensor, [layout.batch_size, width, *sizes(x.tensor)[len(dims) + 1 :]])
    tensor = layout.take(flat, to.sequence * width, width, tf.where(to.real, index, -1), 0)
    return x.like(tensor, [batch_dim, merged, *without(others, batch_dim)])


def split_axis(layout: SequenceLayout, x: Value, dim: Dim, new: Sequence[Dim], fill: float = 0) -> Value:
    """The inverse of `merge_axes`. Where a dynamic `dim` is too short, the result holds `fill`."""
    if all(one.is_static() for one in (dim, *new)):
        dims = swapped(x.dims, dim, *new)
        return x.like(layout.reshaped(x.tensor, dims, x.packed), dims, fill=x.fill)
    # A part may be the old dim itself, so the parts go by stand-ins while they are gathered.
    parts = [alias(part, "split") for part in new]
    grid = Value(tf.constant(0), x.data, (batch_dim, *parts))
    index = tf.zeros([layout.batch_size, *[1] * len(parts)], tf.int32)
    for part in parts:
        index = index * length_like(layout, part, grid) + positions_like(layout, part, grid)
    y = gather_along(layout, x, dim, grid.like(index), fill)
    return y.like(y.tensor, [new[parts.index(other)] if other in parts else other for other in y.dims])


def windows_of(layout: SequenceLayout, x: Value, dim: Dim, steps: Dim, window: Dim, stride: int, left: int) -> Value:
    """For each of `steps`, the frames of `dim` from `step * stride - left` on. Those outside the sequence are 0."""
    index = tf.range(layout.width(steps))[:, None] * stride + tf.range(-left, layout.width(window) - left)
    # `steps` may be the old dim itself, so it goes by a stand-in while it is gathered.
    stand_in = alias(steps, "windows")
    y = gather_along(layout, x, dim, Value(index, x.data, (stand_in, window)))
    return y.like(y.tensor, swapped(y.dims, stand_in, steps))


def overlap_add(
    layout: SequenceLayout, x: Value, steps: Dim, window: Dim, dim: Dim, stride: int, left: int, *, mean: bool = False
) -> Value:
    """The inverse of `windows_of`: each frame of `dim` gets the sum or the mean of the windows that hold it."""
    size, flat = layout.width(window), alias(steps * window, "overlap")
    overlaps = Dim(-(-size // stride))
    position, back = tf.range(layout.width(dim))[:, None] + left, tf.range(overlaps.dimension)
    offset = position % stride + back * stride
    index = Value(tf.where(offset < size, (position // stride - back) * size + offset, -1), x.data, (dim, overlaps))

    def total(values: Value) -> Value:
        y = gather_along(layout, merge_axes(layout, values, (steps, window), flat), flat, index)
        return y.like(tf.reduce_sum(y.tensor, y.axis(overlaps)), without(y.dims, overlaps))

    y = total(x)
    if not mean:
        return y
    dims = [one for one in x.dims if one in (batch_dim, steps, window)]
    count = total(x.like(tf.ones(layout.shape(dims, False), x.tensor.dtype), dims))
    return y.like(y.tensor / tf.maximum(count.spread_over(y.dims), 1))
