"""A batch as a few groups of sequences of similar length, each padded by itself.

Attention's work grows with the square of the padded length. And on a CPU, a batch of small matrix multiplications runs
on one core, but the groups run side by side.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tflayers.layers.core.sequence_layout import Frames, SequenceLayout
from tflayers.layers.kernels.row_permutation import RowPermutation, moved
from tflayers.lazy import tf
from tflayers.tensor import Dim
from tflayers.tensor.dim import plain

# A stored graph often gets one sequence, for which the other groups are only overhead.
_IN_PROCESS, _STORED = 4, 2


@dataclass(frozen=True)
class Group:
    lengths: tf.Tensor
    count: tf.Tensor  # of sequences; there may be none
    width: tf.Tensor
    position: tf.Tensor  # 0 to width - 1


class LengthGroups:
    """Moves frames between a grid and the groups. There each is [sequences, heads, time, features]."""

    def __init__(self, layout: SequenceLayout, dim: Dim, frames: Frames, heads: int, *, differentiating: bool) -> None:
        number = _STORED if layout.target.stored else _IN_PROCESS
        lengths, order = layout.longest_first(dim)
        # Each group gets about the same share of the work.
        work = tf.square(tf.cast(lengths, tf.float32))
        middles = (tf.cumsum(work) - work / 2) / tf.maximum(tf.reduce_sum(work), 1)
        member = tf.minimum(tf.cast(middles * number, tf.int32), number - 1)
        counts = tf.math.unsorted_segment_sum(tf.ones_like(member), member, number)
        widths = tf.maximum(tf.math.unsorted_segment_max(lengths, member, number), 1)
        parts = tf.split(lengths, counts, num=number), tf.unstack(counts, number), tf.unstack(widths, number)
        self.groups = list(map(Group, *parts, map(tf.range, parts[-1])))
        self._sizes, self._heads, self._differentiating = counts * widths * heads, heads, differentiating

        head, starts = tf.range(heads), tf.split(tf.gather(frames.starts, order), counts, num=number)
        cells = []
        for group, start in zip(self.groups, starts, strict=True):
            cell = (tf.reshape(start, [-1, 1, 1]) + group.position) * heads + tf.reshape(head, [-1, 1])
            cells.append(tf.reshape(tf.where(group.position < tf.reshape(group.lengths, [-1, 1, 1]), cell, -1), [-1]))
        self._in = RowPermutation.with_holes(tf.concat(cells, 0))

        sorted_widths, rank = tf.gather(widths, member), tf.math.invert_permutation(order)
        first, width = (
            tf.expand_dims(frames.spread(tf.gather(x, rank)), -1)
            for x in (tf.cumsum(sorted_widths * heads, exclusive=True), sorted_widths)
        )
        rows = first + head * width + tf.expand_dims(frames.position, -1)
        self._out = RowPermutation.with_holes(tf.reshape(tf.where(tf.expand_dims(frames.real, -1), rows, -1), [-1]))

    @staticmethod
    def along(layout: SequenceLayout, dim: Dim, heads: int, *, packed: bool, differentiating: bool) -> LengthGroups:
        return layout.once(
            ("length groups", plain(dim), packed, heads),
            lambda: LengthGroups(layout, dim, layout.frames(dim, packed), heads, differentiating=differentiating),
        )

    def split(self, rows: tf.Tensor) -> list[tf.Tensor]:
        """`rows` has one for each cell of the grid, with the heads side by side. The groups' padding is zero."""
        size = rows.shape[1] // self._heads
        flat = moved(tf.reshape(rows, [-1, size]), self._in, self._out if self._differentiating else None)
        parts = zip(tf.split(flat, self._sizes, num=len(self.groups)), self.groups, strict=True)
        return [tf.reshape(part, [group.count, self._heads, group.width, size]) for part, group in parts]

    def joined(self, parts: Sequence[tf.Tensor]) -> tf.Tensor:
        """The inverse of `split`. The grid's padding is zero."""
        size = parts[0].shape[-1]
        flat = tf.concat([tf.reshape(part, [-1, size]) for part in parts], 0)
        rows = moved(flat, self._out, self._in if self._differentiating else None)
        return tf.reshape(rows, [-1, self._heads * size])
