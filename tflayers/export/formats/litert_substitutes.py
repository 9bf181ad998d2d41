"""Replaces the ops that LiteRT's converter lacks or gets wrong by functions of other ops."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Any

from tflayers.lazy import tf


def with_substitutes(graph_def: tf.compat.v1.GraphDef) -> tf.compat.v1.GraphDef:
    graph_def, functions = copy.deepcopy(graph_def), dict[object, Any]()
    for nodes in (graph_def.node, *(function.node_def for function in graph_def.library.function)):
        replaced = set()
        for node in nodes:
            if (substitute := _substitute_for(node)) is not None:
                dtypes = [node.attr["T"].type] * sum(not source.startswith("^") for source in node.input)
                key = node.op, *(node.attr[name].SerializeToString() for name in sorted(node.attr) if name[0] != "_")
                if key not in functions:
                    specs = [tf.TensorSpec(None, dtype) for dtype in dtypes]
                    functions[key] = tf.function(substitute, autograph=False).get_concrete_function(*specs)
                _call(node, functions[key], dtypes)
                replaced.add(node.name)
        for node in nodes:  # in a function, an input names the output that it reads
            node.input[:] = [
                f"{name}:output:0" if source.count(":") == 2 and (name := source.split(":")[0]) in replaced else source
                for source in node.input
            ]
    graph_def.library.function.extend(function.function_def for function in functions.values())
    return graph_def


def _call(node: tf.compat.v1.NodeDef, function: Any, dtypes: list[int]) -> None:
    node.op = "PartitionedCall"
    node.ClearField("attr")
    node.attr["f"].func.name = function.function_def.signature.name
    node.attr["Tin"].list.type.extend(dtypes)
    node.attr["Tout"].list.type.append(function.outputs[0].dtype.as_datatype_enum)


def _substitute_for(node: tf.compat.v1.NodeDef) -> Callable[..., tf.Tensor] | None:
    if node.op == "EnsureShape":
        return functools.partial(_with_shape, tf.TensorShape(node.attr["shape"].shape))
    if node.op in ("UpperBound", "LowerBound"):
        return functools.partial(_search_sorted, node.op == "UpperBound", tf.as_dtype(node.attr["out_type"].type))
    if node.op == "Minimum" and tf.as_dtype(node.attr["T"].type).is_integer:
        return lambda x, y: tf.where(x < y, x, y)  # it would fuse a clip into a Relu6, which takes no integers
    return None


def _with_shape(shape: tf.TensorShape, x: tf.Tensor) -> tf.Tensor:
    """The converter infers all shapes anew, and a convolution needs to know its channels."""
    if shape.rank is None or all(size is None for size in shape):
        return tf.identity(x)
    return tf.reshape(x, [tf.shape(x)[axis] if size is None else size for axis, size in enumerate(shape)])


def _search_sorted(right: bool, dtype: tf.DType, edges: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
    passed = (tf.less_equal if right else tf.less)(tf.expand_dims(edges, 1), tf.expand_dims(values, 2))
    return tf.reduce_sum(tf.cast(passed, dtype), 2)
