"""Dropout's masks."""

from __future__ import annotations

from tflayers.layers.core.target import Target
from tflayers.lazy import tf


def dropout_factors(target: Target, shape: tf.Tensor, rate: float, seed: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """Zero with the chance `rate`, and otherwise what keeps the mean at 1."""
    if not target.uses("short_noise") or target.processor == "gpu" or shape.shape[0] < 2:
        return tf.cast(tf.random.stateless_uniform(shape, seed) >= rate, dtype) * (1 / (1 - rate))
    # Drawing is most of the work, so each row and each column draws one odd number, and a value gets their product.
    # Odd numbers are a group modulo 2**32. So a row's or a column's values are independent, as are any three.
    sizes = tf.stack([tf.reduce_prod(shape[:-1]), shape[-1]])
    odd = tf.bitwise.bitwise_or(tf.random.stateless_uniform([tf.reduce_sum(sizes)], seed, None, None, tf.int32), 1)
    rows, columns = tf.split(odd, sizes, num=2)
    keep = tf.expand_dims(rows, 1) * columns >= int(rate * 2**32) - 2**31
    return tf.reshape(tf.cast(keep, dtype) * (1 / (1 - rate)), shape)
