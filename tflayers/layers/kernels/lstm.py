"""The plain LSTM's recurrence, for every spelling of it.

`order` names the four blocks of the gates' columns: "i", "f" and "o" for the input, forget and output gates, and "j"
for the cell's input. They are split apart anyway, so no order costs more than another.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tflayers.layers.kernels import lstm_chunks
from tflayers.layers.kernels.lstm_chunks import Chunks
from tflayers.layers.kernels.scanning import Steps, joined, scan
from tflayers.lazy import tf


def activated(gates: tf.Tensor, order: str) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor, tf.Tensor]:
    """i, j, f and o."""
    block = dict(zip(order, tf.split(gates, 4, axis=1), strict=True))
    return tf.sigmoid(block["i"]), tf.tanh(block["j"]), tf.sigmoid(block["f"]), tf.sigmoid(block["o"])


def lstm_step(gates: tf.Tensor, c: tf.Tensor, order: str) -> tuple[tf.Tensor, tf.Tensor]:
    """The next c and h."""
    i, j, f, o = activated(gates, order)
    c = f * c + i * j
    return c, o * tf.tanh(c)


def lstm(
    steps: Steps, inputs: tf.Tensor, weights: tf.Tensor, initial: Sequence[tf.Tensor], order: str, *, gradient: bool
) -> list[tf.Tensor]:
    """The rows of c and h. `inputs` is the source's share of the gates, and `weights` gives that of h."""
    if not gradient:
        return _forward(steps, inputs, weights, initial, order, keep_gates=False)

    def with_gradient(
        inputs: tf.Tensor, weights: tf.Tensor, first_c: tf.Tensor, first_h: tf.Tensor
    ) -> tuple[list[tf.Tensor], Callable[..., list[tf.Tensor]]]:
        def either(chunked: Callable[[], list[tf.Tensor]], stepwise: Callable[[], list[tf.Tensor]]) -> list[tf.Tensor]:
            wide = weights.shape[0] >= lstm_chunks.MIN_UNITS
            return list(tf.cond(lstm_chunks.worthwhile(steps), chunked, stepwise) if wide else stepwise())

        def forward() -> list[tf.Tensor]:
            c, h, gates = _forward(steps, inputs, weights, [first_c, first_h], order, keep_gates=True)
            return [c, h, gates, steps.previous(first_c, c)]

        c, h, *kept = either(lambda: Chunks(steps).forward(inputs, weights, [first_c, first_h], order), forward)

        def gradients(*given: tf.Tensor) -> list[tf.Tensor]:
            d_rows = list(map(tf.convert_to_tensor, given))

            def backward() -> list[tf.Tensor]:
                # Without this, the slopes of all layers would be computed during the forward pass, and held until now.
                with tf.control_dependencies(d_rows):
                    slopes = _slopes(kept[0], c, kept[1], order)
                return _backward(steps, [*d_rows, *slopes], weights, order)

            d_gates, *d_initial = either(lambda: Chunks(steps).backward(d_rows, kept, weights, order), backward)
            return [d_gates, tf.matmul(steps.previous(first_h, h), d_gates, transpose_a=True), *d_initial]

        return [c, h], gradients

    return list(tf.custom_gradient(with_gradient)(inputs, weights, *initial))


def _forward(
    steps: Steps, inputs: tf.Tensor, weights: tf.Tensor, initial: Sequence[tf.Tensor], order: str, *, keep_gates: bool
) -> list[tf.Tensor]:
    size = weights.shape[0]
    widths = [size, size, 4 * size] if keep_gates else [size, size]

    def advance(now: Sequence[tf.Tensor], state: Sequence[tf.Tensor]) -> Sequence[tf.Tensor]:
        gates = tf.matmul(state[1], weights) + now[0]
        return (*lstm_step(gates, state[0], order), gates)[: len(widths)]

    return scan(steps, advance, [inputs], initial, widths, differentiating=False)


def _slopes(gates: tf.Tensor, c: tf.Tensor, previous_c: tf.Tensor, order: str) -> list[tf.Tensor]:
    """Of h by c, of c by the previous c, and of c (or for o, of h) by each gate. They need no loop."""
    (i, j, f, o), squashed = activated(gates, order), tf.tanh(c)
    by_gate = {
        "i": tf.raw_ops.SigmoidGrad(y=i, dy=j),
        "j": tf.raw_ops.TanhGrad(y=j, dy=i),
        "f": tf.raw_ops.SigmoidGrad(y=f, dy=previous_c),
        "o": tf.raw_ops.SigmoidGrad(y=o, dy=squashed),
    }
    return [tf.raw_ops.TanhGrad(y=squashed, dy=o), f, tf.concat([by_gate[name] for name in order], 1)]


def _backward_step(
    now: Sequence[tf.Tensor], later_c: tf.Tensor, later_h: tf.Tensor, transposed: tf.Tensor, order: str
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """The gradients of the gates and of the previous c and h."""
    d_c, d_h, h_by_c, c_by_previous, by_gate = now
    d_h += later_h
    d_c = tf.add_n([d_h * h_by_c, d_c, later_c])
    d_gates = tf.concat([d_h if name == "o" else d_c for name in order], 1) * by_gate
    return d_gates, d_c * c_by_previous, tf.matmul(d_gates, transposed)


def _backward(steps: Steps, rows: Sequence[tf.Tensor], weights: tf.Tensor, order: str) -> list[tf.Tensor]:
    """The gradients of the gates' rows and of the initial c and h."""
    size, transposed, windows = weights.shape[0], tf.transpose(weights), steps.windows()
    # Going back a step adds the sequences that ended there. Before step 0, those are the empty ones.
    ended = tf.concat([[tf.size(steps.lengths)], steps.sizes[:-1]], 0) - steps.sizes
    paddings = ended[:, None, None] * tf.constant([[0, 1], [0, 0]])

    def body(step: tf.Tensor, d_c: tf.Tensor, d_h: tf.Tensor, kept: tf.TensorArray) -> tuple[object, ...]:
        d_gates, *earlier = _backward_step(windows(step, rows), d_c, d_h, transposed, order)
        padding = tf.gather(paddings, step)
        d_c, d_h = (tf.pad(part, padding) for part in earlier)
        for part in (d_c, d_h):
            part.set_shape([None, size])
        return step - 1, d_c, d_h, kept.write(step, d_gates)

    zeros, state = tf.zeros([steps.sizes[-1], size]), tf.TensorShape([None, size])
    _, d_c, d_h, kept = tf.while_loop(
        lambda step, *_: step >= 0,
        body,
        (tf.size(steps.sizes) - 1, zeros, zeros, steps.collector(4 * size)),
        (tf.TensorShape([]), state, state, tf.TensorShape(None)),
    )
    return [joined(kept, 4 * size), tf.gather(d_c, steps.rank), tf.gather(d_h, steps.rank)]
