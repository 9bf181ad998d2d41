"""The option `eval`: a user's expression or function of a layer's sources."""

from __future__ import annotations

import ast
import builtins
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, Self

import numpy as np

from tflayers.errors import Error, suggest
from tflayers.layers.core.activations import safe_log
from tflayers.layers.core.build_context import BuildContext
from tflayers.layers.core.checks import with_batch_at
from tflayers.layers.core.expressions import OPERATORS, parse_expression
from tflayers.layers.core.fitting import fitted
from tflayers.layers.core.value import Value
from tflayers.lazy import tf
from tflayers.options import Mismatch, Parsed
from tflayers.tensor import Data, Dim, batch_dim
from tflayers.tensor.axes import find_axis
from tflayers.tensor.matching import broadcast, match_dims
from tflayers.users_code import run_users_code

_GIVEN = ("source", "self", "tf", "np", "numpy", "safe_log", "safe_exp", "where_bc")
_ELEMENTWISE = {"safe_log", "safe_exp", "abs"} | {
    f"tf.{module}{name}"
    for module in ("", "math.", "nn.")
    for name in "abs clip_by_value exp log log_sigmoid maximum minimum relu sigmoid softplus sqrt square tanh".split()
}
# TensorFlow 1 names that tf.compat.v1 has only behind a deprecation notice.
_CASTS = {"to_float": "float32", "to_double": "float64", "to_int32": "int32", "to_int64": "int64"}


class _TensorFlow:
    """`tf` inside an expression: TensorFlow 2, and the names of TensorFlow 1 that it dropped."""

    def __getattr__(self, name: str) -> Any:
        if name in _CASTS:
            return lambda x, dtype=_CASTS[name], name=None: tf.cast(x, dtype)
        if name == "random_uniform":
            return tf.random.uniform
        for module in (tf, tf.math, tf.compat.v1):
            if hasattr(module, name):
                return getattr(module, name)
        raise Error(f"TensorFlow has no 'tf.{name}'")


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
        """Finds the mistakes that show without running it."""
        nodes = list(ast.walk(self.tree)) if self.tree else []
        known = {*_GIVEN, *names, *(node.arg for node in nodes if isinstance(node, ast.arg))}
        known |= {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
        for node in nodes:
            if isinstance(node, ast.Name) and node.id not in known and not hasattr(builtins, node.id):
                raise Error(
                    f"option 'eval': unknown name {node.id!r}. {suggest(node.id, known)} Or add it to eval_locals."
                )
            if (index := _source_index(node)) is not None and index >= source_count:
                raise Error(f"option 'eval' reads source({index}), but 'from' gives {source_count}, counted from 0")

    def is_elementwise(self, names: Mapping[str, Any]) -> bool:
        """Whether it provably treats each value by itself, and so may run on packed frames."""
        return self.tree is not None and _is_elementwise(self.tree, names)

    def build(self, ctx: BuildContext, sources: Sequence[Value], names: Mapping[str, Any]) -> Value:
        common = _common([x.data for x in sources], ctx.out)
        elementwise = self.is_elementwise(names)
        tame = elementwise and self.tree is not None and _is_tame(self.tree, names)
        if not tame:
            sources = [ctx.guarded(x, 1) if elementwise else ctx.geo.masked(x) for x in sources]
        # Only an element-wise formula cannot tell in which order its axes come.
        free_order = elementwise and common is not None and common.dims == ctx.out.dims
        order = ctx.order_for(sources, ctx.out) if free_order else ctx.out.dims

        def source(i: int, auto_convert: bool = True, enforce_batch_major: bool = False, as_data: bool = False) -> Any:
            if not -len(sources) <= i < len(sources):
                raise Error(f"it reads source({i}), but 'from' gives {len(sources)}, counted from 0")
            x = sources[i]
            data = common if auto_convert and common else x.data
            dims = order if free_order else with_batch_at(data, 0 if enforce_batch_major else None).dims
            tensor = ctx.aligned(x, data, dims)
            return _as_data(ctx, tensor, data.with_dims(dims)) if as_data else tensor

        def run() -> tf.Tensor:
            given = {"source": source, "self": _as_layer(ctx), **names}
            if callable(self.given):
                result = self.given(**_accepted(self.given, given, names))
            else:
                helpers = {"safe_log": safe_log, "safe_exp": _safe_exp, "where_bc": tf.where, "np": np, "numpy": np}
                result = eval(self.given.strip(), {"tf": _TensorFlow(), **helpers, **given})
            return tf.convert_to_tensor(getattr(result, "placeholder", result))

        y = ctx.value(fitted(ctx, run_users_code("option 'eval'", run), order, stretch=not free_order), order)
        return y if tame else ctx.guarded(y)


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


def _accepted(function: Callable[..., Any], given: dict[str, Any], names: Mapping[str, Any]) -> dict[str, Any]:
    """`given`, less `self` if the function has no use for it."""
    parameters = inspect.signature(function).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return {key: value for key, value in given.items() if takes_any or key != "self" or key in parameters}


def _safe_exp(x: tf.Tensor, eps: float = 1e-20) -> tf.Tensor:
    return tf.exp(tf.clip_by_value(x, np.log(eps), -np.log(eps)))


def _as_data(ctx: BuildContext, tensor: tf.Tensor, data: Data) -> SimpleNamespace:
    def axis(dim: Dim | None) -> int | None:
        return data.dims.index(dim) if dim is not None and dim in data.dims else None

    return SimpleNamespace(
        placeholder=tensor,
        raw_tensor=tensor,
        dims=data.dims,
        dim=data.dim,
        dtype=data.dtype,
        batch_dim_axis=axis(batch_dim),
        time_dim_axis=axis(data.time_dim),
        feature_dim_axis=axis(data.feature_dim),
        is_batch_major=axis(batch_dim) == 0,
        get_sequence_lengths=lambda: ctx.lengths(find_axis(data, "T")),
    )


def _as_layer(ctx: BuildContext) -> SimpleNamespace:
    network = SimpleNamespace(
        train_flag=ctx.training,
        global_train_step=ctx.trace.seed[1] if ctx.training else tf.constant(0, tf.int64),
        cond_on_train=lambda in_training, otherwise: in_training() if ctx.training else otherwise(),
    )
    return SimpleNamespace(name=ctx.path.rpartition("/")[2], output=ctx.out, network=network)


def _source_index(node: ast.AST) -> int | None:
    match node:
        case ast.Call(func=ast.Name(id="source"), args=[ast.Constant(value=int(index)), *_]):
            return index
    return None


def _is_number(node: ast.expr, names: Mapping[str, Any]) -> bool:
    if isinstance(node, ast.UnaryOp):
        return _is_number(node.operand, names)
    value = names.get(node.id) if isinstance(node, ast.Name) else node.value if isinstance(node, ast.Constant) else None
    return isinstance(value, int | float)


def _is_elementwise(node: ast.expr, names: Mapping[str, Any]) -> bool:
    if any(name in names for name in (*_GIVEN, "abs")):
        return False
    if isinstance(node, ast.Call) and not node.keywords:
        if _source_index(node) is not None:
            return len(node.args) == 1
        return ast.unparse(node.func) in _ELEMENTWISE and all(_is_elementwise(arg, names) for arg in node.args)
    if isinstance(node, ast.BinOp) and type(node.op) in OPERATORS:
        return _is_elementwise(node.left, names) and _is_elementwise(node.right, names)
    return _is_elementwise(node.operand, names) if isinstance(node, ast.UnaryOp) else _is_number(node, names)


def _is_tame(node: ast.expr, names: Mapping[str, Any]) -> bool:
    """Whether an element-wise formula only adds and multiplies, and so keeps finite padding finite."""
    if isinstance(node, ast.BinOp):
        safe = not isinstance(node.op, ast.Div | ast.Pow) or (
            isinstance(node.op, ast.Div) and _is_number(node.right, names)
        )
        return safe and _is_tame(node.left, names) and _is_tame(node.right, names)
    if isinstance(node, ast.UnaryOp):
        return _is_tame(node.operand, names)
    return not isinstance(node, ast.Call) or _source_index(node) is not None
