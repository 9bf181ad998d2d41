"""Rules for convolution, pooling and the Fourier transform. ONNX has the channels before the spatial axes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from tflayers.export.to_onnx.builder import RULES, Attributes, Builder, OnnxValue, Rule, Unsupported, translates
from tflayers.export.to_onnx.conv_products import conv_as_product

_WIDE_PADDING = 16  # frames. ONNX Runtime computes the outputs whose window overhangs one by one.


def _channels_first(b: Builder, at: Attributes, x: OnnxValue) -> OnnxValue:
    if not at["data_format"].endswith("C") or at["padding"] == "EXPLICIT":
        raise Unsupported("it slides with the channels first, or with explicit padding")
    return b("Transpose", x, perm=[0, x.rank - 1, *range(1, x.rank - 1)])


def _channels_last(b: Builder, y: OnnxValue, rank: int) -> OnnxValue:
    return b("Transpose", y, perm=[0, *range(2, rank), 1])


def _sliding(at: Attributes, x: OnnxValue, window: Sequence[int | None] = ()) -> dict[str, Any]:
    strides, rates = at["strides"][1:-1], at.get("dilations", [1] * x.rank)[1:-1]
    sliding = {"strides": strides, **({"dilations": rates} if max(rates) > 1 else {})}
    if at["padding"] != "SAME":
        return sliding | {"auto_pad": "VALID"}
    # ONNX Runtime's own "SAME" takes no dilation, and goes below 0 for a stride beyond the window.
    lengths, totals = (x.shape or ())[1:-1], []
    for length, size, stride, rate in zip(lengths, window, strides, rates, strict=True):
        if size is not None and (length is not None or stride == 1 or size == 1):
            totals.append(max((size - 1) * rate - ((length or 1) - 1) % stride, 0))
    if len(totals) == len(strides):
        return sliding | {"pads": [*(total // 2 for total in totals), *(total - total // 2 for total in totals)]}
    if max(rates) > 1 or any(stride > (size or 1) for size, stride in zip(window, strides, strict=True)):
        raise Unsupported("it slides with a dilation or with gaps, and with a padding that depends on the length")
    return sliding | {"auto_pad": "SAME_UPPER"}


def _filters(b: Builder, kernel: OnnxValue, rank: int) -> OnnxValue:
    return b("Transpose", kernel, perm=[rank - 1, rank - 2, *range(rank - 2)])


@translates("Conv2D", "Conv3D", "DepthwiseConv2dNative")
def _conv(b: Builder, at: Attributes, x: OnnxValue, kernel: OnnxValue) -> OnnxValue:
    *window, inputs, _ = kernel.shape or (None, None)
    if x.shape is None or x.shape[-1] is None or inputs is None:
        raise Unsupported("the number of its channels depends on the data")
    if (y := conv_as_product(b, at, x, kernel)) is not None:
        return y
    if at["op"] == "DepthwiseConv2dNative":
        kernel, inputs = b.reshape(kernel, [*(size or 0 for size in window), 1, -1]), 1
    sliding = _sliding(at, x, window)
    padded = x
    if max(sliding.get("pads", [0])) >= _WIDE_PADDING and "padded_convs" not in b.disabled:
        before, after = np.split(np.array(sliding.pop("pads")), 2)
        padded = replace(b("Pad", x, [0, *before, 0, 0, *after, 0]), shape=(None,) * x.rank)
    y = b("Conv", _channels_first(b, at, padded), _filters(b, kernel, x.rank), group=x.shape[-1] // inputs, **sliding)
    return _channels_last(b, y, x.rank)


@translates("Conv2DBackpropInput", "Conv3DBackpropInputV2")
def _transposed_conv(b: Builder, at: Attributes, shape: OnnxValue, kernel: OnnxValue, x: OnnxValue) -> OnnxValue:
    if at["padding"] != "VALID":
        raise Unsupported("it calls a transposed convolution with padding")
    y = b("ConvTranspose", _channels_first(b, at, x), _filters(b, kernel, x.rank), **_sliding(at, x))
    y = _channels_last(b, y, x.rank)
    # A stride beyond the filter leaves frames at the end that nothing is added to.
    return b("Pad", y, b.joined([0] * x.rank, b("Sub", b.long(shape), b("Shape", y))))


@translates("MaxPool", "MaxPool3D", "AvgPool", "AvgPool3D")
def _pool(b: Builder, at: Attributes, x: OnnxValue) -> OnnxValue:
    op = "MaxPool" if at["op"].startswith("Max") else "AveragePool"
    window = at["ksize"][1:-1]
    y = b(op, _channels_first(b, at, x), kernel_shape=window, **_sliding(at, x, window))
    if op == "MaxPool":  # TensorFlow's never gives -inf
        y = b("Max", y, b.like(x, float(np.finfo(x.dtype).min)))
    return _channels_last(b, y, x.rank)


class Complex(NamedTuple):
    """ONNX Runtime has no complex tensors. Ops that only move elements run on each part."""

    real: OnnxValue
    imaginary: OnnxValue


ON_EACH_PART = (
    "Identity StopGradient EnsureShape Reshape Transpose ExpandDims Squeeze StridedSlice Slice Pad PadV2 GatherV2 "
    "SelectV2 ConcatV2 Pack BroadcastTo Fill ZerosLike Tile AddV2 Sub Neg Sum Mean"
).split()

OF_COMPLEX: dict[str, Rule] = {
    "ComplexAbs": lambda b, at, x: b("Sqrt", b("Add", *(b("Mul", part, part) for part in x))),
    "Real": lambda b, at, x: x.real,
    "Imag": lambda b, at, x: x.imaginary,
    "Conj": lambda b, at, x: Complex(x.real, b("Neg", x.imaginary)),
    "Shape": lambda b, at, x: RULES["Shape"](b, at, x.real),
    "Cast": lambda b, at, x: x if at["DstT"] == np.complex64 else b.cast(x.real, at["DstT"]),
    "Mul": lambda b, at, x, y: Complex(
        b("Sub", b("Mul", x.real, y.real), b("Mul", x.imaginary, y.imaginary)),
        b("Add", b("Mul", x.real, y.imaginary), b("Mul", x.imaginary, y.real)),
    ),
}


@translates("Complex")
def _complex(b: Builder, at: Attributes, real: OnnxValue, imaginary: OnnxValue) -> Complex:
    return Complex(real, imaginary)


@translates("RFFT")
def _fourier(b: Builder, at: Attributes, x: OnnxValue, length: OnnxValue) -> Complex:
    """A matrix multiplication with sines and cosines, which takes any size and needs no op that a runtime may lack."""
    (size,) = length.constant()
    samples = min(size, x.shape[-1] or size) if x.shape else size
    angles = 2 * np.pi / size * (np.arange(samples)[:, None] * np.arange(size // 2 + 1) % size)
    x = b("Slice", x, [0], [samples], [-1])
    return Complex(*(b("MatMul", x, b.constant(wave, x.dtype)) for wave in (np.cos(angles), -np.sin(angles))))
