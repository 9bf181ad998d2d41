"""Tensors from numbers, arrays and noise. `device` is accepted for RETURNN's models: the backend chooses that."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

import tflayers.frontend as rf
from tflayers.errors import show
from tflayers.frontend.core.dims import need_lengths, size_of
from tflayers.frontend.core.errors import checked, mistake
from tflayers.frontend.core.session import backend
from tflayers.frontend.core.tensor import (
    Operand,
    Tensor,
    as_dims,
    broadcast_to,
    dtype_of_array,
    is_float,
    is_int,
    need_tensor,
    template,
)
from tflayers.layers.core.checks import can_hold
from tflayers.tensor import Dim
from tflayers.tensor.data import spell


def as_number(value: object) -> bool | int | float | None:
    """Python's own number for one of Python's or NumPy's."""
    if isinstance(value, bool | np.bool_):
        return bool(value)
    return (
        int(value) if isinstance(value, numbers.Integral) else float(value) if isinstance(value, numbers.Real) else None
    )


def dtype_for(number: float) -> str:
    return "bool" if isinstance(number, bool) else "int32" if isinstance(number, int) else "float32"


def _described(
    dims: Sequence[Dim], dtype: str, sparse_dim: Dim | None, feature_dim: Dim | None, name: str | None = None
) -> Tensor:
    out = Tensor(name or "", as_dims(dims, "dims"), dtype, sparse_dim=sparse_dim, feature_dim=feature_dim)
    if sparse_dim is not None and not is_int(out.dtype):
        raise mistake(f"a sparse tensor holds class indices, so its dtype cannot be {out.dtype}. Use int32.")
    return out


def convert_to_tensor(
    value: Any,
    *,
    dims: Sequence[Dim] | None = None,
    dtype: str | None = None,
    sparse_dim: Dim | None = None,
    feature_dim: Dim | None = None,
    device: object = None,
    name: str | None = None,
) -> Tensor:
    """From a number, a list, a NumPy array or, on the eager backend, a `torch.Tensor`. Floats become float32."""
    if isinstance(value, Tensor):
        return value if dtype is None else rf.cast(value, dtype)
    if (number := as_number(value)) is not None:
        return constant(number, dims=dims or (), dtype=dtype, sparse_dim=sparse_dim, feature_dim=feature_dim)
    if not hasattr(value, "requires_grad"):
        is_list = isinstance(value, list | tuple)
        try:
            value = np.asarray(value)
        except ValueError:
            raise mistake("the value is no array: its rows differ in length") from None
        if value.dtype.kind not in "fiub":
            raise mistake(f"the value must be a number or an array of numbers, not {show(value)}")
        value = value.astype(np.int32) if is_list and value.dtype.kind == "i" and can_hold("int32", value) else value
    dims = [Dim(size, name=f"axis{i}") for i, size in enumerate(value.shape)] if dims is None else dims
    out = _described(dims, dtype or dtype_of_array(value), sparse_dim, feature_dim, name)
    sizes = zip(out.dims, value.shape, strict=False)
    if len(out.dims) != len(value.shape) or any(dim.dimension not in (None, size) for dim, size in sizes):
        raise mistake(f"the value has the shape {tuple(value.shape)}, but 'dims' is {spell(out.dims)}")
    out.initializer = value if isinstance(value, np.ndarray) else None
    return out.holding(backend().constant(value, out))


def constant(
    fill_value: Any,
    *,
    dims: Sequence[Dim],
    dtype: str | None = None,
    sparse_dim: Dim | None = None,
    feature_dim: Dim | None = None,
    device: object = None,
) -> Tensor:
    """One value everywhere."""
    if (number := as_number(fill_value)) is None:
        x = convert_to_tensor(fill_value, dims=None if np.ndim(fill_value) == 0 else dims, dtype=dtype)
        out = _described(dims, x.dtype, sparse_dim, feature_dim)
        if x.remaining_dims(out.dims):
            raise mistake(f"the argument 'fill_value' is {x}, which has more dims than {spell(out.dims)}")
        return out.holding(broadcast_to(x, out.dims).raw_tensor)
    out = _described(dims, dtype or dtype_for(number), sparse_dim, feature_dim)
    if not can_hold(out.dtype, number):
        raise mistake(f"the dtype {out.dtype} cannot hold {number}")
    need_lengths(out.dims)
    out.initializer = number
    return out.holding(backend().constant(number, out))


def full(*, dims: Sequence[Dim], fill_value: Any, **options: Any) -> Tensor:
    return constant(fill_value, dims=dims, **options)


def zeros(dims: Sequence[Dim], *, dtype: str | None = None, sparse_dim: Dim | None = None, **options: Any) -> Tensor:
    return constant(
        0, dims=dims, dtype=dtype or ("int32" if sparse_dim else "float32"), sparse_dim=sparse_dim, **options
    )


def ones(dims: Sequence[Dim], *, dtype: str | None = None, sparse_dim: Dim | None = None, **options: Any) -> Tensor:
    return constant(
        1, dims=dims, dtype=dtype or ("int32" if sparse_dim else "float32"), sparse_dim=sparse_dim, **options
    )


def zeros_like(other: Tensor) -> Tensor:
    return zeros(other.dims, dtype=other.dtype, sparse_dim=other.sparse_dim, feature_dim=other.feature_dim)


def ones_like(other: Tensor) -> Tensor:
    return ones(other.dims, dtype=other.dtype, sparse_dim=other.sparse_dim, feature_dim=other.feature_dim)


def _noise(
    distribution: Literal["uniform", "normal", "truncated_normal"], dims: Sequence[Dim], start: Operand, scale: Operand
) -> Tensor:
    out = template(as_dims(dims, "dims"), "float32")
    need_lengths(out.dims)
    return rf.combine_bc(rf.combine_bc(out.holding(backend().random(distribution, out)), "mul", scale), "add", start)


def _finished(x: Tensor, dtype: str | None, feature_dim: Dim | None, kind: str, **arguments: Operand) -> Tensor:
    x = rf.cast(x, dtype or "float32").copy()
    x.feature_dim = feature_dim
    if not any(isinstance(value, Tensor) for value in arguments.values()):
        x.initializer = {"class": kind, **arguments}
    return x


def random_uniform(
    dims: Sequence[Dim],
    *,
    dtype: str | None = None,
    sparse_dim: Dim | None = None,
    feature_dim: Dim | None = None,
    minval: Operand | None = None,
    maxval: Operand | None = None,
    device: object = None,
) -> Tensor:
    """From `minval`, by default 0, to below `maxval`: by default 1, or the size of `sparse_dim`."""
    dtype, low = dtype or ("int32" if sparse_dim else "float32"), 0 if minval is None else minval
    if is_float(checked("dtype", dtype, str)):
        high = 1 if maxval is None else maxval
        x = _noise("uniform", dims, low, _span(low, high))
        return _finished(x, dtype, feature_dim, "random_uniform", minval=low, maxval=high)
    if maxval is None and sparse_dim is None:
        raise mistake("random whole numbers need 'maxval' or 'sparse_dim'")
    span = _span(low, size_of(sparse_dim) if maxval is None and sparse_dim else maxval)
    # The product can round up to the span itself.
    steps = rf.combine_bc(rf.cast(_noise("uniform", dims, 0, span), "int32"), "minimum", rf.maximum(span - 1, 0))
    x = rf.cast(rf.combine_bc(steps, "add", low), dtype).copy()
    x.sparse_dim, x.feature_dim = sparse_dim, feature_dim
    return x


def _span(low: Any, high: Any) -> Any:
    return rf.combine_bc(high, "sub", low) if isinstance(low, Tensor) or isinstance(high, Tensor) else high - low


def random_normal(
    dims: Sequence[Dim],
    *,
    dtype: str | None = None,
    feature_dim: Dim | None = None,
    mean: Operand = 0.0,
    stddev: Operand = 1.0,
    device: object = None,
) -> Tensor:
    return _finished(
        _noise("normal", dims, mean, stddev), dtype, feature_dim, "random_normal", mean=mean, stddev=stddev
    )


def random_truncated_normal(
    dims: Sequence[Dim],
    *,
    dtype: str | None = None,
    feature_dim: Dim | None = None,
    mean: Operand = 0.0,
    stddev: Operand = 1.0,
    device: object = None,
) -> Tensor:
    """A normal distribution without the values beyond twice `stddev`."""
    x = _noise("truncated_normal", dims, mean, stddev)
    return _finished(x, dtype, feature_dim, "truncated_normal", mean=mean, stddev=stddev)


def random(dims: Sequence[Dim], *, distribution: str, bound: float | None = None, **options: Any) -> Tensor:
    """`bound` stands for `minval=-bound` and `maxval=bound`."""
    draw = {"uniform": random_uniform, "normal": random_normal, "truncated_normal": random_truncated_normal}
    kind = checked("distribution", distribution, Literal["uniform", "normal", "truncated_normal"])
    x: Tensor = draw[kind](dims, **options, **({} if bound is None else {"minval": -bound, "maxval": bound}))  # type: ignore[operator]
    return x


def copy_to_device(x: Tensor, device: object = None) -> Tensor:
    return need_tensor(x, "x")
