"""Operands for element-wise ops that not all finite values are safe for, such as a division."""

from __future__ import annotations

from collections.abc import Sequence

from tflayers.layers.core.build_context import BuildContext
from tflayers.layers.core.value import Value, scalar
from tflayers.lazy import tf
from tflayers.tensor import Dim
from tflayers.tensor.data import dynamic_dims


def safe_operand(ctx: BuildContext, x: Value, order: Sequence[Dim]) -> tf.Tensor:
    """`x` aligned to the output, with 1 wherever the output is padding and that could do harm.

    The output's padding counts, not that of `x`: a value for each sequence meets the padding of the other operands,
    and its gradient is a sum over that too. Whole numbers are always masked, because dividing them by 0 stops the run.
    """
    if not (ctx.trace.differentiating or x.tensor.dtype.is_integer):
        return ctx.aligned(x, ctx.out, order)
    if len(dynamic_dims(x.data)) == len(dynamic_dims(ctx.out)):
        return ctx.aligned(ctx.layout.masked(x, 1), ctx.out, order)
    tensor = ctx.aligned(x, ctx.out, order)
    return tf.where(ctx.layout.real(ctx.value(tensor, order)), tensor, scalar(1, tensor.dtype))
