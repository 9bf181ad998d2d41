"""Rules for element-wise ops, reductions and matrix multiplications."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from tflayers.export.to_onnx.builder import RULES, Attributes, Builder, OnnxValue, translates
from tflayers.export.to_onnx.rewriting import scalar_of

_SAME_NAME = (
    "Abs Acos Acosh Add Asin Asinh Atan Atanh Ceil Cos Cosh Elu Equal Erf Exp Floor Greater IsInf Less Log Neg "
    "Pow Reciprocal Round Selu Sign Sin Sinh Softsign Sqrt Sub Tan Tanh Softmax LogSoftmax Relu Div"
).split()
_ONE_OP = dict(zip(_SAME_NAME, _SAME_NAME, strict=True)) | {
    "AddV2": "Add",
    "BiasAdd": "Add",
    "GreaterEqual": "GreaterOrEqual",
    "Inv": "Reciprocal",
    "IsNan": "IsNaN",
    "LessEqual": "LessOrEqual",
    "LogicalAnd": "And",
    "LogicalNot": "Not",
    "LogicalOr": "Or",
    "Maximum": "Max",
    "Minimum": "Min",
    "RealDiv": "Div",
    "Rint": "Round",
}
_REDUCTIONS = {"Sum": "ReduceSum", "Prod": "ReduceProd", "Max": "ReduceMax", "Min": "ReduceMin", "Mean": "ReduceMean"}

_SHORT: dict[str, Any] = {
    "AddN": lambda b, at, *xs: functools.reduce(functools.partial(b, "Add"), xs),
    "Cast": lambda b, at, x: b.cast(x, at["DstT"]),
    "ClipByValue": lambda b, at, x, low, high: b("Max", b("Min", x, high), low),
    "DivNoNan": lambda b, at, x, y: _zero_where_zero(b, y, b("Div", x, y)),
    "Erfc": lambda b, at, x: b("Sub", b.like(x, 1), b("Erf", x)),
    "IsFinite": lambda b, at, x: b("Less", b("Abs", x), b.like(x, math.inf)),
    "LeakyRelu": lambda b, at, x: b("LeakyRelu", x, alpha=at["alpha"]),
    "MulNoNan": lambda b, at, x, y: _zero_where_zero(b, y, b("Mul", x, y)),
    "NotEqual": lambda b, at, x, y: b("Not", b("Equal", x, y)),
    "Relu6": lambda b, at, x: b("Clip", x, b.like(x, 0), b.like(x, 6)),
    "Rsqrt": lambda b, at, x: b("Reciprocal", b("Sqrt", x)),
    "SelectV2": lambda b, at, condition, yes, no: b.where(condition, yes, no),
    "Square": lambda b, at, x: b("Mul", x, x),
    "SquaredDifference": lambda b, at, x, y: b("Mul", *[b("Sub", x, y)] * 2),
}
RULES.update(_SHORT)


@translates(*_ONE_OP)
def _one_op(b: Builder, at: Attributes, *inputs: OnnxValue) -> OnnxValue:
    return b(_ONE_OP[at["op"]], *inputs)


@translates("Sigmoid")
def _sigmoid(b: Builder, at: Attributes, x: OnnxValue) -> OnnxValue:
    """ONNX Runtime's own loses the digits of small results and is 0 from -18 down, which a logarithm would show."""
    y = b("Reciprocal", b("Add", b.like(x, 1), b("Exp", b("Neg", x))))
    b.sigmoids[y.name] = x.name
    return y


@translates("Mul")
def _multiply(b: Builder, at: Attributes, x: OnnxValue, y: OnnxValue) -> OnnxValue:
    """In a swish or a gated linear unit, ONNX Runtime's own sigmoid will do: nobody takes the logarithm of those."""
    if (argument := b.sigmoids.get(y.name)) is None:
        return b("Mul", x, y)
    is_gate = argument == x.name or b.halves.get(x.name) == argument
    return b("Mul", x, b("Sigmoid", b.values[argument]) if is_gate else y)


def _zero_where_zero(b: Builder, y: OnnxValue, result: OnnxValue) -> OnnxValue:
    return b("Where", b("Equal", y, b.like(y, 0)), b.like(y, 0), result)


@translates("Select")
def _select(b: Builder, at: Attributes, condition: OnnxValue, yes: OnnxValue, no: OnnxValue) -> OnnxValue:
    by_row = condition.rank == 1 and yes.rank > 1
    return b.where(b("Unsqueeze", condition, range(1, yes.rank)) if by_row else condition, yes, no)


@translates("Log1p", "Expm1")
def _near_zero(b: Builder, at: Attributes, x: OnnxValue) -> OnnxValue:
    """Close to 0, where 1 + x would lose its digits, the series takes over."""
    one, is_log = b.like(x, 1), at["op"] == "Log1p"
    far = b("Log", b("Add", one, x)) if is_log else b("Sub", b("Exp", x), one)
    second, third = (b.like(x, factor) for factor in ((-1 / 2, 1 / 3) if is_log else (1 / 2, 1 / 6)))
    near = b("Mul", x, b("Add", one, b("Mul", x, b("Add", second, b("Mul", x, third)))))
    return b("Where", b("Less", b("Abs", x), b.like(x, 0.02)), near, far)


@translates("Softplus")
def _softplus(b: Builder, at: Attributes, x: OnnxValue) -> OnnxValue:
    if x.dtype == np.float32:
        return b("Softplus", x)
    # For other types ONNX Runtime takes log(1 + exp(x)), which overflows.
    return b("Add", b("Relu", x), _near_zero(b, {"op": "Log1p"}, b("Exp", b("Neg", b("Abs", x)))))


@translates("FloorDiv")
def _floor_div(b: Builder, at: Attributes, x: OnnxValue, y: OnnxValue) -> OnnxValue:
    if x.dtype.kind == "f":
        return b("Floor", b("Div", x, y))
    if scalar_of(y) == 1:
        return x
    return b("Div", b("Sub", x, b("Mod", x, y)), y)  # Div alone rounds towards 0


@translates("FloorMod")
def _floor_mod(b: Builder, at: Attributes, x: OnnxValue, y: OnnxValue) -> OnnxValue:
    return b("Sub", x, b("Mul", b("Floor", b("Div", x, y)), y)) if x.dtype.kind == "f" else b("Mod", x, y)


@translates(*_REDUCTIONS, "Any", "All")
def _reduce(b: Builder, at: Attributes, x: OnnxValue, axes: OnnxValue) -> OnnxValue:
    # ONNX Runtime leaves an empty tensor as it is if an axis counts from the end.
    listed = sorted({axis % x.rank for axis in np.ravel(axes.constant()).tolist()})
    if not listed:
        return x
    if at["op"] in _REDUCTIONS:
        return b(_REDUCTIONS[at["op"]], x, listed, keepdims=at["keep_dims"])
    counted = b.cast(x if at["op"] == "Any" else b("Not", x), np.int32)
    some = b.cast(b("ReduceSum", counted, listed, keepdims=at["keep_dims"]), bool)
    return some if at["op"] == "Any" else b("Not", some)


@translates("ArgMax", "ArgMin")
def _position_of_extreme(b: Builder, at: Attributes, x: OnnxValue, axis: OnnxValue) -> OnnxValue:
    x_ = b.cast(x, np.int32) if x.dtype == bool else x
    return b.cast(b(at["op"], x_, axis=axis.constant() % x.rank, keepdims=0), at["output_type"])


@translates("Cumsum")
def _cumsum(b: Builder, at: Attributes, x: OnnxValue, axis: OnnxValue) -> OnnxValue:
    return b("CumSum", x, axis, exclusive=at["exclusive"], reverse=at["reverse"])


@translates("TopKV2")
def _top_k(b: Builder, at: Attributes, x: OnnxValue, count: OnnxValue) -> list[OnnxValue]:
    values, indices = b.several("TopK", [x, b.vector(count)], [x.dtype, np.int64])
    return [values, b.cast(indices, at.get("index_type", np.int32))]


@translates("UpperBound", "LowerBound")
def _search_sorted(b: Builder, at: Attributes, edges: OnnxValue, values: OnnxValue) -> OnnxValue:
    comparison = "LessOrEqual" if at["op"] == "UpperBound" else "Less"
    passed = b(comparison, b("Unsqueeze", edges, [1]), b("Unsqueeze", values, [2]))
    return b("ReduceSum", b.cast(passed, at["out_type"]), [2], keepdims=0)


@translates("MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3")
def _product(b: Builder, at: Attributes, x: OnnxValue, y: OnnxValue) -> OnnxValue:
    def turned(matrix: OnnxValue, wanted: Any) -> OnnxValue:
        rank = matrix.rank
        return b("Transpose", matrix, perm=[*range(rank - 2), rank - 1, rank - 2]) if wanted else matrix

    first, second = ("transpose_a", "transpose_b") if at["op"] == "MatMul" else ("adj_x", "adj_y")
    return b("MatMul", turned(x, at[first]), turned(y, at[second]))


@translates("Einsum")
def _einsum(b: Builder, at: Attributes, *inputs: OnnxValue) -> OnnxValue:
    """An empty operand can crash ONNX Runtime, so it gives its zeros without the op."""
    terms, _, result = at["equation"].partition("->")
    sizes: dict[str | int, list[OnnxValue]] = {}
    for term, x in zip(terms.split(","), inputs, strict=True):
        for axis, label in enumerate(_labels(term, x.rank - len(term) + 3)):
            sizes.setdefault(label, []).append(b.size(x, axis))

    def broadcast(first: OnnxValue, second: OnnxValue) -> OnnxValue:
        return b("Where", b("Equal", first, [1]), second, first)

    unnamed = sum(isinstance(label, int) for label in sizes)
    with b.subgraph() as finish:
        shape = b.joined([], *(functools.reduce(broadcast, sizes[label]) for label in _labels(result, unnamed)))
        zeros = finish([], [b("Expand", b.like(inputs[0], 0), shape)])
    with b.subgraph() as finish:
        product = finish([], [b("Einsum", *inputs, equation=at["equation"])])
    filled = functools.reduce(functools.partial(b, "And"), (b.cast(b("Size", x), bool) for x in inputs))
    return b.several("If", [filled], [inputs[0].dtype], then_branch=product, else_branch=zeros)[0]


def _labels(term: str, unnamed: int) -> list[str | int]:
    """The `unnamed` axes of an ellipsis count from its end, as they are broadcast."""
    before, ellipsis, after = term.partition("...")
    return [*before, *(range(-unnamed, 0) if ellipsis else ()), *after]
