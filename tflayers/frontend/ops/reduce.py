"""Functions over whole axes. Padding never counts, and an empty sequence gives 0."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, Protocol

import tflayers.frontend as rf
from tflayers.frontend.core.dims import batched_for, is_finer, masked_finer, matching, num_elements_of_shape, size_of
from tflayers.frontend.core.errors import checked, mistake
from tflayers.frontend.core.session import backend, masking
from tflayers.frontend.core.tensor import (
    Tensor,
    as_dims,
    axes_of,
    feature_of,
    is_float,
    like,
    need_bool,
    need_float,
    need_tensor,
    own_axis_of,
    template,
)
from tflayers.frontend.ops.elementwise import cast, common_dtype, exp, is_finite, log, named, stop_gradient, where
from tflayers.layers.reduce import NEUTRAL
from tflayers.options import PositiveInt
from tflayers.tensor import Dim, batch_dim

Axes = Dim | Sequence[Dim]
_Mode = Literal["sum", "mean", "avg", "max", "min", "prod", "logsumexp", "argmax", "argmin", "any", "all"]


def extreme(value: float, dtype: str) -> Any:
    """`value` as `dtype` can hold it. For whole numbers, an infinity is the end of their range."""
    if dtype == "bool":
        return value > 0
    if is_float(dtype) or not math.isinf(value):
        return value
    bits = int(dtype.partition("int")[2]) - (dtype != "uint8")
    return 2**bits - 1 if value > 0 else 0 if dtype == "uint8" else -(2**bits)


def crosses_batch(dims: Sequence[Dim]) -> bool:
    return any(dim == batch_dim or dim in backend().joined for dim in dims)


def reduce(source: Tensor, *, mode: str, axis: Axes, use_mask: bool = True) -> Tensor:
    """Over `batch_dim`, the result depends on the whole batch."""
    x, mode = need_tensor(source), checked("mode", mode, _Mode).replace("avg", "mean")
    dims = (own_axis_of(x, axis),) if mode.startswith("arg") else axes_of(x, axis)
    if mode in ("any", "all"):
        need_bool(x, "source")
    elif not is_float(x.dtype) and (mode in ("mean", "logsumexp") or x.dtype == "bool"):
        x = cast(x, "float32" if mode in ("mean", "logsumexp") else "int32")
    if not dims:
        return x
    finer = any(map(is_finer, dims))
    with masking(use_mask, "reduce"):
        if mode == "logsumexp" and (finer or crosses_batch(dims)):
            shift = _shift(x, dims)
            total = reduce_sum(exp(masked_finer(x - shift, dims, -math.inf)), axis=dims)
            return log(where(num_elements_of_shape(dims) > 0, total, 1.0)) + shift
        if mode == "mean" and finer:
            return rf.combine(reduce_sum(x, axis=dims), "/", rf.maximum(num_elements_of_shape(dims), 1))
        neutral = NEUTRAL.get(mode, 0)
        x = batched_for(masked_finer(x, dims, extreme(neutral, x.dtype)), dims)
        out = like(x, x.remaining_dims(dims), dtype=None if mode in ("max", "min") else x.dtype)
        out = template(out.dims, "int32", dims[0]) if mode.startswith("arg") else out
        y = out.holding(backend().reduce(x, mode, dims, out))
        return where(num_elements_of_shape(dims) > 0, y, 0) if finer and mode in ("max", "min") else y


class _Reduction(Protocol):
    def __call__(self, source: Tensor, *, axis: Axes, use_mask: bool = True) -> Tensor: ...


def _reduction(mode: str) -> _Reduction:
    def apply(source: Tensor, *, axis: Axes, use_mask: bool = True) -> Tensor:
        return reduce(source, mode=mode, axis=axis, use_mask=use_mask)

    return named(apply, f"reduce_{mode}")


reduce_sum, reduce_mean, reduce_max, reduce_min = map(_reduction, ("sum", "mean", "max", "min"))
reduce_logsumexp, reduce_argmax, reduce_argmin = map(_reduction, ("logsumexp", "argmax", "argmin"))
reduce_any, reduce_all = map(_reduction, ("any", "all"))


def _shift(x: Tensor, dims: Sequence[Dim]) -> Tensor:
    largest = stop_gradient(reduce_max(x, axis=dims))
    return where(is_finite(largest), largest, 0.0)


def _normalised(a: Tensor, axis: Axes, use_mask: bool, *, log_space: bool) -> Tensor:
    x = need_float(a, "a")
    x = batched_for(x, dims := axes_of(x, axis))
    with masking(use_mask, "softmax"):
        if len(dims) == 1 and x.dtype == "float32" and not crosses_batch(dims) and not is_finer(dims[0]):
            out = like(x)
            if (raw := backend().fused("softmax", x, dims[0], log_space, out)) is not None:
                return out.holding(raw)
        shifted = masked_finer(x - _shift(x, dims), dims, -math.inf)
        total = rf.maximum(reduce_sum(exp(shifted), axis=dims), 1e-30)
        return (shifted - log(total) if log_space else exp(shifted) / total).copy_masked(0)


def softmax(a: Tensor, *, axis: Axes, use_mask: bool = True) -> Tensor:
    return _normalised(a, axis, use_mask, log_space=False)


def log_softmax(a: Tensor, *, axis: Axes, use_mask: bool = True) -> Tensor:
    return _normalised(a, axis, use_mask, log_space=True)


def cumsum(source: Tensor, *, spatial_dim: Dim) -> Tensor:
    x = cast(source, "int32") if need_tensor(source).dtype == "bool" else source
    out = like(x, dtype=x.dtype)
    return out.holding(backend().cumsum(x, own_axis_of(x, spatial_dim, "spatial_dim"), out))


def top_k(
    source: Tensor, *, axis: Axes, k: int | Tensor | None = None, k_dim: Dim | None = None, sorted: bool = True
) -> tuple[Tensor, Any, Dim]:
    """The largest values, their indices, and the new dim. For a list of axes, the indices are a list too.

    The result is always sorted. Without `k_dim`, a sequence shorter than `k` gives all that it has. On static axes,
    `k` may be a tensor, and `k_dim` dynamic.
    """
    x = need_tensor(source)
    dims = [own_axis_of(x, dim) for dim in axes_of(x, axis)]
    if isinstance(k, Tensor) and (k_dim is None or rf.core.dims.is_unset(k_dim)):
        k_dim = rf.core.dims.new_dim(k, "top_k", k_dim)
    if isinstance(k_dim, Dim) and (k is None or isinstance(k, Tensor)) and k_dim.is_dynamic():
        if not all(dim.is_static() for dim in dims):
            raise mistake("along a dynamic axis, 'k' must be a number. Cut the result with rf.slice.")
        k = math.prod(dim.dimension or 0 for dim in dims)
        rf.core.dims.need_lengths([k_dim])
    k = checked("k", k_dim.dimension if isinstance(k, Tensor | None) and isinstance(k_dim, Dim) else k, PositiveInt)
    if k_dim is not None and checked("k_dim", k_dim, Dim).dimension not in (None, k):
        raise mistake(f"'k' is {k}, but 'k_dim' is {k_dim!r}")
    lowest = extreme(-math.inf, x.dtype)
    x = masked_finer(x, dims, lowest)
    x, dim = (x, dims[0]) if len(dims) == 1 else rf.ops.reshape.merged_per_sequence(x, dims)
    if dim.dimension is not None and k > dim.dimension:
        raise mistake(f"'k' is {k}, but {source} has only {dim.dimension} values there")
    x, new = batched_for(x, [dim]), dim - (dim - k) if dim.is_dynamic() else Dim(k, name="top_k")
    out = like(x, [*x.remaining_dims(dim), new], feature_dim=None if x.feature_dim == dim else x.feature_dim)
    raw_values, raw_indices = backend().top_k(x, dim, k, out)
    values, indices = out.holding(raw_values), template(out.dims, "int32", dim).holding(raw_indices)
    if k_dim is not None:
        fitted: Callable[..., Tensor] = (
            rf.ops.reshape.resized if k_dim.is_static() != new.is_static() else rf.ops.reshape.renamed
        )
        fitted = rf.ops.reshape.renamed if rf.core.dims.is_unset(k_dim) else fitted
        values, indices, new = fitted(values, new, k_dim), fitted(indices, new, k_dim), k_dim
    if isinstance(axis, Dim):
        return values, indices, new
    each = []
    for dim in reversed(dims):
        size = rf.maximum(size_of(dim) if not is_finer(dim) else rf.core.dims.bound_of(dim), 1)
        each.append(rf.set_sparse_dim(indices % size, dim))
        indices = indices // size
    return values, each[::-1], new


def matmul(a: Tensor, b: Tensor, *, reduce: Axes, use_mask: bool = True) -> Tensor:
    """Multiplies, and sums over `reduce`. The other dims broadcast."""
    a, b = need_tensor(a, "a"), need_tensor(b, "b")
    dims, dtype = as_dims(reduce, "reduce"), common_dtype([a, b])
    a, b = cast(a, dtype), cast(b, dtype)
    if len(dims) == 1 and (y := _fused_affine(a, b, None, dims[0])) is not None:
        return y
    # A square weight has a stand-in for the dim that is summed over, and the dim itself as its output.
    for dim in dims:
        if matching(b, dim) != dim and matching(a, dim) == dim:
            a = rf.ops.reshape.renamed(a, axes_of(a, dim, "reduce")[0], matching(b, dim))
        elif matching(a, dim) != dim and matching(b, dim) == dim:
            b = rf.ops.reshape.renamed(b, axes_of(b, dim, "reduce")[0], matching(a, dim))
    dims = axes_of(b, axes_of(a, [matching(a, dim) for dim in dims], "reduce"), "reduce")
    if not dims or not is_float(dtype) or crosses_batch(dims):
        return reduce_sum(rf.combine_bc(a, "mul", b), axis=dims, use_mask=use_mask)
    a, b = batched_for(masked_finer(a, dims, 0), dims), masked_finer(b, dims, 0)
    kept = dict.fromkeys([*a.remaining_dims(dims), *b.remaining_dims(dims)])
    feature = next((x.feature_dim for x in (b, a) if x.feature_dim in kept), None)
    out = template(kept, dtype, None, feature)
    with masking(use_mask, "matmul"):
        return out.holding(backend().matmul(a, b, dims, out))


def _fused_affine(x: Tensor, weight: Tensor, bias: Tensor | None, dim: Dim) -> Tensor | None:
    own = matching(weight, dim)
    outputs = weight.remaining_dims(own)
    if dim in x.dims and len(weight.dims) == 2 and len(outputs) == 1 and outputs[0] not in x.remaining_dims(dim):
        out = template([*x.remaining_dims(dim), *outputs], x.dtype, None, outputs[0])
        if (raw := backend().fused("linear", x, dim, weight, own, bias, out)) is not None:
            return out.holding(raw)
    return None


def affine(x: Tensor, weight: Tensor, bias: Tensor | None, dim: Dim) -> Tensor:
    """`matmul(x, weight) + bias` over `dim`, in one step where the backend has that."""
    if (y := _fused_affine(x, weight, bias, dim)) is not None:
        return y
    y = matmul(x, weight, reduce=dim)
    return y if bias is None else y + bias


def moments(x: Tensor, axis: Axes, *, use_mask: bool = True, correction: float = 0) -> tuple[Tensor, Tensor]:
    """The mean, and the variance: the sum of the squared deviations over their number less `correction`."""
    mean = reduce_mean(need_float(x, "x"), axis=axis, use_mask=use_mask)
    variance = reduce_mean(rf.squared_difference(x, stop_gradient(mean)), axis=axis, use_mask=use_mask)
    if checked("correction", correction, float):
        count = cast(rf.convert_to_tensor(num_elements_of_shape(axis)), variance.dtype)
        variance *= count / where(count > correction, count - correction, 1.0)
    return mean, variance


def reduce_out(source: Tensor, *, mode: str, num_pieces: int, out_dim: Dim | None = None) -> Tensor:
    """Reduces each run of `num_pieces` features to one. With "max", this is maxout."""
    feature = feature_of(need_tensor(source))
    pieces = Dim(checked("num_pieces", num_pieces, PositiveInt), name="pieces")
    out_dim = out_dim or feature // num_pieces
    y = reduce(rf.split_dims(source, axis=feature, dims=(out_dim, pieces)), mode=mode, axis=pieces)
    y.feature_dim = out_dim
    return y
