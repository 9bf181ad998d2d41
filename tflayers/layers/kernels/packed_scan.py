"""A loop over time in which each step works on the sequences that have not ended, and on no padding."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from tflayers.layers.core.sequence_layout import Frames, SequenceLayout
from tflayers.layers.kernels.row_permutation import RowPermutation, moved
from tflayers.layers.kernels.weight_padding import sliced
from tflayers.lazy import tf
from tflayers.tensor import Dim
from tflayers.tensor.dim import plain

_T = TypeVar("_T")

Advance = Callable[[Sequence["tf.Tensor"], Sequence["tf.Tensor"]], Sequence["tf.Tensor"]]
"""Takes one step's inputs and the state. Returns the next state, followed by whatever else is to be kept."""


@dataclass(frozen=True)
class PackedSteps:
    """The real frames of a batch as the rows of a matrix: step after step, and in each the longest sequence first.

    So a step's rows are adjacent, and its sequences are the first few of the step before.
    """

    layout: SequenceLayout
    reverse: bool  # whether step 0 is each sequence's last frame
    lengths: tf.Tensor
    order: tf.Tensor  # the sequences, longest first
    rank: tf.Tensor  # each sequence's place in `order`
    sizes: tf.Tensor  # the number of rows of each step. There is at least one step, even if it is empty.
    offsets: tf.Tensor  # the first row of each step
    begins: tf.Tensor  # the two above, as `tf.slice` takes them
    shapes: tf.Tensor
    step: tf.Tensor  # for each row
    sequence: tf.Tensor  # for each row

    @staticmethod
    def along(layout: SequenceLayout, dim: Dim, *, reverse: bool) -> PackedSteps:
        def make() -> PackedSteps:
            lengths = layout.lengths(dim)
            longest_first, order = layout.longest_first(dim)
            live = tf.range(tf.maximum(layout.width(dim), 1))[:, None] < longest_first
            sizes = tf.reduce_sum(tf.cast(live, tf.int32), 1)
            step, place = tf.unstack(tf.cast(tf.where(live), tf.int32), 2, axis=1)
            rank, offsets = tf.math.invert_permutation(order), tf.cumsum(sizes, exclusive=True)
            begins, shapes = (tf.stack([x, tf.fill(tf.shape(x), n)], 1) for x, n in ((offsets, 0), (sizes, -1)))
            return PackedSteps(
                layout, False, lengths, order, rank, sizes, offsets, begins, shapes, step, tf.gather(order, place)
            )

        forward = layout.once(("steps", plain(dim)), make)
        return forward._once("reversed", lambda: replace(forward, reverse=True)) if reverse else forward

    def rows_of(self, grid: tf.Tensor, frames: Frames, *, differentiating: bool) -> tf.Tensor:
        """The rows, from a padded or packed tensor."""
        to_rows, to_cells = self._routes(frames)
        return moved(tf.reshape(grid, [-1, *grid.shape[2:]]), to_rows, to_cells if differentiating else None)

    def grid_of(self, rows: tf.Tensor, frames: Frames, *, differentiating: bool) -> tf.Tensor:
        """The inverse of `rows_of`, with zeros in the padding."""
        to_rows, to_cells = self._routes(frames)
        flat = moved(rows, to_cells, to_rows if differentiating else None)
        return tf.reshape(flat, [frames.rows, frames.columns, rows.shape[1]])

    def last(self, initial: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
        """Each sequence's row of its last step, or of `initial` if it is empty."""

        def make() -> tf.Tensor:
            row = tf.size(self.lengths) + tf.gather(self.offsets, tf.maximum(self.lengths - 1, 0)) + self.rank
            return tf.where(self.lengths > 0, row, tf.range(tf.size(self.lengths)))

        return tf.gather(tf.concat([initial, rows], 0), self._once("last", make))

    def windows(self, step: tf.Tensor, matrices: Sequence[tf.Tensor]) -> tuple[tf.Tensor, list[tf.Tensor]]:
        """The shape of a step's rows, and those of each matrix. They are views, not copies."""
        begin, shape = tf.gather(self.begins, step), tf.gather(self.shapes, step)
        return shape, [sliced(matrix, begin, shape, [None, matrix.shape[1]]) for matrix in matrices]

    def collector(self, width: int) -> tf.TensorArray:
        """An array with one matrix of that width for each step."""
        return tf.TensorArray(tf.float32, tf.size(self.sizes), element_shape=[None, width], infer_shape=False)

    def _once(self, key: object, make: Callable[[], _T]) -> _T:
        return self.layout.once((id(self), key), make)

    def _turned(self, index: tf.Tensor, sequence: tf.Tensor) -> tf.Tensor:
        """A frame's step from its position, and its position from its step."""
        return tf.gather(self.lengths, sequence) - 1 - index if self.reverse else index

    def _routes(self, frames: Frames) -> tuple[RowPermutation, RowPermutation]:
        """From the cells of a grid to the rows, and back."""

        def make() -> tuple[RowPermutation, RowPermutation]:
            cells = tf.gather(frames.starts, self.sequence) + self._turned(self.step, self.sequence)
            step = tf.where(frames.real, self._turned(frames.position, frames.sequence), 0)
            rows = tf.where(frames.real, tf.gather(self.offsets, step) + frames.spread(self.rank), -1)
            return RowPermutation(cells), RowPermutation.with_holes(tf.reshape(rows, [-1]))

        return self._once(id(frames), make)


def scan_to_lists(
    steps: PackedSteps,
    advance: Advance,
    inputs: Sequence[tf.Tensor],
    initial: Sequence[tf.Tensor],
    widths: Sequence[int],
    *,
    differentiating: bool,
) -> list[tf.TensorArray]:
    """Each step's rows of each result of `advance`, whose numbers of columns are `widths`."""
    count = tf.size(steps.sizes)
    # The gradient of a slice is as large as the whole matrix, in every step. That of a list's item is not.
    lists = [steps.collector(x.shape[1]).split(x, steps.sizes) for x in inputs] if differentiating else []

    def body(step: tf.Tensor, state: list[tf.Tensor], kept: list[tf.TensorArray]) -> tuple[object, ...]:
        shape, views = steps.windows(step, [] if lists else inputs)
        now = [items.read(step) for items in lists] or views
        results = advance(now, [sliced(part, [0, 0], shape, [None, part.shape[1]]) for part in state])
        return step + 1, list(results[: len(state)]), [a.write(step, x) for a, x in zip(kept, results, strict=True)]

    start = [tf.gather(part, steps.order) for part in initial]
    _, _, kept = tf.while_loop(
        lambda step, *_: step < count,
        body,
        (0, start, [steps.collector(width) for width in widths]),
        (tf.TensorShape([]), [tf.TensorShape([None, x.shape[1]]) for x in start], [tf.TensorShape(None)] * len(widths)),
    )
    return list(kept)


def joined(collector: tf.TensorArray, width: int) -> tf.Tensor:
    return tf.ensure_shape(collector.concat(), [None, width])
