"""Functions given by their points, such as a schedule."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from tflayers.frontend.core.errors import checked, user_error
from tflayers.frontend.core.tensor import Tensor
from tflayers.frontend.nn.module import Module
from tflayers.frontend.nn.parameter import Parameter
from tflayers.frontend.ops.creation import cast, convert_to_tensor
from tflayers.frontend.ops.elementwise import lerp, where
from tflayers.frontend.ops.gather import gather
from tflayers.frontend.ops.sorting import search_sorted
from tflayers.frontend.run_ctx import get_run_ctx
from tflayers.tensor import Dim


class PiecewiseLinear(Module):
    """Interpolates between `points`, a dict from x to y. Before the first and after the last it is constant."""

    def __init__(self, points: Mapping[float, float]) -> None:
        if not (pairs := sorted(checked("points", points, Mapping[float, float]).items())):
            raise user_error("'points' is empty. Give a dict such as {0: 1.0, 1000: 0.1}.")
        self.points_dim = Dim(len(pairs), name="points")
        self._keys, self._values = (
            Parameter([self.points_dim], auxiliary=True, initial=column) for column in np.array(pairs, "float32").T
        )

    def __call__(self, x: Tensor) -> Tensor:
        x = cast(convert_to_tensor(x), "float32")
        after = search_sorted(self._keys, x, axis=self.points_dim)
        (x0, x1), (y0, y1) = (
            [gather(column, indices=at, axis=self.points_dim, clip_to_valid=True) for at in (after - 1, after)]
            for column in (self._keys, self._values)
        )
        return lerp(y0, y1, where(x1 > x0, x - x0, 0.0) / where(x1 > x0, x1 - x0, 1.0))


class PiecewiseLinearStepwiseScheduler(PiecewiseLinear):
    """A call gives the value at the current training step."""

    def __call__(self) -> Tensor:  # type: ignore[override]
        return super().__call__(get_run_ctx().get_step_tensor())
