"""Rearranges the rows of a matrix. No row counts twice, so the gradient is a gather too, which beats a scatter."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from tflayers.layers.core.sequence_layout import Frames, SequenceLayout, nonempty
from tflayers.layers.kernels.custom_gradient import with_custom_gradient
from tflayers.lazy import tf


@dataclass(frozen=True)
class RowPermutation:
    """For each new row, the old one that it gets."""

    index: tf.Tensor
    holes: tf.Tensor | None = None  # the new rows that get zeros instead

    @staticmethod
    def with_holes(index: tf.Tensor) -> RowPermutation:
        """A negative entry of `index` is a hole."""
        return RowPermutation(tf.maximum(index, 0), tf.cast(tf.reshape(tf.where(index < 0), [-1]), tf.int32))

    def __call__(self, rows: tf.Tensor) -> tf.Tensor:
        if self.holes is None:
            return tf.gather(rows, self.index)
        zeros = tf.zeros([tf.size(self.holes), rows.shape[1]], rows.dtype)
        # A scatter would copy all rows. Nothing else reads this gather, so it can be overwritten.
        return tf.raw_ops.InplaceUpdate(x=tf.gather(nonempty(rows, 0), self.index), i=self.holes, v=zeros)


def between(layout: SequenceLayout, source: Frames, to: Frames) -> RowPermutation:
    """From the cells of one grid to those of another with the same frames."""

    def make() -> RowPermutation:
        return RowPermutation.with_holes(
            tf.reshape(tf.where(to.real, to.spread(source.starts) + to.position, -1), [-1])
        )

    return layout.once(("route", id(source), id(to)), make)


def moved(rows: tf.Tensor, there: RowPermutation, back: RowPermutation | None) -> tf.Tensor:
    """`back` is the inverse of `there`. It is None if no gradient is taken."""
    if back is None or not rows.dtype.is_floating:
        return there(rows)

    def with_gradient(x: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
        return there(x), lambda gradient: back(tf.convert_to_tensor(gradient))

    return with_custom_gradient(with_gradient, rows)
