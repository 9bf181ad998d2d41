"""A 1D convolution with fewer multiplications, by Winograd's minimal filtering (Lavin and Gray, 2016).

A tile of 8 frames and the filter are evaluated, as polynomials, at 8 points. The products at those points give
`9 - size` output frames. So a filter of size 5 takes 8 matrix multiplications for 4 frames, instead of 20.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tflayers.layers.core.value import sizes
from tflayers.layers.kernels.weight_padding import sliced
from tflayers.lazy import tf

_POINTS = np.array([0, 1, -1, 2, -2, 0.5, -0.5])  # and infinity. With these, rounding errors stay small.
_TILE = len(_POINTS) + 1
_LEAST_CHANNELS = 192  # with fewer, the transforms cost more than they save


def pays_for(kernel: tf.Tensor) -> bool:
    size, inputs, outputs = kernel.shape
    return bool(3 <= size <= 5 and min(inputs, outputs) >= _LEAST_CHANNELS)


def conv1d(x: tf.Tensor, kernel: tf.Tensor, padding: str) -> tf.Tensor:
    """As `tf.nn.conv1d(x, kernel, 1, padding)`. But a NaN reaches the whole tile, which only training can accept."""
    (rows, length, inputs), (size, _, outputs) = sizes(x), kernel.shape
    left, out_length = ((size - 1) // 2, length) if padding == "SAME" else (0, length - size + 1)
    step = _TILE + 1 - size
    tiles = (out_length + step - 1) // step
    width = tiles * step + size - 1
    padded = tf.pad(x, [[0, 0], [left, width - length - left], [0, 0]])
    firsts = tf.reshape(tf.range(rows)[:, None] * width + tf.range(tiles) * step, [-1])
    windows = tf.gather(tf.reshape(padded, [-1, inputs]), tf.range(_TILE)[:, None] + firsts)
    products = tf.matmul(_mixed(np.linalg.inv(_powers(_TILE)).T, windows), _mixed(_powers(size), kernel))
    y = tf.transpose(_mixed(_powers(step).T, products), [1, 0, 2])
    return sliced(tf.reshape(y, [rows, tiles * step, outputs]), [0, 0, 0], [-1, out_length, -1], [None, None, outputs])


def _powers(count: int) -> NDArray[np.float64]:
    """Evaluates a polynomial with that many coefficients at each point."""
    return np.vstack([np.vander(_POINTS, count, increasing=True), np.eye(count)[-1]])


def _mixed(matrix: NDArray[Any], x: tf.Tensor) -> tf.Tensor:
    """`matrix` times `x`, along the first of its three axes."""
    flat = tf.matmul(tf.constant(matrix, x.dtype), tf.reshape(x, [matrix.shape[1], -1]))
    return tf.reshape(flat, [len(matrix), -1, x.shape[2]])
