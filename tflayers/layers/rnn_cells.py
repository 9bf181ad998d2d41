"""The units of `rec` and `rnn_cell`. Each class's fields are its `unit_opts`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal

import numpy as np

from tflayers.errors import Error
from tflayers.layers.core.activations import Activation
from tflayers.layers.core.build_context import BuildContext
from tflayers.layers.core.infer_context import InferContext
from tflayers.layers.core.initializers import Initializer
from tflayers.layers.kernels.block_lstm import block_lstm
from tflayers.layers.kernels.cudnn_lstm import cudnn_lstm
from tflayers.layers.kernels.dropout import dropout_factors
from tflayers.layers.kernels.lstm import lstm, lstm_step
from tflayers.layers.kernels.packed_scan import Advance, PackedSteps, joined, scan_to_lists
from tflayers.layers.kernels.padded_scan import Standard, projection_of
from tflayers.layers.kernels.weight_padding import add_bias, spaced_projection
from tflayers.lazy import tf
from tflayers.options import Limit, NonNegative, Options, Positive, Rate, Share, option


@dataclass(frozen=True)
class CellSpec:
    """What the layer's options say of a unit's parameters."""

    inputs: int
    size: int
    forward_init: Initializer | None
    recurrent_init: Initializer | None
    bias_init: Initializer | None
    projects: bool
    owns_state_weights: bool

    @property
    def input_init(self) -> Initializer | str:
        return self.forward_init or self.recurrent_init or "glorot_uniform"

    @property
    def state_init(self) -> Initializer | str:
        """Also for a matrix that holds the rows of both the input and the state."""
        return self.recurrent_init or self.input_init


@dataclass(frozen=True)
class Cell:
    """A unit applied to rows of frames. The output is the last result of `advance`."""

    inputs: Sequence[tf.Tensor]  # all the work that needs no state, for each row
    advance: Advance
    results: int
    # A faster way than a scan. Of all results but the output, only each sequence's last row must be right.
    kernel: Callable[[PackedSteps, Sequence[tf.Tensor]], list[tf.Tensor]] | None = None
    standard: Standard | None = None

    def over(self, steps: PackedSteps, initial: Sequence[tf.Tensor], *, differentiating: bool) -> list[tf.Tensor]:
        if self.kernel is not None:
            return self.kernel(steps, initial)
        widths = [initial[0].shape[1]] * self.results
        lists = scan_to_lists(steps, self.advance, self.inputs, initial, widths, differentiating=differentiating)
        return list(map(joined, lists, widths))


class Unit(Options):
    parts: ClassVar[tuple[str, ...]] = ("c", "h")
    """The state's parts, in the dialect's order. Each is as wide as the output."""

    has_input_weights: ClassVar[bool] = False
    """Whether the input has a matrix of its own, and shares no `kernel` with the state."""

    def declare(self, ctx: InferContext, spec: CellSpec) -> None:
        raise NotImplementedError

    def cell(self, ctx: BuildContext, x: tf.Tensor) -> Cell:
        """`x` is a matrix of frames, or a vector of class indices."""
        raise NotImplementedError


class NativeLstm(Unit):
    """An LSTM with input weights `W`, recurrent weights `W_re` and bias `b`. Nothing is added to the forget gate.

    The gates are in the order: cell input, input, forget, output.
    """

    has_input_weights = True
    unsupported: ClassVar[Mapping[str, float]] = {"forget_bias": 0.0}

    rec_weight_dropout: Rate = option(
        "The dropout rate on `W_re` in training, with one mask for each batch.", default=0.0, recorded=False
    )
    rec_weight_dropout_shape: tuple[Literal[1] | None, Literal[1] | None] | None = option(
        "The shape of that mask. It is shared along an axis with 1.", default=None, recorded=False
    )
    gate_order: Literal["jifo", "ifjo", "ijfo"] = option(
        "The gates' order in the weights: i is the input gate, f forget, o output, and j the cell input.",
        default="jifo",
    )

    def declare(self, ctx: InferContext, spec: CellSpec) -> None:
        if spec.projects:
            ctx.param("rec/W", (spec.inputs, 4 * spec.size), spec.input_init)
            ctx.param("rec/b", (4 * spec.size,), spec.bias_init or 0.0)
        if spec.owns_state_weights:
            ctx.param("rec/W_re", (spec.size, 4 * spec.size), spec.state_init)

    def cell(self, ctx: BuildContext, x: tf.Tensor, state_weights: tf.Tensor | None = None) -> Cell:
        if "rec/W" in ctx.param_names:
            x = _projected(ctx, x, ctx.param("rec/W"), ctx.param("rec/b"))
        weights = ctx.param("rec/W_re") if state_weights is None else state_weights
        shape = [one or size for one, size in zip(self.rec_weight_dropout_shape or (0, 0), weights.shape, strict=True)]
        weights = _dropped(ctx, weights, self.rec_weight_dropout, shape, "rec_weight_dropout")
        return _plain_lstm(ctx, x, weights, self.gate_order)


class StandardLstm(Unit):
    """An LSTM whose `lstm_cell/kernel` holds both the input and the recurrent weights. Its bias is `lstm_cell/bias`.

    The gates are in the order: input, cell input, forget, output.
    """

    unsupported = ("num_proj", "proj_clip", "use_peephole")
    scope: ClassVar[str] = "lstm_cell"

    forget_bias: float = option("Added to the forget gate in every step.", default=1.0)
    activation: Activation | None = option("Replaces tanh, for the cell input and the output.", default=None)
    use_peepholes: bool = option("Lets the gates read c, by `w_i_diag`, `w_f_diag` and `w_o_diag`.", default=False)
    cell_clip: Positive | None = option("Clips c to the range from -cell_clip to cell_clip.", default=None)

    def declare(self, ctx: InferContext, spec: CellSpec) -> None:
        _declare_joined(ctx, spec, self.scope, 4, 0.0)
        for gate in "ifo" * self.use_peepholes:
            ctx.param(f"rec/{self.scope}/w_{gate}_diag", (spec.size,), "glorot_uniform")

    def cell(self, ctx: BuildContext, x: tf.Tensor) -> Cell:
        gates, weights = _joined(ctx, x, self.scope, 4, (0, 0, self.forget_bias, 0))
        if not (self.activation or self.use_peepholes or self.cell_clip):
            return _plain_lstm(ctx, gates, weights, "ijfo")
        squash = self.activation or tf.tanh
        peep = {gate: ctx.param(f"rec/{self.scope}/w_{gate}_diag") if self.use_peepholes else 0.0 for gate in "ifo"}

        def advance(now: Sequence[tf.Tensor], state: Sequence[tf.Tensor]) -> Sequence[tf.Tensor]:
            i, j, f, o = tf.split(tf.matmul(state[1], weights) + now[0], 4, axis=1)
            c = tf.sigmoid(f + peep["f"] * state[0]) * state[0] + tf.sigmoid(i + peep["i"] * state[0]) * squash(j)
            c = c if self.cell_clip is None else tf.clip_by_value(c, -self.cell_clip, self.cell_clip)
            return c, tf.sigmoid(o + peep["o"] * c) * squash(c)

        return Cell([gates], advance, 2)


class BasicLstm(StandardLstm):
    """A standardlstm whose parameters are under `basic_lstm_cell`."""

    scope = "basic_lstm_cell"


class ZoneoutLstm(Unit):
    """A standardlstm with zoneout: in training, each state value keeps its previous value with some probability.

    Outside training, the previous and the new value are mixed, with that probability as the previous one's weight.
    """

    zoneout_factor_cell: Share = option("The zoneout probability of the cell state c.", default=0.0)
    zoneout_factor_output: Share = option("The zoneout probability of the hidden state h.", default=0.0)
    use_zoneout_output: bool | None = option(
        "Whether the output is h after zoneout instead of before. On by default from behavior_version 17.", default=None
    )

    def declare(self, ctx: InferContext, spec: CellSpec) -> None:
        _declare_joined(ctx, spec, "lstm_cell", 4, 0.0)

    def cell(self, ctx: BuildContext, x: tf.Tensor) -> Cell:
        gates, weights = _joined(ctx, x, "lstm_cell", 4, (0, 0, 1.0, 0))
        factors = (self.zoneout_factor_cell, self.zoneout_factor_output)
        zoned_output = ctx.behavior_version >= 17 if self.use_zoneout_output is None else self.use_zoneout_output
        inputs, results = [gates], 2 if zoned_output else 3
        if ctx.training:
            for part, factor in zip(self.parts, factors, strict=True):
                draws = tf.random.stateless_uniform([tf.shape(gates)[0], weights.shape[0]], ctx.seed(f"zoneout_{part}"))
                inputs.append(tf.cast(draws < factor, tf.float32))

        def advance(now: Sequence[tf.Tensor], state: Sequence[tf.Tensor]) -> Sequence[tf.Tensor]:
            fresh = lstm_step(tf.matmul(state[1], weights) + now[0], state[0], "ijfo")[:2]
            zoned = [
                new + share * (old - new) for old, new, share in zip(state, fresh, now[1:] or factors, strict=True)
            ]
            return (*zoned, fresh[1])[:results]

        return Cell(inputs, advance, results)


class Gru(Unit):
    """A GRU that applies the reset gate before the recurrent weights, like Keras's with `reset_after=False`.

    `gru_cell/gates` (reset, then update) and `gru_cell/candidate` each have the parameters `kernel` and `bias`.
    """

    parts = ("h",)
    unsupported = ("activation", "bias_initializer", "kernel_initializer")

    def declare(self, ctx: InferContext, spec: CellSpec) -> None:
        _declare_joined(ctx, spec, "gru_cell/gates", 2, 1.0)
        _declare_joined(ctx, spec, "gru_cell/candidate", 1, 0.0)

    def cell(self, ctx: BuildContext, x: tf.Tensor) -> Cell:
        gates, gate_weights = _joined(ctx, x, "gru_cell/gates", 2)
        candidate, candidate_weights = _joined(ctx, x, "gru_cell/candidate", 1)

        def advance(now: Sequence[tf.Tensor], state: Sequence[tf.Tensor]) -> Sequence[tf.Tensor]:
            (h,) = state
            reset, update = tf.split(tf.sigmoid(tf.matmul(h, gate_weights) + now[0]), 2, axis=1)
            fresh = tf.tanh(tf.matmul(reset * h, candidate_weights) + now[1])
            return [fresh + update * (h - fresh)]

        return Cell([gates, candidate], advance, 1, standard=Standard("GRU", [gate_weights, candidate_weights], "ruj"))


class BasicRnn(Unit):
    """A plain RNN: `h = activation([x, h] kernel + bias)`. The parameters are under `basic_rnn_cell`."""

    parts = ("h",)

    activation: Activation = option("The nonlinearity.", default="tanh")

    def declare(self, ctx: InferContext, spec: CellSpec) -> None:
        _declare_joined(ctx, spec, "basic_rnn_cell", 1, 0.0)

    def cell(self, ctx: BuildContext, x: tf.Tensor) -> Cell:
        projected, weights = _joined(ctx, x, "basic_rnn_cell", 1)
        return Cell([projected], lambda now, state: [self.activation(tf.matmul(state[0], weights) + now[0])], 1)


class Rhn(Unit):
    """A recurrent highway network (Zilly et al., 2017): each step passes the state through several highway layers.

    Parameters: `W` and `b` for the input, which only the first layer reads, and `rhn_cell/depth_<n>/W` for the state.
    """

    parts = ("h",)
    has_input_weights = True
    unsupported = ("is_training", "dropout_seed", "batch_size")

    depth: Annotated[int, Limit("a whole number from 1 to 100", lambda n: 1 <= n <= 100)] = option(
        "The number of highway layers.", default=5
    )
    transform_bias: float | None = option(
        "The first value of the transform gates' part of `b`.", default=None, recorded=False
    )
    dropout: Rate = option(
        "The dropout rate on the state in training, with one mask for each batch.", default=0.0, recorded=False
    )

    def declare(self, ctx: InferContext, spec: CellSpec) -> None:
        ctx.param("rec/W", (spec.inputs, 2 * spec.size), spec.input_init)
        if spec.bias_init and self.transform_bias:
            raise Error("option 'bias_init' and the unit's 'transform_bias' both give `b` its first value. Remove one.")
        ctx.param("rec/b", (2 * spec.size,), spec.bias_init or np.repeat([0, self.transform_bias or 0], spec.size))
        for level in range(self.depth):
            ctx.param(f"rec/rhn_cell/depth_{level}/W", (spec.size, 2 * spec.size), spec.state_init)

    def cell(self, ctx: BuildContext, x: tf.Tensor) -> Cell:
        matrices = [ctx.param(f"rec/rhn_cell/depth_{level}/W") for level in range(self.depth)]
        matrices = [_dropped(ctx, one, self.dropout, [one.shape[0], 1], "state") for one in matrices]

        def advance(now: Sequence[tf.Tensor], state: Sequence[tf.Tensor]) -> Sequence[tf.Tensor]:
            (h,) = state
            for level, weights in enumerate(matrices):
                fresh, gate = tf.split(tf.matmul(h, weights) + (0.0 if level else now[0]), 2, axis=1)
                h += (tf.tanh(fresh) - h) * tf.sigmoid(gate)
            return [h]

        return Cell([_projected(ctx, x, ctx.param("rec/W"), ctx.param("rec/b"))], advance, 1)


class LayerNormLstm(Unit):
    """An LSTM with layer normalisation. The gates are in the order of standardlstm.

    Parameters: the input weights `W_ff`, the recurrent weights `W_re`, and `gamma_…` and `beta_…` for each norm.
    """

    has_input_weights = True
    unsupported = ("activation", "dropout_seed", "is_training")

    global_norm: bool = option("Normalises the projected input and the projected state separately.", default=True)
    global_norm_joined: bool = option("Normalises the sum of the projected input and state.", default=False)
    per_gate_norm: bool = option("Normalises that sum separately for each gate.", default=False)
    cell_norm: bool = option("Normalises the cell state c.", default=True)
    cell_norm_in_output: bool = option("Whether the output h is computed from the normalised c.", default=True)
    hidden_norm: bool = option("Normalises the output h.", default=False)
    norm_gain: float = option("The first value of each `gamma`.", default=1.0, recorded=False)
    norm_shift: float = option("The first value of each `beta`.", default=0.0, recorded=False)
    forget_bias: float = option("Added to the first value of the forget gate's shift.", default=0.0, recorded=False)
    with_concat: bool = option(
        "Keeps the input and recurrent weights in one matrix `W_ff_re`. It excludes `global_norm`.", default=False
    )
    dropout: Rate = option("The dropout rate on the cell input in training.", default=0.0, recorded=False)
    dropout_h: Rate = option(
        "The dropout rate on the previous h in training, with one mask for each batch.", default=0.0, recorded=False
    )
    variance_epsilon: NonNegative = option("Added to each variance.", default=1e-12)

    def _norms(self) -> dict[str, int]:
        """Each norm's width, in multiples of the output's."""
        kinds = {
            "global_norm": {"input_below": 4, "state_below": 4},
            "global_norm_joined": {"lstm_in": 4},
            "per_gate_norm": {f"{gate}_gate": 1 for gate in "ijfo"},
        }
        chosen = [kind for kind in kinds if getattr(self, kind)]
        if len(both := chosen + ["with_concat"] * (self.with_concat and self.global_norm)) > 1:
            raise Error(f"option 'unit_opts': {both[0]!r} and {both[1]!r} are both on. Set one of them to False.")
        return (kinds[chosen[0]] if chosen else {}) | dict.fromkeys(
            ["new_c"] * self.cell_norm + ["new_h"] * self.hidden_norm, 1
        )

    def declare(self, ctx: InferContext, spec: CellSpec) -> None:
        if spec.bias_init is not None:
            raise Error("option 'bias_init': this unit's shifts start at its own option 'norm_shift'. Use that.")
        if self.with_concat:
            ctx.param("rec/W_ff_re", (spec.inputs + spec.size, 4 * spec.size), spec.state_init)
        else:
            ctx.param("rec/W_ff", (spec.inputs, 4 * spec.size), spec.input_init)
            ctx.param("rec/W_re", (spec.size, 4 * spec.size), spec.state_init)
        forget = np.repeat([0, 0, self.forget_bias, 0], spec.size)
        for name, blocks in self._norms().items():
            ctx.param(f"rec/gamma_{name}", (blocks * spec.size,), self.norm_gain)
            if name != "state_below":  # its shift would only add to the input's
                ctx.param(
                    f"rec/beta_{name}",
                    (blocks * spec.size,),
                    self.norm_shift + (forget if blocks == 4 else self.forget_bias * (name == "f_gate")),
                )
        if not (self.global_norm or self.global_norm_joined or self.per_gate_norm):
            ctx.param("rec/bias_ff_re" if self.with_concat else "rec/bias_ff", (4 * spec.size,), forget)

    def cell(self, ctx: BuildContext, x: tf.Tensor) -> Cell:
        params = {name.removeprefix("rec/"): ctx.param(name) for name in ctx.param_names if name.startswith("rec/")}
        if self.with_concat:
            rows, columns = params["W_ff_re"].shape
            params["W_ff"], params["W_re"] = tf.split(params["W_ff_re"], [rows - columns // 4, columns // 4])
        size = params["W_re"].shape[0]
        params["W_re"] = _dropped(ctx, params["W_re"], self.dropout_h, [size, 1], "dropout_h")

        def norm(name: str, y: tf.Tensor) -> tf.Tensor:
            if f"gamma_{name}" not in params:
                return y
            y -= tf.reduce_mean(y, 1, keepdims=True)
            y *= tf.math.rsqrt(tf.reduce_mean(y * y, 1, keepdims=True) + self.variance_epsilon)
            y *= params[f"gamma_{name}"]
            return y + params[f"beta_{name}"] if f"beta_{name}" in params else y

        def advance(now: Sequence[tf.Tensor], state: Sequence[tf.Tensor]) -> Sequence[tf.Tensor]:
            gates = norm("lstm_in", now[0] + norm("state_below", tf.matmul(state[1], params["W_re"])))
            i, j, f, o = (norm(f"{gate}_gate", y) for gate, y in zip("ijfo", tf.split(gates, 4, axis=1), strict=True))
            fresh = tf.tanh(j) * now[1] if len(now) > 1 else tf.tanh(j)
            raw = tf.sigmoid(f) * state[0] + tf.sigmoid(i) * fresh
            c = norm("new_c", raw)
            return c, norm("new_h", tf.sigmoid(o) * tf.tanh(c if self.cell_norm_in_output else raw))

        bias = params.get("bias_ff_re" if self.with_concat else "bias_ff")
        inputs = [norm("input_below", _projected(ctx, x, params["W_ff"], bias))]
        if ctx.training and self.dropout:
            shape = tf.stack([tf.shape(x)[0], size])
            inputs.append(dropout_factors(ctx.layout.target, shape, self.dropout, ctx.seed("cell input"), tf.float32))
        return Cell(
            [tf.ensure_shape(one, [None, width]) for one, width in zip(inputs, (4 * size, size), strict=False)],
            advance,
            2,
        )


def _projected(ctx: BuildContext, x: tf.Tensor, weights: tf.Tensor, bias: tf.Tensor | None) -> tf.Tensor:
    return add_bias(ctx.heavy(tf.matmul, x, weights) if x.dtype.is_floating else tf.gather(weights, x), bias)


def _dropped(ctx: BuildContext, weights: tf.Tensor, rate: float, shape: Sequence[int], role: str) -> tf.Tensor:
    """Dropout in training, with one mask for all sequences and steps."""
    if not (ctx.training and rate):
        return weights
    keep = tf.random.stateless_uniform(shape, ctx.seed(role, every_step=False)) >= rate
    return weights * (tf.cast(keep, tf.float32) / (1 - rate))


def _declare_joined(ctx: InferContext, spec: CellSpec, scope: str, blocks: int, bias: float) -> None:
    ctx.param(f"rec/{scope}/kernel", (spec.inputs + spec.size, blocks * spec.size), spec.state_init)
    ctx.param(f"rec/{scope}/bias", (blocks * spec.size,), spec.bias_init or bias)


def _joined(
    ctx: BuildContext, x: tf.Tensor, scope: str, blocks: int, shifts: Sequence[float] = ()
) -> tuple[tf.Tensor, tf.Tensor]:
    """From a matrix with rows for the input and then for h: the input times its rows, and the rows for h."""
    kernel, bias = ctx.param(f"rec/{scope}/kernel"), ctx.param(f"rec/{scope}/bias")
    size = kernel.shape[1] // blocks
    for_input, for_state = tf.split(kernel, [kernel.shape[0] - size, size])
    if any(shifts):
        bias += tf.constant([shift for shift in shifts for _ in range(size)], tf.float32)
    return _projected(ctx, x, for_input, bias), for_state


def _plain_lstm(ctx: BuildContext, gates: tf.Tensor, weights: tf.Tensor, order: str) -> Cell:
    def kernel(steps: PackedSteps, initial: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """If `gates` is `x W + b`, that is built again as suits the ops, and `gates` stays unused."""
        target, gradient, rows = steps.layout.target, ctx.trace.differentiating, gates
        projection, width = projection_of([gates]), gates.shape[1]
        if target.uses_on_gpu("cudnn_lstm"):
            # The op always projects its input, so gates that are not `x W + b` go through the identity.
            x, (for_input,), (bias,) = projection or (gates, [tf.eye(width)], [tf.zeros([width])])
            return cudnn_lstm(steps, x, [for_input, weights, bias], initial, order, gradient=gradient)
        if projection:
            x, (for_input,), (bias,) = projection
            rows = spaced_projection(target, x, for_input, bias)
        in_a_loop = functools.partial(lstm, steps, rows, weights, initial, order, gradient=gradient)
        if target.stored and target.uses("block_lstm"):
            return block_lstm(rows, weights, initial, order, in_a_loop)
        return in_a_loop()

    return Cell(
        [gates],
        lambda now, state: lstm_step(tf.matmul(state[1], weights) + now[0], state[0], order)[:2],
        2,
        kernel if ctx.layout.target.uses("lstm_kernel") else None,
        Standard("LSTM", [weights], order),
    )
