"""Convolution, pooling and padding of one unpadded sequence, as plain NumPy loops over the documented rules."""

import math

import numpy as np


def _each(value, count):
    return tuple(value) if isinstance(value, tuple | list) else (value,) * count


def _steps_and_left(length, span, stride, padding, dynamic):
    if padding in ("same", "same_static"):
        steps = math.ceil(length / stride)
        if padding == "same_static" and dynamic:
            return steps, max(0, (span - stride) // 2)
        return steps, max(0, (steps - 1) * stride + span - length) // 2
    left = 0 if padding == "valid" else padding
    return max(0, math.ceil((length + 2 * left - span + 1) / stride)), left


def _slide(x, size, strides, dilation_rate, padding, dynamic):
    """The output's spatial shape, and for each step the pairs (place in the window, real frame that it sees)."""
    count = len(size)
    lengths, strides, rates = x.shape[-count - 1 : -1], _each(strides, count), _each(dilation_rate, count)
    spans = [(k - 1) * rate + 1 for k, rate in zip(size, rates, strict=True)]
    shape, lefts = zip(
        *map(_steps_and_left, lengths, spans, strides, _each(padding, count), _each(dynamic, count)), strict=True
    )
    seen = {}
    for step in np.ndindex(*shape):
        frames = {tap: np.multiply(step, strides) + np.multiply(tap, rates) - lefts for tap in np.ndindex(*size)}
        seen[step] = [(tap, x[..., *at, :]) for tap, at in frames.items() if ((at >= 0) & (at < lengths)).all()]
    return (*x.shape[: -count - 1], *shape), seen


def conv(x, weights, bias=0, *, padding, strides=1, dilation_rate=1, groups=1, dynamic=True):
    """`x` is [other axes, spatial axes, features]. `dynamic` says which spatial axes are."""
    *size, inputs, outputs = weights.shape
    shape, seen = _slide(x, size, strides, dilation_rate, padding, dynamic)
    dense, share = np.zeros((*size, inputs * groups, outputs)), outputs // groups
    for group in range(groups):
        columns = slice(group * share, (group + 1) * share)
        dense[..., group * inputs : (group + 1) * inputs, columns] = weights[..., columns]
    y = np.zeros((*shape, outputs))
    for step, pairs in seen.items():
        y[..., *step, :] = sum(frame @ dense[tap] for tap, frame in pairs)
    return y + bias


def pool(x, *, mode, pool_size, padding="valid", strides=None, dilation_rate=1, dynamic=True):
    shape, seen = _slide(x, pool_size, strides or pool_size, dilation_rate, padding, dynamic)
    y = np.zeros((*shape, x.shape[-1]))
    for step, pairs in seen.items():
        if frames := [frame for _, frame in pairs]:
            count = len(frames) if padding == "same" else math.prod(pool_size)
            y[..., *step, :] = np.max(frames, 0) if mode == "max" else np.sum(frames, 0) / count
    return y


def transposed_conv(x, weights, bias=0, *, strides=None, padding="same", remove_padding=0, output_padding=None):
    """`weights` is [spatial axes, out, in]."""
    *size, outputs, _ = weights.shape
    count = len(size)
    lengths, strides = x.shape[-count - 1 : -1], _each(strides or size, count)
    shape, lefts = [], []
    for length, k, stride, removed, extra in zip(
        lengths, size, strides, _each(remove_padding, count), _each(output_padding, count), strict=True
    ):
        reach = (length - 1) * stride + k
        if extra is None:
            total = length * stride if padding == "same" else max(reach, length * stride)
        else:
            total = reach + extra - (2 * (k // 2) if padding == "same" else 0)
        shape.append(max(0, total - 2 * removed))
        lefts.append(max(0, reach - total) // 2 + removed)
    y = np.zeros((*x.shape[: -count - 1], *shape, outputs))
    for frame in np.ndindex(*lengths):
        for tap in np.ndindex(*size):
            at = np.multiply(frame, strides) + tap - lefts
            if ((at >= 0) & (at < shape)).all():
                y[..., *at, :] += x[..., *frame, :] @ weights[tap].T
    return y + bias


def pad(x, amounts, mode="constant", value=0):
    """`amounts` maps an axis to (left, right)."""
    for axis, sides in amounts.items():
        widths = [sides if other == axis else (0, 0) for other in range(x.ndim)]
        if mode == "constant" or not x.size:
            x = np.pad(x, widths, constant_values=value)
        else:
            x = np.pad(x, widths, {"replication": "edge", "circular": "wrap"}.get(mode, mode))
    return x


def read(x, index):
    """`x[index]`, and zeros outside `x`."""
    index = np.asarray(index, int)
    return pad(x, {0: (0, 1)})[np.where((index >= 0) & (index < len(x)), index, -1)]
