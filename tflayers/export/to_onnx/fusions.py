"""Optimisations of an ONNX graph. They use only standard ops, and docs/performance.md says what each does."""

from __future__ import annotations

import math

import numpy as np
import onnx

from tflayers.export.quantization import THIN
from tflayers.export.to_onnx.builder import OnnxValue, read_by
from tflayers.export.to_onnx.rewriting import GraphView, Rewrite, attributes_of, replace_nodes, scalar_of
from tflayers.layers.core.target import Optimization

_CENTRED = ("Sub", "x", ("ReduceMean", "x", "axes"))
_VARIANCE = ("ReduceMean", ("Mul", _CENTRED, _CENTRED), "axes")
_NORMALISED = ("Mul", _CENTRED, ("Reciprocal", ("Sqrt", ("Add", "variance", "epsilon"))))
_LAYER_NORM = ("Add", ("Mul", _NORMALISED, "scale"), "bias")
_PRODUCT = ("MatMul", "x", "weights")
_CENTRED_PRODUCT = ("Sub", _PRODUCT, ("MatMul", "shares", _PRODUCT))
_RESHAPING = ("Reshape", "Squeeze", "Unsqueeze")
# These cannot fail on their data, so they may run even for a loop that takes no step.
_HOISTED = ("Transpose", "Shape", "Cast", "Unsqueeze", "Concat")


def _fused_norm(view: GraphView, node: onnx.NodeProto) -> OnnxValue | None:
    if not (found := view.match(node.output[0], _LAYER_NORM)) or not view.match(
        found["variance"].name, _VARIANCE, found
    ):
        return None
    x, epsilon, size = found["x"], scalar_of(found["epsilon"]), _width(found["x"])
    if not (size and epsilon and x.dtype == np.float32) or found["axes"].constant() != [x.rank - 1]:
        return None
    mean = view.producers[view.producers[view.producers[found["variance"].name].input[0]].input[0]].input[1]
    keeps_axes = all(attributes_of(view.producers[name])["keepdims"] for name in (mean, found["variance"].name))
    affine = found["scale"], found["bias"]
    if not keeps_axes or any(
        one.value is None or one.value.size != size or _width(one) != size or one.rank > x.rank for one in affine
    ):
        return None
    return view.b("LayerNormalization", x, *(view.b.reshape(one, [size]) for one in affine), epsilon=epsilon)


def _folded_scale(view: GraphView, node: onnx.NodeProto) -> OnnxValue | None:
    """`(x W + b) * c` becomes `x (W c) + b c`."""
    if node.op_type != "Mul":
        return None
    y, factor = sorted(view.inputs(node), key=lambda x: x.value is not None)
    if not (number := scalar_of(factor)) or not math.isfinite(number):
        return None
    steps = _since_product(view, y, "Add", "Transpose")
    if not steps or any(step.op_type == "Add" and view.inputs(step)[1].value is None for step in steps):
        return None
    y = view.inputs(steps[0])[0]
    for step in steps:
        scaled = [view.b("Mul", view.inputs(step)[1], factor)] if step.op_type in ("MatMul", "Add") else []
        y = view.again(step, y, *scaled)
    return y


def _early_mask(view: GraphView, node: onnx.NodeProto) -> OnnxValue | None:
    """Zeros in whole rows of `x W` are put into `x` instead, if that is narrower."""
    if node.op_type != "Where":
        return None
    (mask, y, fill), b = view.inputs(node), view.b
    if scalar_of(fill) != 0 or _width(mask) != 1 or not (steps := _since_product(view, y)):
        return None
    (x, weights), (inputs, outputs) = view.inputs(steps[0]), np.shape(b.constants[steps[0].input[1]])
    if inputs >= outputs or any(_width(b.values[step.output[0]]) != outputs for step in steps[1:]):
        return None
    if not np.isfinite(b.constants[weights.name]).all():
        return None
    for step in steps[1:]:
        if step.op_type == "Reshape":
            x = view.again(step, x, b.joined(b("Slice", view.inputs(step)[1], [0], [-1]), [inputs]))
        else:
            x = view.again(step, x)
    return view.again(steps[0], b("Where", mask, x, fill))


def _thin_norm(view: GraphView, node: onnx.NodeProto) -> OnnxValue | None:
    """A norm over the frames of `x W`, where `x` has few features: its statistics follow from those of `x`."""
    b, name = view.b, node.output[0]
    of_variance = view.match(name, ("MatMul", "shares", ("Mul", _CENTRED_PRODUCT, _CENTRED_PRODUCT)))
    if not (found := of_variance or view.match(name, ("Add", ("Mul", _CENTRED_PRODUCT, "gain"), "bias"))):
        return None
    x, weights, shares = found["x"], found["weights"], found["shares"]
    rows = [one.shape[-2:-1] if one.shape else None for key, one in found.items() if key not in ("x", "weights")]
    if weights.value is None or weights.value.ndim != 2 or len(weights.value) > THIN or set(rows) != {(1,)}:
        return None
    centred = b("Sub", x, b("MatMul", shares, x))
    if of_variance:
        # A filter can pass a tiny part of its input's power, which float32 would lose in the covariance.
        centred, shares, weights = (b.cast(one, np.float64) for one in (centred, shares, weights))
        covariance = b("MatMul", b("Mul", b("Transpose", centred, perm=[0, 2, 1]), shares), centred)
        variance = b("ReduceSum", b("Mul", b("MatMul", covariance, weights), weights), [1])
        return b.cast(b("Relu", variance), x.dtype)
    bias = b("Expand", found["bias"], b("Shape", found["gain"]))
    with_ones = b("Pad", centred, [0, 0, 0, 0, 0, 1], b.like(x, 1))
    return b("MatMul", with_ones, b("Concat", b("Mul", weights, found["gain"]), bias, axis=1))


def _since_product(view: GraphView, y: OnnxValue, *others: str) -> list[onnx.NodeProto]:
    """A multiplication by a constant matrix, and the reshapes and `others` that lead from it to `y` alone."""
    steps, name = [], y.name
    while (step := view.only_for_its_reader(name, "MatMul", *_RESHAPING, *others)) is not None:
        steps.append(step)
        if step.op_type == "MatMul":
            return steps[::-1] if np.ndim(view.inputs(step)[1].value) == 2 else []  # type: ignore[arg-type]
        name = step.input[0]
    return []


def _hoisted(view: GraphView, node: onnx.NodeProto) -> None:
    """Moves before a loop what only rearranges values from outside it, such as the keys that a decoder attends to."""
    if node.op_type != "Loop":
        return
    (body,) = (attribute.g for attribute in node.attribute)
    varying, staying = {one.name for one in body.input}, []
    for inner in body.node:
        if inner.op_type in _HOISTED and varying.isdisjoint(read_by(inner)):
            view.b.nodes.append(onnx.NodeProto.FromString(inner.SerializeToString()))
        else:
            varying.update(inner.output)
            staying.append(inner)
    replace_nodes(body, staying)


def _width(x: OnnxValue) -> int | None:
    return x.shape[-1] if x.shape else None


FUSIONS: dict[Optimization, Rewrite] = {
    "fused_norms": _fused_norm,
    "folded_scales": _folded_scale,
    "early_masks": _early_mask,
    "thin_norms": _thin_norm,
    "hoisted_transposes": _hoisted,
}
