"""A network that runs step by step, and the nodes that cross its border. The runtime builds all of them itself."""

from __future__ import annotations

import ast
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Self

from tflayers.errors import Error, show
from tflayers.layers.core.build_context import BuildContext
from tflayers.layers.core.checks import with_batch
from tflayers.layers.core.expressions import OPERATORS, parse_expression
from tflayers.layers.core.layer import Builtin, LayerRef
from tflayers.layers.core.reach import Reach, ReachContext
from tflayers.layers.core.value import Value, without
from tflayers.lazy import tf
from tflayers.options import Mismatch, Parsed, option
from tflayers.tensor import Data, Dim
from tflayers.tensor.data import in_fixed_order
from tflayers.tensor.dim import alias

DEFAULT_MAX_STEPS = 1000


@dataclass(frozen=True)
class StepLimit(Parsed):
    """A number, or arithmetic on `max_len_from('base:<layer>')`, which is each sequence's own length there."""

    text: str
    refs: tuple[LayerRef, ...]
    tree: ast.expr = field(compare=False, repr=False)
    expected = "a number of steps, or text such as \"max_len_from('base:encoder') * 2\""

    @classmethod
    def parse(cls, value: Any) -> Self:
        if isinstance(value, bool) or not isinstance(value, int | str):
            raise Mismatch
        tree, refs = parse_expression(str(value)), []

        def length(ref: LayerRef) -> int:
            refs.append(ref)
            return 1000

        if not _limit(tree, length) >= 1 and not refs:
            raise Error(f"the limit {show(value)} must be at least 1")
        return cls(str(value), tuple(refs), tree)

    def steps(self, length: Callable[[LayerRef], tf.Tensor], dtype: str = "float64") -> tf.Tensor:
        limit = _limit(self.tree, lambda ref: tf.cast(length(ref), dtype))
        return tf.cast(tf.clip_by_value(tf.cast(limit, dtype), 0, 2**30), tf.int32)


def _limit(node: ast.expr, length: Callable[[LayerRef], Any]) -> Any:
    match node:
        case ast.Call(func=ast.Name(id="max_len_from"), args=[ast.Constant(value=str(name))], keywords=[]):
            return length(LayerRef(name))
        case ast.BinOp(left, ast.Add() | ast.Sub() | ast.Mult() as op, right):
            return OPERATORS[type(op)](_limit(left, length), _limit(right, length))
        case ast.BinOp(left, ast.Div() | ast.FloorDiv(), ast.Constant(value=int(by) | float(by))) if by:
            return _limit(left, length) / by
        case ast.Constant(value=int(number) | float(number)):
            return number
    raise Error(f"{show(ast.unparse(node))} is not a number, nor max_len_from('base:<layer>'), nor arithmetic on them")


class LoopLayer(Builtin):
    """Runs a network once for each step. [Loops and search](loops.md) explains it.

    The steps are the frames of `from`. Without a source they are those of `target`, and in search they go on until the
    unit's layer `end` is true. The parameters are under `<layer>/rec/`, or right under a `name_scope`.
    """

    class_name = "rec"
    input_format = "own"
    unsupported = ("axis", "initial_state", "unroll", "use_global_rec_step_offset")

    unit: Mapping[str, Any] = option("The network. Its `output`, over all steps, is this layer's.")
    max_seq_len: StepLimit | None = option(
        f"Ends a free-running sequence. By default {DEFAULT_MAX_STEPS}.", default=None
    )
    include_eos: bool = option("Keeps the step at which `end` is true.", default=False)
    optimize_move_layers_out: bool = option("Hoists what no cycle holds. The results are the same.", default=True)
    back_prop: bool | None = option("If False, no gradient flows into the loop.", default=None)
    direction: Literal[1] = option("A network runs forwards only.", default=1)
    cheating: bool | str | None = option(
        "No effect, as in RETURNN: it is an option of the choice.", default=None, recorded=False
    )

    def reach(self, ctx: ReachContext, x: Data) -> Reach:
        return Reach()

    def build(self, ctx: BuildContext, output: Value) -> Value:
        return output


class Previous(Builtin):
    """`prev:<layer>`: that layer one step earlier."""

    initial: float | bool | LayerRef = option("What it is at the first step.", default=0.0)


class StepOf(Builtin):
    """The current frame of a value from outside the loop."""


class StepIndex(Builtin):
    """`:i`."""


class Stacked(Builtin):
    """A layer of the loop over all steps, as it is seen from outside."""

    loop: str = option("The loop's path.")


def step_template(x: Data, time: Dim) -> Data:
    return x.with_dims(without(x.dims, time))


def stacked_template(step: Data, time: Dim) -> Data:
    """Time-major, as in RETURNN. Where a step has the loop's own time as an axis, that becomes an alias of it."""
    keeps_order, step = step._keeps_order, with_batch(step.replacing({time: alias(time, "step")}))
    feature_dim = None if step.sparse else step.feature_dim
    out = Data(
        step.name, [time, *step.dims], step.dtype, feature_dim=feature_dim, sparse_dim=step.sparse_dim, time_dim=time
    )
    return in_fixed_order(out) if keeps_order else out
