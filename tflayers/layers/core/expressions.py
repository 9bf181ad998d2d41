"""Reads the small Python expressions that options hold as text."""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable
from typing import Any

from tflayers.errors import Error, show

_MAX_CHARACTERS = 20_000
_MAX_DEPTH = 200

OPERATORS: dict[type[ast.AST], Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: operator.pow,
}


def parse_expression(text: str) -> ast.expr:
    if len(text) > _MAX_CHARACTERS:
        raise Error(f"the expression is longer than {_MAX_CHARACTERS:,} characters")
    too_deep = Error(f"the expression is nested more than {_MAX_DEPTH} deep")
    try:
        tree = ast.parse(text.strip(), mode="eval").body
    except (SyntaxError, ValueError) as error:
        raise Error(f"{show(text)} is not a Python expression: {getattr(error, 'msg', error)}") from None
    except (RecursionError, MemoryError):
        raise too_deep from None
    level: list[ast.AST] = [tree]
    for _ in range(_MAX_DEPTH):
        if not (level := [child for node in level for child in ast.iter_child_nodes(node)]):
            return tree
    raise too_deep


def constant_value(node: ast.expr) -> Any:
    """A literal, or arithmetic on numbers. No code is run."""
    try:
        if isinstance(node, ast.BinOp) and type(node.op) in OPERATORS:
            return float(OPERATORS[type(node.op)](float(constant_value(node.left)), float(constant_value(node.right))))
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
            return -constant_value(node.operand)
        return ast.literal_eval(node)
    except (ValueError, TypeError, ArithmeticError):
        raise Error(f"{show(ast.unparse(node))} must be a plain value, or arithmetic on numbers") from None
