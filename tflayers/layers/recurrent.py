"""Layers that run a recurrent unit over time, or one step at a time inside a loop."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal, Self, TypeAlias

from tflayers.errors import Error, in_option, located, show
from tflayers.layers.core.build_context import BuildContext
from tflayers.layers.core.checks import class_count, feature_of, need_float32, own_axis
from tflayers.layers.core.infer_context import InferContext
from tflayers.layers.core.initializers import Initializer
from tflayers.layers.core.layer import AlongFeatures, Builtin, LayerRef, State, idle_if
from tflayers.layers.core.reach import Reach, ReachContext
from tflayers.layers.core.value import Value, without
from tflayers.layers.kernels.packed_scan import PackedSteps
from tflayers.layers.kernels.padded_scan import PaddedSteps
from tflayers.layers.linear import given_weights, weights_of
from tflayers.layers.rnn_cells import Cell, CellSpec, Gru, LayerNormLstm, NativeLstm, StandardLstm, Unit, ZoneoutLstm
from tflayers.lazy import tf
from tflayers.options import from_mapping, option
from tflayers.tensor import Data, Dim, batch_dim
from tflayers.tensor.axes import Axes
from tflayers.tensor.dim import owned_dim

UnitName: TypeAlias = Literal[
    "nativelstm2", "lstm", "lstmp", "lstmblock", "standardlstm", "gru", "zoneoutlstm", "layernormvariantslstm"
]

UNITS: dict[str, type[Unit]] = {
    "nativelstm2": NativeLstm,
    "lstm": NativeLstm,
    "lstmp": NativeLstm,
    "lstmblock": NativeLstm,
    "standardlstm": StandardLstm,
    "gru": Gru,
    "zoneoutlstm": ZoneoutLstm,
    "layernormvariantslstm": LayerNormLstm,
}


class StateRef(LayerRef):
    """The layer that gives a part of the initial state."""

    @classmethod
    def parse(cls, value: Any) -> Self:
        if isinstance(value, str) and value in ("var", "keep_over_epoch", "keep_over_epoch_no_init"):
            raise Error(f"{value!r} is not supported. Give a number, or the name of a layer such as a variable.")
        return super().parse(value)


Start: TypeAlias = float | Literal["zeros", "ones"] | StateRef


class Recurrent(Builtin):
    """What `rec` and `rnn_cell` share."""

    input_format = "own"
    units: ClassVar[Mapping[str, type[Unit]]] = UNITS

    unit: UnitName = option(
        "The [cell](#cells), in upper or lower case. Its parameters are under `<layer>/rec/`, or directly under a "
        "`name_scope`."
    )
    unit_opts: Mapping[str, Any] | None = option("The unit's own options.", default=None)
    direction: Literal[1, -1] | None = option("-1 runs backwards, from each sequence's own last frame.", default=1)
    initial_state: Start | Mapping[Literal["c", "h"], Start] | tuple[Start, ...] | None = option(
        'The initial state, by default zeros. Give one number, or a number or a layer for each part, as `{"c": …, '
        '"h": …}` or as a list in that order. In a loop, `prev:` starts from it too.',
        default=None,
    )
    input_projection: bool = option(
        "If False, the source already holds the four gates' inputs, and there is no `W` or `b`. Only for nativelstm2.",
        default=True,
    )
    forward_weights_init: Initializer | None = option(
        "The initializer of the input weights. By default `recurrent_weights_init`, or else Glorot.", default=None
    )
    recurrent_weights_init: Initializer | None = option(
        "The initializer of the recurrent weights, and of a `kernel`, which holds the input weights too. By default "
        "`forward_weights_init`.",
        default=None,
    )
    recurrent_weights: LayerRef | None = option(
        "A layer whose output is used as `W_re`. Only for nativelstm2.", default=None
    )
    recurrent_weights_axes: tuple[Dim, ...] | None = option(
        "The Dims of `recurrent_weights`, in the axis order of `W_re`.", default=None
    )
    bias_init: Initializer | None = option(
        "The initializer of the bias. By default 0, but 1 for the gates of a GRU.", default=None
    )
    axis: Axes | None = option("The axis to run along. By default time, or inside a loop its steps.", default=None)

    def infer(self, ctx: InferContext, x: Data) -> Data:
        unit, time = self._unit(), self._time(x, ctx.in_loop)
        if extra := without(x.dims, batch_dim, time, x.feature_dim):
            raise Error(
                f"the source {x.name!r} {x} has the axis {extra[0]} besides time and features. "
                "Join it to the features with merge_dims."
            )
        feature = ctx.distinct(ctx.out_feature(), [time] if time else [])
        state = Data(x.name, [batch_dim, feature], feature_dim=feature)
        size = feature_of(state)[1]
        inits = self.forward_weights_init, self.recurrent_weights_init, self.bias_init
        if self.recurrent_weights is not None:
            if not isinstance(unit, NativeLstm):
                raise Error(f"option 'recurrent_weights' is not for {self.unit!r}. Use the unit nativelstm2.")
            axes = self.recurrent_weights_axes
            given_weights(ctx, self.recurrent_weights, axes, (size, 4 * size), "recurrent_weights")
        owned = self.input_projection, self.recurrent_weights is None
        unit.declare(ctx, CellSpec(self._input_size(x, size, unit), size, *inits, *owned))
        for part, start in self._starts(unit).items():
            if isinstance(start, LayerRef):
                _check_start(ctx.input(start), part, size)
            ctx.sub_output(part, state)
        whole = ctx.new_dim(len(unit.parts) * size, "state") if len(unit.parts) > 1 else feature
        ctx.sub_output("state", state.replacing({feature: whole}))
        if time is None:
            ctx.keeps_state()
            return state
        return Data(x.name, [time, batch_dim, feature], feature_dim=feature, time_dim=time)

    def build(self, ctx: BuildContext, x: Value) -> Value:
        return self._from(ctx, list(self.first_state(ctx, x.data).values()), x)

    def _from(self, ctx: BuildContext, initial: Sequence[tf.Tensor], x: Value) -> Value:
        layout, time, unit = ctx.layout, ctx.out.time_dim, self._unit()
        assert time is not None
        x = layout.leading(_readable(ctx, x), time)
        if layout.target.converted:
            return self._on_padded(ctx, initial, layout.packed(x), time)
        steps = PackedSteps.along(layout, time, reverse=self.direction == -1)
        mode = {"differentiating": ctx.trace.differentiating}
        cell = self._cell(ctx, steps.rows_of(x.tensor, layout.frames(time, x.packed), **mode))
        rows = cell.over(steps, initial, **mode)
        self._give_parts(ctx, {part: steps.last(initial[n], rows[n]) for n, part in enumerate(unit.parts)})
        packed, dims = time.is_dynamic(), (batch_dim, time, feature_of(ctx.out)[0])
        return Value(steps.grid_of(rows[-1], layout.frames(time, packed), **mode), ctx.out, dims, packed, fill=0)

    def _on_padded(self, ctx: BuildContext, initial: Sequence[tf.Tensor], x: Value, time: Dim) -> Value:
        unit, columns = self._unit(), ctx.layout.frames(time, x.packed).columns
        cell = self._cell(ctx, tf.reshape(x.tensor, [-1, *x.tensor.shape[2:]]))
        steps = PaddedSteps(ctx.layout, ctx.lengths(time), columns, reverse=self.direction == -1)
        y, last = steps.run(cell.advance, cell.inputs, list(initial), cell.standard)
        self._give_parts(ctx, dict(zip(unit.parts, last, strict=True)))
        return Value(y, ctx.out, (batch_dim, time, feature_of(ctx.out)[0]), x.packed)

    def reach(self, ctx: ReachContext, x: Data) -> Reach:
        if self.direction == -1:
            return Reach(after=None, obstacle="it runs backwards. Set 'direction' to 1, and look ahead with a conv.")
        return Reach(before=None, resumes=True)

    def resume(self, ctx: BuildContext, state: State, x: Value) -> tuple[Value, State]:
        y = self._from(ctx, [state[part] for part in self._unit().parts], x)
        return y, {part: ctx.sub_values[part].tensor for part in state}

    def idle_options(self) -> dict[str, str]:
        forward, recurrent = self.forward_weights_init, self.recurrent_weights_init
        differ = recurrent is not None and forward is not None and forward != recurrent
        has_forward = self.input_projection and self._unit().has_input_weights
        return (
            idle_if(not self.recurrent_weights, "without 'recurrent_weights'", "recurrent_weights_axes")
            | idle_if(differ and self.recurrent_weights, "with 'recurrent_weights'", "recurrent_weights_init")
            | idle_if(
                differ and not has_forward, "beside 'recurrent_weights_init' in this unit", "forward_weights_init"
            )
        )

    def recurrent_direction(self) -> int:
        return self.direction or 1

    def param_blocks(self, name: str, shape: Sequence[int], inputs: list[int], out: Data) -> dict[int, list[int]]:
        if not (shape and (size := out.dim)):
            return {}
        gates = {len(shape) - 1: [size] * (shape[-1] // size)}
        if len(shape) == 1 or name.endswith("W_re"):
            return gates
        return {0: inputs + [size] * name.endswith("kernel"), **gates}

    def stored_name(self, name: str, layer_name: str, *, has_name_scope: bool) -> str:
        return name.removeprefix("rec/") if has_name_scope else name

    def initial_parts(self, part: str | None) -> tuple[float | LayerRef, ...]:
        starts = self._starts(self._unit())
        return tuple(starts.values()) if part == "state" else (starts[part or "h"],)

    def first_state(self, ctx: BuildContext, x: Data) -> State:
        def tensor(start: float | LayerRef) -> tf.Tensor:
            if isinstance(start, LayerRef):
                if start not in ctx.inputs or ctx.input(start).data.shape != (ctx.out.dim,):
                    raise Error(f"option 'initial_state': {start.name!r} is inside the loop. Use a 'base:' layer.")
                return ctx.layout.batched(ctx.input(start)).starting_with(batch_dim).tensor
            return tf.fill([ctx.layout.batch_size, ctx.out.dim], start)

        return {part: tensor(start) for part, start in self._starts(self._unit()).items()}

    def step(self, ctx: BuildContext, state: State, x: Value) -> tuple[Value, State]:
        unit = self._unit()
        cell = self._cell(ctx, ctx.layout.batched(_readable(ctx, x)).starting_with(batch_dim).tensor)
        results = cell.advance(cell.inputs, [state[part] for part in unit.parts])
        state = dict(zip(unit.parts, results, strict=False))
        self._give_parts(ctx, state)
        return Value(results[-1], ctx.out, ctx.out.dims), state

    def _cell(self, ctx: BuildContext, x: tf.Tensor) -> Cell:
        unit = self._unit()
        if self.recurrent_weights is not None and isinstance(unit, NativeLstm):
            return unit.cell(ctx, x, weights_of(ctx, self.recurrent_weights, self.recurrent_weights_axes, ""))
        return unit.cell(ctx, x)

    def recorded_options(self) -> dict[str, Any]:
        name = next(name for name, kind in self.units.items() if kind is self.units[self.unit])
        return super().recorded_options() | {"unit": name, "unit_opts": self._unit()}

    def _unit(self) -> Unit:
        with located(f"option 'unit_opts' of the unit {self.unit!r}", "unit_opts"):
            return from_mapping(self.units[self.unit], self.unit_opts or {})

    def _time(self, x: Data, in_loop: bool) -> Dim | None:
        """The dim to run along, or None for the steps of the loop."""
        if self.axis is not None:
            with in_option("axis"):
                if (time := own_axis(x, self.axis)) == x.feature_dim:
                    raise Error(f"{show(self.axis)} names the features of {x}. Name the axis of its frames.")
            return time
        if x.time_dim is None and not in_loop:
            raise Error(f"the source {x.name!r} {x} has no time axis. Name the one to run along with 'axis'.")
        if x.time_dim is None and self.direction == -1:
            raise Error("option 'direction' is -1, but a loop's steps only run forward. Move the layer out of it.")
        return x.time_dim

    def _input_size(self, x: Data, size: int, unit: Unit) -> int:
        if not x.sparse:
            need_float32(x)
            feature_of(x)
        if not self.input_projection:
            if not isinstance(unit, NativeLstm):
                raise Error(f"option 'input_projection' cannot be False for {self.unit!r}. Use the unit nativelstm2.")
            if self.bias_init is not None:
                raise Error("option 'bias_init': without 'input_projection' there is no bias. Remove it.")
            if x.sparse or x.dim != 4 * size:
                raise Error(
                    f"without 'input_projection' the source must hold the 4 * {size} values of the gates, but "
                    f"{x.name!r} is {x}. Put a linear layer with n_out {4 * size} before this one."
                )
        return class_count(x)

    def _starts(self, unit: Unit) -> dict[str, float | LayerRef]:
        given = self._given_starts(unit)
        return {part: float(start == "ones") if isinstance(start, str) else start for part, start in given.items()}

    def _given_starts(self, unit: Unit) -> dict[str, Start]:
        given, parts = self.initial_state, unit.parts
        if isinstance(given, LayerRef):
            given = (given,)
        if isinstance(given, tuple) and len(given) == len(parts):
            return dict(zip(parts, given, strict=True))
        if isinstance(given, Mapping) and given.keys() == set(parts):
            by_name: Mapping[Any, Start] = given
            return {part: by_name[part] for part in parts}
        if isinstance(given, tuple | Mapping):
            example = ", ".join(f'"{part}": ...' for part in parts)
            raise Error(f"option 'initial_state' must give each part of the state of {self.unit!r}: {{{example}}}")
        return dict.fromkeys(parts, given or 0.0)

    def _give_parts(self, ctx: BuildContext, state: State) -> None:
        feature, size = feature_of(ctx.out)
        whole = owned_dim(len(state) * size, ctx.path, "state") if len(state) > 1 else feature
        for part, tensor in (*state.items(), ("state", tf.concat(list(state.values()), 1))):
            dims = (batch_dim, whole if part == "state" else feature)
            ctx.sub_values[part] = Value(tensor, Data(part, dims), dims)


class RecLayer(Recurrent, name="rec"):
    """A recurrent layer, such as an LSTM or a GRU, with `n_out` units. It returns the output of every frame.

    The sub-layers `c` and `h` hold its final state, and `state` holds both concatenated. If `unit` is a dict, see [rec
    with a network](#rec-with-a-network).
    """

    nested_layers = "unit"  # if that is a dict, `LoopLayer` takes its place
    scope_in_returnn = "/rec"
    unsupported = ("unroll", "use_global_rec_step_offset")

    max_seq_len: None = option("Only for a network as the unit.", default=None)
    cheating: Literal[False] = option("Only for a network as the unit.", default=False)
    include_eos: Literal[False] = option("Only for a network as the unit.", default=False)
    back_prop: Literal[True] | None = option("Gradients always pass through.", default=None, recorded=False)
    optimize_move_layers_out: bool | None = option("No effect on a cell.", default=None, recorded=False)


class RnnCellLayer(Recurrent, name="rnn_cell"):
    """A recurrent cell, which works like `rec` with that cell.

    The one difference is the unit lstmblock. Here it has the parameters, gate order and forget bias of standardlstm.
    """

    units = UNITS | {"lstmblock": StandardLstm}
    unsupported = ("weights_init",)


class GetLastHiddenStateLayer(AlongFeatures, name="get_last_hidden_state"):
    """Returns a recurrent layer's state after each sequence's last frame, or inside a loop after the current step."""

    takes = "each"

    key: Literal["*", "c", "h"] | None = option(
        '"c" for the cell state, "h" for the hidden state, or "*" for both concatenated.', default="*"
    )
    combine: Literal["concat", "add"] = option("How the states of several sources are combined.", default="concat")

    def source_part(self) -> str:
        return "state" if self.key in (None, "*") else str(self.key)

    def infer(self, ctx: InferContext, *states: Data) -> Data:
        first, widths = states[0], [feature_of(x)[1] for x in states]
        for x in states[1:]:
            if set(_outer(x)) != set(_outer(first)) or (self.combine == "add" and x.dim != first.dim):
                raise Error(
                    f"cannot {self.combine} the states {first.name!r} {first} and {x.name!r} {x}. "
                    "Read each with a layer of its own."
                )
        if self.combine == "add" or len(states) == 1:
            return first
        return first.replacing({feature_of(first)[0]: ctx.new_dim(sum(widths), "feature")})

    def build(self, ctx: BuildContext, *states: Value) -> Value:
        outer = without(states[0].dims, states[0].data.feature_dim)
        tensors = [x.starting_with(*outer).tensor for x in states]
        joined = tf.add_n(tensors) if self.combine == "add" else tf.concat(tensors, -1)
        return ctx.value(joined, (*outer, feature_of(ctx.out)[0]))


def _outer(x: Data) -> Sequence[Dim]:
    return without(x.dims, x.feature_dim)


def _readable(ctx: BuildContext, x: Value) -> Value:
    return x.like(ctx.class_indices(x)) if x.data.sparse else x


def _check_start(start: Data, part: str, size: int) -> None:
    if start.shape != (size,) or start.dtype != "float32":
        raise Error(
            f"option 'initial_state': {part!r} must be {size} float32 values for each sequence, but {start.name!r} is "
            f"{start}. Reduce any time axis, and use a linear layer with n_out {size}."
        )
