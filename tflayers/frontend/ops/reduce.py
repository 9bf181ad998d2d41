"""Functions over whole axes. Padding never counts, and an empty sequence gives 0."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Literal, Protocol

from tflayers.frontend.core.dims import batched_for, has_ragged_lengths
from tflayers.frontend.core.errors import checked, named
from tflayers.frontend.core.returnn_arguments import returnn_arguments
from tflayers.frontend.core.session import backend, masking, session, setting
from tflayers.frontend.core.tensor import (
    Tensor,
    as_dims,
    axes_of,
    is_float,
    like,
    need_bool,
    need_float,
    need_tensor,
    own_axis_of,
    template,
)
from tflayers.frontend.ops.creation import cast, constant, convert_to_tensor
from tflayers.frontend.ops.elementwise import (
    combine,
    exp,
    is_finite,
    log,
    maximum,
    squared_difference,
    stop_gradient,
    where,
)
from tflayers.frontend.ops.masks import mask_ragged, size_of
from tflayers.layers.reduce import NEUTRAL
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


@returnn_arguments("distributed")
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
    ragged = any(map(has_ragged_lengths, dims))
    with masking(use_mask, "reduce"):
        if mode == "logsumexp" and (ragged or crosses_batch(dims)):
            shift = _shift(x, dims)
            total = reduce_sum(exp(mask_ragged(x - shift, dims, -math.inf)), axis=dims)
            return log(where(num_elements_of_shape(dims) > 0, total, 1.0)) + shift
        if mode == "mean" and ragged:
            return combine(reduce_sum(x, axis=dims), "/", maximum(num_elements_of_shape(dims), 1))
        neutral = NEUTRAL.get(mode, 0)
        x = batched_for(mask_ragged(x, dims, extreme(neutral, x.dtype)), dims)
        out = like(x, x.remaining_dims(dims), dtype=None if mode in ("max", "min") else x.dtype)
        out = template(out.dims, "int32", dims[0]) if mode.startswith("arg") else out
        y = out.holding(backend().reduce(x, mode, dims, out))
        return where(num_elements_of_shape(dims) > 0, y, 0) if ragged and mode in ("max", "min") else y


class _Reduction(Protocol):
    def __call__(self, source: Tensor, *, axis: Axes, use_mask: bool = True) -> Tensor: ...


def _reduction(mode: str) -> _Reduction:
    def apply(source: Tensor, *, axis: Axes, use_mask: bool = True) -> Tensor:
        return reduce(source, mode=mode, axis=axis, use_mask=use_mask)

    return returnn_arguments("distributed")(named(apply, f"reduce_{mode}"))


reduce_sum, reduce_mean, reduce_max, reduce_min = map(_reduction, ("sum", "mean", "max", "min"))
reduce_logsumexp, reduce_argmax, reduce_argmin = map(_reduction, ("logsumexp", "argmax", "argmin"))
reduce_any, reduce_all = map(_reduction, ("any", "all"))


def reduce_logmeanexp(source: Tensor, *, axis: Axes, use_mask: bool = True) -> Tensor:
    total = reduce_logsumexp(source, axis=axis, use_mask=use_mask)
    return total - log(cast(convert_to_tensor(maximum(num_elements_of_shape(axis), 1)), total.dtype))


def _shift(x: Tensor, dims: Sequence[Dim]) -> Tensor:
    largest = stop_gradient(reduce_max(x, axis=dims))
    return where(is_finite(largest), largest, 0.0)


def _normalised(a: Tensor, axis: Axes, use_mask: bool, *, log_space: bool) -> Tensor:
    x = need_float(a, "a")
    x = batched_for(x, dims := axes_of(x, axis))
    with masking(use_mask, "softmax"):
        if len(dims) == 1 and x.dtype == "float32" and not crosses_batch(dims) and not has_ragged_lengths(dims[0]):
            out = like(x)
            if (raw := backend().fused("softmax", x, dims[0], log_space, out)) is not None:
                return out.holding(raw)
        shifted = mask_ragged(x - _shift(x, dims), dims, -math.inf)
        total = maximum(reduce_sum(exp(shifted), axis=dims), 1e-30)
        return (shifted - log(total) if log_space else exp(shifted) / total).copy_masked(0)


def softmax(a: Tensor, *, axis: Axes, use_mask: bool = True) -> Tensor:
    return _normalised(a, axis, use_mask, log_space=False)


def log_softmax(a: Tensor, *, axis: Axes, use_mask: bool = True) -> Tensor:
    return _normalised(a, axis, use_mask, log_space=True)


def cumsum(source: Tensor, *, spatial_dim: Dim) -> Tensor:
    x = cast(source, "int32") if need_tensor(source).dtype == "bool" else source
    out = like(x, dtype=x.dtype)
    return out.holding(backend().cumsum(x, own_axis_of(x, spatial_dim, "spatial_dim"), out))


@returnn_arguments("distributed")
def moments(
    x: Tensor, axis: Axes, *, use_mask: bool = True, correction: float = 0, compute_dtype: str | None = None
) -> tuple[Tensor, Tensor]:
    """The mean, and the variance: the sum of the squared deviations over their number less `correction`.

    From behavior_version 32, the `compute_dtype` of float16 is by default float32.
    """
    widens = need_float(x, "x").dtype == "float16" and setting("rf_moments_float32", session().behavior_version >= 32)
    x = cast(x, compute_dtype or ("float32" if widens else x.dtype))
    mean = reduce_mean(x, axis=axis, use_mask=use_mask)
    variance = reduce_mean(squared_difference(x, stop_gradient(mean)), axis=axis, use_mask=use_mask)
    if checked("correction", correction, float):
        count = cast(convert_to_tensor(num_elements_of_shape(axis)), variance.dtype)
        variance *= count / where(count > correction, count - correction, 1.0)
    return mean, variance


def width_of(dim: Dim) -> int | Tensor:
    size = size_of(dim)
    return size if isinstance(size, int) else reduce_max(size, axis=size.dims)


@returnn_arguments("distributed source")
def num_elements_of_shape(dims: Dim | Sequence[Dim], *, use_mask: bool = True, device: object = None) -> int | Tensor:
    """The number of real positions. It is one for each sequence, unless `dims` hold the batch or none is dynamic.

    Without `use_mask`, the padding of the whole batch counts too.
    """
    dims = as_dims(dims, "dims")
    if not checked("use_mask", use_mask, bool):
        return math.prod(map(width_of, dims))
    if all(dim.is_static() for dim in dims):
        return math.prod(dim.dimension or 0 for dim in dims)
    counted = dims if any(map(has_ragged_lengths, dims)) else [dim for dim in dims if not dim.is_static()]
    others = math.prod(dim.dimension or 0 for dim in dims if dim not in counted)
    return reduce_sum(constant(others, dims=counted), axis=counted)
