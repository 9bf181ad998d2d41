"""The option `eval`: a user's expression or function of a layer's sources."""

from __future__ import annotations

import ast
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from tflayers.errors import Error, in_option
from tflayers.layers.core.build_context import BuildContext
from tflayers.layers.core.checks import with_batch_at
from tflayers.layers.core.expressions import parse_expression
from tflayers.layers.core.layer import LayerRef
from tflayers.layers.core.operands import safe_operand
from tflayers.layers.core.shape_check import fitted
from tflayers.layers.core.value import Value
from tflayers.layers.formula.function import FormulaFunction
from tflayers.layers.formula.network_reads import asks_for_time, layers_read
from tflayers.layers.formula.random_ops import seeded_random_ops
from tflayers.layers.formula.scope import (
    BEST_SCORE,
    View,
    asked_values,
    data_view,
    expression_globals,
    layer_view,
    source_view,
)
from tflayers.layers.formula.syntax import (
    check_names,
    check_source_index,
    has_computed_divisor,
    is_elementwise,
    is_tame,
    sources_read,
)
from tflayers.layers.kernels.per_sequence import on_real_frames, on_rows
from tflayers.lazy import tf
from tflayers.options import Mismatch, Parsed
from tflayers.tensor import Data, batch_dim
from tflayers.tensor.data import batch_parts, dynamic_dims
from tflayers.tensor.matching import broadcast, match_dims
from tflayers.users_code import accepted_keywords, run_users_code


@dataclass(frozen=True)
class Formula(Parsed):
    given: str | Callable[..., Any]
    tree: ast.expr | None = field(compare=False, repr=False)
    expected = "an expression or a function"

    @classmethod
    def parse(cls, value: Any) -> Self:
        if not isinstance(value, str) and not callable(value):
            raise Mismatch
        return cls(value, parse_expression(value) if isinstance(value, str) else None)

    def check(self, names: Mapping[str, Any], source_count: int) -> None:
        """Finds the errors that show without running it."""
        if self.tree is not None:
            with in_option("eval"):
                check_names(self.tree, names, source_count)

    def layers_read(self, names: Mapping[str, Any]) -> list[LayerRef]:
        """Those that it asks `self.network` for."""
        with in_option("eval"):
            return layers_read(self._code(), names)

    def asks_for_time(self, names: Mapping[str, Any]) -> bool:
        return asks_for_time(self._code(), names)

    def _code(self) -> object:
        return self.given if self.tree is None else compile(ast.Expression(self.tree), "<formula>", "eval")

    def is_elementwise(self, names: Mapping[str, Any]) -> bool:
        """Whether it provably treats each value by itself, and so may run on packed frames."""
        return self.tree is not None and is_elementwise(self.tree, names)

    def is_plain_arithmetic(self, names: Mapping[str, Any]) -> bool:
        """Whether it reads a source, and only adds and multiplies."""
        if self.tree is None or not self.is_elementwise(names):
            return False
        return is_tame(self.tree, names) and any(isinstance(node, ast.Call) for node in ast.walk(self.tree))

    def build(
        self, ctx: BuildContext, sources: Sequence[Value], names: Mapping[str, Any], *, mixes_sequences: bool | None
    ) -> Value:
        common = _common([x.data for x in sources], ctx.out)
        with in_option("eval"):
            if self.tree is not None and self.is_elementwise(names) and common and common.dims == ctx.out.dims:
                return self._in_any_layout(ctx, self.tree, sources, names)
            asked = asked_values(ctx, list(ctx.inputs))

            def run(inner: BuildContext, values: Sequence[Value]) -> tf.Tensor:
                own, others = values[: len(sources)], dict(zip(asked, values[len(sources) :], strict=True))
                return self._in_logical_order(inner, _common([x.data for x in own], inner.out), own, others, names)

            def compute(inner: BuildContext, values: Sequence[Value]) -> Value:
                function = FormulaFunction(inner, [x.data for x in values], run)
                if mixes_sequences or batch_dim not in ctx.out.dims:
                    return function.on_whole_batch(values)
                return function.by_the_alone_rule(values, check_mixing=mixes_sequences is None)

            padded, ctx = [*map(ctx.layout.padded, sources), *asked.values()], replace(ctx, packed=False)
            # Its axis numbers assume that the rows of a batch lie on one axis.
            return on_rows(ctx, padded, compute) if batch_parts(ctx.out) else compute(ctx, padded)

    def _in_any_layout(
        self, ctx: BuildContext, tree: ast.expr, sources: Sequence[Value], names: Mapping[str, Any]
    ) -> Value:
        """An element-wise formula cannot tell in which order its axes come, nor what the padding holds."""
        order, tame = ctx.order_for(sources, ctx.out), is_tame(tree, names)
        has_integers = any(x.tensor.dtype.is_integer for x in sources)
        if has_integers and dynamic_dims(ctx.out) and has_computed_divisor(tree, names):
            # No value in the padding is safe then: a whole number divided by 0 stops the run.
            def compute(inner: BuildContext, frames: Sequence[Value]) -> Value:
                result = self._run(inner, lambda i: frames[i].spread_over(order), names)
                return inner.value(fitted(inner, result, order, stretch=False), order)

            return on_real_frames(ctx, [ctx.matched(x, ctx.out) for x in sources], compute)

        def source(i: int) -> tf.Tensor:
            return ctx.aligned(sources[i], ctx.out, order) if tame else safe_operand(ctx, sources[i], order)

        # A source that is not read may be the only one that has some dynamic axis.
        stretch = len(sources_read(tree)) < len(sources)
        y = ctx.value(fitted(ctx, self._run(ctx, source, names), order, stretch=stretch), order)
        return y if tame else ctx.guarded(y)

    def _in_logical_order(
        self,
        ctx: BuildContext,
        common: Data | None,
        sources: Sequence[Value],
        asked: Mapping[LayerRef, Value],
        names: Mapping[str, Any],
    ) -> tf.Tensor:
        def source(i: int, auto_convert: bool = True, enforce_batch_major: bool = False, as_data: bool = False) -> Any:
            check_source_index(i, len(sources))
            data = common if auto_convert and common else sources[i].data
            data = with_batch_at(data, 0 if enforce_batch_major else None)
            tensor = ctx.aligned(sources[i], data, data.dims)
            return data_view(ctx, tensor, data) if as_data else tensor

        views = [source_view(ctx, x) for x in sources]
        if score := asked.get(BEST_SCORE):
            views[0] = source_view(
                ctx, sources[0], search_choices=View("the search", beam_scores=score.tensor[:, None])
            )
        layer = layer_view(ctx, "self", {ref: source_view(ctx, x) for ref, x in asked.items()}, sources=views)
        return self._run(ctx, source, names, layer)

    def _run(
        self, ctx: BuildContext, source: Callable[..., Any], names: Mapping[str, Any], layer: View | None = None
    ) -> tf.Tensor:
        def run() -> tf.Tensor:
            given, own = {"source": source, **names}, {"self": layer}
            if callable(self.given):
                result = self.given(**accepted_keywords(self.given, own) | given)
            else:
                result = eval(self.given.strip(), expression_globals() | own | given)
            if result is None:
                raise Error("it returned None. Return the resulting tensor.")
            return tf.convert_to_tensor(result.placeholder if isinstance(result, View) else result)

        with seeded_random_ops(ctx):
            return run_users_code("it", run)


def _common(sources: list[Data], out: Data) -> Data | None:
    """The template that `source(i)` is aligned to, or None if the sources do not broadcast."""
    if all(len(match_dims(x, out)) == len(x.dims) for x in sources) and any(
        len(x.dims) == len(out.dims) for x in sources
    ):
        return out
    try:
        return broadcast(sources, outer=None)
    except Error:
        return out if all(len(match_dims(x, out)) == len(x.dims) for x in sources) else None
