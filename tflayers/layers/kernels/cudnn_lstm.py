"""The LSTM as one op of cuDNN, for a GPU."""

from __future__ import annotations

from collections.abc import Sequence

from tflayers.layers.core.sequence_layout import nonempty
from tflayers.layers.kernels.packed_scan import PackedSteps
from tflayers.layers.kernels.padded_scan import reordered
from tflayers.layers.kernels.row_permutation import RowPermutation, moved
from tflayers.lazy import tf


def cudnn_lstm(
    steps: PackedSteps,
    x: tf.Tensor,
    parameters: Sequence[tf.Tensor],
    initial: Sequence[tf.Tensor],
    order: str,
    *,
    gradient: bool,
) -> list[tf.Tensor]:
    """As `lstm`, from the rows `x`, their weights, those of h, and the bias. Each row of c is its sequence's last."""
    *matrices, bias = (reordered(one, order, "ifjo") for one in parameters)
    # Gate after gate, each matrix as [out, in]. There is a second bias, for the recurrent weights.
    flat = tf.concat([*(tf.reshape(tf.transpose(one), [-1]) for one in matrices), bias, tf.zeros_like(bias)], 0)
    # The op takes no empty batch or sequence. Those get a frame of zeros, whose result is not read.
    lengths = tf.maximum(nonempty(tf.gather(steps.lengths, steps.order), 0), 1)
    c, h = (nonempty(tf.gather(part, steps.order), 0)[None] for part in initial)
    count, place = tf.size(lengths), tf.gather(steps.rank, steps.sequence)
    rows = tf.where(tf.range(count) < steps.sizes[:, None], steps.offsets[:, None] + tf.range(count), -1)
    to_cells, to_rows = RowPermutation.with_holes(tf.reshape(rows, [-1])), RowPermutation(steps.step * count + place)
    grid = tf.reshape(moved(x, to_cells, to_rows), [tf.size(steps.sizes), count, x.shape[1]])
    y, _, last_c, *_ = tf.raw_ops.CudnnRNNV3(
        input=grid, input_h=h, input_c=c, params=flat, sequence_lengths=lengths, is_training=gradient
    )
    size = matrices[1].shape[0]
    return [tf.gather(tf.reshape(last_c, [-1, size]), place), moved(tf.reshape(y, [-1, size]), to_rows, to_cells)]
