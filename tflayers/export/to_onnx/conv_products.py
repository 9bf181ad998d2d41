"""Convolutions along one axis as matrix multiplications, which keep the channels last and can be quantised."""

from __future__ import annotations

from tflayers.export.to_onnx.builder import Attributes, Builder, OnnxValue

_THIN = 32  # values in a window. ONNX Runtime's own op then takes longer to reorder its result than to compute it.
_LEAST_PAIRED = 128  # channels. With fewer, the further copies cost more than the multiplication that they save.


def conv_as_product(b: Builder, at: Attributes, x: OnnxValue, kernel: OnnxValue) -> OnnxValue | None:
    """For `x` [batch, 1, time, channels]. None if the op `Conv` is better."""
    if at["op"] != "Conv2D" or at["data_format"] != "NHWC" or kernel.value is None or x.shape is None:
        return None
    (height, size, inputs, outputs), stride, rate = kernel.value.shape, at["strides"][2], at["dilations"][2]
    is_padded = at["padding"] != "VALID"
    if (height, x.shape[1], x.shape[3]) != (1, 1, inputs) or (is_padded and (at["padding"], stride) != ("SAME", 1)):
        return None
    is_quantized, is_paired = b.quantizes(kernel), (size, stride, rate) == (3, 2, 1) and inputs >= _LEAST_PAIRED
    if not is_quantized and ("conv_products" in b.disabled or not (is_paired or size * inputs <= _THIN)):
        return None
    if is_quantized and stride > 1:
        b.strided.add(b.scope)
    reach = (size - 1) * rate
    x = b("Pad", x, [0, 0, reach // 2, 0, 0, 0, reach - reach // 2, 0]) if is_padded else x
    count = b("Max", b("Div", b("Add", b.size(x, 2), [stride - 1 - reach]), [stride]), [0])
    if is_paired and not is_quantized:
        return _in_pairs(
            b, x, [b("Gather", b("Squeeze", kernel, [0]), b.constant(n, "int64")) for n in range(3)], count
        )
    starts = b("Unsqueeze", b("Mul", b.range(count), [stride]), [1])
    windows = b("Gather", x, b("Add", starts, range(0, reach + 1, rate)), axis=2)
    rows = b.reshape(windows, b.joined(b.size(x, 0), [1], count, [size * inputs]))
    return b("MatMul", rows, b.reshape(kernel, [size * inputs, outputs]))


def _in_pairs(b: Builder, x: OnnxValue, taps: list[OnnxValue], count: OnnxValue) -> OnnxValue:
    """Two neighbouring windows of size 3 and stride 2 share a frame, so five multiplications do the work of six.

    With the frames a to e, they are (a - c) W0 + b W1 + c (W0 + W2) and (e - c) W2 + d W1 + c (W0 + W2). Each reads
    only its own window, so padding reaches no other output than before.
    """
    (inputs, outputs), batch = b.constants[taps[0].name].shape, b.size(x, 0)
    pairs, last = b("Div", b("Add", count, [1]), [2]), b("Sub", b.size(x, 2), [1])

    def frames(first: int, step: int, number: OnnxValue) -> OnnxValue:
        places = b("Min", b("Add", b("Mul", b.range(number), [step]), [first]), last)
        return b("Reshape", b("Gather", x, places, axis=2), [-1, inputs])

    shared = frames(2, 4, pairs)
    common = b("MatMul", shared, b("Add", taps[0], taps[2]))
    halves = (b("Gemm", b("Sub", frames(2 * tap, 4, pairs), shared), taps[tap], common) for tap in (0, 2))
    both = b.reshape(b("Concat", *halves, axis=1), b.joined(batch, b("Mul", pairs, [2]), [outputs]))
    outer = b("Reshape", b("Slice", both, [0], count, [1]), [-1, outputs])
    return b.reshape(b("Gemm", frames(1, 2, count), taps[1], outer), b.joined(batch, [1], count, [outputs]))
