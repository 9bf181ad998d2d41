"""Tensors from numbers and arrays, and `cast`. `device` is accepted for RETURNN's models: the backend chooses that."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from tflayers.errors import show
from tflayers.frontend.core.dims import need_lengths
from tflayers.frontend.core.errors import checked, user_error
from tflayers.frontend.core.returnn_arguments import returnn_arguments
from tflayers.frontend.core.session import backend
from tflayers.frontend.core.structures import map_leaves
from tflayers.frontend.core.tensor import Tensor, as_dims, broadcast_to, dtype_of_array, is_int, need_tensor, template
from tflayers.layers.core.checks import can_hold
from tflayers.tensor import Dim
from tflayers.tensor.data import DType, spell


def as_number(value: object) -> bool | int | float | None:
    """Python's own number for one of Python's or NumPy's."""
    if isinstance(value, bool | np.bool_):
        return bool(value)
    if isinstance(value, numbers.Integral):
        return int(value)
    return float(value) if isinstance(value, numbers.Real) else None


def dtype_for(number: float) -> str:
    return "bool" if isinstance(number, bool) else "int32" if isinstance(number, int) else "float32"


def _described(
    dims: Sequence[Dim], dtype: str, sparse_dim: Dim | None, feature_dim: Dim | None, name: str | None = None
) -> Tensor:
    out = Tensor(name or "", as_dims(dims, "dims"), dtype, sparse_dim=sparse_dim, feature_dim=feature_dim)
    if sparse_dim is not None and not is_int(out.dtype):
        raise user_error(f"a sparse tensor holds class indices, so its dtype cannot be {out.dtype}. Use int32.")
    return out


@returnn_arguments("shape keep_scalar_on_cpu")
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
        return value if dtype is None else cast(value, dtype)
    if (number := as_number(value)) is not None:
        return constant(number, dims=dims or (), dtype=dtype, sparse_dim=sparse_dim, feature_dim=feature_dim)
    if not hasattr(value, "requires_grad"):
        is_list = isinstance(value, list | tuple)
        try:
            value = np.asarray(value)
        except ValueError:
            raise user_error("the value is no array: its rows differ in length") from None
        if value.dtype.kind not in "fiub":
            raise user_error(f"the value must be a number or an array of numbers, not {show(value)}")
        value = value.astype(np.int32) if is_list and value.dtype.kind == "i" and can_hold("int32", value) else value
    dims = [Dim(size, name=f"axis{i}") for i, size in enumerate(value.shape)] if dims is None else dims
    out = _described(dims, dtype or dtype_of_array(value), sparse_dim, feature_dim, name)
    sizes = zip(out.dims, value.shape, strict=False)
    if len(out.dims) != len(value.shape) or any(dim.dimension not in (None, size) for dim, size in sizes):
        raise user_error(f"the value has the shape {tuple(value.shape)}, but 'dims' is {spell(out.dims)}")
    out.initializer = value if isinstance(value, np.ndarray) else None
    return out.holding(backend().constant(value, out))


@returnn_arguments("like")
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
            raise user_error(f"the argument 'fill_value' is {x}, which has more dims than {spell(out.dims)}")
        return out.holding(broadcast_to(x, out.dims).raw_tensor)
    out = _described(dims, dtype or dtype_for(number), sparse_dim, feature_dim)
    if not can_hold(out.dtype, number):
        raise user_error(f"the dtype {out.dtype} cannot hold {number}")
    need_lengths(out.dims)
    out.initializer = number
    return out.holding(backend().constant(number, out))


def full(*, dims: Sequence[Dim], fill_value: Any, **options: Any) -> Tensor:
    return constant(fill_value, dims=dims, **options)


fill = full


def zeros(dims: Sequence[Dim], *, dtype: str | None = None, sparse_dim: Dim | None = None, **options: Any) -> Tensor:
    dtype = dtype or ("int32" if sparse_dim else "float32")
    return constant(0, dims=dims, dtype=dtype, sparse_dim=sparse_dim, **options)


def ones(dims: Sequence[Dim], *, dtype: str | None = None, sparse_dim: Dim | None = None, **options: Any) -> Tensor:
    dtype = dtype or ("int32" if sparse_dim else "float32")
    return constant(1, dims=dims, dtype=dtype, sparse_dim=sparse_dim, **options)


def zeros_like(other: Tensor) -> Tensor:
    return zeros(other.dims, dtype=other.dtype, sparse_dim=other.sparse_dim, feature_dim=other.feature_dim)


def ones_like(other: Tensor) -> Tensor:
    return ones(other.dims, dtype=other.dtype, sparse_dim=other.sparse_dim, feature_dim=other.feature_dim)


def copy(tensor: Tensor) -> Tensor:
    """The value that it has now, whatever is assigned to a parameter later."""
    x = need_tensor(tensor, "tensor").copy()
    return x.holding(x.raw_tensor.clone()) if backend().eager else x


def copy_to_device(x: Tensor, device: object = None) -> Tensor:
    return need_tensor(x, "x")


def cast(tensor: Tensor, dtype: str) -> Tensor:
    """Floats are cut towards zero."""
    x, dtype = need_tensor(tensor, "tensor"), checked("dtype", dtype, DType)
    if x.dtype == dtype:
        return x
    out = template(x.dims, dtype, x.sparse_dim if is_int(dtype) else None, x.feature_dim)
    return out.holding(backend().cast(x, out))


def with_tensors(value: Any) -> Any:
    """Numbers become tensors, so that they can differ from run to run."""
    return map_leaves(lambda leaf: leaf if as_number(leaf) is None else convert_to_tensor(leaf), value)
