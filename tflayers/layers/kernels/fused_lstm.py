"""TensorFlow's fused LSTM op, for stored graphs."""

from __future__ import annotations

from collections.abc import Sequence

from tflayers.layers.kernels.lstm import lstm
from tflayers.layers.kernels.padded_scanning import projection_of, reordered
from tflayers.layers.kernels.scanning import Steps
from tflayers.lazy import tf

# The op spares the loop's overhead, but multiplies the input step by step. From about this size on, that costs more.
_MAX_WEIGHTS = 600_000


def fused_lstm(
    steps: Steps, gates: tf.Tensor, state_weights: tf.Tensor, initial: Sequence[tf.Tensor], order: str
) -> list[tf.Tensor]:
    """As `lstm`. A batch of one sequence, whose rows are its steps, goes through the op."""
    size, projection = state_weights.shape[0], projection_of([gates])
    if projection is None or (projection[0].shape[1] + size) * 4 * size > _MAX_WEIGHTS:
        return lstm(steps, gates, state_weights, initial, order, gradient=False)
    x, (weights,), (bias,) = projection
    joined, unused = tf.concat([weights, state_weights], 0), tf.zeros([size])
    parameters = {"w": reordered(joined, order, "ifjo"), "b": reordered(bias, order, "ifjo")}

    def in_one_op() -> list[tf.Tensor]:
        results = tf.raw_ops.BlockLSTMV2(
            seq_len_max=tf.shape(x, tf.int64)[0],
            x=x[:, None],
            cs_prev=initial[0],
            h_prev=initial[1],
            wci=unused,
            wcf=unused,
            wco=unused,
            **parameters,
        )
        return [tf.reshape(rows, [-1, size]) for rows in (results.cs, results.h)]

    def in_a_loop() -> list[tf.Tensor]:
        projected = tf.nn.bias_add(tf.matmul(x, weights), bias)  # again, so that only this branch pays for it
        return lstm(steps, projected, state_weights, initial, order, gradient=False)

    return list(tf.cond(tf.equal(tf.size(steps.lengths), 1) & (tf.shape(x)[0] > 0), in_one_op, in_a_loop))
