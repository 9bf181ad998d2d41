"""Layers that work element by element on several sources, which broadcast by dim."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from tflayers.errors import Error, ErrorList
from tflayers.layers.activation import Activated
from tflayers.layers.core.build_context import BuildContext
from tflayers.layers.core.checks import (
    can_hold,
    dtype_of,
    feature_of,
    means_loop_time,
    need_fits_dtype,
    need_float,
    need_float32,
    need_number,
    need_same_dtype,
)
from tflayers.layers.core.infer_context import InferContext
from tflayers.layers.core.layer import LayerRef, Pointwise, State
from tflayers.layers.core.operands import safe_operand
from tflayers.layers.core.properties import FoldContext
from tflayers.layers.core.value import Value, is_huge, scalar
from tflayers.layers.formula.option import Formula
from tflayers.layers.formula.scope import STEP_INDEX
from tflayers.layers.out_type import formula_template
from tflayers.lazy import tf
from tflayers.options import option
from tflayers.tensor import Data, Dim, batch_dim
from tflayers.tensor.data import INT_TYPES, batch_first
from tflayers.tensor.matching import broadcast

_OPS = {
    "add": "add",
    "average": "add",
    "sub": "subtract",
    "mul": "multiply",
    "truediv": "truediv",
    "floordiv": "floordiv",
    "mod": "floormod",
    "pow": "pow",
    "maximum": "maximum",
    "minimum": "minimum",
    "squared_difference": "squared_difference",
    "logical_and": "logical_and",
    "logical_or": "logical_or",
    "logical_xor": "logical_xor",
    "atan2": "atan2",
}
_OTHER_NAMES = {"subtract": "sub", "multiply": "mul", "divide": "truediv", "floormod": "mod"}


def _logaddexp(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    return tf.reduce_logsumexp([a + tf.zeros_like(b), b + tf.zeros_like(a)], 0)


def _joined(ctx: InferContext, sources: Sequence[Data], outer: bool | None) -> Data:
    """Where `out_shape` lists exactly the sources' Dims, two of one size stay apart, and one of size 1 stays."""
    dims = dict.fromkeys(dim for x in sources for dim in x.dims)
    if ctx.wanted.out_shape is None or {batch_dim, *dims} != {batch_dim, *ctx.wanted.out_shape}:
        return broadcast(sources, outer=outer)
    widest = max(sources, key=lambda x: len(x.dims))
    if len(widest.dims) == len(dims):
        return widest
    with contextlib.suppress(Error):
        if (matched := broadcast(sources, outer=True)).dims and set(matched.dims) == dims.keys():
            return matched
    return widest.with_dims(batch_first(dims))


class Broadcasting(Pointwise):
    """A layer whose sources broadcast against each other."""

    takes = "each"

    allow_broadcast_all_sources: bool | None = option(
        "Allows a result with more axes than any one source has. On by default below behavior_version 4.", default=None
    )

    def common(self, ctx: InferContext, sources: Sequence[Data]) -> Data:
        outer, has_out_shape = self.allow_broadcast_all_sources, ctx.wanted.out_shape is not None
        if outer is None and (has_out_shape or ctx.behavior_version >= 4):
            outer = has_out_shape
        return _joined(ctx, sources, outer)

    def broadcast_type(self, x: Data) -> str:
        return x.dtype


class CombineLayer(Broadcasting, Activated, name="combine"):
    """Combines its sources element-wise, from left to right. With `with_bias` it has the parameter `b`."""

    option_of_further_refs = "eval"
    stream_obstacle = (
        "its formula may read other frames. Write it as a string of arithmetic and element-wise functions, or as a "
        "Layer class with a method reach()."
    )
    kind: Literal[
        "add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "average", "maximum", "minimum",
        "squared_difference", "logical_and", "logical_or", "logical_xor", "logaddexp", "atan2", "eval",
    ] = option('The operation, also by its name in `tf.math`. "eval" is the `eval` layer.')  # fmt: skip
    with_bias: bool = option("Adds a bias for each feature.", default=False)
    eval: Formula | None = option("See [Formulas](networks.md#formulas).", default=None)
    eval_locals: Mapping[str, Any] | None = option("Variables that the formula can use, by name.", default=None)
    mixes_sequences: bool | None = option(
        "True gives the formula the whole padded batch, as mixup needs. False runs it on each sequence separately. "
        "So does the default, but it refuses a formula that works along the batch axis.",
        default=None,
    )
    eval_for_output_loss: bool = option(
        "For the loss `via_layer`: applies the formula to the sources' sub-layers `loss` too.",
        default=False,
        recorded=False,
    )

    def _converted(self, name: str, value: Any) -> Any:
        return super()._converted(
            name, _OTHER_NAMES.get(value, value) if name == "kind" and isinstance(value, str) else value
        )

    def infer(self, ctx: InferContext, *sources: Data) -> Data:
        if self.kind == "eval":
            if self.eval is None:
                raise Error(
                    "the option 'eval' is missing. Give an expression such as \"source(0) * 2\", or a function."
                )
            self.eval.check(self.eval_locals or {}, len(sources))
            if self.mixes_sequences and ctx.in_loop:
                raise Error(
                    "option 'mixes_sequences': inside a rec layer, the batch holds steps or hypotheses. "
                    "Move the layer out of the loop."
                )
            has_no_time = ctx.in_loop and all(means_loop_time(x, "T") for x in (*sources, *ctx.inputs.values()))
            if STEP_INDEX in ctx.inputs:  # hoisted, its rows would be in different steps
                ctx.keeps_state(hoistable=False)
            elif has_no_time and self.eval.asks_for_time(self.eval_locals or {}):
                ctx.keeps_state()
            out = formula_template(ctx, sources, lambda: self.common(ctx, sources))
        else:
            if self.eval is not None or self.eval_locals or self.mixes_sequences is not None:
                raise Error(
                    f"the options 'eval', 'eval_locals' and 'mixes_sequences' need kind 'eval', not {self.kind!r}"
                )
            need_same_dtype(sources)
            out = self.common(ctx, sources)
            if self.kind.startswith("logical") != (out.dtype == "bool"):
                raise Error(f"kind {self.kind!r} does not work on {out.dtype}. Put a cast layer after the sources.")
            if self.kind in ("floordiv", "mod", "maximum", "minimum"):
                need_number(sources[0])
            if self.kind in ("logaddexp", "atan2"):
                need_float(sources[0])
            if self.kind in ("pow", "squared_difference") and out.dtype in ("int8", "int16", "uint8"):
                raise Error(f"kind {self.kind!r} does not work on {out.dtype}. Cast the sources to int32.")
            if self.kind in ("truediv", "average") and out.dtype in INT_TYPES:
                out = out.with_type("float32")
        if self.with_bias:
            need_float32(out)
            ctx.param("b", [feature_of(out)[1]])
        return out

    def reads_along(self, *sources: Data) -> Collection[Dim] | None:
        return [] if self.eval is None or self.eval.is_elementwise(self.eval_locals or {}) else None

    def further_refs(self) -> Collection[LayerRef]:
        return self.eval.layers_read(self.eval_locals or {}) if self.eval else ()

    def step(self, ctx: BuildContext, state: State, *sources: Value) -> tuple[Value, State]:
        return self.build(ctx, *sources), state

    def takes_strings(self) -> bool:
        return self.kind == "eval"

    def follows_out_type(self) -> bool:
        return self.kind == "eval"

    def known_truth(self, *sources: bool | None) -> bool | None:
        if self.kind not in ("logical_and", "logical_or"):
            return None
        decisive = self.kind == "logical_or"
        return decisive if decisive in sources else None if None in sources else not decisive

    def scale_and_shift(self, ctx: FoldContext) -> tuple[Any, Any] | None:
        is_first = ctx.position == 0
        if self.with_bias or len(ctx.sources) != 2 or self.kind not in ("add", "sub", "mul", *["truediv"] * is_first):
            return None
        if set(ctx.sources[1 - ctx.position].dims) - {ctx.feature} or (value := ctx.source(1 - ctx.position)) is None:
            return None
        if self.kind in ("add", "sub"):
            return (1, value) if self.kind == "add" else (1, -value) if is_first else (-1, value)
        with np.errstate(divide="ignore"):
            return value if self.kind == "mul" else 1 / value, 0

    def is_random(self, *, training: bool) -> bool | None:
        return super().is_random(training=training) if self.eval is None else None

    def is_self_contained(self) -> bool:
        return self.reads_along() is not None

    def is_checked_by_infer(self, *sources: Data) -> bool:
        if self.eval is None:
            return True
        return all(x.dtype == "float32" for x in sources) and self.eval.is_plain_arithmetic(self.eval_locals or {})

    def mixes_batch(self, out: Data) -> bool | None:
        if self.reads_along() is None and (self.mixes_sequences or batch_dim not in out.dims):
            return self.mixes_sequences or None  # the formula is given the whole batch
        return super().mixes_batch(out)

    def build(self, ctx: BuildContext, *sources: Value) -> Value:
        if self.eval is None:
            y = self._folded(ctx, sources)
        else:
            y = self.eval.build(ctx, sources, self.eval_locals or {}, mixes_sequences=self.mixes_sequences)
        if self.with_bias:
            y = y.like(y.tensor + ctx.value(ctx.param("b"), [feature_of(ctx.out)[0]]).spread_over(y.dims))
        return y

    def _folded(self, ctx: BuildContext, sources: Sequence[Value]) -> Value:
        order, tame = ctx.order_for(sources, ctx.out), self.kind not in ("truediv", "floordiv", "mod", "pow", "atan2")
        tensors = [ctx.aligned(x, ctx.out, order) if tame else safe_operand(ctx, x, order) for x in sources]
        tensors = [tf.cast(tensor, ctx.out.dtype) for tensor in tensors]
        result = functools.reduce(
            _logaddexp if self.kind == "logaddexp" else getattr(tf.math, _OPS[self.kind]), tensors
        )
        y = ctx.value(result / len(tensors) if self.kind == "average" else result, order)
        return y if tame else ctx.guarded(y)


class EvalLayer(CombineLayer, name="eval"):
    """Runs your own TensorFlow expression or function on its sources, like Keras's `Lambda`.

    The output has the shape of the sources broadcast together, unless `out_type` or `n_out` declares another.
    """

    kind: Literal["eval"] = option("As in `combine`.", default="eval")
    eval: Formula = option("See [Formulas](networks.md#formulas).")


class CompareLayer(Broadcasting, name="compare"):
    """Compares each source with the next, and the last with `value`. The result is bool."""

    kind: Literal["equal", "not_equal", "less", "less_equal", "greater", "greater_equal"] = option(
        "The comparison.", default="equal"
    )
    value: bool | int | float | None = option("A constant to compare with.", default=None)

    def infer(self, ctx: InferContext, *sources: Data) -> Data:
        if len(sources) == 1 and self.value is None:
            raise Error("there is nothing to compare with. Give a second source, or the option 'value'.")
        need_same_dtype(sources)
        if self.kind not in ("equal", "not_equal"):
            need_number(sources[0])
        return self.common(ctx, sources).with_type("bool")

    def broadcast_type(self, x: Data) -> str:
        return "bool"

    def takes_strings(self) -> bool:
        return self.value is None

    def constant_where(self, result: bool) -> int | None:
        return int(self.value) if self.value is not None and self.kind == ("equal" if result else "not_equal") else None

    def build(self, ctx: BuildContext, *sources: Value) -> Value:
        same_dims = all(dim in ctx.out.dims for x in sources for dim in x.dims)
        common = ctx.out if same_dims else broadcast([x.data for x in sources], outer=True)
        order = ctx.order_for(sources, common)
        tensors = [ctx.aligned(x, common, order) for x in sources]
        if self.value is not None:
            if not can_hold(sources[0].data.dtype, self.value):
                tensors = [tf.cast(tensor, tf.float64) for tensor in tensors]
            tensors.append(scalar(self.value, tensors[0].dtype))
        results = itertools.starmap(getattr(tf.math, self.kind), itertools.pairwise(tensors))
        return ctx.value(functools.reduce(tf.logical_and, results), order)


class SwitchLayer(Pointwise, name="switch"):
    """Chooses element-wise between two layers by a condition, like `tf.where`."""

    takes = "none"

    condition: bool | LayerRef = option("A bool layer, or a constant.")
    true_from: bool | int | float | LayerRef = option("The layer or number to take where the condition holds.")
    false_from: bool | int | float | LayerRef = option("The layer or number to take elsewhere.")

    def _read(self, values: Mapping[str, Any], errors: ErrorList) -> None:
        """With a constant condition, the side that is never taken may be None."""
        if isinstance(holds := values.get("condition"), bool):
            taken, other = ("true_from", "false_from")[:: 1 if holds else -1]
            if values.get(other) is None and taken in values:
                values = {**values, other: values[taken]}
        super()._read(values, errors)

    def infer(self, ctx: InferContext) -> Data:
        choices = (self.true_from, self.false_from)
        layers = [ctx.input(choice) for choice in choices if isinstance(choice, LayerRef)]
        numbers = [choice for choice in choices if not isinstance(choice, LayerRef)]
        need_same_dtype(layers)
        like = layers[0] if layers else Data(ctx.path, [], dtype_of(numbers))
        for number in numbers:
            need_fits_dtype(number, like, "true_from" if number is self.true_from else "false_from")
        if isinstance(self.condition, LayerRef):
            layers.append(condition := ctx.input(self.condition))
            if condition.dtype != "bool":
                raise Error(f"option 'condition': {condition.name!r} {condition} must be bool. Use a compare layer.")
        return _joined(ctx, [like, *layers], None).with_type(like.dtype, sparse_dim=like.sparse_dim)

    def takes_strings(self) -> bool:
        return True

    def side_taken(self, truth: Callable[[LayerRef], bool | None]) -> list[LayerRef] | None:
        holds = self.condition if isinstance(self.condition, bool) else truth(self.condition)
        side = self.true_from if holds else self.false_from
        return [side] if holds is not None and isinstance(side, LayerRef) else None

    def build(self, ctx: BuildContext) -> Value:
        order = ctx.order_for(list(ctx.inputs.values()), ctx.out)

        def tensor(choice: float | LayerRef, dtype: str) -> tf.Tensor:
            if isinstance(choice, LayerRef):
                return ctx.aligned(ctx.input(choice), ctx.out, order)
            return scalar(choice, tf.as_dtype(dtype))

        choices = (self.true_from, self.false_from)
        y = ctx.value(tf.where(tensor(self.condition, "bool"), *(tensor(one, ctx.out.dtype) for one in choices)), order)
        return ctx.guarded(y) if any(not isinstance(one, LayerRef) and is_huge(one) for one in choices) else y
