"""A 2D conv with stride 1, and gradients that are faster than TensorFlow's own where it runs without oneDNN.

Those write a copy of every window to memory. Here the input's gradient is a conv with the turned kernel, and the
kernel's is one matrix multiplication for each place in the window.
"""

from __future__ import annotations

from collections.abc import Callable

from tflayers.layers.kernels.custom_gradient import with_custom_gradient
from tflayers.lazy import tf

# With fewer inputs, the windows' copy is small. With more outputs, the matrix multiplication after it outweighs it.
_LEAST_INPUTS, _MOST_OUTPUTS = 8, 64


def conv2d(x: tf.Tensor, kernel: tf.Tensor, padding: str) -> tf.Tensor:
    """As `tf.nn.conv2d(x, kernel, 1, padding)`."""
    *window, inputs, outputs = kernel.shape
    if inputs < _LEAST_INPUTS or window == [1, 1]:
        return tf.nn.conv2d(x, kernel, 1, padding)
    pads = [((size - 1) // 2, size // 2) if padding == "SAME" else (0, 0) for size in window]

    def with_gradient(x: tf.Tensor, kernel: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], list[tf.Tensor]]]:
        def gradients(given: tf.Tensor) -> list[tf.Tensor]:
            given = tf.convert_to_tensor(given)
            turned = tf.transpose(tf.reverse(kernel, [0, 1]), [0, 1, 3, 2])
            rest = [[size - 1 - left, size - 1 - right] for size, (left, right) in zip(window, pads, strict=True)]
            d_x = tf.nn.conv2d(given, turned, 1, [[0, 0], *rest, [0, 0]])
            if 1 not in window and outputs > _MOST_OUTPUTS:
                return [d_x, tf.compat.v1.nn.conv2d_backprop_filter(x, kernel.shape, given, [1] * 4, padding)]
            with tf.control_dependencies([given]):  # or the copy would be made in the forward pass, and held until now
                padded = tf.pad(x, [(0, 0), *pads, (0, 0)])
            return [d_x, _kernel_gradient(padded, given, *window)]

        return tf.nn.conv2d(x, kernel, 1, padding), gradients

    return with_custom_gradient(with_gradient, x, kernel)


def _kernel_gradient(padded: tf.Tensor, given: tf.Tensor, height: int, width: int) -> tf.Tensor:
    """Once both grids have one size, a place in the window is a shift of the rows, which needs no copy."""
    inputs, outputs, columns = padded.shape[3], given.shape[3], tf.shape(padded)[2]
    rows = tf.reshape(padded, [-1, inputs])
    given = tf.reshape(tf.pad(given, [(0, 0), (0, height - 1), (0, width - 1), (0, 0)]), [-1, outputs])
    count = tf.maximum(tf.shape(rows)[0] - (height - 1) * columns - (width - 1), 0)
    size = tf.stack([count, -1])
    by_output = tf.transpose(tf.slice(given, [0, 0], size))
    shifts = tf.reshape(tf.range(height)[:, None] * columns + tf.range(width), [-1, 1])
    begins = tf.unstack(tf.minimum(shifts, tf.shape(rows)[0]) * [1, 0], height * width)
    places = [tf.matmul(by_output, tf.slice(rows, begin, size)) for begin in begins]
    return tf.reshape(tf.transpose(tf.stack(places), [0, 2, 1]), [height, width, inputs, outputs])
