"""A loop over time in which each step works on the sequences that have not ended, and on no padding."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tflayers.layers.core.geometry import Frames, Geometry
from tflayers.lazy import tf
from tflayers.tensor import Dim
from tflayers.tensor.dim import plain

Advance = Callable[[Sequence["tf.Tensor"], Sequence["tf.Tensor"]], Sequence["tf.Tensor"]]
"""Takes one step's inputs and the state. Returns the next state, followed by whatever else is to be kept."""


@dataclass(frozen=True)
class Steps:
    """The real frames of a batch as the rows of a matrix: step after step, and in each the longest sequence first.

    So a step's rows are adjacent, and its sequences are the first few of the step before.
    """

    reverse: bool  # whether step 0 is each sequence's last frame
    lengths: tf.Tensor
    order: tf.Tensor  # the sequences, longest first
    rank: tf.Tensor  # each sequence's place in `order`
    sizes: tf.Tensor  # the number of rows of each step. There is at least one step, even if it is empty.
    offsets: tf.Tensor  # the first row of each step
    step: tf.Tensor  # for each row
    sequence: tf.Tensor  # for each row

    @staticmethod
    def along(geo: Geometry, dim: Dim, *, reverse: bool) -> Steps:
        def make() -> Steps:
            lengths = geo.lengths(dim)
            longest_first, order = tf.math.top_k(lengths, geo.batch_size)
            live = tf.range(tf.maximum(geo.width(dim), 1))[:, None] < longest_first
            sizes = tf.reduce_sum(tf.cast(live, tf.int32), 1)
            step, place = tf.unstack(tf.cast(tf.where(live), tf.int32), 2, axis=1)
            rank, offsets = tf.math.invert_permutation(order), tf.cumsum(sizes, exclusive=True)
            return Steps(reverse, lengths, order, rank, sizes, offsets, step, tf.gather(order, place))

        return geo.once(("steps", plain(dim), reverse), make)

    def rows_of(self, grid: tf.Tensor, frames: Frames) -> tf.Tensor:
        """The rows, from a padded or packed tensor."""
        flat = tf.reshape(grid, [-1, *grid.shape[2:]])
        cells = self._cells(frames)
        if not flat.dtype.is_floating:
            return tf.gather(flat, cells)
        return _moved(flat, lambda x: tf.gather(x, cells), lambda x: _or_zero(x, self._rows(frames)))

    def grid_of(self, rows: tf.Tensor, frames: Frames) -> tf.Tensor:
        """The inverse of `rows_of`, with zeros in the padding."""
        flat = _moved(rows, lambda x: _or_zero(x, self._rows(frames)), lambda x: tf.gather(x, self._cells(frames)))
        return tf.reshape(flat, [frames.rows, frames.columns, rows.shape[1]])

    def last(self, initial: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
        """Each sequence's row of its last step, or of `initial` if it is empty."""
        return self._after(self.lengths, tf.range(tf.size(self.lengths)), initial, rows)

    def previous(self, initial: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
        """For each row, that of the same sequence one step earlier."""
        return self._after(self.step, self.sequence, initial, rows)

    def windows(self) -> Callable[[tf.Tensor, Sequence[tf.Tensor]], list[tf.Tensor]]:
        """A function from a step and matrices to that step's rows of each. They are views, not copies."""
        begins, shapes = tf.pad(self.offsets[:, None], [[0, 0], [0, 1]]), self.shapes()

        def read(step: tf.Tensor, matrices: Sequence[tf.Tensor]) -> list[tf.Tensor]:
            begin, shape = tf.gather(begins, step), tf.gather(shapes, step)
            return [_sliced(matrix, begin, shape) for matrix in matrices]

        return read

    def shapes(self) -> tf.Tensor:
        """For each step, the size of its rows as `tf.slice` takes it."""
        return tf.pad(self.sizes[:, None], [[0, 0], [0, 1]], constant_values=-1)

    def collector(self, width: int) -> tf.TensorArray:
        """Takes each step's rows."""
        return tf.TensorArray(tf.float32, tf.size(self.sizes), element_shape=[None, width], infer_shape=False)

    def _after(self, count: tf.Tensor, sequence: tf.Tensor, initial: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
        row = tf.gather(self.offsets, tf.maximum(count - 1, 0)) + tf.gather(self.rank, sequence)
        return tf.gather(tf.concat([initial, rows], 0), tf.where(count > 0, tf.size(self.lengths) + row, sequence))

    def _turned(self, index: tf.Tensor, sequence: tf.Tensor) -> tf.Tensor:
        """A frame's step from its position, and its position from its step."""
        return tf.gather(self.lengths, sequence) - 1 - index if self.reverse else index

    def _cells(self, frames: Frames) -> tf.Tensor:
        return tf.gather(frames.starts, self.sequence) + self._turned(self.step, self.sequence)

    def _rows(self, frames: Frames) -> tf.Tensor:
        """For each cell, its row, or -1 in the padding."""
        step = tf.where(frames.real, self._turned(frames.position, frames.sequence), 0)
        return tf.reshape(tf.where(frames.real, tf.gather(self.offsets, step) + frames.spread(self.rank), -1), [-1])


def scan(
    steps: Steps,
    advance: Advance,
    inputs: Sequence[tf.Tensor],
    initial: Sequence[tf.Tensor],
    widths: Sequence[int],
    *,
    differentiating: bool,
) -> list[tf.Tensor]:
    """The rows of each result of `advance`, whose numbers of columns are `widths`."""
    count, shapes, windows = tf.size(steps.sizes), steps.shapes(), steps.windows()
    # The gradient of a slice is as large as the whole matrix, in every step. That of a list's item is not.
    lists = [steps.collector(x.shape[1]).split(x, steps.sizes) for x in inputs] if differentiating else []

    def body(step: tf.Tensor, state: list[tf.Tensor], kept: list[tf.TensorArray]) -> tuple[object, ...]:
        shape = tf.gather(shapes, step)
        now = [items.read(step) for items in lists] or windows(step, inputs)
        results = advance(now, [_sliced(part, [0, 0], shape) for part in state])
        return step + 1, list(results[: len(state)]), [a.write(step, x) for a, x in zip(kept, results, strict=True)]

    start = [tf.gather(part, steps.order) for part in initial]
    _, _, kept = tf.while_loop(
        lambda step, *_: step < count,
        body,
        (0, start, [steps.collector(width) for width in widths]),
        (tf.TensorShape([]), [tf.TensorShape([None, x.shape[1]]) for x in start], [tf.TensorShape(None)] * len(widths)),
    )
    return [joined(items, width) for items, width in zip(kept, widths, strict=True)]


def joined(collector: tf.TensorArray, width: int) -> tf.Tensor:
    return tf.ensure_shape(collector.concat(), [None, width])


def _sliced(matrix: tf.Tensor, begin: object, shape: tf.Tensor) -> tf.Tensor:
    part = tf.slice(matrix, begin, shape)
    part.set_shape([None, matrix.shape[1]])  # unlike ensure_shape, it adds no op to the step
    return part


def _or_zero(rows: tf.Tensor, index: tf.Tensor) -> tf.Tensor:
    return tf.gather(tf.pad(rows, [[1, 0], [0, 0]]), index + 1)


def _moved(x: tf.Tensor, there: Callable[[tf.Tensor], tf.Tensor], back: Callable[[tf.Tensor], tf.Tensor]) -> tf.Tensor:
    """`there(x)`. No row is read twice, so the gradient is a gather too, which is faster than a scatter."""

    def with_gradient(rows: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
        return there(rows), lambda gradient: back(tf.convert_to_tensor(gradient))

    return tf.custom_gradient(with_gradient)(x)
