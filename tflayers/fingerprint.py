"""Users' values and functions as plain data, which is equal in every process if they do the same."""

from __future__ import annotations

import ast
import dataclasses
import dis
import enum
import functools
import hashlib
import json
import math
import sys
from argparse import Namespace
from collections.abc import Callable, Collection, Iterator, Mapping
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from tflayers.options import Options
from tflayers.tensor import Dim
from tflayers.users_code import is_users_file

_PYTHON = "python {}.{}".format(*sys.version_info)
_CONFIG_READERS = ("config", "get_config", "get_global_config")  # which read a global by its name as text
_MAX_DEPTH = 16
_MAX_SHOWN = 200


def fingerprint(value: object, axis_name: Callable[[Dim], Any]) -> Any:
    """A `Dim` has no identity that lasts, so `axis_name` says what stands for it."""
    plain = _Fingerprinter(axis_name).plain(value, 0)
    return plain if isinstance(plain, dict | str) or len(json.dumps(plain)) <= _MAX_SHOWN else digest(plain)


def same_fingerprint(a: Any, b: Any) -> bool:
    """Bytecode differs between versions of Python, so it counts only where both come from the same."""
    if isinstance(a, dict) and isinstance(b, dict):
        keys = a.keys() & b.keys() if "function" in a and "function" in b else a.keys() | b.keys()
        return all(key in a and key in b and same_fingerprint(a[key], b[key]) for key in keys)
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(map(same_fingerprint, a, b))
    return bool(a == b)


def recorded_options(options: Options) -> dict[str, Any]:
    """Without those at their default, so that a later release may add options."""
    return {
        name: value
        for name, field in options.fields.items()
        if field.recorded and not _is_default(value := vars(options)[name], field.default)
    }


def values_read_by(function: FunctionType) -> dict[str, Any]:
    """Its defaults, the variables of the functions around it, and the globals that it names."""
    code, values = function.__code__, dict[str, Any]()
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        try:
            values[name] = cell.cell_contents
        except ValueError:  # a variable that was never set
            continue
    steps = list(_steps(code))
    names = [step.argval for step in steps if step.opname == "LOAD_GLOBAL"]
    if any(step.argval in _CONFIG_READERS for step in steps if step.opcode in dis.hasname):
        names += [step.argval for step in steps if step.opcode in dis.hasconst and isinstance(step.argval, str)]
    values |= {name: function.__globals__[name] for name in names if name in function.__globals__}
    return values | {"": [function.__defaults__, function.__kwdefaults__]}


def attributes_of(value: object, names: Collection[str]) -> dict[str, Any] | None:
    """Those of `names` that a module, class or object of the user's has. None for one of a library."""
    kinds = value.__mro__ if isinstance(value, type) else type(value).__mro__
    own: list[Mapping[str, Any]] = [vars(kind) for kind in reversed(kinds) if is_users_class(kind)]
    if isinstance(value, ModuleType):
        own = [vars(value)] if is_users_file(vars(value).get("__file__") or "<built in>") else []
    elif not isinstance(value, type) and (own or isinstance(value, SimpleNamespace | Namespace)):
        own.append(getattr(value, "__dict__", {}))
    names = sorted(set(names) - set(value.fields if isinstance(value, Options) else ()))  # which are recorded apart
    return {name: table[name] for table in own for name in names if name in table} if own else None


def is_users_class(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return is_users_file(file) if file else kind.__module__.startswith("__")  # a notebook's, or a config's


def is_users_function(value: object) -> bool:
    if not isinstance(value, FunctionType):
        return False
    file = value.__code__.co_filename
    return is_users_file(file) or file.startswith(("<stdin", "<string", "<ipython", "<python-input"))


def _is_default(value: object, default: object) -> bool:
    """One number may stand for each axis's."""
    if isinstance(value, tuple) and isinstance(default, int):
        return all(_is_default(one, default) for one in value)
    return value is default or (isinstance(value, int | float | str | tuple) and value == default)


def digest(plain: object) -> str:
    return "#" + hashlib.blake2b(json.dumps(plain).encode(), digest_size=8).hexdigest()


def _steps(code: CodeType) -> Iterator[dis.Instruction]:
    """Those of nested functions too. Layout and comments leave no trace in them."""
    for step in dis.get_instructions(code):
        if isinstance(step.argval, CodeType):
            yield from _steps(step.argval)
        elif step.opname not in ("NOP", "EXTENDED_ARG"):
            yield step


class _Fingerprinter:
    def __init__(self, axis_name: Callable[[Dim], Any]) -> None:
        self._axis_name = axis_name
        self._open: set[tuple[int, frozenset[str]]] = set()
        self._names: frozenset[str] = frozenset()  # the attributes that the functions under way read
        self._owners: list[object] = []
        self._bytecode: list[Any] | None = None  # of the function that is being described, and of all that it calls

    def plain(self, value: Any, depth: int) -> Any:
        def inner(part: object) -> Any:
            return self.plain(part, depth + 1)

        if isinstance(value, np.generic):
            value = value.item()
        if value is None or isinstance(value, int | str) or (isinstance(value, float) and math.isfinite(value)):
            return value
        if isinstance(value, float | complex | bytes | enum.Enum | range | slice):
            return str(value)
        if isinstance(value, Dim):
            return self._axis_name(value)
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            return digest([value.shape, value.dtype.name, hashlib.blake2b(value.tobytes()).hexdigest()])
        if isinstance(value, ast.AST):
            return ast.unparse(value)
        if depth > _MAX_DEPTH:
            return "..."
        if isinstance(value, list | tuple):
            return list(map(inner, value))
        if isinstance(value, set | frozenset):
            return sorted(map(inner, value), key=json.dumps)
        if isinstance(value, Mapping):
            return dict(sorted({str(inner(key)): inner(item) for key, item in value.items()}.items()))
        if isinstance(value, Options):
            return inner(recorded_options(value))
        if isinstance(value, functools.partial):
            return inner([value.func, value.args, value.keywords])
        if isinstance(value, MethodType) and is_users_function(value.__func__):
            return self._function(value.__func__, depth, value.__self__)
        if isinstance(value, staticmethod | classmethod | property):
            return inner(value.fget if isinstance(value, property) else value.__func__)
        if not isinstance(value, FunctionType) and callable(value) and "__wrapped__" in getattr(value, "__dict__", ()):
            return inner(value.__wrapped__)  # as by `tf.function` or `functools.cache`
        if is_users_function(value):
            return self._function(value, depth)
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            # A parsed expression is told by its tree, in which spaces do not count.
            parts = [getattr(value, field.name) for field in dataclasses.fields(value)]
            parts = [part for part in parts if isinstance(part, ast.AST)] or [one for one in parts if one is not None]
            return inner(parts[0] if len(parts) == 1 else parts)
        if callable(value) and not isinstance(value, type) and is_users_function(call := type(value).__call__):
            return self._function(call, depth, value)
        if (attributes := attributes_of(value, self._names)) is not None:
            return self._once(value, lambda: inner(attributes))
        return f"<{value.__name__ if callable(value) and hasattr(value, '__name__') else 'object'}>"

    def _once(self, value: object, describe: Callable[[], Any]) -> Any:
        """Functions and objects may refer to each other in a circle."""
        key = id(value), self._names
        if key in self._open:
            return "..."
        self._open.add(key)
        return describe()

    def _function(self, function: Any, depth: int, owner: object = None) -> Any:
        """`owner` is the object whose method it is."""
        is_outermost, outer_names = self._bytecode is None, self._names
        self._bytecode = bytecode = [] if self._bytecode is None else self._bytecode
        steps = list(_steps(function.__code__))
        self._names |= frozenset(step.argval for step in steps if step.opname in ("LOAD_ATTR", "LOAD_METHOD"))

        def describe() -> Any:
            bytecode.extend((step.opname, self._argument(step)) for step in steps)
            self._owners.append(owner or (self._owners[-1] if self._owners else None))
            attributes = attributes_of(self._owners[-1], self._names)
            read = values_read_by(function) | ({"self": attributes} if attributes else {})
            values = digest(self.plain(read, depth + 1))
            self._owners.pop()
            return values

        values, self._names = self._once(function, describe), outer_names
        if not is_outermost:
            return values
        self._bytecode, self._open = None, set()
        return {"function": values, _PYTHON: digest(bytecode)}

    def _argument(self, step: dis.Instruction) -> Any:
        if step.opcode in dis.hasconst or step.opcode in dis.hasname:
            return self.plain(step.argval, 0)
        return None if step.opcode in dis.hasjrel else step.arg  # so a local variable may be renamed
