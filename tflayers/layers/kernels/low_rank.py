"""A weight matrix with a low-rank update (LoRA).

Layers get the sum as their parameter. One that multiplies by it asks for the terms instead, so that neither the sum
nor its gradient is computed: both have the size of the whole matrix.
"""

from __future__ import annotations

from tflayers.lazy import tf


def with_update(weights: tf.Tensor, a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    total = weights + tf.matmul(a, b)
    total.op.tflayers_terms = weights, a, b
    return total


def terms_of(weights: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor] | None:
    return getattr(weights.op, "tflayers_terms", None)
