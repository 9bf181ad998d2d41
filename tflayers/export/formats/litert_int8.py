"""Prepares a graph for LiteRT's quantiser, which takes every large constant that it meets, and knows no exceptions."""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

from tflayers.export.formats.litert_substitutes import as_call, read_as_calls
from tflayers.export.quantization import LEAST_QUANTIZED, THIN
from tflayers.export.traced_graph import TracedGraph, is_parameter
from tflayers.lazy import tf

# By op, the input that holds its weights.
_WEIGHTS = {"GatherV2": 0} | dict.fromkeys(("MatMul", "BatchMatMulV2", "Conv2D", "DepthwiseConv2dNative"), 1)
_RESULTS = {"MatMul": "product"}  # the others call theirs "output", as a call does


def for_quantizer(graph: TracedGraph) -> tf.compat.v1.GraphDef:
    """Hides the constants that must stay in float32, and turns convolutions along one axis into multiplications."""
    graph_def, functions = copy.deepcopy(graph.graph_def), dict[object, Any]()

    def call(node: tf.compat.v1.NodeDef, function: Callable[..., tf.Tensor], dtypes: list[int], *first: Any) -> None:
        if (key := (function, first, *dtypes)) not in functions:
            traced = tf.function(functools.partial(function, *first), autograph=False)
            functions[key] = traced.get_concrete_function(*(tf.TensorSpec(None, dtype) for dtype in dtypes))
        as_call(node, functions[key], dtypes)

    floats = tf.float32.as_datatype_enum
    bodies = [(function.node_def, ":output:0") for function in graph_def.library.function]
    for nodes, output in ((graph_def.node, ""), *bodies):  # in a function, an input names the output that it reads
        by_name, wrapped = {node.name: node for node in nodes}, set()
        for node in list(by_name.values()):
            at = _WEIGHTS.get(node.op)
            if at is None or _type_of(node, "Tparams", "T") != floats:
                continue
            if (sources := _constant_sources(node.input[at], by_name)) is None:
                continue
            is_table = all(name in by_name and not is_parameter(name) for name in sources)
            shape = _shape(node.input[at], by_name)
            is_thin = node.op in ("MatMul", "Conv2D") and bool(shape) and math.prod(shape[:-1]) <= THIN
            if shape and 0 <= math.prod(shape) < LEAST_QUANTIZED:
                continue
            if is_table or is_thin or not graph.quantizes(node.name):
                other, dtypes = node.input[1 - at], [floats, _type_of(node, "Tindices", "T")]
                hidden, inner = nodes.add(name=f"{node.name}/weights", input=[node.input[at], other]), nodes.add()
                inner.CopyFrom(node)
                inner.name, inner.input[at] = f"{node.name}/in_float", hidden.name + output
                # The result is hidden too. Otherwise a ReLU is fused into the op, where LiteRT then leaves it out.
                node.input[:] = [inner.name + output.replace("output", _RESULTS.get(node.op, "output")), other]
                for one in (hidden, node):
                    call(one, _hidden, dtypes)
                wrapped.add(node.name)
            elif _is_along_one_axis(node, shape, _shape(node.input[0], by_name)):
                sliding = node.attr["strides"].list.i[2], node.attr["dilations"].list.i[2], node.attr["padding"].s
                call(node, _as_product, [floats] * 2, tuple(shape), *sliding)
        read_as_calls(nodes, wrapped)
    graph_def.library.function.extend(function.function_def for function in functions.values())
    return graph_def


def _type_of(node: tf.compat.v1.NodeDef, *names: str) -> int:
    return int(next(node.attr[name].type for name in names if name in node.attr))


def _constant_sources(source: str, by_name: Mapping[str, tf.compat.v1.NodeDef]) -> set[str] | None:
    """The nodes, and a function's arguments, that a tensor is computed from. None if it may depend on the data."""
    found, pending = set[str](), [source]
    while pending:
        if (name := pending.pop().partition(":")[0]) in by_name and name not in found:
            if by_name[name].op == "Placeholder":
                return None
            pending += by_name[name].input
        found.add(name)
    return found


def _shape(source: str, by_name: Mapping[str, tf.compat.v1.NodeDef]) -> list[int]:
    """With -1 for an unknown size. Empty if nothing is known."""
    node = by_name.get(source.partition(":")[0])
    if node is not None and node.op == "Const":
        return [dim.size for dim in node.attr["value"].tensor.tensor_shape.dim]
    shapes = node.attr["_output_shapes"].list.shape if node is not None and "_output_shapes" in node.attr else []
    return [dim.size for dim in shapes[0].dim] if len(shapes) == 1 else []


def _is_along_one_axis(node: tf.compat.v1.NodeDef, kernel: list[int], x: list[int]) -> bool:
    if node.op != "Conv2D" or not kernel or not x or (kernel[0], x[1], x[3]) != (1, 1, kernel[2]):
        return False
    padding, stride = node.attr["padding"].s, node.attr["strides"].list.i[2]
    return bool(padding == b"VALID" or (padding == b"SAME" and stride == 1))


def _hidden(x: tf.Tensor, other: tf.Tensor) -> tf.Tensor:
    """Adds a zero that depends on the data, so that the converter sees no constant."""
    first = tf.reduce_sum(tf.cast(tf.reshape(other, [-1])[:1], tf.float32))
    return x + tf.cast(first > math.inf, tf.float32)


def _as_product(
    shape: tuple[int, ...], stride: int, rate: int, padding: bytes, x: tf.Tensor, kernel: tf.Tensor
) -> tf.Tensor:
    """LiteRT then gives each frame its own scale. With one for all, quiet frames are lost beside loud ones."""
    (_, size, inputs, outputs), batch = shape, tf.shape(x)[0]
    reach, x = (size - 1) * rate, tf.reshape(x, [batch, -1, inputs])
    x = tf.pad(x, [[0, 0], [reach // 2, reach - reach // 2], [0, 0]]) if padding == b"SAME" else x
    places = tf.expand_dims(tf.range(0, tf.shape(x)[1] - reach, stride), 1) + tf.range(0, reach + 1, rate)
    rows = tf.reshape(tf.gather(x, places, axis=1), [-1, size * inputs])
    return tf.reshape(tf.matmul(rows, tf.reshape(kernel, [-1, outputs])), [batch, 1, -1, outputs])
