"""What the text of a user's file says about its imports."""

from __future__ import annotations

import ast
import functools
from pathlib import Path

_CATCHES_IMPORTS = {"ImportError", "ModuleNotFoundError", "Exception", "BaseException"}
_ONLY_IN_VERSION_1 = frozenset(
    "Print ceil check_numerics div floordiv floormod is_finite is_inf is_nan log log_sigmoid mod multinomial "
    "random_normal random_shuffle random_uniform rsqrt squared_difference to_float to_int32 to_int64 "
    "truncated_normal variable_scope".split()
)


class SourceFile:
    def __init__(self, tree: ast.AST) -> None:
        self.tree = tree

    @classmethod
    def read(cls, path: str) -> SourceFile:
        try:
            return cls(ast.parse(Path(path).read_bytes()))
        except (OSError, SyntaxError, ValueError):  # code that has no file
            return cls(ast.Module([], []))

    @functools.cached_property
    def nodes(self) -> list[ast.AST]:
        return list(ast.walk(self.tree))

    @functools.cached_property
    def functions(self) -> list[ast.FunctionDef | ast.Lambda]:
        return [node for node in self.nodes if isinstance(node, ast.FunctionDef | ast.Lambda)]

    @functools.cached_property
    def read_at_top(self) -> set[str]:
        """The names that it reads outside the bodies of its functions."""
        bodies = (one.body if isinstance(one.body, list) else [one.body] for one in self.functions)
        inner = {node for body in bodies for part in body for node in ast.walk(part)}
        return {n.id for n in self.nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Load) and n not in inner}

    def names_imported(self, line: int) -> dict[str, str]:
        """For each name that is imported in that line, the variable that gets it."""
        imports = (node for node in self.nodes if isinstance(node, ast.Import | ast.ImportFrom) and node.lineno == line)
        return {one.name: one.asname or one.name.partition(".")[0] for node in imports for one in node.names}

    @functools.cached_property
    def tensorflow_version(self) -> int:
        """1 if it uses a name that TensorFlow 2 dropped. Then its `tf.where` has the old meaning too."""
        used = {node.attr for node in self.nodes if isinstance(node, ast.Attribute) and _is_tf(node.value)}
        return 1 if used & _ONLY_IN_VERSION_1 else 2

    @functools.cached_property
    def guarded_lines(self) -> set[int]:
        """Those where a failed import is caught."""
        return {
            line
            for node in self.nodes
            if isinstance(node, ast.Try) and any(map(_catches_imports, node.handlers))
            for line in range(node.lineno, node.handlers[0].lineno)
        }


def _is_tf(node: ast.expr) -> bool:
    return isinstance(node, ast.Name) and node.id in ("tf", "tensorflow")


def _catches_imports(handler: ast.ExceptHandler) -> bool:
    if handler.type is None:
        return True
    return any(isinstance(node, ast.Name) and node.id in _CATCHES_IMPORTS for node in ast.walk(handler.type))
