"""A `GraphDef` whose large constants are placeholders, with their arrays beside it.

TensorFlow keeps several copies of a graph, and so of every constant in it.
"""

from __future__ import annotations

import math
import mmap
import re
from collections.abc import Iterator, Mapping
from typing import Any, BinaryIO

import numpy as np

from tflayers.export.formats import wire
from tflayers.export.traced_graph import LEAST_WEIGHT_BYTES
from tflayers.layers.kernels.weight_padding import SPACED
from tflayers.lazy import tf
from tflayers.runtime.batch import Array

# The numbers of the fields from a GraphDef down to a constant's bytes.
_NODE, _ATTR, _MAP_KEY, _MAP_VALUE, _TENSOR, _CONTENT = 1, 5, 1, 2, 8, 4
_ALIGNMENT = 64  # a session copies an array that is not aligned, in every run


def serialized(graph_def: tf.compat.v1.GraphDef, weights: Mapping[str, Array]) -> list[wire.Piece]:
    """The graph with its weights as constants."""
    pieces, rest = list[wire.Piece](), tf.compat.v1.GraphDef(versions=graph_def.versions, library=graph_def.library)
    for node in graph_def.node:
        if (array := weights.get(node.name)) is None:
            pieces += wire.field(_NODE, node.SerializeToString(deterministic=True))
            continue
        head = tf.compat.v1.NodeDef(name=node.name, op="Const", attr={"dtype": node.attr["dtype"]})
        tensor = tf.compat.v1.AttrValue(tensor={"dtype": node.attr["dtype"].type}).tensor
        tensor.tensor_shape.CopyFrom(node.attr["shape"].shape)
        value = wire.field(_TENSOR, tensor.SerializeToString(), *wire.field(_CONTENT, array))
        entry = wire.field(_ATTR, *wire.field(_MAP_KEY, b"value"), *wire.field(_MAP_VALUE, *value))
        pieces += wire.field(_NODE, head.SerializeToString(), *entry)
    return [*pieces, rest.SerializeToString(deterministic=True)]


def with_constants(graph_def: tf.compat.v1.GraphDef, weights: Mapping[str, Array]) -> tf.compat.v1.GraphDef:
    pieces = serialized(graph_def, weights)
    return tf.compat.v1.GraphDef.FromString(b"".join(x if isinstance(x, bytes) else x.tobytes() for x in pieces))


def read_apart(path: str, *, with_weights: bool = True) -> tuple[tf.compat.v1.GraphDef, dict[str, Array]]:
    """The reverse of `serialized`."""
    graph_def, weights = tf.compat.v1.GraphDef(), {}
    with wire.mapped(path) as data, open(path, "rb") as file:
        for one in wire.fields(data):
            if (found := _weight(data, one)) is None:
                graph_def.MergeFromString(data[one.whole])
                continue
            node, content = found
            graph_def.node.append(node)
            if with_weights:
                weights[node.name] = _read(file, content, [dim.size for dim in node.attr["shape"].shape.dim])
    return graph_def, weights


def _weight(data: mmap.mmap, outer: wire.WireField) -> tuple[tf.compat.v1.NodeDef, slice] | None:
    """For a large constant of floats: a placeholder for it, and where its bytes are."""
    if outer.number != _NODE or outer.content.stop - outer.content.start < LEAST_WEIGHT_BYTES:
        return None
    if len(path := wire.largest_at(data, outer, [_ATTR, _MAP_VALUE, _TENSOR, _CONTENT])) < 5:
        return None
    node, tensor = tf.compat.v1.NodeDef.FromString(wire.without(data, *path[:2])), tf.compat.v1.AttrValue().tensor
    tensor.MergeFromString(wire.without(data, *path[-2:]))
    if node.op != "Const" or node.input or tensor.dtype != tf.float32.as_datatype_enum:
        return None
    node.op = "Placeholder"
    node.attr["shape"].shape.CopyFrom(tensor.tensor_shape)
    return node, path[-1].content


def _read(file: BinaryIO, content: slice, shape: list[int]) -> Array:
    if 4 * math.prod(shape) != content.stop - content.start:
        raise ValueError("a constant's bytes do not fit its shape")
    file.seek(content.start)
    file.readinto((array := _aligned(shape)).data)  # type: ignore[attr-defined]
    return array


def _aligned(shape: Any) -> Array:
    room = np.zeros(4 * math.prod(shape) + _ALIGNMENT, np.uint8)
    start = -room.ctypes.data % _ALIGNMENT
    return room[start : start - _ALIGNMENT].view(np.float32).reshape(shape)


def pad_once(graph_def: tf.compat.v1.GraphDef, weights: dict[str, Array]) -> None:
    """Changes both, so that no run pads a weight. TensorFlow sees to that for constants alone."""
    for name, pads, amounts in _paddings(graph_def, weights):
        old = weights.pop(name)
        new = weights[name] = _aligned(old.shape + amounts.sum(1))
        new[tuple(slice(start, start + size) for start, size in zip(amounts[:, 0], old.shape, strict=True))] = old
        for pad in pads:
            _skip(pad)
    for node in graph_def.node:
        if node.name in weights:
            node.attr["shape"].shape.CopyFrom(tf.TensorShape(weights[node.name].shape).as_proto())


def remove_spacing(graph_def: tf.compat.v1.GraphDef) -> None:
    """Undoes `spaced_weights` in linear layers. oneDNN lays out the weights itself, and the cut costs time."""
    for node in graph_def.node:
        if node.op == "Pad" and re.search(rf"/{SPACED}(_\d+)?/Pad(_1)?$", node.name):
            _skip(node)


def _skip(pad: tf.compat.v1.NodeDef) -> None:
    pad.op = "Identity"
    del pad.input[1], pad.attr["Tpaddings"]


def _paddings(graph_def: tf.compat.v1.GraphDef, weights: Mapping[str, Array]) -> Iterator[tuple[str, list[Any], Array]]:
    """The weights that nothing reads but `Pad` ops, which all add the same."""
    constants = {node.name: node for node in graph_def.node if node.op == "Const"}
    readers: dict[str, list[Any]] = {name: [] for name in weights}
    for node in graph_def.node:
        for source in readers.keys() & {source.partition(":")[0] for source in node.input}:
            readers[source].append(node)
    for name, nodes in readers.items():
        if nodes and all(node.op == "Pad" and node.input[1] in constants for node in nodes):
            first, *others = (tf.make_ndarray(constants[node.input[1]].attr["value"].tensor) for node in nodes)
            if all(np.array_equal(first, other) for other in others):
                yield name, nodes, first
