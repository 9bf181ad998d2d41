"""Numbers that follow from the positions and the lengths of dims."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tflayers.frontend.core.errors import checked
from tflayers.frontend.core.tensor import Operand, Tensor, as_dims
from tflayers.frontend.ops.creation import cast, convert_to_tensor
from tflayers.frontend.ops.elementwise import ceil_divide, combine_bc, maximum
from tflayers.frontend.ops.lengths import new_dim, whole_batch
from tflayers.frontend.ops.masks import range_over_dim, size_of, size_tensor
from tflayers.frontend.ops.reduce import Axes, num_elements_of_shape
from tflayers.frontend.ops.reshape import renamed, set_sparse_dim
from tflayers.options import PositiveInt
from tflayers.tensor import Dim


def linspace_over_dim(
    dim: Dim, start: Operand = 0.0, end: Operand = 1.0, *, dtype: str | None = None, device: object = None
) -> Tensor:
    """Even steps from `start` up to `end`, which is left out."""
    share = combine_bc(range_over_dim(dim, dtype="float32"), "truediv", maximum(size_of(dim), 1))
    return cast(combine_bc(combine_bc(share, "mul", end - start), "add", start), dtype or "float32")


def range_over_dim_strided(
    dim: Dim, *, stride: int | Tensor, out_dim: Dim | None = None, dtype: str | None = None, device: object = None
) -> tuple[Tensor, Dim]:
    """Every `stride`-th position of `dim`, and their dim."""
    if isinstance(stride, Tensor):
        new = new_dim(ceil_divide(size_tensor(dim), stride), "strided", out_dim)
    else:
        new = dim.ceildiv_right(checked("stride", stride, PositiveInt))
    positions = set_sparse_dim(combine_bc(range_over_dim(new), "mul", stride), dim)
    return cast(renamed(positions, new, out_dim), dtype or "int32"), out_dim or new


def range_over_merged_dims(dims: Sequence[Dim], *, dtype: str | None = None, device: object = None) -> Tensor:
    """For each position of `dims`, its index after `merge_dims`."""
    first, *others = as_dims(dims, "dims")
    index, widths = range_over_dim(first), list(map(whole_batch, others))
    for dim, width in zip(others, widths, strict=True):
        index = combine_bc(combine_bc(index, "mul", size_of(width)), "add", range_over_dim(dim))
    merged = math.prod(widths, start=first if widths == others else whole_batch(first))
    return cast(set_sparse_dim(index, merged), dtype or "int32")


def last_frame_position_of_dim(dim: Dim, *, device: object = None, allow_scalar_on_cpu: bool = True) -> int | Tensor:
    """Each sequence's length less 1, and 0 for an empty one."""
    last: int | Tensor = maximum(size_of(checked("dim", dim, Dim)) - 1, 0)
    return last if isinstance(last, int) else set_sparse_dim(last, dim)


def masked_fraction_of_shape(dims: Axes, *, inverse: bool = False, device: object = None) -> Tensor:
    """The share of the padded batch's positions that are real, or its reciprocal."""
    real, padded = (convert_to_tensor(num_elements_of_shape(dims, use_mask=mask)) for mask in (True, False))
    share: Tensor = padded / maximum(real, 1) if inverse else real / maximum(padded, 1)
    return share
