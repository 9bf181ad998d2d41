"""Computes the shapes and axis numbers in a formula's graph, in which a dynamic size is a symbol."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from tflayers.layers.formula.axes import OTHER, Size, Tracked
from tflayers.layers.formula.op_rules import Op
from tflayers.lazy import tf

_MOST_ENTRIES = 64


def _sliced(op: Op, x: Any, begin: Any, end: Any, strides: Any) -> Any:
    if x.ndim != 1 or op.attribute("new_axis_mask").i or op.attribute("ellipsis_mask").i:
        raise TypeError
    if op.attribute("shrink_axis_mask").i:
        return x[begin[0]]
    first, last = (None if op.attribute(f"{side}_mask").i else at[0] for side, at in (("begin", begin), ("end", end)))
    return x[first : last : strides[0]]


# Arithmetic that a `Size` lacks raises a TypeError.
_COMPUTED: dict[str, Any] = {
    "Identity": lambda op, x: x,
    "Cast": lambda op, x: x,
    "Pack": lambda op, *xs: np.stack(xs, op.attribute("axis").i),
    "ConcatV2": lambda op, *xs: np.concatenate(xs[:-1], xs[-1].item()),
    "ExpandDims": lambda op, x, axis: np.expand_dims(x, axis.item()),
    "Reshape": lambda op, x, shape: x.reshape(shape.astype(int)),
    "StridedSlice": _sliced,
    "Slice": lambda op, x, begin, size: x[begin.item() :][: None if size.item() < 0 else operator.index(size.item())],
    "GatherV2": lambda op, x, indices, axis: np.take(x, indices.astype(int), axis.item()),
    "Prod": lambda op, x, axes: np.prod(x, tuple(axes.flat), keepdims=op.attribute("keep_dims").b),
    "Range": lambda op, *bounds: list(range(*(x.item() for x in bounds))[: _MOST_ENTRIES + 1]),
    "AddV2": lambda op, x, y: x + y,
    "Sub": lambda op, x, y: x - y,
    "Mul": lambda op, x, y: x * y,
    "FloorDiv": lambda op, x, y: x // y,
    "FloorMod": lambda op, x, y: x % y,
    "Neg": lambda op, x: -x,
}


def computed(op: Op) -> list[Tracked] | None:
    """The outputs of an op that gives a few whole numbers which follow from constants and sizes. Else None."""
    if op.type == "Const":
        value = op.attribute("value").tensor
        is_small = np.prod([dim.size for dim in value.tensor_shape.dim]) <= _MOST_ENTRIES
        if is_small and _is_index_type(value.dtype):
            return [_holding(tf.make_ndarray(value).tolist())]
        return [Tracked(tuple(Size.of(dim.size) for dim in value.tensor_shape.dim))]
    if op.type in ("Shape", "Size", "Rank") and (axes := op.inputs[0].axes) is not None:
        shape = np.array([size if not size.is_static else (*size.factors, 1)[0] for size in axes], object)
        return [_holding({"Shape": shape, "Size": np.prod(shape), "Rank": len(axes)}[op.type])]
    contents = [x.content for x in op.inputs]
    if any(content is None for content in contents):
        return None
    if op.type == "Unpack" and contents[0] is not None:
        return [_holding(part) for part in np.moveaxis(contents[0], op.attribute("axis").i, 0)]
    if op.type not in _COMPUTED or (op.type == "Cast" and not _is_index_type(op.attribute("DstT").type)):
        return None
    try:
        result = np.array(_COMPUTED[op.type](op, *contents), object)
    except (TypeError, ValueError, IndexError, ZeroDivisionError):
        held = [size for x in op.inputs for size in x.sizes_held]
        if not held or op.static_axes() != ():
            return None
        op.found.note(held)
        return [_holding(OTHER)]  # such as half the length
    return [_holding(result)] if result.size <= _MOST_ENTRIES else None


def _is_index_type(enum: int) -> bool:
    return tf.as_dtype(enum) in (tf.int32, tf.int64)


def _holding(content: Any) -> Tracked:
    array = np.array(content, object)
    return Tracked(tuple(map(Size.of, array.shape)), content=array)
