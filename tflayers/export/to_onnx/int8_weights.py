"""Weights of 8 bits, from ONNX Runtime's quantiser, and the ops that multiply by them."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx
from onnxruntime.quantization.quant_utils import quantize_nparray

from tflayers.export.quantization import THIN
from tflayers.export.to_onnx.builder import Builder, OnnxValue
from tflayers.export.to_onnx.rewriting import GraphView, attributes_of
from tflayers.runtime.batch import Array

MICROSOFT = "com.microsoft"  # the domain of ONNX Runtime's own ops
_STORED_ONLY = {"Conv": (1,), "GRU": (1, 2), "Gather": (0,)}  # their inputs that are weights
_LARGE = 2**18  # weights. Beyond this, a scale for each frame adds little to the time of the multiplication.
_LEAST_STEP = 1e-30


class Int8Weights:
    """A rewrite. Activations get their scales when they are computed, some for all frames at once.

    So the graph must see one sequence at a time.
    """

    def __init__(self, b: Builder) -> None:
        self._b = b
        self._done: dict[tuple[str, int], tuple[OnnxValue, Array]] = {}

    def __call__(self, view: GraphView, node: onnx.NodeProto) -> OnnxValue | Sequence[OnnxValue] | None:
        b, inputs = self._b, view.inputs(node)
        if node.op_type == "MatMul" and b.quantizes(inputs[1]) and inputs[1].rank == 2:
            if len(b.constants[inputs[1].name]) <= THIN:
                return None
            return self._product(inputs[0], inputs[1], is_conv=b.scope.rpartition("/")[2].startswith("Conv2D"))
        if node.op_type == "LSTM" and any(map(b.quantizes, inputs[1:3])) and all(map(b.is_weight, inputs[1:3])):
            return self._lstm(node, *inputs)
        for at in _STORED_ONLY.get(node.op_type, ()):
            if b.quantizes(inputs[at]) and inputs[at].rank > 1:
                node.input[at] = self._restored(inputs[at], 2 if node.op_type == "GRU" else 1).name
        return None

    def _product(self, x: OnnxValue, weights: OnnxValue, *, is_conv: bool) -> OnnxValue:
        """A convolution often reads frames that are not normalised. With one scale, the quiet ones would be lost."""
        b, (whole, scales) = self._b, self._columns(weights)
        if is_conv or b.constants[whole.name].size > _LARGE:
            return self._by_frame(x, whole, scales)
        # ONNX Runtime fuses these ops, and a bias after them, into one.
        rounded, scale, zero = b.several("DynamicQuantizeLinear", [x], [np.uint8, np.float32, np.uint8])
        (sums,) = b.several("MatMulInteger", [rounded, whole, zero], [np.int32])
        return b("Mul", b.cast(sums, np.float32), b("Mul", scale, b.constant(scales, np.float32)))

    def _by_frame(self, x: OnnxValue, whole: OnnxValue, scales: Array) -> OnnxValue:
        """Each frame has its own scale and zero. The runtime's op takes only one, so they are applied after it."""
        b, (inputs, outputs) = self._b, self._b.constants[whole.name].shape
        rows, zero = b("Reshape", x, [-1, inputs]), b.like(x, 0)
        low, high = b("Min", b("ReduceMin", rows, [1]), zero), b("Max", b("ReduceMax", rows, [1]), zero)
        step = b("Max", b("Div", b("Sub", high, low), b.like(x, 255)), b.like(x, _LEAST_STEP))
        offset = b("Round", b("Div", b("Neg", low), step))
        per_row = (b("Reshape", one, [-1]) for one in (step, b.cast(offset, np.uint8)))
        (rounded,) = b.several("QuantizeLinear", [rows, *per_row], [np.uint8], axis=0)
        factors = b.like(x, 1), b.constant(scales, np.float32)
        (y,) = b.several("MatMulIntegerToFloat", [rounded, whole, *factors], [np.float32], domain=MICROSOFT)
        sums = b.constant(-b.constants[whole.name].sum(0, keepdims=True) * scales, np.float32)
        y = b("Mul", b("Gemm", offset, sums, y), step)
        return b.reshape(y, b.joined(b("Shape", x, end=-1), [outputs]))

    def _lstm(self, node: onnx.NodeProto, x: OnnxValue, *others: OnnxValue) -> list[OnnxValue]:
        b, matrices, scales = self._b, [], []
        for weights in others[:2]:
            whole, own = self._along(b("Squeeze", weights, [0]), 0)
            matrices.append(b("Unsqueeze", b("Transpose", whole, perm=[1, 0]), [0]))
            scales += [b.constant(own[None], np.float32), b.constant(np.zeros_like(own[None]), np.int8)]
        inputs = [x, *matrices, *others[2:], None, *scales]
        return b.several("DynamicQuantizeLSTM", inputs, [x.dtype] * 3, domain=MICROSOFT, **attributes_of(node))

    def _restored(self, weights: OnnxValue, leading: int) -> OnnxValue:
        """Only the file is smaller: the runtime makes floats of them again when it loads it."""
        b, shape = self._b, self._b.constants[weights.name].shape
        rows = weights if len(shape) == 2 else b.reshape(weights, [int(np.prod(shape[:leading])), -1])
        whole, scales = self._along(rows, 0)
        unfolded = OnnxValue(whole.name, whole.dtype)
        return b.reshape(b("Mul", b.cast(unfolded, np.float32), b.constant(scales[:, None], np.float32)), shape)

    def _columns(self, weights: OnnxValue) -> tuple[OnnxValue, Array]:
        """A tied embedding is the transpose of the last layer's weights, and both then share their integers."""
        b, step = self._b, self._b.folded.get(weights.name)
        if step is None or step.op_type != "Transpose" or attributes_of(step)["perm"] != [1, 0]:
            return self._along(weights, 1)
        rows, scales = self._along(b.values[step.input[0]], 0)
        return b("Transpose", rows, perm=[1, 0]), scales

    def _along(self, weights: OnnxValue, axis: int) -> tuple[OnnxValue, Array]:
        """A matrix's integers, and a scale for each index on `axis`."""
        if (key := (weights.name, axis)) not in self._done:
            whole, scales = _quantized(self._b.constants[weights.name].swapaxes(0, axis))
            self._done[key] = self._b.constant(whole.swapaxes(0, axis), np.int8), scales
        return self._done[key]


def _quantized(rows: Array) -> tuple[Array, Array]:
    """The integers, and a scale for each row.

    Without VNNI, an x86 CPU multiplies two neighbouring weights by a byte each, and adds both in 16 bits. So that this
    cannot saturate, the sum of such a pair stays within ±128.
    """
    pairs = np.add.reduceat(rows, np.arange(0, rows.shape[1], 2), axis=1)
    scales = np.maximum(np.maximum(np.abs(rows).max(1), np.abs(pairs).max(1)) / 127, _LEAST_STEP).astype(np.float32)
    return quantize_nparray(onnx.TensorProto.INT8, rows, scales[:, None], np.int8(0)), scales
