"""What the text of a formula shows without running it."""

from __future__ import annotations

import ast
import builtins
from collections.abc import Mapping
from typing import Any

from tflayers.errors import Error, suggest
from tflayers.layers.core.expressions import OPERATORS

_GIVEN = ("source", "self", "tf", "tf_compat", "np", "numpy", "safe_log", "safe_exp", "log_sigmoid", "where_bc")
_ELEMENTWISE = {"safe_log", "safe_exp", "log_sigmoid", "abs"} | {
    f"{module}.{name}"
    for module in ("tf", "tf.math", "tf.nn", "tf.compat.v1", "tf_compat.v1")
    for name in (
        "abs clip_by_value exp floordiv floormod log log_sigmoid maximum minimum pow relu rsqrt sigmoid softplus sqrt "
        "square tanh"
    ).split()
}


def check_names(tree: ast.expr, names: Mapping[str, Any], source_count: int) -> None:
    nodes = list(ast.walk(tree))
    known = {*_GIVEN, *names, *(node.arg for node in nodes if isinstance(node, ast.arg))}
    known |= {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    for node in nodes:
        if isinstance(node, ast.Name) and node.id not in known and not hasattr(builtins, node.id):
            raise Error(f"unknown name {node.id!r}. {suggest(node.id, known)} Or add it to eval_locals.")
    for index in sources_read(tree):
        check_source_index(index, source_count)


def check_source_index(index: int, source_count: int) -> None:
    if not -source_count <= index < source_count:
        raise Error(f"it reads source({index}), but 'from' gives {source_count}, counted from 0")


def sources_read(tree: ast.expr) -> set[int]:
    return {index for node in ast.walk(tree) if (index := _source_index(node)) is not None}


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


def is_elementwise(node: ast.expr, names: Mapping[str, Any]) -> bool:
    """Whether it provably treats each value by itself."""
    if any(name in names for name in (*_GIVEN, "abs")):
        return False
    if isinstance(node, ast.Call) and not node.keywords:
        if _source_index(node) is not None:
            return len(node.args) == 1
        return ast.unparse(node.func) in _ELEMENTWISE and all(is_elementwise(arg, names) for arg in node.args)
    if isinstance(node, ast.BinOp) and type(node.op) in (*OPERATORS, ast.FloorDiv, ast.Mod):
        return is_elementwise(node.left, names) and is_elementwise(node.right, names)
    return is_elementwise(node.operand, names) if isinstance(node, ast.UnaryOp) else _is_number(node, names)


def is_tame(node: ast.expr, names: Mapping[str, Any]) -> bool:
    """Whether an element-wise formula only adds and multiplies, and so keeps finite padding finite."""
    if isinstance(node, ast.BinOp):
        safe = isinstance(node.op, ast.Add | ast.Sub | ast.Mult) or (
            isinstance(node.op, ast.Div) and _is_number(node.right, names)
        )
        return safe and is_tame(node.left, names) and is_tame(node.right, names)
    if isinstance(node, ast.UnaryOp):
        return is_tame(node.operand, names)
    return not isinstance(node, ast.Call) or _source_index(node) is not None


def has_computed_divisor(tree: ast.expr, names: Mapping[str, Any]) -> bool:
    """Whether an element-wise formula has a divisor or an exponent that is neither a number nor a plain source."""
    operands = []
    for node in ast.walk(tree):
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.FloorDiv | ast.Mod | ast.Pow):
            operands.append(node.right)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("floordiv", "floormod", "pow")):
            operands += node.args[1:]
    return any(not _is_number(node, names) and _source_index(node) is None for node in operands)
