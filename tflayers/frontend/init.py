"""Initializers of parameters, for `Parameter.initial`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Literal

from tflayers.frontend.core.errors import checked
from tflayers.frontend.core.returnn_arguments import returnn_arguments
from tflayers.frontend.core.tensor import Tensor, static_size
from tflayers.frontend.ops.random import random
from tflayers.layers.core.initializers import TRUNCATED_STD
from tflayers.options import NonNegative
from tflayers.tensor import Dim

__all__ = ["Glorot", "He", "HeNormal", "HeUniform", "Normal", "ParamInit", "VarianceScaling"]


class ParamInit:
    """A subclass defines `__call__`, which returns a constant, an array, or what `rf.random` gives."""

    def __call__(self, dims: Sequence[Dim], dtype: str, **_: object) -> Any:
        raise NotImplementedError


class Distribution(ParamInit):
    def described(self, shape: Sequence[int]) -> dict[str, Any]:
        """As an initializer of the layers. The last two sizes are the inputs and the outputs."""
        raise NotImplementedError

    def __call__(self, dims: Sequence[Dim], dtype: str, **_: object) -> Tensor:
        options = self.described([static_size(dim, "dims") for dim in dims])
        return random(dims, distribution=options.pop("class").removeprefix("random_"), dtype=dtype, **options)


class Normal(Distribution):
    """A normal distribution. If it is `truncated` at two deviations, it is widened so that it still has `stddev`."""

    @returnn_arguments("dtype")
    def __init__(self, stddev: float, *, truncated: bool = True) -> None:
        self.stddev, self.truncated = checked("stddev", stddev, NonNegative), checked("truncated", truncated, bool)

    def described(self, shape: Sequence[int]) -> dict[str, Any]:
        if self.truncated:
            return {"class": "truncated_normal", "stddev": self.stddev / TRUNCATED_STD}
        return {"class": "random_normal", "stddev": self.stddev}


class VarianceScaling(Distribution):
    """Random values whose variance is `scale` divided by the number of inputs, of outputs, or their mean."""

    scale, mode, distribution = 1.0, "fan_in", "truncated_normal"

    @returnn_arguments("dtype")
    def __init__(self, scale: float | None = None, mode: str | None = None, distribution: str | None = None) -> None:
        self.scale = checked("scale", self.scale if scale is None else scale, NonNegative)
        self.mode = checked("mode", mode or self.mode, Literal["fan_in", "fan_out", "fan_avg"])
        kinds = Literal["normal", "truncated_normal", "untruncated_normal", "uniform"]
        self.distribution = checked("distribution", distribution or self.distribution, kinds)

    def described(self, shape: Sequence[int]) -> dict[str, Any]:
        *window, inputs, outputs = shape if len(shape) > 1 else (math.prod(shape),) * 2
        fan = {"fan_in": inputs, "fan_out": outputs, "fan_avg": (inputs + outputs) / 2}[self.mode] * math.prod(window)
        stddev = math.sqrt(self.scale / max(fan, 1))
        if self.distribution == "uniform":
            bound = float(f"{math.sqrt(3) * stddev:.6g}")
            return {"class": "random_uniform", "minval": -bound, "maxval": bound}
        return Normal(stddev, truncated=self.distribution != "untruncated_normal").described(shape)


class Glorot(VarianceScaling):
    mode, distribution = "fan_avg", "uniform"


class He(VarianceScaling):
    scale = 2.0


class HeUniform(He):
    distribution = "uniform"


HeNormal = He
