"""The lengths and masks of a piece of one sequence."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from tflayers.layers.core.sequence_layout import Frames, SequenceLayout
from tflayers.layers.core.target import Target
from tflayers.layers.core.value import Value, packable_dim, scalar
from tflayers.lazy import tf
from tflayers.tensor import Data, Dim, batch_dim
from tflayers.tensor.data import outer_order


def chunk_order(data: Data) -> tuple[Dim, ...]:
    """Batch, time, and the other axes."""
    return tuple(sorted(outer_order(data), key=lambda dim: (dim != batch_dim, not dim.is_dynamic())))


class ChunkExtent(NamedTuple):
    """Two scalars. Many kernels refuse an axis of size 0, so a piece may be padded as if beside a longer sequence."""

    length: tf.Tensor
    width: tf.Tensor


class ChunkLayout(SequenceLayout):
    """`extent` gives that of each dynamic dim. One sequence is packed as it lies, so no frame ever moves for that.

    With `rows`, it holds that many sequences, which all have the same extents.
    """

    def __init__(self, extent: Callable[[Dim], ChunkExtent], target: Target, rows: int | tf.Tensor = 1) -> None:
        super().__init__(tf.convert_to_tensor(rows), {}, target.without(["packed_frames"]))
        self._extent, self._rows, self._is_one = extent, rows, isinstance(rows, int)

    def set_lengths(self, dim: Dim, lengths: tf.Tensor) -> None:
        """The stream knows them already."""

    def has_lengths(self, dim: Dim) -> bool:
        return True

    def length(self, dim: Dim) -> Any:
        if not dim.is_dynamic():
            return super().length(dim)
        length = self._extent(dim).length
        return self.once(
            ("length", length.ref()), lambda: tf.reshape(length, [1]) if self._is_one else tf.fill([self._rows], length)
        )

    def width(self, dim: Dim) -> int | tf.Tensor:
        return self._extent(dim).width if dim.is_dynamic() else self._rows if dim == batch_dim else dim.dimension

    def frames(self, dim: Dim, packed: bool) -> Frames:
        frames = super().frames(dim, False)
        if not packed:
            return frames
        if self._is_one:
            return replace(frames, sequence=tf.zeros_like(frames.position))
        zeros = tf.zeros_like(frames.real, tf.int32)
        return replace(frames, sequence=frames.sequence + zeros, position=frames.position + zeros)

    def masked(self, x: Value, fill: float = 0) -> Value:
        extents = [self._extent(dim) for dim in x.dims if dim.is_dynamic()]
        if x.fill == fill or all(extent.length is extent.width for extent in extents):
            return x
        return x.like(tf.where(self.real(x), x.tensor, scalar(fill, x.tensor.dtype)), fill=fill)

    def padded(self, x: Value) -> Value:
        return replace(x, packed=False)

    def packed(self, x: Value, fill: float = 0) -> Value:
        dim = packable_dim(x.dims)
        return x if dim is None else replace(x.starting_with(batch_dim, dim), packed=True)
