"""Checks a built tensor against its template."""

from __future__ import annotations

from collections.abc import Sequence

from tflayers.errors import Error
from tflayers.layers.core.build_context import BuildContext
from tflayers.lazy import tf
from tflayers.tensor import Dim
from tflayers.tensor.data import spell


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
            f"the result is [{got}] {tensor.dtype.name}, but the template is {spell(order)} {ctx.out.dtype}. "
            "If the result is right, declare it: with out_type or n_out for an eval, in infer() for a layer class."
        )
    if stretch and None in expected:
        tensor = ctx.filled_out(tensor, order)
    if (
        any(size is not None and got is None for size, got in zip(expected, shape, strict=True))
        or tensor.shape.rank is None
    ):
        tensor = tf.ensure_shape(tensor, expected)
    return tensor
