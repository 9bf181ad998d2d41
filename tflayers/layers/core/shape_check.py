"""Checks a built tensor against its template."""

from __future__ import annotations

from collections.abc import Sequence

from tflayers.errors import Error
from tflayers.layers.core.build_context import BuildContext
from tflayers.lazy import tf
from tflayers.tensor import Dim
from tflayers.tensor.data import spell

_FIX = "If the result is right, declare it: with out_type or n_out for an eval, in infer() for a layer class."


def fitted(ctx: BuildContext, tensor: tf.Tensor, order: Sequence[Dim], *, stretch: bool) -> tf.Tensor:
    """`tensor`, known to have the output's dtype and the axes `order`.

    With `stretch`, for users' code, dynamic axes are checked at run time too, and one of size 1 is broadcast.
    """
    expected = [dim.dimension for dim in order]
    shape = tensor.shape.as_list() if tensor.shape.rank is not None else [None] * len(order)
    fits = len(shape) == len(order) and all(
        None in pair or pair[0] == pair[1] for pair in zip(shape, expected, strict=True)
    )
    if not fits or tensor.dtype.name != ctx.out.dtype:
        got = ", ".join("?" if size is None else str(size) for size in shape)
        raise Error(
            f"the result is [{got}] {tensor.dtype.name}, but the template is {spell(order)} {ctx.out.dtype}. {_FIX}"
        )
    if tensor.shape.rank is None:
        tensor = tf.ensure_shape(tensor, shape)
    if stretch and (None in expected or None in shape):
        return _stretched(ctx, tensor, order)
    if any(size is not None and got is None for size, got in zip(expected, shape, strict=True)):
        return tf.ensure_shape(tensor, expected)
    return tensor


def _stretched(ctx: BuildContext, tensor: tf.Tensor, order: Sequence[Dim]) -> tf.Tensor:
    wanted = tf.convert_to_tensor(ctx.layout.shape(order, ctx.packed), tf.int32)
    got = tf.shape(tensor)
    allowed = tf.where(tf.equal(got, 1) & [not dim.is_static() for dim in order], 1, wanted)
    for axis, dim in enumerate(order):
        if tensor.shape[axis] is None:
            have, want = (tf.fill([ctx.layout.batch_size], sizes[axis]) for sizes in (got, allowed))
            found = f" on axis {axis}, where the template {spell(order)} has "
            ctx.require(tf.equal(have, want), "the result has the size ", have, found, want, f" for {dim}. {_FIX}")
    # The checks are read after the run, so it must get to its end. A tensor that fits is not copied.
    kept = tf.minimum(got, allowed)
    tensor = tf.pad(tf.slice(tensor, tf.zeros_like(kept), kept), tf.stack([tf.zeros_like(kept), allowed - kept], 1))
    return tf.ensure_shape(tf.broadcast_to(tensor, wanted), [dim.dimension for dim in order])
