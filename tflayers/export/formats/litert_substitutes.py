"""Replaces the ops that LiteRT's converter lacks or gets wrong by functions of other ops."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from tflayers.lazy import tf


def with_substitutes(
    graph_def: tf.compat.v1.GraphDef, for_float32: Mapping[str, Callable[..., tf.Tensor]]
) -> tf.compat.v1.GraphDef:
    """`for_float32` has further ones, for ops of one argument."""
    graph_def, functions = copy.deepcopy(graph_def), dict[object, Any]()
    for nodes in (graph_def.node, *(function.node_def for function in graph_def.library.function)):
        by_name, replaced = {node.name: node for node in nodes}, set()
        for node in nodes:
            if (found := _substitute_for(node, by_name, for_float32)) is not None:
                function, arguments, inputs = found
                node.input[:] = [*node.input[:inputs], *(source for source in node.input if source[0] == "^")]
                dtypes = [node.attr["T"].type] * inputs
                if (key := (function, arguments, *dtypes)) not in functions:
                    traced = tf.function(functools.partial(function, *arguments), autograph=False)
                    functions[key] = traced.get_concrete_function(*(tf.TensorSpec(None, dtype) for dtype in dtypes))
                as_call(node, functions[key], dtypes)
                replaced.add(node.name)
        read_as_calls(nodes, replaced)
    graph_def.library.function.extend(function.function_def for function in functions.values())
    return graph_def


def read_as_calls(nodes: Iterable[tf.compat.v1.NodeDef], replaced: Collection[str]) -> None:
    """In a function, an input names the output that it reads."""
    for node in nodes:
        node.input[:] = [
            f"{name}:output:0" if source.count(":") == 2 and (name := source.split(":")[0]) in replaced else source
            for source in node.input
        ]


def as_call(node: tf.compat.v1.NodeDef, function: Any, dtypes: list[int]) -> None:
    node.op = "PartitionedCall"
    node.ClearField("attr")
    node.attr["f"].func.name = function.function_def.signature.name
    node.attr["Tin"].list.type.extend(dtypes)
    node.attr["Tout"].list.type.append(function.outputs[0].dtype.as_datatype_enum)


def _substitute_for(
    node: tf.compat.v1.NodeDef,
    by_name: Mapping[str, tf.compat.v1.NodeDef],
    for_float32: Mapping[str, Callable[..., tf.Tensor]],
) -> tuple[Callable[..., tf.Tensor], tuple[object, ...], int] | None:
    """A function, its first arguments, and how many of the op's inputs follow."""
    if node.op in for_float32 and node.attr["T"].type == tf.float32:
        return for_float32[node.op], (), 1
    if node.op == "MaxPool" or (node.op == "AvgPool3D" and node.attr["padding"].s == b"VALID"):
        window, strides = (tuple(node.attr[name].list.i) for name in ("ksize", "strides"))
        if node.op == "AvgPool3D":
            return _mean_pool, (window, strides), 1
        return _max_pool, (window, strides, node.attr["padding"].s.decode()), 1
    if node.op == "DivNoNan":
        return _divide_no_nan, (), 2
    if node.op == "EnsureShape":
        shape = tf.TensorShape(node.attr["shape"].shape)
        return _with_shape, (tuple(shape.as_list()) if shape.rank else (),), 1
    if node.op in ("UpperBound", "LowerBound"):
        return _search_sorted, (node.op == "UpperBound", tf.as_dtype(node.attr["out_type"].type)), 2
    if node.op == "Minimum" and tf.as_dtype(node.attr["T"].type).is_integer:
        return _minimum, (), 2
    if node.op == "Mul" and any(_is_zero(source, by_name) for source in node.input[:2]):
        return _times_zero, (), 2
    if node.op in ("Relu", "Relu6") and (product := _origin(node.input[0], by_name)) and product.op == "MatMul":
        return _rectified, (node.op == "Relu6",), 1
    if node.op == "StridedSlice" and (axes := _added_axes(node, by_name.get(node.input[3].partition(":")[0]))):
        return _expanded, (axes,), 1
    return None


def _added_axes(node: tf.compat.v1.NodeDef, strides: tf.compat.v1.NodeDef | None) -> tuple[int, ...]:
    """For a slice such as `x[:, None]`, which does nothing else. Those after an ellipsis count from the end."""
    if strides is None or strides.op != "Const" or set(steps := tf.make_ndarray(strides.attr["value"].tensor)) != {1}:
        return ()
    new, ellipsis, begin, end = (node.attr[f"{name}_mask"].i for name in ("new_axis", "ellipsis", "begin", "end"))
    if new | ellipsis | (begin & end) != 2 ** len(steps) - 1:
        return ()
    entries = [entry for entry in range(len(steps)) if new >> entry & 1]
    before = [entry for entry in entries if not ellipsis or 2**entry < ellipsis]
    return (*before, *(entry - len(steps) for entry in reversed(entries[len(before) :])))


def _origin(source: str, by_name: Mapping[str, tf.compat.v1.NodeDef]) -> tf.compat.v1.NodeDef | None:
    """The node that computed a tensor's values. None for a function's argument."""
    node = by_name.get(source.partition(":")[0])
    while node is not None and node.op in ("Identity", "ExpandDims", "Squeeze", "Reshape", "Cast"):
        node = by_name.get(node.input[0].partition(":")[0])
    return node


def _is_zero(source: str, by_name: Mapping[str, tf.compat.v1.NodeDef]) -> bool:
    node = _origin(source, by_name)
    return node is not None and node.op == "Const" and not tf.make_ndarray(node.attr["value"].tensor).any()


def _times_zero(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    """The converter would make it a constant, even if its shape is dynamic."""
    return tf.zeros_like(x + y)


def _rectified(up_to_six: bool, x: tf.Tensor) -> tf.Tensor:
    """The converter would fuse a ReLU into a product without a bias, and lose it if the weights are not constant."""
    x = tf.where(x < 0, tf.zeros([], x.dtype), x)
    return tf.where(x > 6, tf.constant(6, x.dtype), x) if up_to_six else x


def _expanded(axes: tuple[int, ...], x: tf.Tensor) -> tf.Tensor:
    return functools.reduce(tf.expand_dims, axes, x)


def _minimum(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    """The converter would fuse a clip of integers into a Relu6, which takes none."""
    return tf.where(x < y, x, y)


def _max_pool(window: tuple[int, ...], strides: tuple[int, ...], padding: str, x: tf.Tensor) -> tf.Tensor:
    """TensorFlow's never gives -inf."""
    return tf.maximum(tf.raw_ops.MaxPool(input=x, ksize=window, strides=strides, padding=padding), x.dtype.min)


def _mean_pool(window: tuple[int, ...], strides: tuple[int, ...], x: tf.Tensor) -> tf.Tensor:
    """LiteRT has none over three axes, so it takes one axis after the other."""
    for axis, (size, stride) in enumerate(zip(window, strides, strict=True)):
        if size > 1 or stride > 1:
            cuts = ((*[slice(None)] * axis, slice(at, at + 1 - size or None, stride)) for at in range(size))
            x = functools.reduce(tf.add, [x[cut] for cut in cuts]) / size
    return x


def _divide_no_nan(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    """The converter's own fails to broadcast five axes."""
    return tf.where(tf.equal(y, 0), tf.zeros([], x.dtype), x / y)


def _with_shape(shape: tuple[int | None, ...], x: tf.Tensor) -> tf.Tensor:
    """The converter infers all shapes anew, and a convolution needs to know its channels."""
    if all(size is None for size in shape):
        return tf.identity(x)
    return tf.reshape(x, [tf.shape(x)[axis] if size is None else size for axis, size in enumerate(shape)])


def _search_sorted(right: bool, dtype: tf.DType, edges: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
    passed = (tf.less_equal if right else tf.less)(tf.expand_dims(edges, 1), tf.expand_dims(values, 2))
    return tf.reduce_sum(tf.cast(passed, dtype), 2)
