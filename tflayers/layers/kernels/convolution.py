"""Picks the TensorFlow op for a convolution. Each choice has a gradient on every device."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tflayers.layers.core.value import sizes
from tflayers.layers.kernels import conv_gradients, winograd
from tflayers.layers.kernels.sliding_window import Window, taps
from tflayers.layers.kernels.weight_padding import add_bias
from tflayers.lazy import tf

# Beyond this, one op for each group costs more than one for each place in the window.
_MAX_SPLIT_GROUPS = 16


def takes_same_padding(windows: Sequence[Window], in_per_group: int, groups: int) -> bool:
    """Whether `convolve` can pad by itself. If not, it must be called with "VALID"."""
    dilated = any(window.span > window.size for window in windows)
    return not dilated and (groups <= _MAX_SPLIT_GROUPS or _is_depthwise(windows, in_per_group, groups))


def _is_depthwise(windows: Sequence[Window], in_per_group: int, groups: int) -> bool:
    return groups > 1 and in_per_group == 1 and len(windows) < 3 and len({window.stride for window in windows}) == 1


def convolve(
    x: tf.Tensor,
    kernel: tf.Tensor,
    bias: tf.Tensor | None,
    windows: Sequence[Window],
    padding: str,
    groups: int,
    *,
    own_gradients: bool = False,
    tall: bool = False,
    minimal: bool = False,
) -> tf.Tensor:
    """`x` is [N, spatial, in] and `kernel` [spatial, in / groups, out]."""
    *_, in_per_group, outputs = kernel.shape

    def undilated(x: tf.Tensor, windows: Sequence[Window], padding: str) -> tf.Tensor:
        depthwise, weights = _is_depthwise(windows, in_per_group, groups), kernel
        strides = [window.stride for window in windows]
        if max(strides) > 1 and all(window.size == 1 for window in windows):
            # With strides, oneDNN gets the gradient of a filter of one place wrong.
            x, strides = x[(slice(None), *(slice(None, None, stride) for stride in strides))], [1] * len(strides)
        if minimal and groups == 1 and strides == [1] and winograd.pays_for(weights):
            return add_bias(winograd.conv1d(x, weights, padding), bias)
        # oneDNN's gradient of a depthwise filter is twenty times slower if the filter is wide than if it is tall.
        added = 2 if depthwise and tall else 1
        if len(windows) == 1:
            # The depthwise op wants equal strides. On an axis of size 1, any stride gives one step.
            x, weights = tf.expand_dims(x, added), tf.expand_dims(weights, added - 1)
            strides = [strides[0] if depthwise else 1, *strides]
        op = tf.nn.conv3d if len(windows) == 3 else tf.nn.conv2d
        if depthwise:
            weights = tf.reshape(weights, [*weights.shape[:2], groups, outputs // groups])
            y = tf.nn.depthwise_conv2d(x, weights, [1, *strides, 1], padding)
        elif groups == 1 and own_gradients and strides == [1, 1]:
            y = conv_gradients.conv2d(x, weights, padding)
        elif groups == 1:
            y = op(x, weights, [1, *strides, 1], padding)
        else:
            pairs = zip(tf.split(x, groups, -1), tf.split(weights, groups, -1), strict=True)
            y = tf.concat([op(part, own, [1, *strides, 1], padding) for part, own in pairs], -1)
        # Directly after the conv, where oneDNN fuses it.
        y = add_bias(y, bias)
        return tf.squeeze(y, [added]) if len(windows) == 1 else y

    if takes_same_padding(windows, in_per_group, groups):
        return undilated(x, windows, padding)
    dense = [replace(window, dilation=1) for window in windows]
    if takes_same_padding(dense, in_per_group, groups) and all(window.stride == 1 for window in windows):
        # The CPU has no gradient for a dilated conv. Taking every n-th frame as a sequence of its own needs none.
        rates = [window.dilation if window.size > 1 else 1 for window in windows]
        return tf.nn.with_space_to_batch(x, rates, "VALID", lambda part, *_, **__: undilated(part, dense, "VALID"))
    return _by_taps(x, kernel, bias, windows, groups)


def convolve_at_once(
    x: tf.Tensor, kernel: tf.Tensor, bias: tf.Tensor | None, windows: Sequence[Window], padding: str, groups: int
) -> tf.Tensor:
    """`convolve` for other runtimes, whose one op takes groups and dilation."""
    if len(windows) == 3 and any(window.span > window.size for window in windows):
        return _by_taps(x, kernel, bias, windows, groups)  # TensorFlow infers a wrong shape for its op
    if len(windows) == 3:
        return convolve(x, kernel, bias, windows, padding, groups)
    lead = [1] * (3 - len(windows))
    strides, rates = ([*lead, *values, 1] for values in zip(*((w.stride, w.dilation) for w in windows), strict=True))
    x, kernel = (tf.expand_dims(x, 1), tf.expand_dims(kernel, 0)) if len(windows) == 1 else (x, kernel)
    if _is_depthwise(windows, kernel.shape[-2], groups):
        kernel = tf.reshape(kernel, [*kernel.shape[:2], groups, -1])
        op = tf.raw_ops.DepthwiseConv2dNative
    else:
        op = tf.raw_ops.Conv2D
    y = op(input=x, filter=kernel, strides=strides, padding=padding, dilations=rates)
    y = add_bias(y, bias)
    return tf.squeeze(y, [1]) if len(windows) == 1 else y


def _by_taps(
    x: tf.Tensor, kernel: tf.Tensor, bias: tf.Tensor | None, windows: Sequence[Window], groups: int
) -> tf.Tensor:
    *_, in_per_group, outputs = kernel.shape
    views = taps(x, windows)
    weights = tf.unstack(tf.reshape(kernel, [-1, in_per_group, groups, outputs // groups]))
    if in_per_group == 1 and outputs == groups:
        y = tf.add_n([view * tf.reshape(tap, [groups]) for view, tap in zip(views, weights, strict=True)])
    else:
        grouped = [tf.reshape(view, [-1, groups, in_per_group]) for view in views]
        y = tf.add_n([tf.einsum("ngi,igo->ngo", view, tap) for view, tap in zip(grouped, weights, strict=True)])
        y = tf.reshape(y, [*sizes(views[0])[:-1], outputs])
    return y if bias is None else y + bias
