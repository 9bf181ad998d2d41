"""One sequence through TensorFlow's op for a whole LSTM, which spares the overhead of a loop's steps.

The op multiplies its input step by step, and that is slow for a wide one. So it gets a block of steps whose gates are
projected already, as the weights of a one-hot input.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tflayers.layers.kernels.packed_scan import joined
from tflayers.layers.kernels.padded_scan import reordered
from tflayers.layers.kernels.weight_padding import narrowed
from tflayers.lazy import tf

_STEPS = 24  # more make each step's matrix multiplication larger, and fewer need more calls


def block_lstm(
    gates: tf.Tensor, weights: tf.Tensor, initial: Sequence[tf.Tensor], order: str, otherwise: Callable[[], object]
) -> list[tf.Tensor]:
    """As `lstm`, if the batch is one sequence, so that the rows are its steps."""
    size, count = weights.shape[0], tf.shape(gates)[0]
    weights, unused, one_hot = reordered(weights, order, "ifjo"), tf.zeros([size]), tf.eye(_STEPS)[:, None]

    def in_blocks() -> list[tf.Tensor]:
        rows = reordered(narrowed(gates, 4 * size), order, "ifjo")

        def body(block: tf.Tensor, both: tf.Tensor, state: list[tf.Tensor], kept: list[tf.TensorArray]) -> object:
            own = rows[block * _STEPS : (block + 1) * _STEPS]
            steps = tf.shape(own)[0]
            both = tf.raw_ops.TensorStridedSliceUpdate(input=both, begin=[0], end=[steps], strides=[1], value=own)
            results = tf.raw_ops.BlockLSTMV2(
                seq_len_max=tf.cast(steps, tf.int64),
                x=one_hot[:steps],
                cs_prev=state[0],
                h_prev=state[1],
                w=both,
                b=tf.zeros([4 * size]),
                **dict.fromkeys(("wci", "wcf", "wco"), unused),
            )
            parts = [tf.reshape(part, [-1, size]) for part in (results.cs, results.h)]
            last = [tf.reshape(part[-1], [1, size]) for part in parts]
            return block + 1, both, last, [items.write(block, part) for items, part in zip(kept, parts, strict=True)]

        # No reshape: from that, TensorFlow's optimiser would conclude that every batch has one sequence.
        blocks, state = (count + _STEPS - 1) // _STEPS, [tf.gather(part, [0]) for part in initial]
        lists = [tf.TensorArray(tf.float32, blocks, element_shape=[None, size], infer_shape=False) for _ in state]
        start = 0, tf.pad(weights, [[_STEPS, 0], [0, 0]]), state, lists
        # One block at a time, or the updates would run ahead, each with a copy of the weights.
        *_, lists = tf.while_loop(lambda block, *_: block < blocks, body, start, parallel_iterations=1)
        return [joined(items, size) for items in lists]

    # The one-hot zeros would carry a NaN to the steps before it.
    fits = tf.equal(tf.shape(initial[0])[0], 1) & (count > 0)
    fits = tf.cond(fits, lambda: tf.math.is_finite(tf.reduce_sum(gates)), lambda: tf.constant(False))
    return list(tf.cond(fits, in_blocks, otherwise))
