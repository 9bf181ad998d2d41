"""Random tensors. `device` is accepted for RETURNN's models: the backend chooses that."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

from tflayers.frontend.core.dims import need_lengths
from tflayers.frontend.core.errors import checked, user_error
from tflayers.frontend.core.returnn_arguments import OF_RANDOM, returnn_arguments
from tflayers.frontend.core.session import backend
from tflayers.frontend.core.tensor import Operand, Tensor, as_dims, is_float, template, with_feature
from tflayers.frontend.ops.creation import cast
from tflayers.frontend.ops.elementwise import combine_bc, maximum
from tflayers.frontend.ops.masks import size_of
from tflayers.tensor import Dim


def _draw(
    distribution: Literal["uniform", "normal", "truncated_normal"], dims: Sequence[Dim], start: Operand, scale: Operand
) -> Tensor:
    out = template(as_dims(dims, "dims"), "float32")
    need_lengths(out.dims)
    return combine_bc(combine_bc(out.holding(backend().random(distribution, out)), "mul", scale), "add", start)


def _finished(x: Tensor, dtype: str | None, feature_dim: Dim | None, kind: str, **arguments: Operand) -> Tensor:
    x = with_feature(cast(x, dtype or "float32"), feature_dim)
    if not any(isinstance(value, Tensor) for value in arguments.values()):
        x.initializer = {"class": kind, **arguments}
    return x


@returnn_arguments(OF_RANDOM)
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
        x = _draw("uniform", dims, low, _span(low, high))
        return _finished(x, dtype, feature_dim, "random_uniform", minval=low, maxval=high)
    if maxval is None and sparse_dim is None:
        raise user_error("random whole numbers need 'maxval' or 'sparse_dim'")
    span = _span(low, size_of(sparse_dim) if maxval is None and sparse_dim else maxval)
    # Rounding can take the scaled value up to the span itself.
    steps = combine_bc(cast(_draw("uniform", dims, 0, span), "int32"), "minimum", maximum(span - 1, 0))
    x = cast(combine_bc(steps, "add", low), dtype).copy()
    x.sparse_dim, x.feature_dim = sparse_dim, feature_dim
    return x


def _span(low: Any, high: Any) -> Any:
    return combine_bc(high, "sub", low) if isinstance(low, Tensor) or isinstance(high, Tensor) else high - low


@returnn_arguments(f"{OF_RANDOM} sparse_dim")
def random_normal(
    dims: Sequence[Dim],
    *,
    dtype: str | None = None,
    feature_dim: Dim | None = None,
    mean: Operand = 0.0,
    stddev: Operand = 1.0,
    device: object = None,
) -> Tensor:
    return _finished(_draw("normal", dims, mean, stddev), dtype, feature_dim, "random_normal", mean=mean, stddev=stddev)


@returnn_arguments(f"{OF_RANDOM} minval maxval sparse_dim")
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
    x = _draw("truncated_normal", dims, mean, stddev)
    return _finished(x, dtype, feature_dim, "truncated_normal", mean=mean, stddev=stddev)


def random(dims: Sequence[Dim], *, distribution: str, bound: float | None = None, **options: Any) -> Tensor:
    """`bound` stands for `minval=-bound` and `maxval=bound`."""
    draw = {"uniform": random_uniform, "normal": random_normal, "truncated_normal": random_truncated_normal}
    kind = checked("distribution", distribution, Literal["uniform", "normal", "truncated_normal"])
    x: Tensor = draw[kind](dims, **options, **({} if bound is None else {"minval": -bound, "maxval": bound}))  # type: ignore[operator]
    return x
