"""Functions that read an axis at positions."""

from __future__ import annotations

from tflayers.frontend.core.backend import Outside
from tflayers.frontend.core.dims import batched_for, has_ragged_lengths, matching
from tflayers.frontend.core.errors import checked, user_error
from tflayers.frontend.core.session import backend
from tflayers.frontend.core.tensor import Operand, Tensor, like, need_int, need_tensor, own_axis_of, with_feature
from tflayers.frontend.ops.creation import as_number
from tflayers.frontend.ops.elementwise import combine_bc, compare_bc, where
from tflayers.frontend.ops.masks import mask_ragged, range_over_dim, size_of
from tflayers.layers.core.checks import can_hold
from tflayers.options import Offset
from tflayers.tensor import Dim, batch_dim
from tflayers.tensor.data import batch_first


def raw_gather(x: Tensor, dim: Dim, index: Tensor | int, outside: Outside) -> Tensor:
    """The backend's gather, without the masking that ragged dims need."""
    if dim.dimension != 0:
        x = batched_for(x, [dim])
    brought = [] if isinstance(index, int) else index.remaining_dims(x.remaining_dims(dim))
    dims = [new for own in x.dims for new in (brought if own == dim else [own])]
    out = like(x, batch_first(dims) if batch_dim in brought else dims)
    if dim.dimension == 0:
        return out.holding(backend().constant(0 if isinstance(outside, str) else outside, out))
    return out.holding(backend().gather(x, dim, index, outside, out))


def take(x: Tensor, dim: Dim, index: Tensor, fill: Operand, *, strict: bool = False) -> Tensor:
    """`x` at `index`, and `fill` where that is outside the sequence. With `strict`, that is an error."""
    if strict:
        return raw_gather(x, dim, index, "error")
    if not isinstance(fill, Tensor):
        if (number := as_number(fill)) is None or not can_hold(x.dtype, number):
            raise user_error(f"{x} cannot be filled with {fill!r}")
        return raw_gather(mask_ragged(x, [dim], number), dim, index, number)
    inside = combine_bc(index >= 0, "logical_and", compare_bc(index, "less", size_of(dim)))
    return where(inside, raw_gather(x, dim, index, 0), fill, allow_broadcast_all_sources=True)


def take_along(x: Tensor, dim: Dim, index: Tensor, new: Dim, fill: Operand = 0) -> Tensor:
    """`take`, where the dim `new` of the index takes over the role of `dim` as the feature dim."""
    return with_feature(take(x, dim, index, fill), new if x.feature_dim == dim else x.feature_dim)


def gather(source: Tensor, *, indices: Tensor | int, axis: Dim | None = None, clip_to_valid: bool = False) -> Tensor:
    """The source at `indices`, whose dims take the place of `axis`: by default their `sparse_dim`.

    Dims that both have stay paired. A position out of range is an error, unless it is clipped. Otherwise a negative
    int counts from each sequence's own end.
    """
    x = need_tensor(source)
    index = need_int(indices, "indices") if as_number(indices) is None else checked("indices", indices, Offset)
    if axis is None and (axis := getattr(index, "sparse_dim", None)) is None:
        raise user_error("the argument 'axis' is missing, and the indices have no sparse_dim")
    dim = own_axis_of(x, matching(x, axis))
    if isinstance(index, int) and not clip_to_valid:
        if dim.dimension and not -dim.dimension <= index < dim.dimension:
            raise user_error(f"the position {index} is outside {dim!r}")
        index = size_of(dim) + index if index < 0 else index
    if clip_to_valid and has_ragged_lengths(dim):
        index = combine_bc(index, "minimum", size_of(dim) - 1)
    if isinstance(index, Tensor):
        index = mask_ragged(index, index.dims, 0)
    return raw_gather(x, dim, index, "clip" if clip_to_valid else "error")


def sparse_to_dense(labels: Tensor, *, label_value: Operand, other_value: Operand, axis: Dim | None = None) -> Tensor:
    if (classes := axis or need_int(labels, "labels").sparse_dim) is None:
        raise user_error(f"{labels} has no sparse_dim. Give 'axis'.")
    y = where(compare_bc(labels, "equal", range_over_dim(classes)), label_value, other_value)
    y.feature_dim = classes
    return y


def one_hot(source: Tensor) -> Tensor:
    return sparse_to_dense(source, label_value=1.0, other_value=0.0)
