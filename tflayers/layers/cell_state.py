"""The state that a recurrent cell starts from: the forms of the options `initial_state` and `state`."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal, TypeAlias

from tflayers.errors import Error
from tflayers.layers.constants import VariableLayer
from tflayers.layers.core.build_context import BuildContext
from tflayers.layers.core.checks import feature_of, need_subset
from tflayers.layers.core.layer import LayerRef
from tflayers.layers.core.value import Value, swapped, without
from tflayers.lazy import tf
from tflayers.tensor import Data, batch_dim

KEPT = ("keep_over_epoch", "keep_over_epoch_no_init")
CANNOT_CARRY = (
    "option 'initial_state': \"keep_over_epoch\" is for a cell that runs once along each sequence of the batch. It "
    "cannot run step by step in a loop, as it must in a cycle, a search or under a mask. Nor can it be in a branch, be "
    "read with 'prev:', or have further axes. Move the layer out, or remove the option."
)


class StateRef(LayerRef):
    """The layer that gives a part of the state."""


Start: TypeAlias = float | Literal["zeros", "ones", "var", "keep_over_epoch", "keep_over_epoch_no_init"] | StateRef
Starts: TypeAlias = Start | Mapping[Literal["c", "h"], Start] | tuple[Start, ...]


def starts_by_part(given: Any, parts: Sequence[str], unit: str) -> dict[str, float | LayerRef | str]:
    if isinstance(given, tuple) and len(given) == len(parts):
        given = dict(zip(parts, given, strict=True))
    elif not isinstance(given, tuple | Mapping):
        given = dict.fromkeys(parts, given or 0.0)
    if isinstance(given, tuple) or given.keys() != set(parts):
        example = ", ".join(f'"{part}": ...' for part in parts)
        raise Error(f"it must give each part of the state of {unit!r}: {{{example}}}")
    return {part: {"zeros": 0.0, "ones": 1.0}.get(given[part], given[part]) for part in parts}


def learned_name(part: str, parts: Collection[str]) -> str:
    """The parameter behind "var"."""
    return f"rec/initial_{part if len(parts) > 1 else 'var'}"


class LearnedState(VariableLayer):
    """That parameter again, for the first value of `prev:`."""

    def stored_name(self, name: str, layer_name: str, *, has_name_scope: bool) -> str:
        return name.removeprefix("rec/")


def check_start(start: Data, state: Data, part: str, option: str) -> None:
    size = feature_of(state)[1]
    if start.dim != size or start.dtype != "float32" or len(start.shape) > len(state.shape):
        raise Error(
            f"option {option!r}: {part!r} must be {size} float32 values for each sequence, but {start.name!r} is "
            f"{start}. Reduce any time axis, and use a linear layer with n_out {size}."
        )
    need_subset(_as_state(start, state), state, option)


def _as_state(start: Data, state: Data) -> Data:
    return start.replacing({feature_of(start)[0]: feature_of(state)[0]})


def first_value(ctx: BuildContext, state: Data, part: str, starts: Mapping[str, float | LayerRef | str]) -> tf.Tensor:
    """One part of the first state, with the axes of `state`."""
    start = starts[part]
    if isinstance(start, LayerRef):
        if start not in ctx.inputs or ctx.out.time_dim in without(ctx.input(start).dims, batch_dim):
            raise Error(f"option 'initial_state': {start.name!r} is inside the loop. Use a 'base:' layer, or 'state'.")
        x = ctx.layout.masked(ctx.layout.padded(ctx.input(start)))
        dims = swapped(x.dims, feature_of(x.data)[0], feature_of(state)[0])
        tensor = ctx.aligned(Value(x.tensor, _as_state(x.data, state), dims), state, state.dims)
    elif start == "var":
        tensor = ctx.param(learned_name(part, starts))
    elif (key := f"{ctx.path}/{part}") in ctx.trace.carried:
        rows, count = tf.convert_to_tensor(ctx.trace.carried[key]), ctx.layout.batch_size
        tensor = tf.pad(rows[:count], [[0, tf.maximum(count - tf.shape(rows)[0], 0)], [0, 0]])
    else:
        tensor = tf.constant(0.0 if isinstance(start, str) else start)
    return tf.ensure_shape(ctx.filled_out(tensor, state.dims), [dim.dimension for dim in state.dims])


def carry(ctx: BuildContext, part: str, last: tf.Tensor) -> None:
    """Has a training step hand the state `last` on to the next one."""
    if (key := f"{ctx.path}/{part}") in ctx.trace.carried:
        ctx.trace.to_carry[key] = last
