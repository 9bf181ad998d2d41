"""Collects a tensor in each step of a loop."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from tflayers.layers.core.geometry import Geometry
from tflayers.lazy import tf
from tflayers.tensor import Dim


class Stack(NamedTuple):
    """Stands in for a `tf.TensorArray` where the target has none. It must be written in order."""

    items: Any

    def write(self, index: tf.Tensor, item: tf.Tensor) -> Stack:
        return Stack(tf.concat([self.items, item[None]], 0))

    def read(self, index: tf.Tensor) -> tf.Tensor:
        return tf.gather(self.items, index)

    def stack(self) -> tf.Tensor:
        return self.items

    def unstack(self, items: tf.Tensor) -> Stack:
        return Stack(items)


def step_array(geo: Geometry, dtype: Any, size: int | tf.Tensor, dims: Sequence[Dim]) -> Any:
    """For items with the padded axes `dims`. If `size` is an int, the array grows beyond it."""
    shape = [dim.dimension for dim in dims]
    if geo.target.has_lists:
        return tf.TensorArray(dtype, size, dynamic_size=isinstance(size, int), element_shape=shape)
    return Stack(tf.ensure_shape(tf.zeros([0, *geo.shape(dims, False)], dtype), [None, *shape]))


def invariant(array: Any) -> Any:
    """What `tf.while_loop` takes as the shape of a `step_array`."""
    return Stack(tf.TensorShape([None, None, *array.items.shape[2:]])) if isinstance(array, Stack) else None
