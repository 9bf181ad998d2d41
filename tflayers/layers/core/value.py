"""`Value`: a built tensor that knows its layout and what its padding holds."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from tflayers.lazy import tf
from tflayers.tensor import Data, Dim, batch_dim


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor whose axes are `dims`, in that order.

    Padded, a dynamic axis is as wide as its longest sequence. Packed, the value has one dynamic dim, and its first two
    axes are the rows and columns of that dim's `Frames` instead of batch and time. The rank is the same either way, so
    frame-wise code need not know which it has.
    """

    tensor: tf.Tensor
    data: Data
    dims: tuple[Dim, ...]
    packed: bool = False
    fill: float | None = None  # what all of the padding holds, if that is known

    def axis(self, dim: Dim) -> int:
        """Where `dim` is in `tensor`."""
        return self.dims.index(dim)

    def like(self, tensor: tf.Tensor, dims: Iterable[Dim] | None = None, *, fill: float | None = None) -> Value:
        return Value(tensor, self.data, self.dims if dims is None else tuple(dims), self.packed, fill)

    def arranged(self, dims: Sequence[Dim]) -> Value:
        """The value with its axes in the order `dims`."""
        if tuple(dims) == self.dims:
            return self
        return replace(self, tensor=tf.transpose(self.tensor, [self.axis(dim) for dim in dims]), dims=tuple(dims))

    def ending_in(self, *dims: Dim) -> Value:
        return self.arranged([*without(self.dims, *dims), *dims])

    def starting_with(self, *dims: Dim) -> Value:
        return self.arranged([*dims, *without(self.dims, *dims)])

    def spread_over(self, order: Sequence[Dim]) -> tf.Tensor:
        """The tensor in the order `order`, with an axis of size 1 for each dim that it lacks."""
        tensor = self.arranged([dim for dim in order if dim in self.dims]).tensor
        for axis, dim in enumerate(order):
            if dim not in self.dims:
                tensor = tf.expand_dims(tensor, axis)
        return tensor


def without(dims: Iterable[Dim], *removed: Dim | None) -> tuple[Dim, ...]:
    return tuple(dim for dim in dims if dim not in removed)


def swapped(dims: Iterable[Dim], old: Dim, *new: Dim) -> tuple[Dim, ...]:
    return tuple(part for dim in dims for part in (new if dim == old else (dim,)))


def packable_dim(dims: Sequence[Dim]) -> Dim | None:
    """The dim that a value with these axes would be packed along."""
    dynamic = [dim for dim in dims if dim.is_dynamic()]
    return dynamic[0] if len(dynamic) == 1 and batch_dim in dims else None


def sizes(tensor: tf.Tensor) -> list[int | tf.Tensor]:
    """The shape, as ints wherever it is known."""
    static = tensor.shape.as_list()
    if None not in static:
        return list(static)
    dynamic = tf.unstack(tf.shape(tensor))
    return [dynamic[axis] if size is None else size for axis, size in enumerate(static)]


def scalar(value: float, dtype: tf.DType) -> tf.Tensor:
    """`value` as `dtype`. For whole numbers, an infinity is the end of their range. A string is empty."""
    if dtype == tf.string:
        return tf.constant("")
    if dtype.is_bool:
        return tf.constant(bool(value))
    return tf.constant(int(min(max(value, dtype.min), dtype.max)) if dtype.is_integer else value, dtype)


def as_rows(tensor: tf.Tensor, size: int) -> tf.Tensor:
    """`tensor` as a matrix whose rows are its last axis. Undoes a reshape rather than adding one."""
    if tensor.op.type == "Reshape" and tensor.op.inputs[0].shape[1:].as_list() == [size]:
        return tensor.op.inputs[0]
    return tf.reshape(tensor, [-1, size])


def is_huge(value: float) -> bool:
    """Whether padding that holds `value` could overflow in the layers that follow."""
    return not abs(value) < 1e6
