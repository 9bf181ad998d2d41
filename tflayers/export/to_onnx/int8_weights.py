"""Weights of 8 bits, from ONNX Runtime's quantiser, and the ops that multiply by them."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx
from onnxruntime.quantization.quant_utils import quantize_nparray

from tflayers.export.quantization import THIN
from tflayers.export.to_onnx.builder import MICROSOFT, Builder, OnnxValue
from tflayers.export.to_onnx.rewriting import GraphView, attributes_of
from tflayers.runtime.batch import Array

_STORED_ONLY = {"Conv": (1,), "GRU": (1, 2), "Gather": (0,)}  # their inputs that are weights
_LARGE = 2**18  # weights. Beyond this, a scale for each frame adds little to the time of the multiplication.
# In a stack of strided convolutions, as on samples, the weights' errors add up. So those get a second byte.
_DEEP_STACK = 3
_PEAK = 2.5  # a frame's largest value, in units of the largest gain
_LEAST_GAIN = 0.25  # of the median. Dividing by a smaller one would make that channel's bias large.
_LEAST_STEP = 1e-30


class Int8Weights:
    """A rewrite. Activations get their scales when they are computed, some for all frames at once.

    So the graph must see one sequence at a time.
    """

    def __init__(self, b: Builder) -> None:
        self._b = b
        self._done: dict[tuple[str, int], tuple[OnnxValue, Array]] = {}
        self._inverse_gains: dict[str, OnnxValue] = {}  # one for each norm, so that the runtime rounds its result once

    def __call__(self, view: GraphView, node: onnx.NodeProto) -> OnnxValue | Sequence[OnnxValue] | None:
        b, inputs = self._b, view.inputs(node)
        if node.op_type == "MatMul" and b.quantizes(inputs[1]) and inputs[1].rank == 2:
            if len(b.constants[inputs[1].name]) <= THIN:
                return None
            x, weights = self._with_gains_moved(view, *inputs)
            return self._product(x, weights, is_conv=b.scope.rpartition("/")[2].startswith("Conv2D"))
        if node.op_type == "LSTM" and any(map(b.quantizes, inputs[1:3])) and all(map(b.is_weight, inputs[1:3])):
            return self._lstm(node, *inputs)
        for at in _STORED_ONLY.get(node.op_type, ()):
            if b.quantizes(inputs[at]) and inputs[at].rank > 1:
                node.input[at] = self._restored(inputs[at], 2 if node.op_type == "GRU" else 1).name
        return None

    def _with_gains_moved(self, view: GraphView, x: OnnxValue, weights: OnnxValue) -> tuple[OnnxValue, OnnxValue]:
        """A norm's gains make a few channels so large that rounding loses the others. The weights take them instead."""
        b, source, matrix = self._b, view.producers.get(x.name), self._b.constants[weights.name]
        while source is not None and source.op_type == "Reshape":
            source = view.producers.get(source.input[0])
        if source is None or source.op_type != "LayerNormalization" or matrix.size <= _LARGE or self._tied(weights):
            return x, weights
        gains = np.abs(b.constants[source.input[1]])
        if len(gains) != len(matrix) or not 0 < (usual := np.median(gains)) < np.inf:
            return x, weights
        moved = np.maximum(gains / usual, _LEAST_GAIN)
        scaled = matrix * moved[:, None]
        if not _rounding_error(gains / moved, scaled) < _rounding_error(gains, matrix):
            return x, weights
        inverse = self._inverse_gains.setdefault(source.input[1], b.constant(1 / moved, np.float32))
        return b("Mul", x, inverse), b.constant(scaled, np.float32)

    def _product(self, x: OnnxValue, weights: OnnxValue, *, is_conv: bool) -> OnnxValue:
        """A convolution often reads frames that are not normalised. With one scale, the quiet ones would be lost."""
        b, (whole, scales) = self._b, self._columns(weights)
        if b.scope in b.strided and len(b.strided) >= _DEEP_STACK:
            rest = b.constant(b.constants[weights.name] - b.constants[whole.name] * scales, np.float32)
            return self._by_frame(x, (whole, scales), self._along(rest, 1))
        if is_conv or b.constants[whole.name].size > _LARGE:
            return self._by_frame(x, (whole, scales))
        # ONNX Runtime fuses these ops, and a bias after them, into one.
        rounded, scale, zero = b.several("DynamicQuantizeLinear", [x], [np.uint8, np.float32, np.uint8])
        (sums,) = b.several("MatMulInteger", [rounded, whole, zero], [np.int32])
        return b("Mul", b.cast(sums, np.float32), b("Mul", scale, b.constant(scales, np.float32)))

    def _by_frame(self, x: OnnxValue, *terms: tuple[OnnxValue, Array]) -> OnnxValue:
        """Each frame has its own scale and zero. The runtime's op takes only one, so they are applied after it.

        The weights are the sum of the `terms`, each of integers and their scales.
        """
        b, (inputs, outputs) = self._b, self._b.constants[terms[0][0].name].shape
        rows, zero = b("Reshape", x, [-1, inputs]), b.like(x, 0)
        low, high = b("Min", b("ReduceMin", rows, [1]), zero), b("Max", b("ReduceMax", rows, [1]), zero)
        step = b("Max", b("Div", b("Sub", high, low), b.like(x, 255)), b.like(x, _LEAST_STEP))
        offset = b("Round", b("Div", b("Neg", low), step))
        per_row = (b("Reshape", one, [-1]) for one in (step, b.cast(offset, np.uint8)))
        (rounded,) = b.several("QuantizeLinear", [rows, *per_row], [np.uint8], axis=0)
        products = []
        for whole, scales in terms:
            operands = [rounded, whole, b.like(x, 1), b.constant(scales, np.float32)]
            products += b.several("MatMulIntegerToFloat", operands, [np.float32], domain=MICROSOFT)
        y = b("Add", *products) if terms[1:] else products[0]
        totals = sum(b.constants[whole.name].sum(0, keepdims=True) * scales for whole, scales in terms)
        sums = b.constant(-totals, np.float32)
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
        if (table := self._tied(weights)) is None:
            return self._along(weights, 1)
        rows, scales = self._along(table, 0)
        return self._b("Transpose", rows, perm=[1, 0]), scales

    def _tied(self, weights: OnnxValue) -> OnnxValue | None:
        """The matrix of which these weights are the transpose."""
        step = self._b.folded.get(weights.name)
        if step is None or step.op_type != "Transpose" or attributes_of(step)["perm"] != [1, 0]:
            return None
        return self._b.values[step.input[0]]

    def _along(self, weights: OnnxValue, axis: int) -> tuple[OnnxValue, Array]:
        """A matrix's integers, and a scale for each index on `axis`."""
        if (key := (weights.name, axis)) not in self._done:
            whole, scales = _quantized(self._b.constants[weights.name].swapaxes(0, axis))
            self._done[key] = self._b.constant(whole.swapaxes(0, axis), np.int8), scales
        return self._done[key]


def _rounding_error(gains: Array, weights: Array) -> float:
    """Proportional to the variance that rounding adds to a product, if its inputs are as large as `gains`."""
    of_inputs = np.square(_PEAK * gains.max()) * np.square(weights).sum()
    return float(of_inputs + np.square(gains).sum() * np.square(weights).max(0).sum())


def _quantized(rows: Array) -> tuple[Array, Array]:
    """The integers, and a scale for each row.

    Without VNNI, an x86 CPU multiplies two neighbouring weights by a byte each, and adds both in 16 bits. So that this
    cannot saturate, the sum of such a pair stays within ±128.
    """
    pairs = np.add.reduceat(rows, np.arange(0, rows.shape[1], 2), axis=1)
    scales = np.maximum(np.maximum(np.abs(rows).max(1), np.abs(pairs).max(1)) / 127, _LEAST_STEP).astype(np.float32)
    return quantize_nparray(onnx.TensorProto.INT8, rows, scales[:, None], np.int8(0)), scales
