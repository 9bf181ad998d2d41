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


def scan(step: Callable[[Any, Any], Any], items: Any, first: Any, *, reverse: bool = False) -> Any:
    """As `tf.scan`, whose loop has a condition that a GPU computes, so that the host waits for it in every step."""
    count, each = tf.shape(tf.nest.flatten(items)[0])[0], tf.nest.map_structure
    given = each(lambda x: tf.TensorArray(x.dtype, count, element_shape=x.shape[1:]).unstack(x), items)

    def body(done: tf.Tensor, state: Any, kept: Any) -> tuple[object, ...]:
        index = count - 1 - done if reverse else done
        state = step(state, each(lambda array: array.read(index), given))
        return done + 1, state, each(lambda array, x: array.write(index, x), kept, state)

    empty = each(lambda x: tf.TensorArray(x.dtype, count, element_shape=x.shape), first)
    return each(lambda array: array.stack(), tf.while_loop(lambda done, *_: done < count, body, (0, first, empty))[2])


def scanned(
    layout: SequenceLayout,
    step: Callable[[tf.Tensor, tf.Tensor], tf.Tensor],
    items: tf.Tensor,
    first: tf.Tensor,
    *,
    reverse: bool = False,
) -> tf.Tensor:
    """`scan`, also for a target without lists."""
    if layout.target.has_lists:
        return scan(step, items, first, reverse=reverse)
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
