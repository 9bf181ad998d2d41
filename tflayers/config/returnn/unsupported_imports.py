"""Finds, without running them, where a config's functions need a part of RETURNN that has no stand-in."""

from __future__ import annotations

import ast
import contextlib
import functools
from collections.abc import Iterable, Iterator, Mapping
from types import FunctionType, MethodType
from typing import Any

from tflayers.config.returnn import modules
from tflayers.config.returnn.import_hook import Imports, Unavailable
from tflayers.errors import Error, suggest
from tflayers.fingerprint import values_read_by
from tflayers.layers.core.expressions import parse_expression
from tflayers.layers.formula.option import Formula
from tflayers.options import Options
from tflayers.users_code import is_users_file

_MAX_ITEMS = 100  # a longer list is data
_NOT_ON_A_NETWORK = frozenset(
    "get_extern_data get_rec_parent_layer get_rec_step_info get_root_network get_search_choices layers parent_layer "
    "search_flag".split()
)


def in_all_functions(imports: Imports) -> list[str]:
    return [
        text
        for path, source in imports.sources.items()
        for function in source.functions
        for text in _in_function(imports, path, function)
    ]


def in_functions_of(values: Iterable[object], imports: Imports, names: Mapping[str, Any]) -> list[str]:
    """The same for the functions and formulas that `values` hold, and for those that these use."""
    found: list[str] = []
    todo, seen = list(values), dict[int, object]()
    while todo:
        if id(value := todo.pop()) in seen:
            continue
        seen[id(value)] = value
        if isinstance(value, str) and "self.network." in value:
            with contextlib.suppress(Error):  # it is no formula, or its layer reports the error
                tree = parse_expression(value)
                found += [f"a formula: {text}" for _, text in _lacking(tree, imports)]
                found += [_unknown(key, names) for key in _keys_read(tree) if key not in names]
                todo += [names.get(key) for key in _keys_read(tree)]
        elif isinstance(value, FunctionType) and is_users_file(path := value.__code__.co_filename):
            for node in imports.source(path).functions:
                if _first_line(node) == value.__code__.co_firstlineno:
                    found += _in_function(imports, path, node)
                    todo += [value.__globals__.get(name) for name in _called(node)]
                    read = values_read_by(value).values()
                    found += [one.why_unavailable for one in read if isinstance(one, Unavailable)]
                    todo += [names.get(key) for key in _keys_read(node)]
        elif isinstance(value, Unavailable):
            found.append(value.why_unavailable)
        else:
            todo += _parts(value)
    return found


def _parts(value: object) -> Iterable[object]:
    if isinstance(value, Formula):
        return [value.given]
    if isinstance(value, Options):
        return vars(value).values()
    if isinstance(value, functools.partial):
        return [value.func]
    if isinstance(value, MethodType):
        return [value.__func__]
    if isinstance(value, list | tuple):
        return value[:_MAX_ITEMS]
    return value.values() if isinstance(value, dict) else ()


def _unknown(key: str, names: Mapping[str, Any]) -> str:
    functions = [name for name, value in names.items() if isinstance(value, FunctionType)]
    return f"a formula calls typed_value({key!r}), but the config has no such function. {suggest(key, functions)}"


def _first_line(node: ast.FunctionDef | ast.Lambda) -> int:
    return min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))


def _called(tree: ast.AST) -> list[str]:
    return [node.func.id for node in ast.walk(tree) if isinstance(node, ast.Call) and isinstance(node.func, ast.Name)]


def _keys_read(tree: ast.AST) -> Iterator[str]:
    """The keys in calls such as `typed_value("transform")(x)`."""
    for node in ast.walk(tree):
        match node:
            case ast.Call(func=ast.Call(func=ast.Attribute(attr="typed_value"), args=[ast.Constant(value=str(key))])):
                yield key


def _in_function(imports: Imports, path: str, function: ast.AST) -> list[str]:
    guarded = imports.source(path).guarded_lines
    return [f"{imports.place(path, line)}: {text}" for line, text in _lacking(function, imports) if line not in guarded]


def _lacking(tree: ast.AST, imports: Imports) -> Iterator[tuple[int, str]]:
    for node in ast.walk(tree):
        match node:
            case ast.Import(names=aliases):
                ours = [alias.name for alias in aliases if alias.name.partition(".")[0] in imports.roots]
                yield from ((node.lineno, text) for name in ours for text in modules.lacking(name, ()))
            case ast.ImportFrom(module=str(module), level=0) if module.partition(".")[0] in imports.roots:
                yield from ((node.lineno, text) for text in modules.lacking(module, [one.name for one in node.names]))
            case ast.Attribute(value=ast.Attribute(attr="network", value=ast.Name(id="self" | "layer")), attr=name):
                if name in _NOT_ON_A_NETWORK and not _is_method(tree):
                    yield node.lineno, f"'network.{name}' is not supported. Give the layer what it reads in 'from'."


def _is_method(tree: ast.AST) -> bool:
    """There `self.network` may well be the user's own. A formula's function also takes `source`."""
    if not isinstance(tree, ast.FunctionDef):
        return False
    arguments = [argument.arg for argument in (*tree.args.args, *tree.args.kwonlyargs)]
    return arguments[:1] == ["self"] and "source" not in arguments
