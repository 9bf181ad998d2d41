"""Element-wise functions. Operands broadcast by dim."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tflayers.errors import show, suggest
from tflayers.frontend.core.errors import named, user_error
from tflayers.frontend.core.session import backend
from tflayers.frontend.core.tensor import (
    Operand,
    Tensor,
    is_float,
    is_int,
    like,
    need_bool,
    need_float,
    need_tensor,
    template,
)
from tflayers.frontend.ops.creation import as_number, cast, convert_to_tensor, dtype_for
from tflayers.layers.core.checks import can_hold
from tflayers.tensor import Dim, batch_dim
from tflayers.tensor.data import batch_first

_ARITHMETIC = {"+": "add", "-": "sub", "*": "mul", "/": "truediv", "//": "floordiv", "%": "mod", "**": "pow"}
_ARITHMETIC |= {"max": "maximum", "min": "minimum", "and": "logical_and", "or": "logical_or"}
_ARITHMETIC |= {"squared_difference": "squared_difference"}
_COMPARISONS = {"==": "equal", "!=": "not_equal", "<>": "not_equal", "<": "less", "<=": "less_equal"}
_COMPARISONS |= {">": "greater", ">=": "greater_equal"}
_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "truediv": 1, "pow": 1}
_BY_WIDTH = ("bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64", "complex64")


def _operand(value: object, name: str) -> Operand:
    number = as_number(value[()] if isinstance(value, np.ndarray) else value)
    return need_tensor(value, name) if number is None else number


def common_dtype(operands: Sequence[Operand]) -> str:
    """The widest of the tensors' dtypes. A number widens it only if it is of another kind, or does not fit."""
    tensors = [one.dtype for one in operands if isinstance(one, Tensor)]
    dtype = max(tensors or [dtype_for(one) for one in operands if not isinstance(one, Tensor)], key=_BY_WIDTH.index)
    for one in operands:
        if isinstance(one, Tensor) or is_float(dtype) or dtype == "complex64":
            continue
        if not can_hold(dtype, one) or (isinstance(one, float) and len(tensors) == 1):
            dtype = "float32" if isinstance(one, float) else "int32" if can_hold("int32", one) else "int64"
    return dtype


def _as_dtype(operand: Operand, dtype: str) -> Operand:
    if isinstance(operand, Tensor):
        return cast(operand, dtype)
    return bool(operand) if dtype == "bool" else int(operand) if is_int(dtype) else float(operand)


def common_dims(operands: Sequence[Operand], allow_all: bool | None) -> list[Dim]:
    """All dims of the operands.

    If each operand has a dim that the other lacks, they were probably meant to be one axis. That is an error,
    unless `allow_all` is set.
    """
    tensors = sorted((one for one in operands if isinstance(one, Tensor)), key=lambda x: -len(x.dims))
    dims = list(dict.fromkeys(dim for x in tensors for dim in x.dims))
    for x in [] if allow_all or len(dims) == len(tensors[0].dims) else tensors[1:]:
        for own in x.remaining_dims([*tensors[0].dims, batch_dim]):
            others = tensors[0].remaining_dims([*x.dims, batch_dim])
            rivals = [dim for dim in others if dim.is_static() == own.is_static() or allow_all is False]
            if rivals:
                raise user_error(
                    f"the dims of {tensors[0]} and {x} clash: {rivals[-1]!r} against {own!r}. If they are one axis, "
                    "use the same Dim, or rf.replace_dim. For every pair of both, use rf.combine_bc or rf.compare_bc."
                )
    return batch_first(dims) if len(dims) > len(tensors[0].dims) else dims


def _result(operands: Sequence[Operand], dims: Sequence[Dim], dtype: str, *, sparse: bool) -> Tensor:
    tensors = [one for one in operands if isinstance(one, Tensor)]
    features, classes = ({getattr(x, role) for x in tensors} - {None} for role in ("feature_dim", "sparse_dim"))
    sparse_dim = classes.pop() if sparse and is_int(dtype) and len(classes) == 1 else None
    return template(dims, dtype, sparse_dim, features.pop() if len(features) == 1 else None)


def _prepared(a: object, kind: str, b: object, kinds: dict[str, str]) -> tuple[Operand, str, Operand]:
    if kind not in (*kinds, *kinds.values()):
        raise user_error(f"unknown kind {show(kind)}. {suggest(kind, dict.fromkeys(kinds.values()))}")
    first, second = _operand(a, "a"), _operand(b, "b")
    return first if isinstance(second, Tensor) else convert_to_tensor(first), kinds.get(kind, kind), second


def combine(
    a: Operand,
    kind: str,
    b: Operand,
    *,
    allow_broadcast_all_sources: bool | None = None,
    dim_order: Sequence[Dim] | None = None,
) -> Tensor:
    """`kind` is an operator such as "+", or a name such as "add", "maximum" or "logical_and"."""
    a, kind, b = _prepared(a, kind, b, _ARITHMETIC)
    dtype = common_dtype([a, b])
    if kind.startswith("logical") != (dtype == "bool"):
        if dtype != "bool":
            raise user_error(f"{kind!r} needs bools, not {dtype}. Compare the values with something.")
        dtype = "int32"
    dtype = "float32" if kind == "truediv" and is_int(dtype) else dtype
    a, b = _as_dtype(a, dtype), _as_dtype(b, dtype)
    out = _result([a, b], common_dims([a, b], allow_broadcast_all_sources), dtype, sparse=True)
    if isinstance(a, Tensor) and not isinstance(b, Tensor) and _NEUTRAL.get(kind) == b:
        y = a.copy()
    elif isinstance(a, Tensor) and kind == "pow" and not isinstance(b, Tensor) and b == 2 and is_float(dtype):
        y = square(a)
    else:
        y = out.holding(backend().binary(kind, a, b, out))
    return y if dim_order is None else y.copy_transpose(dim_order)


def compare(
    a: Operand,
    kind: str,
    b: Operand,
    *,
    allow_broadcast_all_sources: bool | None = None,
    dim_order: Sequence[Dim] | None = None,
) -> Tensor:
    """`kind` is an operator such as "<=", or a name such as "less_equal"."""
    a, kind, b = _prepared(a, kind, b, _COMPARISONS)
    dtype = "int32" if (dtype := common_dtype([a, b])) == "bool" and kind not in ("equal", "not_equal") else dtype
    a, b = _as_dtype(a, dtype), _as_dtype(b, dtype)
    out = _result([a, b], common_dims([a, b], allow_broadcast_all_sources), "bool", sparse=False)
    y = out.holding(backend().binary(kind, a, b, out))
    return y if dim_order is None else y.copy_transpose(dim_order)


def combine_bc(a: Operand, kind: str, b: Operand, *, dim_order: Sequence[Dim] | None = None) -> Tensor:
    """`combine` for every pair of positions along the dims that differ."""
    return combine(a, kind, b, allow_broadcast_all_sources=True, dim_order=dim_order)


def compare_bc(a: Operand, kind: str, b: Operand, *, dim_order: Sequence[Dim] | None = None) -> Tensor:
    return compare(a, kind, b, allow_broadcast_all_sources=True, dim_order=dim_order)


def where(cond: Operand, true_: Operand, false_: Operand, *, allow_broadcast_all_sources: bool = False) -> Tensor:
    condition = need_bool(convert_to_tensor(_operand(cond, "cond")), "cond")
    choices = [_operand(true_, "true_"), _operand(false_, "false_")]
    dtype = common_dtype(choices)
    a, b = (_as_dtype(one, dtype) for one in choices)
    dims = common_dims([a, b, condition], allow_broadcast_all_sources or None)
    out = _result([a, b] if any(isinstance(one, Tensor) for one in choices) else [condition], dims, dtype, sparse=True)
    return out.holding(backend().where(condition, a, b, out))


def _binary(kind: str, function: Callable[..., Tensor] = combine) -> Callable[[Operand, Operand], Tensor]:
    def apply(a: Operand, b: Operand) -> Tensor:
        return function(a, kind, b)

    return named(apply, kind)


logical_and, logical_or, squared_difference = map(_binary, ("logical_and", "logical_or", "squared_difference"))
equal, not_equal, less, less_equal, greater, greater_equal = (
    _binary(kind, compare) for kind in dict.fromkeys(_COMPARISONS.values())
)
add, sub, mul, mod, pow = map(_binary, ("add", "sub", "mul", "mod", "pow"))
true_divide, floor_divide = named(_binary("truediv"), "true_divide"), named(_binary("floordiv"), "floor_divide")


def ceil_divide(a: Operand, b: Operand) -> Tensor:
    return -floor_divide(-a, b)


def opt_logical_and(a: bool | Tensor, b: bool | Tensor) -> bool | Tensor:
    """As `logical_and`, but a Python bool decides at once, and two give a Python bool."""
    return (a and b) if isinstance(a, bool) else (b and a) if isinstance(b, bool) else logical_and(a, b)


def opt_logical_or(a: bool | Tensor, b: bool | Tensor) -> bool | Tensor:
    return (a or b) if isinstance(a, bool) else (b or a) if isinstance(b, bool) else logical_or(a, b)


def lerp(start: Operand, end: Operand, weight: Operand, *, allow_broadcast_all_sources: bool = False) -> Tensor:
    """`start + weight * (end - start)`."""
    each = functools.partial(combine, allow_broadcast_all_sources=allow_broadcast_all_sources or None)
    return each(start, "add", each(weight, "mul", each(end, "sub", start)))


def _extreme(kind: str, plain: Callable[..., Any], operands: Sequence[Any]) -> Any:
    if not any(isinstance(one, Tensor) for one in operands):
        return plain(operands)
    return functools.reduce(lambda a, b: combine(a, kind, b), operands)


def maximum(a: Any, b: Any, *others: Any) -> Any:
    """Numbers alone give a number."""
    return _extreme("maximum", max, (a, b, *others))


def minimum(a: Any, b: Any, *others: Any) -> Any:
    return _extreme("minimum", min, (a, b, *others))


def clip_by_value(
    x: Tensor,
    clip_value_min: Operand | None = None,
    clip_value_max: Operand | None = None,
    *,
    allow_broadcast_all_sources: bool = False,
) -> Tensor:
    x = need_tensor(x, "x")
    for kind, limit in (("maximum", clip_value_min), ("minimum", clip_value_max)):
        if limit is not None:
            x = combine(x, kind, limit, allow_broadcast_all_sources=allow_broadcast_all_sources or None)
    return x


def _apply(name: str, x: Tensor, dtype: str | None = None) -> Tensor:
    out = like(x, dtype=dtype or x.dtype)
    return out.holding(backend().unary(name, x, out))


def _on_floats(name: str) -> Callable[[Tensor], Tensor]:
    def apply(a: Tensor) -> Tensor:
        x = need_tensor(a, "a")
        return _apply(name, need_float(cast(x, "float32") if is_int(x.dtype) else x, "a"))

    return named(apply, name)


exp, expm1, log, log1p, sqrt, rsqrt = map(_on_floats, ("exp", "expm1", "log", "log1p", "sqrt", "rsqrt"))
sin, cos, tanh, sigmoid, log_sigmoid = map(_on_floats, ("sin", "cos", "tanh", "sigmoid", "log_sigmoid"))
elu, selu, gelu, silu, softplus = map(_on_floats, ("elu", "selu", "gelu", "silu", "softplus"))
floor, ceil, round, reciprocal = map(_on_floats, ("floor", "ceil", "round", "reciprocal"))
swish = silu


def _signed(x: Tensor) -> Tensor:
    return cast(x, "int32") if x.dtype in ("bool", "uint8") else x


def abs(a: Tensor) -> Tensor:
    x = _signed(need_tensor(a, "a"))
    return _apply("abs", x, "float32" if x.dtype == "complex64" else None)


def neg(a: Tensor) -> Tensor:
    return _apply("negative", _signed(need_tensor(a, "a")))


def square(a: Tensor) -> Tensor:
    return _apply("square", _signed(need_tensor(a, "a")))


def relu(a: Tensor) -> Tensor:
    return combine(a, "maximum", 0) if is_int(need_tensor(a, "a").dtype) else _apply("relu", need_float(a, "a"))


def relu_square(x: Tensor) -> Tensor:
    return square(relu(x))


def leaky_relu(x: Tensor, *, negative_slope: float = 0.01) -> Tensor:
    return where(need_float(x, "x") > 0, x, x * negative_slope)


def logical_not(a: Tensor) -> Tensor:
    return _apply("logical_not", need_bool(a, "a"))


def identity(x: Tensor) -> Tensor:
    return x


def safe_log(a: Tensor, *, eps: float | None = None) -> Tensor:
    """`log(maximum(a, eps))`, by default with the smallest normal float."""
    return log(maximum(a, float(np.finfo(need_float(a, "a").dtype).tiny) if eps is None else eps))


def is_finite(a: Tensor) -> Tensor:
    return abs(a) < math.inf


def is_infinite(a: Tensor) -> Tensor:
    return equal(abs(a), math.inf)


def is_neg_infinite(a: Tensor) -> Tensor:
    return equal(a, -math.inf)


def log_add_exp(a: Tensor, b: Tensor) -> Tensor:
    larger = maximum(a, b)
    shift = stop_gradient(where(is_finite(larger), larger, 0.0))
    return log(exp(a - shift) + exp(b - shift)) + shift


def stop_gradient(source: Tensor) -> Tensor:
    x = need_tensor(source)
    return _apply("stop_gradient", x) if is_float(x.dtype) or x.dtype == "complex64" else x
