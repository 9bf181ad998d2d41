"""Dropout's masks."""

from __future__ import annotations

from tflayers.layers.core.target import Target
from tflayers.lazy import tf

_LEVELS = 2**16


def dropout_factors(target: Target, shape: tf.Tensor, rate: float, seed: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """Zero with the chance `rate`, and otherwise what keeps the mean at 1."""
    if not (target.uses("short_noise") and target.processor != "gpu" and 0.01 <= rate <= 0.99):
        return tf.cast(tf.random.stateless_uniform(shape, seed) >= rate, dtype) * (1 / (1 - rate))
    # Drawing the bits is most of the work, and 16 of them meet such a rate to a thousandth of itself.
    count, dropped = tf.reduce_prod(shape), round(rate * _LEVELS)
    words = tf.random.stateless_uniform([(count + 1) // 2], seed, None, None, tf.int32)
    halves = tf.slice(tf.reshape(tf.bitcast(words, tf.int16), [-1]), [0], [count])
    keep = tf.reshape(halves, shape) >= dropped - _LEVELS // 2
    return tf.cast(keep, dtype) * (1 / (1 - rate))
