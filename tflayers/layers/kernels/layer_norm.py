"""Layer norm over the last axis. Its hand-written gradient reads the frames half as often as TensorFlow's own."""

from __future__ import annotations

from collections.abc import Callable

from tflayers.layers.kernels.custom_gradient import with_custom_gradient
from tflayers.lazy import tf


def layer_norm(rows: tf.Tensor, scale: tf.Tensor, bias: tf.Tensor, epsilon: float, *, gradient: bool) -> tf.Tensor:
    """`rows` is a matrix, and `scale` and `bias` are vectors."""

    def with_gradient(
        rows: tf.Tensor, scale: tf.Tensor, bias: tf.Tensor
    ) -> tuple[tf.Tensor, Callable[[tf.Tensor], list[tf.Tensor]]]:
        centred = rows - _row_means(rows)
        factor = tf.math.rsqrt(_row_means(tf.square(centred)) + epsilon)
        normal = centred * factor

        def gradients(given: tf.Tensor) -> list[tf.Tensor]:
            given = tf.convert_to_tensor(given)
            d_normal = given * scale
            d_rows = (d_normal - _row_means(d_normal) - normal * _row_means(d_normal * normal)) * factor
            return [d_rows, *(tf.raw_ops.BiasAddGrad(out_backprop=x) for x in (given * normal, given))]

        return tf.nn.bias_add(normal * scale, bias), gradients

    return with_custom_gradient(with_gradient, rows, scale, bias) if gradient else with_gradient(rows, scale, bias)[0]


def _row_means(rows: tf.Tensor) -> tf.Tensor:
    return tf.reduce_mean(rows, 1, keepdims=True)
