"""Reads along an axis at positions that are themselves a value."""

from __future__ import annotations

import math

from tflayers.layers.core.build_context import Sharing
from tflayers.layers.core.sequence_layout import SequenceLayout, nonempty
from tflayers.layers.core.value import Value, scalar, sizes, without
from tflayers.lazy import tf
from tflayers.tensor import Dim, batch_dim


def length_like(layout: SequenceLayout, dim: Dim, like: Value) -> int | tf.Tensor:
    """The length of `dim`, ready to broadcast against the padded value `like`."""
    length = layout.length(dim)
    return length if isinstance(length, int) else like.like(length, [batch_dim]).spread_over(like.dims)


def positions_like(layout: SequenceLayout, dim: Dim, like: Value) -> tf.Tensor:
    """0, 1, 2, ... along `dim`, ready to broadcast against the padded value `like`."""
    return like.like(tf.range(layout.width(dim)), [dim]).spread_over(like.dims)


def gather_along(
    layout: SequenceLayout, x: Value, dim: Dim, position: Value, fill: float = 0, sharing: Sharing | None = None
) -> Value:
    """`x[position]` on `dim`, and `fill` outside the sequence. Both are padded; dims that they share stay paired.

    With `sharing`, the steps or hypotheses of a sequence read its one `x`, instead of a copy each.
    """
    if dim.is_dynamic():
        position = layout.batched(position)
    owner = None
    if sharing and batch_dim in position.dims and x.tensor.ref() in sharing.originals:
        x, owner = x.like(sharing.originals[x.tensor.ref()]), sharing.owner
    shared = [other for other in x.dims if other in position.dims and other != dim]
    x, position = x.starting_with(*shared, dim), position.starting_with(*shared)
    index = tf.cast(position.tensor, tf.int32)
    inside = (index >= 0) & (index < length_like(layout, dim, position))
    # One flat axis, because the gradient of a gather with batch_dims fails on some empty tensors.
    shape = sizes(x.tensor)
    outer, (width, *rest) = shape[: len(shared)], shape[len(shared) :]
    rows = math.prod(outer)
    if shared:
        starts = tf.reshape(tf.range(rows) * width, outer)
        index += position.like(starts if owner is None else tf.gather(starts, owner), shared).spread_over(position.dims)
    flat = nonempty(tf.reshape(x.tensor, [rows * width, *rest]), 0)
    taken = tf.gather(flat, tf.where(inside, index, 0))
    dims = (*position.dims, *without(x.dims, *shared, dim))
    return x.like(tf.where(position.like(inside).spread_over(dims), taken, scalar(fill, taken.dtype)), dims)
