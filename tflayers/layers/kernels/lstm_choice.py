"""Chooses the ops for a plain LSTM."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from tflayers.layers.kernels.block_lstm import block_lstm
from tflayers.layers.kernels.cudnn_lstm import cudnn_lstm
from tflayers.layers.kernels.lstm import lstm
from tflayers.layers.kernels.packed_scan import PackedSteps
from tflayers.layers.kernels.padded_scan import projection_of
from tflayers.layers.kernels.weight_padding import spaced_projection
from tflayers.lazy import tf


def fastest_lstm(
    steps: PackedSteps,
    gates: tf.Tensor,
    weights: tf.Tensor,
    initial: Sequence[tf.Tensor],
    order: str,
    *,
    gradient: bool,
) -> list[tf.Tensor]:
    """As `lstm`. If `gates` is `x W + b`, that is built again as suits the ops, and `gates` stays unused."""
    target = steps.layout.target
    projection, width = projection_of([gates]), gates.shape[1]
    if target.processor == "gpu" and target.uses("cudnn_lstm"):
        # The op always projects its input, so gates that are not `x W + b` go through the identity.
        x, (for_input,), (bias,) = projection or (gates, [tf.eye(width)], [tf.zeros([width])])
        return cudnn_lstm(steps, x, [for_input, weights, bias], initial, order, gradient=gradient)
    if projection:
        x, (for_input,), (bias,) = projection
        gates = spaced_projection(target, x, for_input, bias)
    in_a_loop = functools.partial(lstm, steps, gates, weights, initial, order, gradient=gradient)
    if target.stored and target.uses("block_lstm"):
        return block_lstm(gates, weights, initial, order, in_a_loop)
    return in_a_loop()
