"""The two-dimensional LSTM, which runs over the grid of a source's frames and a target's positions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

from tflayers.errors import Error
from tflayers.layers.core.build_context import BuildContext
from tflayers.layers.core.checks import feature_of, need_float32
from tflayers.layers.core.infer_context import InferContext
from tflayers.layers.core.initializers import Initializer
from tflayers.layers.core.layer import Builtin, State, idle_if
from tflayers.layers.core.sequence_layout import nonempty
from tflayers.layers.core.value import Value, sizes, without
from tflayers.layers.kernels.step_stack import scanned
from tflayers.lazy import tf
from tflayers.options import option
from tflayers.tensor import Data, Dim, batch_dim

_INPUT, _ALONG_SOURCE, _ALONG_TARGET, _ATTENTION = (f"rec-twod/{name}" for name in ("W_re", "Vh_re", "Vv_re", "W_att"))


class TwoDLstmLayer(Builtin, name="twod_lstm"):
    """The two-dimensional LSTM of Bahar, Brix and Ney (2018), with `n_out` units, which takes the place of attention.

    `from` names a source sequence and a target sequence, such as an encoder and the embedded previous labels. There is
    a cell for each pair of a source frame and a target position. It reads both, and the states of the cells at the
    previous frame and at the previous position. The output has the target's time axis. Inside a loop the target may be
    one step's value, as in `["base:encoder", "embedding"]`, and the layer then adds one position with each step.

    The parameters are under `<layer>/rec-twod/`: `W_re` for the source and the target, `Vh_re` for the previous frame,
    and `Vv_re` for the previous position. There is no bias. Their columns are the input, forget, lambda and output
    gates, and the candidate. Lambda is the previous position's share of the cell state.
    """

    takes = "each"
    may_name_loop_size = True
    unsupported = ("bias_init", "unit_opts")
    stream_obstacle = "each output reads the whole source. Run it on whole sequences."

    pooling: Literal["last", "max", "average", "weighted"] = option(
        'How a position\'s output is made from its cells at all source frames. "weighted" is attention, whose query is '
        "the target times the parameter `W_att`. An empty source gives zeros.",
        default="last",
    )
    forward_weights_init: Initializer | None = option("The default of `recurrent_weights_init`.", default=None)
    recurrent_weights_init: Initializer | None = option(
        "The initializer of all parameters. By default Glorot.", default=None
    )

    def infer(self, ctx: InferContext, *sources: Data) -> Data:
        if len(sources) != 2:
            raise Error(f"option 'from' must name two layers, the source and the target, but names {len(sources)}")
        source, target = sources
        for x, needs_time in ((source, True), (target, not ctx.in_loop)):
            need_float32(x)
            if without(x.dims, batch_dim, x.time_dim, feature_of(x)[0]):
                raise Error(f"{x.name!r} {x} may have only a time and a feature axis. Join the others with merge_dims.")
            if needs_time and x.time_dim is None:
                raise Error(f"{x.name!r} {x} has no time axis. In 'from', name the source sequence, then the target.")
        feature = ctx.distinct(ctx.out_feature(), _steps(target))
        out = Data(target.name, [*_steps(target), batch_dim, feature], feature_dim=feature, time_dim=target.time_dim)
        size, init = feature_of(out)[1], self.recurrent_weights_init or self.forward_weights_init or "glorot_uniform"
        ctx.param(_INPUT, (feature_of(source)[1] + feature_of(target)[1], 5 * size), init)
        ctx.param(_ALONG_SOURCE, (size, 5 * size), init)
        ctx.param(_ALONG_TARGET, (size, 5 * size), init)
        if self.pooling == "weighted":
            ctx.param(_ATTENTION, (feature_of(target)[1], size), init)
        if target.time_dim is None:
            ctx.keeps_state()
        return out

    def build(self, ctx: BuildContext, source: Value, target: Value) -> Value:
        """Each step of the scan computes one diagonal of the grid, since its cells do not read each other."""
        (time,), (feature, size) = _steps(target.data), feature_of(ctx.out)
        # Hoisted out of a loop, the source has that loop's time too.
        axes = sorted(without(source.dims, batch_dim, source.data.feature_dim), key=lambda dim: dim != time)
        y = _arranged(ctx, target, time)
        gates = _input_gates(ctx, _arranged(ctx, source, *axes), y[:, None])
        rows, columns, batch, _ = sizes(gates)
        weights = tf.concat([ctx.param(_ALONG_SOURCE), ctx.param(_ALONG_TARGET)], 0)

        def advance(left: tf.Tensor, inputs: tf.Tensor) -> tf.Tensor:
            above = tf.pad(left[:-1], [[1, 0], [0, 0], [0, 0]])
            (c_left, h_left), (c_above, h_above) = tf.split(left, 2, -1), tf.split(above, 2, -1)
            return _cell(inputs + _times(ctx, tf.concat([h_left, h_above], -1), weights), c_left, c_above)

        # Row i is moved i columns to the right, which makes each diagonal a column. The cells that this puts before a
        # row keep the state zero, because there is no bias.
        skewed = _with_width(tf.pad(gates, [[0, 0], [0, rows], [0, 0], [0, 0]]), rows + columns - 1)
        states = scanned(ctx.layout, advance, tf.transpose(skewed, [1, 0, 2, 3]), tf.zeros([rows, batch, 2 * size]))
        h = _with_width(tf.transpose(states[..., size:], [1, 0, 2, 3]), rows + columns)[:, :columns]
        out = self._pooled(ctx, h, y, axes[-1])[: ctx.layout.width(time)]
        return ctx.value(out, (time, batch_dim, feature))

    def first_state(self, ctx: BuildContext, source: Data, target: Data) -> State:
        batch, columns = ctx.layout.shape([batch_dim, *_steps(source)], False)
        return {"row": tf.zeros([batch, tf.maximum(columns, 1), 2 * feature_of(ctx.out)[1]])}

    def step(self, ctx: BuildContext, state: State, source: Value, target: Value) -> tuple[Value, State]:
        (frames,), (feature, size) = _steps(source.data), feature_of(ctx.out)
        y, weights = _arranged(ctx, target), ctx.param(_ALONG_SOURCE)
        c_above, h_above = tf.split(tf.transpose(state["row"], [1, 0, 2]), 2, -1)
        gates = _input_gates(ctx, _arranged(ctx, source, frames), y) + _times(ctx, h_above, ctx.param(_ALONG_TARGET))

        def advance(left: tf.Tensor, given: tf.Tensor) -> tf.Tensor:
            (c_left, h_left), (inputs, c) = tf.split(left, 2, -1), tf.split(given, [5 * size, size], -1)
            return _cell(inputs + _times(ctx, h_left, weights), c_left, c)

        row = scanned(ctx.layout, advance, tf.concat([gates, c_above], -1), tf.zeros([sizes(y)[0], 2 * size]))
        out = self._pooled(ctx, row[None, ..., size:], y[None], frames)[0]
        after = tf.ensure_shape(tf.transpose(row, [1, 0, 2]), state["row"].shape)
        return ctx.value(out, (batch_dim, feature)), {"row": after}

    def _pooled(self, ctx: BuildContext, h: tf.Tensor, target: tf.Tensor, frames: Dim) -> tf.Tensor:
        """From [positions, frames, batch, units] to [positions, batch, units]."""
        frame, length = tf.range(tf.shape(h)[1])[:, None, None], ctx.lengths(frames)[:, None]
        real = frame < length
        if self.pooling == "max":  # an output is at least -1
            return tf.where(length > 0, tf.reduce_max(tf.where(real, h, -2.0), 1), 0.0)
        if self.pooling == "last":
            shares = tf.cast(tf.equal(frame, length - 1), tf.float32)
        elif self.pooling == "average":
            shares = 1 / tf.cast(tf.maximum(length, 1), tf.float32)
        else:
            energy = tf.reduce_sum(h * _times(ctx, target, ctx.param(_ATTENTION))[:, None], -1, keepdims=True)
            shares = tf.nn.softmax(tf.where(real, energy, tf.float32.min), 1)
        return tf.reduce_sum(tf.where(real, h * shares, 0.0), 1)

    def idle_options(self) -> dict[str, str]:
        return idle_if(self.recurrent_weights_init, "beside 'recurrent_weights_init'", "forward_weights_init")

    def param_blocks(self, name: str, shape: Sequence[int], inputs: list[int], out: Data) -> dict[int, list[int]]:
        return {} if name.endswith(_ATTENTION) else {1: [shape[1] // 5] * 5}


def _steps(x: Data) -> list[Dim]:
    return [] if x.time_dim is None else [x.time_dim]


def _arranged(ctx: BuildContext, x: Value, *axes: Dim) -> tf.Tensor:
    """As [*axes, batch, features], with zeros in the padding, and at least one place on each of `axes`."""
    tensor = ctx.layout.masked(ctx.layout.batched(x)).starting_with(*axes, batch_dim).tensor
    for axis in range(len(axes)):
        tensor = nonempty(tensor, axis)
    return tensor


def _times(ctx: BuildContext, x: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
    product = ctx.heavy(tf.matmul, tf.reshape(x, [-1, weights.shape[0]]), weights)
    return tf.reshape(product, [*sizes(x)[:-1], weights.shape[1]])


def _input_gates(ctx: BuildContext, source: tf.Tensor, target: tf.Tensor) -> tf.Tensor:
    for_source, for_target = tf.split(ctx.param(_INPUT), [source.shape[-1], target.shape[-1]])
    return _times(ctx, source, for_source) + _times(ctx, target, for_target)


def _cell(gates: tf.Tensor, c_left: tf.Tensor, c_above: tf.Tensor) -> tf.Tensor:
    """c and h, concatenated. To the left is the previous source frame, and above the previous target position."""
    *logits, candidate = tf.split(gates, 5, -1)
    i, f, share, o = map(tf.sigmoid, logits)
    c = i * tf.tanh(candidate) + f * (c_left + share * (c_above - c_left))
    return tf.concat([c, o * tf.tanh(c)], -1)


def _with_width(grid: tf.Tensor, width: int | tf.Tensor) -> tf.Tensor:
    """The same cells in the same order, in as many rows of another width. The end is cut off, or filled with zeros."""
    rows, columns, *rest = sizes(grid)
    cells = tf.reshape(grid, [rows * columns, *rest])
    cells = tf.pad(cells, [[0, tf.maximum(rows * (width - columns), 0)], [0, 0], [0, 0]])
    return tf.reshape(cells[: rows * width], [rows, width, *rest])
