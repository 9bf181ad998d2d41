"""Writes a user's function or layer class as Python source, with the values that it reads."""

from __future__ import annotations

import ast
import functools
import inspect
import symtable
import sys
from collections.abc import Callable
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

from tflayers.errors import Error, show
from tflayers.fingerprint import attributes_of, is_users_class, is_users_function
from tflayers.layers.formula.tf_names import TensorFlowNames
from tflayers.lazy import LazyTensorFlow

_PUBLIC = ("tflayers", "tflayers.layers", "tflayers.datasets", "tflayers.metrics")
_Definition = ast.FunctionDef | ast.Lambda | ast.ClassDef


class CodeWriter:
    """Code that reads variables becomes a factory that takes them, so that no name clashes with a setting's."""

    def __init__(self, literal: Callable[[Any], str], fresh_name: Callable[[str], str], definitions: list[str]) -> None:
        self._literal, self._fresh_name, self._definitions = literal, fresh_name, definitions
        self.imports: dict[str, str] = {}  # by name, the statement
        self._written: dict[int, tuple[object, str | None]] = {}
        self._attributes: set[str] = set()  # those that the code under way reads

    @property
    def has_definitions(self) -> bool:
        return bool(self._written)

    def expression(self, value: Any) -> str:
        """For anything that is no literal."""
        if isinstance(value, functools.partial):
            keywords = [f"{name}={self._literal(one)}" for name, one in value.keywords.items()]
            arguments = ", ".join([*map(self._literal, (value.func, *value.args)), *keywords])
            return f"{self.imported(functools.partial)}({arguments})"
        if not isinstance(value, FunctionType) and callable(value) and "__wrapped__" in getattr(value, "__dict__", ()):
            value = inspect.unwrap(value) if is_users_function(inspect.unwrap(value)) else value  # a cache or a trace
        if is_users_function(value) or (isinstance(value, type) and is_users_class(value)):
            return self._defined(value)
        if not callable(value) and (attributes := attributes_of(value, self._attributes)) is not None:
            arguments = ", ".join(f"{name}={self._literal(one)}" for name, one in attributes.items())
            return f"{self.imported(SimpleNamespace)}({arguments})"
        return self.imported(value)

    def imported(self, value: Any, name: str | None = None) -> str:
        statement, own_name = _import_of(value)
        known = [one for one, text in self.imports.items() if text == _as(statement, own_name, one)]
        name = known[0] if known else self._fresh_name(name or own_name.rpartition(".")[2])
        self.imports[name] = _as(statement, own_name, name)
        return name

    def _defined(self, value: Any) -> str:
        if id(value) not in self._written:
            self._written[id(value)] = value, None
            self._written[id(value)] = value, self._define(value)
        if (text := self._written[id(value)][1]) is None:
            raise Error(f"{value.__name__} cannot be written as Python, because it and another call each other.")
        return text

    def _define(self, value: Any) -> str:
        functions = (
            [one for one in vars(value).values() if is_users_function(one)] if isinstance(value, type) else [value]
        )
        node = _definition(value, functions)
        defaults = _without_decoration(node, value)
        scope: dict[str, Any] = {}
        for function in functions:
            scope |= function.__globals__ | inspect.getclosurevars(function).nonlocals
        if isinstance(value, type):
            named = (
                [base for base in node.bases if isinstance(base, ast.Name)] if isinstance(node, ast.ClassDef) else []
            )
            scope |= {base.id: kind for base, kind in zip(named, value.__bases__, strict=False)}
        self._attributes |= {one.attr for one in ast.walk(node) if isinstance(one, ast.Attribute)}
        arguments: dict[str, str] = {}
        for name in _free_names(node):
            if name in scope and scope[name] is not value:
                is_library = isinstance(scope[name], LazyTensorFlow) or (
                    isinstance(scope[name], ModuleType) and attributes_of(scope[name], ()) is None
                )
                text = self.imported(scope[name], name) if is_library else self._literal(scope[name])
                arguments |= {} if text == name else {name: text}
        for holder, place, default in defaults:
            holder[place] = ast.parse(self._literal(default), mode="eval").body
        if isinstance(node, ast.Lambda) and not arguments:
            return ast.unparse(node)
        name = self._fresh_name("function" if isinstance(node, ast.Lambda) else node.name)
        if isinstance(node, ast.Lambda) or arguments or name != node.name:
            factory = self._fresh_name(f"make_{name}")
            body = (
                [f"return {ast.unparse(node)}"]
                if isinstance(node, ast.Lambda)
                else [ast.unparse(node), f"return {node.name}"]
            )
            wrapper: Any = ast.parse(f"def {factory}({', '.join(arguments)}): pass").body[0]
            wrapper.body = ast.parse("\n".join(body)).body
            call = f"{name} = {factory}({', '.join(f'{key}={text}' for key, text in arguments.items())})"
            self._definitions.append(f"\n{ast.unparse(wrapper)}\n\n{call}\n")
        else:
            self._definitions.append(f"\n{ast.unparse(node)}\n")
        return name


def _as(statement: str, own_name: str, name: str) -> str:
    return statement if name == own_name else f"{statement} as {name}"


def _import_of(value: Any) -> tuple[str, str]:
    """The statement that imports a part of a library, and the name that it binds."""
    if isinstance(value, TensorFlowNames | LazyTensorFlow):
        return f"import {value.import_name}", value.import_name
    if isinstance(value, ModuleType):
        return f"import {value.__name__}", value.__name__
    name, home = getattr(value, "__name__", ""), str(getattr(value, "__module__", ""))
    packages = [home.rsplit(".", depth)[0] for depth in range(home.count("."), -1, -1)]
    for module in (*_PUBLIC, *packages):
        if name and getattr(sys.modules.get(module), name, None) is value:
            return f"from {module} import {name}", name
    raise Error(f"{show(value)} cannot be written as Python. Use a function, a literal or an array in its place.")


def _definition(value: Any, functions: list[FunctionType]) -> _Definition:
    """Its syntax tree, from its file or from a notebook's cell."""
    try:
        code = functions[0].__code__
        tree = ast.parse("".join(inspect.findsource(code)[0]))
    except (OSError, IndexError, SyntaxError):
        raise Error(f"the source of {value.__name__} is not available. Define it in a file or in a notebook.") from None
    kind = ast.ClassDef if isinstance(value, type) else ast.Lambda if code.co_name == "<lambda>" else ast.FunctionDef
    name = value.__name__ if isinstance(value, type) else code.co_name
    found = [one for one in ast.walk(tree) if isinstance(one, kind) and getattr(one, "name", name) == name]
    if not (found := [node for node in found if _holds(node, code)]):
        raise Error(f"the source of {value.__name__} has changed since it was run. Run it again.")
    return found[-1]  # the innermost


def _holds(node: Any, code: CodeType) -> bool:
    spans = [((line, column), (last, end)) for line, last, column, end in code.co_positions() if line and last and end]
    body = node.body if isinstance(node, ast.Lambda) else node
    start = min([(body.lineno, body.col_offset), *((one.lineno, 0) for one in getattr(node, "decorator_list", ()))])
    return all(start <= (a[0], a[1] or 0) and b <= (body.end_lineno, body.end_col_offset) for a, b in spans)


def _without_decoration(node: _Definition, value: Any) -> list[tuple[list[Any], int, Any]]:
    """Takes out what ran when a function was defined. Returns each default's place, with the value that it had."""
    if isinstance(node, ast.ClassDef):
        return []
    if isinstance(node, ast.FunctionDef):
        node.decorator_list, node.returns = [], None
    for argument in (one for one in ast.walk(node.args) if isinstance(one, ast.arg)):
        argument.annotation = None
    given = node.args
    defaults: list[tuple[list[Any], int, Any]] = [(given.defaults, *one) for one in enumerate(value.__defaults__ or ())]
    by_name = value.__kwdefaults__ or {}
    defaults += [
        (given.kw_defaults, n, by_name[one.arg]) for n, one in enumerate(given.kwonlyargs) if one.arg in by_name
    ]
    for holder, place, _ in defaults:
        holder[place] = ast.Constant(None)
    return defaults


def _free_names(node: _Definition) -> list[str]:
    """The names that it reads from outside."""
    tables, names = [symtable.symtable(ast.unparse(node), "<source>", "exec")], []
    for table in tables:  # which grows meanwhile
        tables += table.get_children()
        names += [one.get_name() for one in table.get_symbols() if one.is_global() and one.is_referenced()]
    return list(dict.fromkeys(names))
