"""The two ways to write a loop, `rec` and `while_loop`, and the nodes that the compiler turns both into.

A loop's inputs are `StepOf` and `StepIndex`, its state is `Previous`, and its results are `LoopResult`s. These have no
`build`: `runtime.loops` gives them their values.
"""

from __future__ import annotations

import ast
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Self

from tflayers.errors import Error, show
from tflayers.layers.containers import Branch
from tflayers.layers.core.build_context import BuildContext
from tflayers.layers.core.checks import need_int, own_axis, with_batch
from tflayers.layers.core.expressions import OPERATORS, parse_expression
from tflayers.layers.core.infer_context import InferContext
from tflayers.layers.core.layer import Builtin, Identity, LayerRef
from tflayers.layers.core.value import Value, without
from tflayers.lazy import tf
from tflayers.options import Count, Mismatch, Parsed, option
from tflayers.tensor import Data, Dim, batch_dim
from tflayers.tensor.axes import Axes, find_axis
from tflayers.tensor.data import in_fixed_order
from tflayers.tensor.dim import alias

DEFAULT_MAX_STEPS = 1000
BODY = "body"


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
        case ast.Call(func=function, args=[first, *others], keywords=[]):
            match _last_name(function), others:
                case ("to_int32" | "to_float" as name, []):
                    return _cast(_limit(first, length), name)
                case "cast", [dtype]:
                    return _cast(_limit(first, length), _last_name(dtype))
                case ("minimum" | "maximum" as name, [second]):
                    a, b = _limit(first, length), _limit(second, length)  # each is a number or a tensor
                    return (a + b + abs(a - b) * (1 if name == "maximum" else -1)) / 2
    raise Error(f"{show(ast.unparse(node))} is not a number, nor max_len_from('base:<layer>'), nor arithmetic on them")


def _last_name(node: ast.expr) -> str:
    return ast.unparse(node).rpartition(".")[2]


def _cast(value: Any, dtype: str) -> Any:
    return value // 1 if "int" in dtype else value


def need_one_count(x: Data, option: str) -> None:
    need_int(x, option)
    if x.shape:
        raise Error(f"option {option!r}: {x.name!r} {x} must hold one number for each sequence. Use reduce.")


class LoopLayer(Identity):
    """A loop that runs a network once for each step, such as a decoder. See [Loops and search](loops.md).

    It takes one step for each frame of `from`. Without a source it takes one for each label of `target`, and in search
    it runs until the unit's layer `end` is true. The parameters are under `<layer>/rec/`, or directly under a
    `name_scope`.
    """

    batch_norm_scope = "rec/"
    class_name = "rec"
    uses_target = True
    unsupported = ("initial_state", "use_global_rec_step_offset")

    unit: Mapping[str, Any] = option("The network. Its `output`, over all steps, is this layer's.")
    max_seq_len: StepLimit | None = option(
        f"The maximum number of steps, if the loop runs until `end`. By default {DEFAULT_MAX_STEPS}. A text may use "
        "`tf.minimum`, `tf.maximum` and casts.",
        default=None,
    )
    max_seq_len_via: LayerRef | None = option("The same as a layer, with one number for each sequence.", default=None)
    axis: Axes | None = option(
        "The axis of `from` to run along, by default time. Without a source, a Dim for the steps: if it has lengths "
        "already, they end the loop.",
        default=None,
    )
    unroll: bool = option("No effect: the compiler chooses the ops.", default=False, recorded=False)
    debug: bool | None = option("No effect: `tflayers check` prints all shapes.", default=None, recorded=False)
    include_eos: bool = option("Keeps the last step, at which `end` is true, in the output.", default=False)
    optimize_move_layers_out: bool = option(
        "Moves the layers that do not depend on earlier steps out of the loop. The results are the same.", default=True
    )
    back_prop: bool | None = option("If False, no gradient flows into the loop.", default=None)
    direction: Literal[1] = option("A network runs forwards only.", default=1)
    cheating: bool | str | None = option(
        "No effect, as in RETURNN: it is an option of the choice.", default=None, recorded=False
    )


class MaxSteps(Builtin):
    """Each sequence's `max_seq_len`. Its sources are the layers that the limit names."""

    takes = "each"
    input_format = "own"

    limit: StepLimit = option("The loop's option.")

    def infer(self, ctx: InferContext, *sources: Data) -> Data:
        for x in sources:
            find_axis(x, "T")
        return Data(ctx.path, [batch_dim], "int32")

    def build(self, ctx: BuildContext, *sources: Value) -> tf.Tensor:
        dtype = "float64" if ctx.layout.target.has_float64 else "float32"
        times = {ref: find_axis(x.data, "T") for ref, x in zip(self.limit.refs, sources, strict=True)}
        limit = _limit(self.limit.tree, lambda ref: tf.cast(ctx.lengths(times[ref]), dtype))
        return ctx.filled_out(tf.cast(tf.clip_by_value(tf.cast(limit, dtype), 0, 2**30), tf.int32), [batch_dim])


GrowingDims = tuple[Dim, Dim, Dim, Dim]


class Growth(NamedTuple):
    """The four names of a state's axis whose lengths change from step to step."""

    first: Dim  # before the loop
    current: Dim  # as a step reads it
    next: Dim  # as a step writes it
    last: Dim  # after the loop


class WhileLoopLayer(Identity, name="while_loop"):
    """A loop with explicit state, which `rf.scan` compiles to. Its output is each sequence's number of steps.

    The body reads each key of `state` and `frames` as `data:<key>`, and outer layers as `base:<name>`. If the body has
    a layer `output`, that says whether a sequence takes another step. After the loop, `<layer>/<key>` is a state's
    final value, and `<layer>/<name>` holds all steps of a `stacked` layer. See [Loops and search](loops.md).
    """

    takes = "none"
    nested_layers = "body"

    body: Mapping[str, Any] = option("The network of one step.")
    axis: Dim = option(
        "The Dim of the steps. If it already has lengths, they end the loop. A new Dim gets each sequence's number "
        "of steps as its lengths."
    )
    condition: LayerRef | None = option("Whether a sequence takes the first step. By default, all do.", default=None)
    max_seq_len: Count | LayerRef | None = option(
        "For a new `axis`, the most steps: a number, or a layer with one for each sequence. "
        f"By default there is no limit, or {DEFAULT_MAX_STEPS} in a search.",
        default=None,
    )
    state: Mapping[str, tuple[str, str]] = option(
        "Maps each key to a pair: the outer layer with its initial value, and the body's layer with its next value.",
        default={},
    )
    frames: Mapping[str, LayerRef] = option(
        "Maps each key to an outer layer, of which each step reads one frame.", default={}
    )
    stacked: tuple[str, ...] = option("Layers of the body whose outputs are collected over all steps.", default=())
    growing: Mapping[str, tuple[GrowingDims, ...]] = option(
        "For a key of `state`, the axes whose length changes between steps. Give each as four Dims: the initial "
        "value's, a new one for the body, the next value's, and a new one for the result. If the axis starts empty, "
        "give `Dim(0)` first, and an initial value without that axis.",
        default={},
    )
    shared: tuple[str, ...] = option(
        "Keys of `state` that have one value for the whole batch. They keep changing until every sequence has ended.",
        default=(),
    )
    optimize_move_layers_out: bool = option(
        "Moves the layers that do not depend on earlier steps out of the loop. The results are the same.", default=True
    )

    def further_refs(self) -> Collection[LayerRef]:
        names = [*(later for _, later in self.state.values()), *self.stacked, *["output"] * ("output" in self.body)]
        return [Branch(BODY, name) for name in (*names, *(f"data:{key}" for key in (*self.state, *self.frames)))]


class Previous(Builtin):
    """A loop's state: what its node's `feedback` was one step earlier. In a unit, that is `prev:<layer>`."""

    takes = "none"

    initial: float | bool | LayerRef = option("What it is at the first step.", default=0.0)
    growing: tuple[GrowingDims, ...] = option("Its axes whose lengths change.", default=())
    shared: bool = option("Whether it goes on changing after its sequence has ended.", default=False)

    @property
    def growths(self) -> list[Growth]:
        return [Growth(*dims) for dims in self.growing]

    def infer(self, ctx: InferContext) -> Data:
        assert isinstance(self.initial, LayerRef)  # in a unit, the template comes from the cycle instead
        x = ctx.input(self.initial)
        for first, current, *_ in self.growths:
            x = x.replacing({own_axis(x, first): current}) if first.dimension != 0 else x.with_dims([current, *x.dims])
            ctx.declared.new_dims.append(current)
        return with_batch(x)

    def mixes_batch(self, out: Data) -> bool:
        return self.shared


class StepOf(Builtin):
    """The current frame of a value from outside the loop."""

    axis: Dim | None = option("The axis of the frames. By default the source's time.", default=None)

    def frames_axis(self, x: Data) -> Dim:
        return own_axis(x, self.axis or "T")

    def infer(self, ctx: InferContext, x: Data) -> Data:
        return with_batch(step_template(x, self.frames_axis(x)))


class StepIndex(Builtin):
    """`:i`."""


class LoopResult(Builtin):
    """What the network around a loop reads of it."""

    loop: str = option("The loop's key in `Plan.loops`.")


class Stacked(LoopResult):
    """A value of the loop over all steps."""


class LastState(LoopResult):
    """A `Previous` after each sequence's last step."""


class StepCount(LoopResult):
    """Each sequence's number of steps."""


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
