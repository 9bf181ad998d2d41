"""Collects a tensor in each step of a loop."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tflayers.layers.core.sequence_layout import SequenceLayout
from tflayers.lazy import tf
from tflayers.tensor import Dim


class Stack(NamedTuple):
    """Stands in for a `tf.TensorArray` where the target has none. It must be written in order."""

    items: Any  # after one of zeros, because LiteRT's converter cannot take an empty constant

    def write(self, index: tf.Tensor, item: tf.Tensor) -> Stack:
        return Stack(tf.concat([self.items, item[None]], 0))

    def stack(self) -> tf.Tensor:
        return self.items[1:]

    def unstack(self, items: tf.Tensor) -> _Given:
        return _Given(items)


class _Given(NamedTuple):
    items: Any

    def read(self, index: tf.Tensor) -> tf.Tensor:
        return tf.gather(self.items, index)


def step_array(layout: SequenceLayout, dtype: Any, size: int | tf.Tensor, dims: Sequence[Dim]) -> Any:
    """For items with the padded axes `dims`. If `size` is an int, the array grows beyond it."""
    shape = [dim.dimension for dim in dims]
    if layout.target.has_lists:
        return tf.TensorArray(dtype, size, dynamic_size=isinstance(size, int), element_shape=shape)
    return Stack(tf.ensure_shape(tf.zeros([1, *layout.shape(dims, False)], dtype), [None, *shape]))


def scanned(
    layout: SequenceLayout,
    step: Callable[[tf.Tensor, tf.Tensor], tf.Tensor],
    items: tf.Tensor,
    first: tf.Tensor,
    *,
    reverse: bool = False,
) -> tf.Tensor:
    """`tf.scan`, also for a target without lists."""
    if layout.target.has_lists:
        return tf.scan(step, items, first, reverse=reverse)
    items = tf.reverse(items, [0]) if reverse else items

    def body(index: tf.Tensor, state: tf.Tensor, kept: Stack) -> tuple[object, ...]:
        state = step(state, tf.gather(items, index))
        return index + 1, state, kept.write(index, state)

    free = [None] * first.shape.rank
    shapes = tf.TensorShape([]), tf.TensorShape(free), Stack(tf.TensorShape([None, *free]))
    _, _, kept = tf.while_loop(
        lambda index, *_: index < tf.shape(items)[0], body, (0, first, Stack(first[None])), shapes
    )
    return tf.reverse(kept.stack(), [0]) if reverse else kept.stack()


def invariant(array: Any) -> Any:
    """What `tf.while_loop` takes as the shape of a `step_array`."""
    return Stack(tf.TensorShape([None, None, *array.items.shape[2:]])) if isinstance(array, Stack) else None
