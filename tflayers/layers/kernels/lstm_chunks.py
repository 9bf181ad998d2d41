"""The LSTM's training loops under XLA, a fixed number of steps a call.

With few sequences, a step of TensorFlow's own loop is mostly overhead. XLA removes that, but compiles for each shape.
So it gets chunks of one length, whose number of sequences is rounded up to one of a few sizes.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from tflayers.layers.kernels.scanning import Steps, joined
from tflayers.lazy import tf

_STEPS = 16
_SIZES = (1, 2, 4, 6, 8, 12, 16, 24, 32)
# Below these, compiling and the filling of chunks cost more than they save.
MIN_UNITS, MIN_STEPS = 128, 64


def worthwhile(steps: Steps) -> tf.Tensor:
    return (tf.size(steps.sizes) >= MIN_STEPS) & (tf.size(steps.lengths) <= _SIZES[-1])


class Chunks:
    """The rows of `steps`, laid out as [chunk, step, sequence]. Cells beyond a sequence's end hold no row."""

    def __init__(self, steps: Steps) -> None:
        self._steps = steps
        self._sizes = tf.gather(_SIZES, tf.searchsorted(tf.constant(_SIZES), steps.sizes[::_STEPS]))
        self._offsets = tf.cumsum(self._sizes * _STEPS, exclusive=True)
        chunk = steps.step // _STEPS
        before = tf.gather(self._offsets, chunk) + steps.step % _STEPS * tf.gather(self._sizes, chunk)
        self._cells = before + tf.gather(steps.rank, steps.sequence)
        numbers = tf.range(tf.size(self._cells)) + 1
        self._rows = tf.scatter_nd(self._cells[:, None], numbers, [tf.reduce_sum(self._sizes) * _STEPS]) - 1

    def forward(
        self, inputs: tf.Tensor, weights: tf.Tensor, initial: Sequence[tf.Tensor], order: str
    ) -> list[tf.Tensor]:
        """The rows of c and h; and for `backward`, each cell's gates and previous c."""
        size = weights.shape[0]
        widths = [size, size, 4 * size, size]

        def advance(chunk: tf.Tensor, c: tf.Tensor, h: tf.Tensor) -> Sequence[tf.Tensor]:
            # An empty cell reads row 0. What it gives is never used, and gets no gradient.
            gates = tf.gather(inputs, tf.maximum(self._block(self._rows, chunk), 0))
            return list(_compiled(_forward_chunk, order, size)(gates, weights, c, h))

        _, (c, h, *kept) = self._loop(advance, [tf.gather(part, self._steps.order) for part in initial], widths, 1)
        return [tf.gather(c, self._cells), tf.gather(h, self._cells), *kept]

    def backward(
        self, given: Sequence[tf.Tensor], kept: Sequence[tf.Tensor], weights: tf.Tensor, order: str
    ) -> list[tf.Tensor]:
        """From the gradients of the rows of c and h: those of the gates' rows, and of the initial c and h."""
        size, transposed = weights.shape[0], tf.transpose(weights)

        def advance(chunk: tf.Tensor, d_c: tf.Tensor, d_h: tf.Tensor) -> Sequence[tf.Tensor]:
            rows = self._block(self._rows, chunk)
            now = [*(tf.gather(x, tf.maximum(rows, 0)) for x in given), *(self._block(x, chunk) for x in kept)]
            return list(_compiled(_backward_chunk, order, size)(rows[..., None] >= 0, *now, transposed, d_c, d_h))

        first, (d_gates,) = self._loop(advance, [tf.zeros([0, size])] * 2, [4 * size], -1)
        count = tf.size(self._steps.lengths)
        return [tf.gather(d_gates, self._cells), *(tf.gather(_resized(x, count), self._steps.rank) for x in first)]

    def _block(self, cells: tf.Tensor, chunk: tf.Tensor) -> tf.Tensor:
        start, size = self._offsets[chunk], self._sizes[chunk]
        return tf.reshape(cells[start : start + size * _STEPS], [_STEPS, size, *cells.shape[1:]])

    def _loop(
        self, advance: Callable[..., Sequence[tf.Tensor]], state: list[tf.Tensor], widths: list[int], direction: int
    ) -> tuple[list[tf.Tensor], list[tf.Tensor]]:
        count = tf.size(self._sizes)

        def body(chunk: tf.Tensor, state: list[tf.Tensor], kept: list[tf.TensorArray]) -> tuple[object, ...]:
            first, second, *blocks = advance(chunk, *(_resized(part, self._sizes[chunk]) for part in state))
            flat = (tf.reshape(block, [-1, width]) for block, width in zip(blocks, widths, strict=True))
            return chunk + direction, [first, second], [a.write(chunk, x) for a, x in zip(kept, flat, strict=True)]

        arrays = [tf.TensorArray(tf.float32, count, element_shape=[None, width], infer_shape=False) for width in widths]
        _, state, arrays = tf.while_loop(
            lambda chunk, *_: (chunk >= 0) & (chunk < count),
            body,
            (0 if direction > 0 else count - 1, state, arrays),
            (
                tf.TensorShape([]),
                [tf.TensorShape([None, x.shape[1]]) for x in state],
                [tf.TensorShape(None)] * len(widths),
            ),
        )
        return state, [joined(array, width) for array, width in zip(arrays, widths, strict=True)]


def _resized(matrix: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
    grown = tf.pad(matrix, [[0, tf.maximum(rows - tf.shape(matrix)[0], 0)], [0, 0]])
    return tf.ensure_shape(grown[:rows], [None, matrix.shape[1]])


@functools.cache
def _compiled(function: Callable[..., Any], order: str, size: int) -> Any:
    """One for all layers of a size, so that they share what XLA has compiled."""
    return tf.function(functools.partial(function, order), jit_compile=True, autograph=False)


def _blocks(gates: tf.Tensor, order: str) -> list[tf.Tensor]:
    by_name = dict(zip(order, tf.split(gates, 4, axis=-1), strict=True))
    return [by_name[name] for name in "ijfo"]


def _forward_chunk(
    order: str, inputs: tf.Tensor, weights: tf.Tensor, c: tf.Tensor, h: tf.Tensor
) -> Sequence[tf.Tensor]:
    def step(state: Sequence[tf.Tensor], now: tf.Tensor) -> Sequence[tf.Tensor]:
        i, j, f, o = _blocks(now + tf.matmul(state[1], weights), order)
        i, j, f, o = tf.sigmoid(i), tf.tanh(j), tf.sigmoid(f), tf.sigmoid(o)
        c = f * state[0] + i * j
        return c, o * tf.tanh(c), tf.concat([i, j, f, o], 1)

    cs, hs, gates = tf.scan(step, inputs, (c, h, tf.zeros_like(inputs[0])))
    return cs[-1], hs[-1], cs, hs, gates, tf.concat([c[None], cs[:-1]], 0)


def _backward_chunk(order: str, *tensors: tf.Tensor) -> Sequence[tf.Tensor]:
    real, given_c, given_h, gates, previous, transposed, later_c, later_h = tensors

    def step(later: Sequence[tf.Tensor], now: Sequence[tf.Tensor]) -> Sequence[tf.Tensor]:
        is_real, d_c, d_h, activated, previous_c = now
        i, j, f, o = _blocks(activated, "ijfo")
        squashed = tf.tanh(f * previous_c + i * j)
        d_h = later[1] + tf.where(is_real, d_h, 0.0)
        d_c = later[0] + tf.where(is_real, d_c, 0.0) + d_h * o * (1 - squashed * squashed)
        by_name = {
            "i": d_c * j * i * (1 - i),
            "j": d_c * i * (1 - j * j),
            "f": d_c * previous_c * f * (1 - f),
            "o": d_h * squashed * o * (1 - o),
        }
        d_gates = tf.concat([by_name[name] for name in order], 1)
        return d_c * f, tf.matmul(d_gates, transposed), d_gates

    start = later_c, later_h, tf.zeros_like(gates[0])
    d_cs, d_hs, d_gates = tf.scan(step, (real, given_c, given_h, gates, previous), start, reverse=True)
    return d_cs[0], d_hs[0], d_gates
