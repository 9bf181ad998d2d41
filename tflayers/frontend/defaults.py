"""The default dtypes and devices that RETURNN's models ask for. Here they are fixed."""

from __future__ import annotations

import contextlib

from tflayers.errors import show
from tflayers.frontend.core.errors import user_error
from tflayers.frontend.core.tensor import Tensor, is_float


def get_default_float_dtype() -> str:
    return "float32"


def get_default_int_dtype() -> str:
    return "int32"


def set_default_float_dtype(dtype: str | None) -> None:
    """Only "float32" is supported."""
    if dtype not in (None, get_default_float_dtype()):
        raise user_error(f"the default cannot be {show(dtype)}. Use the setting 'mixed_precision', or rf.cast.")


def set_default_float_dtype_ctx(dtype: str | None) -> contextlib.AbstractContextManager[None]:
    set_default_float_dtype(dtype)
    return contextlib.nullcontext()


def is_float_dtype(dtype: str) -> bool:
    return is_float(dtype.removeprefix("b"))


def get_default_device() -> str:
    """That of every tensor. A compiled network runs where the setting `device` says."""
    return Tensor.device


def set_default_device(device: object) -> None:
    """No effect, like each argument `device`."""


def set_default_device_ctx(device: object) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext()


get_default_array_index_dtype, get_default_dim_size_device = get_default_int_dtype, get_default_device
