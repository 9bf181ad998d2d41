"""Weights with a few more columns, so that their rows are not a power of two apart.

On a CPU, a matrix multiplication reads them column by column. At such a distance all rows fall into the same few sets
of the cache, and on one core it takes up to twice as long.
"""

from __future__ import annotations

from tflayers.layers.core.target import Target
from tflayers.lazy import tf

SPACED = "spaced"  # the name scope of a spaced multiplication that is also right without its further columns
_CACHE_LINE, _CLASHING = 16, 256  # floats
_PART, _MOST_PARTS = 200_000, 2  # the floats of one part, and the parts


def spaced_width(target: Target, columns: int) -> int:
    clashes = columns % _CLASHING == 0 and target.processor != "gpu" and target.uses("spaced_weights")
    return columns + _CACHE_LINE * clashes


def split_widths(target: Target, rows: int, columns: int) -> list[int]:
    """The parts in which a recurrent step should multiply by a matrix of about the size of a core's cache.

    oneDNN shares such a matrix out among the cores, which must then wait for each other in every step. It leaves each
    part to one core. A larger matrix is worth that wait.
    """
    count = -(-rows * columns // _PART)
    if not (target.processor == "onednn" and target.uses("split_weights") and count <= _MOST_PARTS):
        return [columns]
    width = spaced_width(target, -(-columns // (count * _CACHE_LINE)) * _CACHE_LINE)
    return [min(width, columns - start) for start in range(0, columns, width)]


def widened(tensor: tf.Tensor, columns: int) -> tf.Tensor:
    """With zeros at the end of its last axis, which gets that size."""
    missing = columns - tensor.shape[-1]
    return tf.pad(tensor, [*[[0, 0]] * (tensor.shape.rank - 1), [0, missing]]) if missing else tensor


def add_bias(y: tf.Tensor, bias: tf.Tensor | None) -> tf.Tensor:
    return y if bias is None else tf.nn.bias_add(y, bias)


def sliced(matrix: tf.Tensor, begin: object, size: object, shape: list[int | None]) -> tf.Tensor:
    """`tf.slice`, whose result is known to have that `shape`."""
    part = tf.slice(matrix, begin, size)
    part.set_shape(shape)  # unlike ensure_shape, it adds no op to a loop's step
    return part


def narrowed(matrix: tf.Tensor, columns: int) -> tf.Tensor:
    return matrix if matrix.shape[1] == columns else sliced(matrix, [0, 0], [-1, columns], [matrix.shape[0], columns])


def spaced_projection(target: Target, x: tf.Tensor, weights: tf.Tensor, bias: tf.Tensor | None) -> tf.Tensor:
    """`x weights + bias`, followed by any columns of zeros that make it faster."""
    width = spaced_width(target, weights.shape[1])
    return add_bias(tf.matmul(x, widened(weights, width)), None if bias is None else widened(bias, width))
