"""A plan's parameters as tensors, and as arrays with their low-rank updates merged."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import numpy as np

from tflayers.compiler.plan import LowRankUpdate, Plan
from tflayers.layers.kernels.low_rank import with_update
from tflayers.lazy import tf
from tflayers.runtime.batch import Array


def parameter_tensors(
    plan: Plan, values: Mapping[str, tf.Variable | tf.Tensor], names: Iterable[str]
) -> dict[str, tf.Tensor]:
    """In the graph that is being traced. A weight matrix includes its low-rank update."""
    tensors = {name: tf.convert_to_tensor(values[name]) for name in names}
    for name, update in plan.low_rank.items():
        if name in tensors:
            a, b = (tensors.setdefault(one, tf.convert_to_tensor(values[one])) for one in update.factors)
            tensors[name] = with_update(tensors[name], a, b * update.scale)
    return tensors


def merged(weights: Array, a: Array, b: Array, scale: float) -> Array:
    total: Array = a @ (b * np.float32(scale))
    total += weights
    return total


def merged_params(params: Mapping[str, Array], updates: Mapping[str, LowRankUpdate]) -> dict[str, Array]:
    """The parameters of the same network without `lora`."""
    result = dict(params)
    for name, update in updates.items():
        result[name] = merged(result[name], result.pop(update.a), result.pop(update.b), update.scale)
    return result
