"""The largest values along one or several axes."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from tflayers.frontend.core.dims import batched_for, bound_of, has_ragged_lengths, is_unset, need_lengths
from tflayers.frontend.core.errors import checked, user_error
from tflayers.frontend.core.session import backend
from tflayers.frontend.core.tensor import Tensor, axes_of, like, need_tensor, own_axis_of, template
from tflayers.frontend.ops.elementwise import maximum
from tflayers.frontend.ops.lengths import new_dim
from tflayers.frontend.ops.masks import mask_ragged, size_of
from tflayers.frontend.ops.reduce import Axes, extreme
from tflayers.frontend.ops.reshape import merged_per_sequence, renamed, resized, set_sparse_dim
from tflayers.options import PositiveInt
from tflayers.tensor import Dim


def top_k(
    source: Tensor, *, axis: Axes, k: int | Tensor | None = None, k_dim: Dim | None = None, sorted: bool = True
) -> tuple[Tensor, Any, Dim]:
    """The largest values, their indices, and the new dim. For a list of axes, the indices are a list too.

    The result is always sorted. Without `k_dim`, a sequence shorter than `k` gives all that it has. On static axes,
    `k` may be a tensor, and `k_dim` dynamic.
    """
    x = need_tensor(source)
    dims = [own_axis_of(x, dim) for dim in axes_of(x, axis)]
    if isinstance(k, Tensor) and (k_dim is None or is_unset(k_dim)):
        k_dim = new_dim(k, "top_k", k_dim)
    if isinstance(k_dim, Dim) and (k is None or isinstance(k, Tensor)) and k_dim.is_dynamic():
        if not all(dim.is_static() for dim in dims):
            raise user_error("along a dynamic axis, 'k' must be a number. Cut the result with rf.slice.")
        k = math.prod(dim.dimension or 0 for dim in dims)
        need_lengths([k_dim])
    k = checked("k", k_dim.dimension if isinstance(k, Tensor | None) and isinstance(k_dim, Dim) else k, PositiveInt)
    if k_dim is not None and checked("k_dim", k_dim, Dim).dimension not in (None, k):
        raise user_error(f"'k' is {k}, but 'k_dim' is {k_dim!r}")
    lowest = extreme(-math.inf, x.dtype)
    x = mask_ragged(x, dims, lowest)
    x, dim = (x, dims[0]) if len(dims) == 1 else merged_per_sequence(x, dims)
    if dim.dimension is not None and k > dim.dimension:
        raise user_error(f"'k' is {k}, but {source} has only {dim.dimension} values there")
    x, new = batched_for(x, [dim]), dim - (dim - k) if dim.is_dynamic() else Dim(k, name="top_k")
    out = like(x, [*x.remaining_dims(dim), new], feature_dim=None if x.feature_dim == dim else x.feature_dim)
    raw_values, raw_indices = backend().top_k(x, dim, k, out)
    values, indices = out.holding(raw_values), template(out.dims, "int32", dim).holding(raw_indices)
    if k_dim is not None:
        fitted: Callable[..., Tensor] = resized if k_dim.is_static() != new.is_static() else renamed
        fitted = renamed if is_unset(k_dim) else fitted
        values, indices, new = fitted(values, new, k_dim), fitted(indices, new, k_dim), k_dim
    if isinstance(axis, Dim):
        return values, indices, new
    each = []
    for dim in reversed(dims):
        size = maximum(size_of(dim) if not has_ragged_lengths(dim) else bound_of(dim), 1)
        each.append(set_sparse_dim(indices % size, dim))
        indices = indices // size
    return values, each[::-1], new
