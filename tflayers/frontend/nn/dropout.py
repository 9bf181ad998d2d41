"""Dropout, weight dropout and weight noise."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

from tflayers.frontend.core.errors import checked
from tflayers.frontend.core.session import backend, setting
from tflayers.frontend.core.tensor import Tensor, axes_of, like, need_float
from tflayers.frontend.nn.parametrization import M, register_parametrization
from tflayers.frontend.ops.cond import cond
from tflayers.frontend.ops.creation import cast
from tflayers.frontend.ops.elementwise import maximum
from tflayers.frontend.ops.random import random_normal, random_uniform
from tflayers.frontend.ops.reduce import Axes
from tflayers.frontend.run_ctx import Flag, get_run_ctx
from tflayers.options import NonNegative, Share
from tflayers.tensor import Dim


def dropped(x: Tensor, rate: float | Tensor, dims: Sequence[Dim], flag: Flag) -> Tensor:
    if flag is False or (not isinstance(rate, Tensor) and not rate):
        return x
    if not isinstance(rate, Tensor) and rate < 1:
        out = like(x)
        if (raw := backend().fused("dropout", x, rate, dims, flag, out)) is not None:
            return out.holding(raw)

    def in_training() -> Tensor:
        keep = cast(random_uniform(dims) >= rate, x.dtype)
        return x * (keep / maximum(1 - rate, 1e-30 if x.dtype != "float16" else 1e-4))  # type: ignore[no-any-return]

    y: Tensor = cond(flag, in_training, lambda: x)
    return like(x, y.dims).holding(y.raw_tensor)


def dropout(
    source: Tensor, drop_prob: float | Tensor, *, axis: Axes | Literal[False] | None = None, on_forward: bool = False
) -> Tensor:
    """In training, sets that share of the values to zero and scales up the rest.

    The dropout mask varies along `axis`, and is shared along the other dims. By default every value has its own.
    """
    x = need_float(source)
    rate = drop_prob if isinstance(drop_prob, Tensor) else checked("drop_prob", drop_prob, Share)
    flag = checked("on_forward", on_forward, bool) or get_run_ctx().is_train_flag_enabled(func=dropout)
    return dropped(x, rate, x.dims if axis is None or axis is False else axes_of(x, axis), flag)


def dropout_broadcast_default() -> bool:
    """Whether the ready-made modules share one mask over all but the features: the setting `rf_dropout_broadcast`."""
    return setting("rf_dropout_broadcast", True)


class WeightDropout:
    """What `weight_dropout` puts between a parameter and its module."""

    def __init__(self, drop_prob: float) -> None:
        self.drop_prob: float = checked("drop_prob", drop_prob, Share)

    def __call__(self, param: Tensor) -> Tensor:
        flag = get_run_ctx().is_train_flag_enabled(func=WeightDropout.__call__)
        return dropped(param, self.drop_prob, param.dims, flag)


class WeightNoise:
    """What `weight_noise` puts between a parameter and its module."""

    def __init__(self, std: float) -> None:
        self.std: float = checked("std", std, NonNegative)

    def __call__(self, param: Tensor) -> Tensor:
        flag = get_run_ctx().is_train_flag_enabled(func=WeightNoise.__call__)
        y: Tensor = cond(flag, lambda: param + random_normal(param.dims, dtype=param.dtype) * self.std, lambda: param)
        return y


def weight_dropout(module: M, param_name: str, *, drop_prob: float) -> M:
    """In training, each read of that attribute gives the parameter after dropout. The parameter keeps its name."""
    return register_parametrization(module, param_name, WeightDropout(drop_prob))


def weight_noise(module: M, param_name: str, *, std: float) -> M:
    """In training, each read of that attribute gives the parameter plus normal noise."""
    return register_parametrization(module, param_name, WeightNoise(std))
