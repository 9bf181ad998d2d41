"""A recurrence on the padded batch, for graphs that are exported. It has no use for a gradient."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from tflayers.layers.core.sequence_layout import SequenceLayout
from tflayers.layers.kernels.packed_scan import Advance
from tflayers.layers.kernels.step_stack import invariant, step_array
from tflayers.lazy import tf
from tflayers.tensor import Dim, batch_dim

# "j" is the cell's input or the GRU's candidate; "u" and "r" are its update and reset gates.
_ONNX_ORDERS = {"LSTM": "iofj", "GRU": "urj"}


@dataclass(frozen=True)
class Standard:
    """Says that a cell is the usual LSTM or GRU, for which a runtime may have an op."""

    kind: Literal["LSTM", "GRU"]
    state_weights: Sequence[tf.Tensor]  # one matrix for each of the cell's inputs
    order: str  # the blocks of their columns, once they are joined


@dataclass(frozen=True)
class PaddedSteps:
    """Rows of a matrix are the cells of [batch, columns], padding included. There is at least one column."""

    layout: SequenceLayout
    lengths: tf.Tensor
    columns: int | tf.Tensor
    reverse: bool

    def run(
        self, advance: Advance, inputs: Sequence[tf.Tensor], initial: Sequence[tf.Tensor], standard: Standard | None
    ) -> tuple[tf.Tensor, list[tf.Tensor]]:
        """The output as [batch, columns, features], with anything in the padding; and the last state."""
        if standard is not None and self.layout.target.has_rnn_ops and (projection := projection_of(inputs)):
            x, weights, biases = projection
            parameters = [
                reordered(tf.concat(list(parts), -1), standard.order, _ONNX_ORDERS[standard.kind])
                for parts in (weights, standard.state_weights, biases)
            ]
            y, *last = self._marked(standard.kind)(self._grid(x), *parameters, self.lengths, *initial)
            return y, last
        return self._loop(advance, list(map(self._grid, inputs)), initial)

    def _grid(self, rows: tf.Tensor) -> tf.Tensor:
        return tf.reshape(rows, [self.layout.batch_size, self.columns, rows.shape[1]])

    def _loop(
        self, advance: Advance, grids: Sequence[tf.Tensor], initial: Sequence[tf.Tensor]
    ) -> tuple[tf.Tensor, list[tf.Tensor]]:
        """Backwards, a short sequence keeps its initial state until its last frame comes."""
        by_time, size = [tf.transpose(grid, [1, 0, 2]) for grid in grids], initial[0].shape[1]

        def body(step: tf.Tensor, state: list[tf.Tensor], kept: tf.TensorArray) -> tuple[object, ...]:
            position = self.columns - 1 - step if self.reverse else step
            results = advance([tf.gather(frames, position) for frames in by_time], state)
            real = tf.expand_dims(position < self.lengths, 1)
            state = [tf.where(real, new, old) for new, old in zip(results, state, strict=False)]
            return step + 1, state, kept.write(step, results[-1])

        outputs = step_array(self.layout, tf.float32, tf.convert_to_tensor(self.columns), (batch_dim, Dim(size)))
        shapes = tf.TensorShape([]), [tf.TensorShape([None, size])] * len(initial), invariant(outputs)
        _, last, outputs = tf.while_loop(
            lambda step, *_: step < self.columns, body, (0, list(initial), outputs), shapes
        )
        y = outputs.stack()
        return tf.transpose(tf.reverse(y, [0]) if self.reverse else y, [1, 0, 2]), last

    def _marked(self, kind: str) -> Callable[..., list[tf.Tensor]]:
        """A function that the translation replaces by the op of ONNX. So its body need only give the shapes."""

        def shapes_only(x: tf.Tensor, *rest: tf.Tensor) -> list[tf.Tensor]:
            _, state_weights, _, _, *initial = rest
            return [tf.zeros([tf.shape(x)[0], tf.shape(x)[1], state_weights.shape[0]]), *initial]

        implements = f"tflayers.{kind}.{'reverse' if self.reverse else 'forward'}"
        marked: Callable[..., list[tf.Tensor]]
        marked = tf.function(shapes_only, autograph=False, experimental_implements=implements)
        return marked


def projection_of(inputs: Sequence[tf.Tensor]) -> tuple[tf.Tensor, list[tf.Tensor], list[tf.Tensor]] | None:
    """x, each W and each b, if every input is x W + b. That may also be a linear layer before the cell."""
    sources, weights, biases = [], [], []
    for rows in inputs:
        while rows.op.type == "Reshape" and rows.op.inputs[0].shape[-1:] == rows.shape[-1:]:
            rows = rows.op.inputs[0]
        rows, bias = rows.op.inputs if rows.op.type == "BiasAdd" else (rows, tf.zeros(rows.shape[-1:]))
        if rows.op.type != "MatMul" or rows.op.get_attr("transpose_a"):
            return None
        x, matrix = rows.op.inputs
        sources.append(x)
        weights.append(tf.transpose(matrix) if rows.op.get_attr("transpose_b") else matrix)
        biases.append(bias)
    return (sources[0], weights, biases) if all(x is sources[0] for x in sources) else None


def reordered(tensor: tf.Tensor, order: str, wanted: str) -> tf.Tensor:
    blocks = dict(zip(order, tf.split(tensor, len(order), -1), strict=True))
    return tf.concat([blocks[name] for name in wanted], -1)
