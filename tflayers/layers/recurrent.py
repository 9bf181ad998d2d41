"""Layers that run a recurrent unit over time, or one step at a time inside a loop."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Literal, TypeAlias

from tflayers.errors import Error, in_option, located, show
from tflayers.layers.cell_state import (
    CANNOT_CARRY,
    KEPT,
    Starts,
    carry,
    check_start,
    first_value,
    learned_name,
    starts_by_part,
)
from tflayers.layers.core.build_context import BuildContext
from tflayers.layers.core.checks import class_count, feature_of, means_loop_time, need_float32, own_axis, with_batch
from tflayers.layers.core.infer_context import InferContext
from tflayers.layers.core.initializers import Initializer
from tflayers.layers.core.layer import AlongFeatures, Builtin, Layer, LayerFinder, LayerRef, State, idle_if
from tflayers.layers.core.reach import Reach, ReachContext
from tflayers.layers.core.value import Value, as_rows, without
from tflayers.layers.kernels.packed_scan import PackedSteps
from tflayers.layers.kernels.padded_scan import PaddedSteps
from tflayers.layers.linear import given_weights, weights_of
from tflayers.layers.rnn_cells import (
    BasicLstm,
    BasicRnn,
    Cell,
    CellSpec,
    Gru,
    LayerNormLstm,
    NativeLstm,
    Rhn,
    StandardLstm,
    Unit,
    ZoneoutLstm,
)
from tflayers.lazy import tf
from tflayers.options import from_mapping, option
from tflayers.tensor import Data, Dim, batch_dim
from tflayers.tensor.axes import Axes
from tflayers.tensor.data import dynamic_dims
from tflayers.tensor.dim import owned_dim, single_step_dim

UnitName: TypeAlias = Literal[
    "nativelstm2", "nativelstm", "lstm", "lstmp", "lstmblock", "lstmblockfused", "vanillalstm", "standardlstm",
    "basiclstm", "gru", "zoneoutlstm", "layernormvariantslstm", "basicrnn", "rhn",
]  # fmt: skip
UNITS: dict[str, type[Unit]] = {
    **dict.fromkeys(
        ("nativelstm2", "nativelstm", "lstm", "lstmp", "lstmblock", "lstmblockfused", "vanillalstm"), NativeLstm
    ),
    "standardlstm": StandardLstm,
    "basiclstm": BasicLstm,
    "gru": Gru,
    "zoneoutlstm": ZoneoutLstm,
    "layernormvariantslstm": LayerNormLstm,
    "basicrnn": BasicRnn,
    "rhn": Rhn,
}


class Recurrent(Builtin):
    """What `rec` and `rnn_cell` share."""

    input_format = "own"
    batch_norm_scope = "rec/"
    units: ClassVar[Mapping[str, type[Unit]]] = UNITS

    unit: UnitName = option(
        'The [cell](#cells), in upper or lower case, and with or without "Cell" at its end. Its parameters are under '
        "`<layer>/rec/`, or directly under a `name_scope`.",
        default="lstm",
    )
    unit_opts: Mapping[str, Any] | None = option("The unit's own options.", default=None)
    direction: Literal[1, -1] | None = option("-1 runs backwards, from each sequence's own last frame.", default=1)
    initial_state: Starts | None = option(
        "The [initial state](loops.md#the-state-of-a-cell), by default zeros: a number, a layer, or a way to learn or "
        'keep it. Give one for all parts, or `{"c": …, "h": …}`, or a list in that order.',
        default=None,
    )
    state: Starts | None = option(
        "The state to start from, as in `initial_state`. In a loop it applies at every step, and the layer keeps none.",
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
    axis: Axes | None = option(
        "The axis to run along. By default time, or inside a loop its steps. `single_step_dim` takes one step.",
        default=None,
    )

    def _converted(self, name: str, value: Any) -> Any:
        is_class_name = name == "unit" and isinstance(value, str) and value.lower().endswith("cell")
        return super()._converted(name, value[:-4] if is_class_name else value)

    def with_named_layers(self, find: LayerFinder) -> Layer:
        """A recurrent layer as the state stands for its own state, part by part.

        A loop's cell has an output that fits one part of `initial_state`, so there it means that output.
        """
        starts, given, cells = self._starts(), self._state_option, {}
        in_loops = self.state is not None or (isinstance(self.initial_state, LayerRef) and len(starts) > 1)
        for part, start in starts.items():
            with in_option(given):
                if isinstance(start, LayerRef) and isinstance(
                    cell := find(start.name, False, in_loops=in_loops), Recurrent
                ):
                    cells[part] = f"{start.name}/{part if part in cell.units[cell.unit].parts else 'h'}"
        return from_mapping(type(self), vars(self) | {given: {**starts, **cells}}) if cells else self

    def infer(self, ctx: InferContext, x: Data) -> Data:
        unit, time = self._unit(), self._time(x, ctx.in_loop)
        outer = (batch_dim, *without(x.dims, batch_dim, time, x.feature_dim))
        feature = ctx.distinct(ctx.out_feature(), [time, *outer] if time else outer)
        state = Data(x.name, [*outer, feature], feature_dim=feature, time_dim=None)
        size, takes_steps = feature_of(state)[1], ctx.in_loop and time is None and self.state is None
        inits = self.forward_weights_init or self.default_init(), self.recurrent_weights_init, self.bias_init
        if self.recurrent_weights is not None:
            if not isinstance(unit, NativeLstm):
                raise Error(f"option 'recurrent_weights' is not for {self.unit!r}. Use the unit nativelstm2.")
            axes = self.recurrent_weights_axes
            given_weights(ctx, self.recurrent_weights, axes, (size, 4 * size), "recurrent_weights")
        owned = self.input_projection, self.recurrent_weights is None
        unit.declare(ctx, CellSpec(self._input_size(x, size, unit), size, *inits, *owned))
        if isinstance(given := vars(self)[self._state_option], LayerRef):  # which is too few for an LSTM
            with in_option(self._state_option):
                starts_by_part((given,), unit.parts, self.unit)
        for part, start in self._starts().items():
            if isinstance(start, LayerRef) and start in ctx.inputs:  # a `prev:` may not have its template yet
                check_start(ctx.input(start), state, part, self._state_option)
            elif start == "var":
                name = learned_name(part, unit.parts)
                ctx.param(name, (size,), stored_as=name.removeprefix("rec/") if takes_steps else None)
            ctx.sub_output(part, state)
        if self.carried_states() and (len(outer) > 1 or ctx.in_body or (ctx.in_loop and not takes_steps)):
            raise Error(CANNOT_CARRY)
        whole = ctx.new_dim(len(unit.parts) * size, "state") if len(unit.parts) > 1 else feature
        ctx.sub_output("state", state.replacing({feature: whole}))
        if takes_steps:
            ctx.keeps_state()
        if time is None:
            return state
        others = without(with_batch(x).dims, time, x.feature_dim)
        return Data(x.name, [time, *others, feature], feature_dim=feature, time_dim=time)

    def default_init(self) -> Initializer | None:
        return None

    def build(self, ctx: BuildContext, x: Value) -> Value:
        first = self.first_state(ctx, x.data)
        y = self.step(ctx, first, x)[0] if ctx.out.time_dim is None else self.resume(ctx, first, x)[0]
        for part in self.carried_states():
            carry(ctx, part, ctx.sub_values[part].tensor)
        return y

    def resume(self, ctx: BuildContext, state: State, x: Value) -> tuple[Value, State]:
        time, outer, feature = _axes(ctx.out)
        assert time is not None
        x, initial = _readable(ctx, x), [state[part] for part in self._unit().parts]
        if len(outer) == 1:
            y, last = self._along(ctx, initial, x, time)
            return y, self._give_parts(ctx, last)
        # Each position on the further axes is a sequence of its own.
        layout, inner = ctx.layout, (time, *without(x.dims, time, *outer))
        owner = tf.repeat(tf.range(layout.batch_size), math.prod(layout.shape(outer[1:], False)))
        x = layout.masked(layout.batched(layout.padded(x))).arranged((*outer, *inner))
        x = x.like(tf.reshape(x.tensor, [tf.size(owner), *layout.shape(inner, False)]), (batch_dim, *inner))
        rows = replace(ctx, trace=replace(ctx.trace, layout=layout.for_rows(owner)))
        y, last = self._along(rows, [as_rows(one, ctx.out.dim or 0) for one in initial], x, time)
        dims = (*outer, time, feature)
        y = Value(layout.reshaped(rows.layout.padded(y).tensor, dims, False), ctx.out, dims)
        return y, self._give_parts(ctx, last)

    def _along(
        self, ctx: BuildContext, initial: Sequence[tf.Tensor], x: Value, time: Dim
    ) -> tuple[Value, Sequence[tf.Tensor]]:
        """The output of each frame, and the last state."""
        layout = ctx.layout
        x = layout.leading(x, time)
        if layout.target.converted:
            return self._on_padded(ctx, initial, layout.packed(x), time)
        steps = PackedSteps.along(layout, time, reverse=self.direction == -1)
        mode = {"differentiating": ctx.trace.differentiating}
        cell = self._cell(ctx, steps.rows_of(x.tensor, layout.frames(time, x.packed), **mode))
        rows = cell.over(steps, initial, **mode)
        packed, dims = time.is_dynamic(), (batch_dim, time, feature_of(ctx.out)[0])
        y = Value(steps.grid_of(rows[-1], layout.frames(time, packed), **mode), ctx.out, dims, packed, fill=0)
        return y, [steps.last(first, rows[n]) for n, first in enumerate(initial)]

    def _on_padded(
        self, ctx: BuildContext, initial: Sequence[tf.Tensor], x: Value, time: Dim
    ) -> tuple[Value, Sequence[tf.Tensor]]:
        columns = ctx.layout.frames(time, x.packed).columns
        cell = self._cell(ctx, tf.reshape(x.tensor, [-1, *x.tensor.shape[2:]]))
        steps = PaddedSteps(ctx.layout, ctx.lengths(time), columns, reverse=self.direction == -1)
        y, last = steps.run(cell.advance, cell.inputs, list(initial), cell.standard)
        return Value(y, ctx.out, (batch_dim, time, feature_of(ctx.out)[0]), x.packed), last

    def reach(self, ctx: ReachContext, x: Data) -> Reach:
        if ctx.out.time_dim != ctx.time:
            return Reach.everything("it does not run along time. Run it on whole sequences.")
        if self.direction == -1:
            return Reach(after=None, obstacle="it runs backwards. Set 'direction' to 1, and look ahead with a conv.")
        return Reach(before=None, resumes=True)

    def idle_options(self) -> dict[str, str]:
        forward, recurrent = self.forward_weights_init, self.recurrent_weights_init
        differ = recurrent is not None and forward is not None and forward != recurrent
        has_forward = self.input_projection and self._unit().has_input_weights
        return (
            idle_if(self.state is not None, "with 'state'", "initial_state")
            | idle_if(not self.recurrent_weights, "without 'recurrent_weights'", "recurrent_weights_axes")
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

    def carried_states(self) -> dict[str, bool]:
        return {part: start == KEPT[0] for part, start in self._starts().items() if start in KEPT}

    def initial_parts(self, part: str | None) -> tuple[float | LayerRef | str, ...]:
        if self.carried_states():
            raise Error(CANNOT_CARRY)
        starts = self._starts()
        starts |= {name: learned_name(name, starts) for name, start in starts.items() if start == "var"}
        return tuple(starts.values()) if part == "state" else (starts[part or "h"],)

    def first_state(self, ctx: BuildContext, x: Data) -> State:
        _, outer, feature = _axes(ctx.out)
        state, starts = Data("", (*outer, feature), feature_dim=feature), self._starts()
        return {part: first_value(ctx, state, part, starts) for part in starts}

    def step(self, ctx: BuildContext, state: State, x: Value) -> tuple[Value, State]:
        _, outer, feature = _axes(ctx.out)
        x = ctx.layout.batched(ctx.guarded(ctx.layout.padded(_readable(ctx, x)))).starting_with(*outer)
        rows, before = x.tensor, [state[part] for part in self._unit().parts]
        if len(outer) > 1:
            rows, *before = (tf.reshape(one, [-1, *one.shape[len(outer) :]]) for one in (rows, *before))
        cell = self._cell(ctx, rows)
        results = cell.advance(cell.inputs, before)
        y = results[-1] if len(outer) == 1 else ctx.layout.reshaped(results[-1], (*outer, feature), False)
        return Value(y, ctx.out, (*outer, feature)), self._give_parts(ctx, results)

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
        """The dim to run along, or None for one step, which may be that of a loop."""
        is_outer = isinstance(self.axis, Dim) and self.axis.is_dynamic() and not dynamic_dims(x)
        if self.axis == single_step_dim or (in_loop and (is_outer or means_loop_time(x, self.axis or ()))):
            if self.direction == -1:
                raise Error("option 'direction' is -1, but the layer takes a single step. Remove it.")
            return None
        if self.axis is not None:
            with in_option("axis"):
                if (time := own_axis(x, self.axis)) == x.feature_dim:
                    raise Error(f"{show(self.axis)} names the features of {x}. Name the axis of its frames.")
            return time
        if x.time_dim is None and not in_loop and self.state is None:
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

    @property
    def _state_option(self) -> str:
        return "initial_state" if self.state is None else "state"

    def _starts(self) -> dict[str, float | LayerRef | str]:
        parts = self._unit().parts
        with in_option(self._state_option):
            return starts_by_part(vars(self)[self._state_option], parts, self.unit)

    def _give_parts(self, ctx: BuildContext, rows: Sequence[tf.Tensor]) -> State:
        """Sets the sub-outputs to the state whose parts `rows` starts with, and returns that."""
        (_, outer, feature), size = _axes(ctx.out), feature_of(ctx.out)[1]
        state = dict(zip(self._unit().parts, rows, strict=False))
        if len(outer) > 1:
            state = {part: ctx.layout.reshaped(one, (*outer, feature), False) for part, one in state.items()}
        whole = owned_dim(len(state) * size, ctx.path, "state") if len(state) > 1 else feature
        for part, tensor in (*state.items(), ("state", tf.concat(list(state.values()), -1))):
            dims = (*outer, whole if part == "state" else feature)
            ctx.sub_values[part] = Value(tensor, Data(part, dims), dims)
        return state


def _axes(out: Data) -> tuple[Dim | None, tuple[Dim, ...], Dim]:
    """The axis that a cell runs along, those on which each position has a state of its own, and the features."""
    feature = feature_of(out)[0]
    return out.time_dim, (batch_dim, *without(out.dims, batch_dim, out.time_dim, feature)), feature


class RecLayer(Recurrent, name="rec"):
    """A recurrent layer, such as an LSTM or a GRU, with `n_out` units. It returns the output of every frame.

    Each position on the source's further axes is a sequence of its own.
    The sub-layers `c` and `h` hold its final state, and `state` holds both concatenated. If `unit` is a dict, see [rec
    with a network](#rec-with-a-network).
    """

    nested_layers = "unit"  # if that is a dict, `LoopLayer` takes its place
    scope_in_returnn = "/rec"
    unsupported = ("use_global_rec_step_offset",)

    max_seq_len: None = option("Only for a network as the unit.", default=None)
    cheating: Literal[False] = option("Only for a network as the unit.", default=False)
    include_eos: Literal[False] = option("Only for a network as the unit.", default=False)
    back_prop: Literal[True] | None = option("Gradients always pass through.", default=None, recorded=False)
    optimize_move_layers_out: bool | None = option("No effect on a cell.", default=None, recorded=False)
    unroll: bool = option("No effect: the compiler chooses the ops.", default=False, recorded=False)


class RnnCellLayer(Recurrent, name="rnn_cell"):
    """A recurrent cell, which works like `rec` with that cell.

    The one difference is the unit lstmblock. Here it has the parameters, gate order and forget bias of standardlstm.
    """

    units = UNITS | {"lstmblock": StandardLstm}

    weights_init: Initializer | None = option("The default of `forward_weights_init`.", default=None)

    def default_init(self) -> Initializer | None:
        return self.weights_init


class GetLastHiddenStateLayer(AlongFeatures, name="get_last_hidden_state"):
    """Returns a recurrent layer's state after each sequence's last frame, or inside a loop after the current step."""

    takes = "each"

    key: Literal["*", "c", "h", 0, 1] | None = option(
        '"c" or 0 for the cell state, "h" or 1 for the hidden state, or "*" for both concatenated.', default="*"
    )
    combine: Literal["concat", "add"] = option("How the states of several sources are combined.", default="concat")

    def source_part(self) -> str:
        return {"c": "c", 0: "c", "h": "h", 1: "h"}.get(self.key, "state")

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
