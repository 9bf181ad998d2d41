"""Values as a loop carries them: plain tensors, padded, with the rows first and the other axes in a fixed order."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tflayers.compiler.plan import Node
from tflayers.layers.core.value import Value
from tflayers.lazy import tf
from tflayers.runtime.batch_scope import BatchScope
from tflayers.tensor import Data, Dim
from tflayers.tensor.data import row_order


def in_rows(scope: BatchScope, x: Value, template: Data, renamed: Mapping[Dim, Dim] | None = None) -> tf.Tensor:
    """`x`, broadcast to `template` and in its `row_order`. `renamed` says which of those dims `x` calls otherwise."""
    order = row_order(template)
    if renamed:
        order, template = tuple(renamed.get(dim, dim) for dim in order), template.replacing(renamed)
    ctx = scope.context(Node("", "", None, template))
    tensor = ctx.aligned(scope.layout.padded(x), template, order)
    tensor = tensor if len(x.dims) == len(order) else ctx.filled_out(tensor, order)
    return tf.ensure_shape(tensor, [dim.dimension for dim in order])


def from_rows(tensor: tf.Tensor, template: Data) -> Value:
    return Value(tensor, template, row_order(template))


def where_rows(condition: tf.Tensor | None, new: tf.Tensor, old: tf.Tensor) -> tf.Tensor:
    """`new` in the rows where `condition` holds, or in all if that is None."""
    return new if condition is None else tf.where(condition[(..., *[None] * (new.shape.rank - 1))], new, old)


def while_loop(condition: Callable[..., tf.Tensor], body: Callable[..., Any], start: Sequence[Any]) -> Any:
    """`tf.while_loop`, in which the batch is of any size and an axis that starts at 0 may grow."""

    def shape(item: Any) -> tf.TensorShape | None:
        if not isinstance(item, tf.Tensor):
            return None
        return tf.TensorShape([size if size and axis else None for axis, size in enumerate(item.shape)])

    return tf.while_loop(condition, body, list(start), shape_invariants=tf.nest.map_structure(shape, list(start)))
