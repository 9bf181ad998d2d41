"""The plain LSTM's recurrence, for every spelling of it.

`order` names the four blocks of the gates' columns: "i", "f" and "o" for the input, forget and output gates, and "j"
for the cell's input. They are split apart anyway, so no order costs more than another.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tflayers.layers.kernels.custom_gradient import with_custom_gradient
from tflayers.layers.kernels.packed_scan import PackedSteps, joined, scan_to_lists
from tflayers.layers.kernels.weight_padding import narrowed, spaced_width, split_widths, widened
from tflayers.lazy import tf


def lstm_step(gates: tf.Tensor, c: tf.Tensor, order: str, spare: int = 0) -> tuple[tf.Tensor, ...]:
    """The next c and h, and then what the gradient needs. The last `spare` columns of `gates` are not read."""
    parts = [*[(gates.shape[1] - spare) // 4] * 4, spare] if spare else 4
    block = dict(zip(order, tf.split(gates, parts, axis=1), strict=False))
    i, j, f, o = tf.sigmoid(block["i"]), tf.tanh(block["j"]), tf.sigmoid(block["f"]), tf.sigmoid(block["o"])
    squashed = tf.tanh(next_c := f * c + i * j)
    return next_c, o * squashed, c, i, j, f, o, squashed


def lstm(
    steps: PackedSteps,
    inputs: tf.Tensor,
    weights: tf.Tensor,
    initial: Sequence[tf.Tensor],
    order: str,
    *,
    gradient: bool,
) -> list[tf.Tensor]:
    """The rows of c and h. `inputs` is the source's share of the gates, and `weights` gives that of h.

    `inputs` may have spare columns, as from `spaced_projection`.
    """
    size, weights = weights.shape[0], widened(weights, inputs.shape[1])
    if not gradient:
        return [joined(items, size) for items in _forward(steps, inputs, weights, initial, order, kept=2)]

    def with_gradient(
        inputs: tf.Tensor, weights: tf.Tensor, *initial: tf.Tensor
    ) -> tuple[list[tf.Tensor], Callable[..., list[tf.Tensor]]]:
        c, h, previous_h, *saved = _forward(steps, inputs, weights, initial, order, kept=9)

        def gradients(*given: tf.Tensor) -> list[tf.Tensor]:
            d_gates, *d_initial = _backward(steps, list(map(tf.convert_to_tensor, given)), saved, weights, order)
            with tf.control_dependencies([d_gates]):  # or it would be joined in the forward pass, and held until now
                earlier = joined(previous_h, size)
            return [d_gates, tf.matmul(earlier, d_gates, transpose_a=True), *d_initial]

        return [joined(c, size), joined(h, size)], gradients

    return list(with_custom_gradient(with_gradient, inputs, weights, *initial))


def _multiplier(steps: PackedSteps, weights: tf.Tensor, columns: int) -> Callable[[tf.Tensor], tf.Tensor]:
    """A function that multiplies by `weights`, and gives that many columns."""
    if len(widths := split_widths(steps.layout.target, weights.shape[0], columns)) > 1:
        parts = tf.split(weights, widths, 1)
        return lambda x: tf.concat([tf.matmul(x, part) for part in parts], 1)
    spaced = widened(weights, spaced_width(steps.layout.target, columns))
    return lambda x: narrowed(tf.matmul(x, spaced), columns)


def _forward(
    steps: PackedSteps, inputs: tf.Tensor, weights: tf.Tensor, initial: Sequence[tf.Tensor], order: str, *, kept: int
) -> list[tf.TensorArray]:
    """Each step's c and h, and then what the gradient needs."""
    size, columns = weights.shape
    times_weights = _multiplier(steps, weights, columns)

    def advance(now: Sequence[tf.Tensor], state: Sequence[tf.Tensor]) -> Sequence[tf.Tensor]:
        c, h, *saved = lstm_step(times_weights(state[1]) + now[0], state[0], order, columns - 4 * size)
        return (c, h, state[1], *saved)[:kept]

    return scan_to_lists(steps, advance, [inputs], initial, [size] * kept, differentiating=False)


def _gates_gradient(
    d_c: tf.Tensor, d_h: tf.Tensor, saved: Sequence[tf.Tensor], order: str
) -> tuple[list[tf.Tensor], tf.Tensor]:
    """For one step: the gradients of each gate, and of the previous c."""
    previous_c, i, j, f, o, squashed = saved
    d_c += tf.raw_ops.TanhGrad(y=squashed, dy=d_h * o)
    by_name = {
        "i": tf.raw_ops.SigmoidGrad(y=i, dy=d_c * j),
        "j": tf.raw_ops.TanhGrad(y=j, dy=d_c * i),
        "f": tf.raw_ops.SigmoidGrad(y=f, dy=d_c * previous_c),
        "o": tf.raw_ops.SigmoidGrad(y=o, dy=d_h * squashed),
    }
    return [by_name[name] for name in order], d_c * f


def _backward(
    steps: PackedSteps, given: Sequence[tf.Tensor], saved: Sequence[tf.TensorArray], weights: tf.Tensor, order: str
) -> list[tf.Tensor]:
    """From the gradients of the rows of c and h: those of the gates' rows, and of the initial c and h."""
    size, columns = weights.shape
    spare = tf.zeros([tf.size(steps.lengths), columns - 4 * size])
    with tf.control_dependencies(given):  # as above
        times_transposed = _multiplier(steps, tf.transpose(weights), size)
    # Going back a step adds the sequences that ended there. Before step 0, those are the empty ones.
    ended = tf.concat([[tf.size(steps.lengths)], steps.sizes[:-1]], 0) - steps.sizes
    paddings = ended[:, None, None] * tf.constant([[0, 1], [0, 0]])

    def body(step: tf.Tensor, later_c: tf.Tensor, later_h: tf.Tensor, kept: tf.TensorArray) -> tuple[object, ...]:
        shape, (own_c, own_h) = steps.windows(step, given)
        parts, d_c = _gates_gradient(later_c + own_c, later_h + own_h, [items.read(step) for items in saved], order)
        d_gates = tf.concat([*parts, tf.slice(spare, [0, 0], shape)] if spare.shape[1] else parts, 1)
        padding = tf.gather(paddings, step)
        d_c, d_h = (tf.pad(part, padding) for part in (d_c, times_transposed(d_gates)))
        for part in (d_c, d_h):
            part.set_shape([None, size])
        return step - 1, d_c, d_h, kept.write(step, d_gates)

    zeros, state = tf.zeros([steps.sizes[-1], size]), tf.TensorShape([None, size])
    _, d_c, d_h, kept = tf.while_loop(
        lambda step, *_: step >= 0,
        body,
        (tf.size(steps.sizes) - 1, zeros, zeros, steps.collector(columns)),
        (tf.TensorShape([]), state, state, tf.TensorShape(None)),
    )
    return [joined(kept, columns), tf.gather(d_c, steps.rank), tf.gather(d_h, steps.rank)]
