"""Runs a config's files among the stand-ins for RETURNN, and applies `++key value`."""

from __future__ import annotations

import ast
import builtins
import os
import re
import sys
import types
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import PurePath
from typing import Any

from tflayers.config.overrides import override_value
from tflayers.config.returnn import unsupported_imports
from tflayers.config.returnn.config_object import ConfigObject, Globals
from tflayers.config.returnn.import_hook import Imports
from tflayers.config.returnn.source_files import SourceFile
from tflayers.errors import Error, ErrorList, located
from tflayers.layers.formula.scope import CONFIGS
from tflayers.lazy import set_tensorflow_defaults
from tflayers.users_code import describe_failure

_MAX_BYTES = 64 * 2**20
_MODULE = "__tflayers_config__"


class Script:
    """A config's globals, and what its functions need around them. Several files share the one set of globals."""

    def __init__(self, paths: Sequence[str], overrides: Mapping[str, Any]) -> None:
        self.paths, self._code = paths, list[types.CodeType]()
        sources = {}
        for path in paths:
            with located(path):
                tree, code = _compiled(path)
            sources[path] = SourceFile(tree)
            self._code.append(code)
        self._imports = Imports(sources)
        self.own_values: dict[str, Any] = {}  # of the globals that `++key value` has replaced
        # A real module, so that the annotations of its layer classes can be resolved.
        self._module = types.ModuleType(_MODULE)
        self.names: dict[str, Any] = vars(self._module)
        self._globals = Globals(self.names, overrides, lambda key, text: override_value(key, text, self.names))
        self._config = ConfigObject(self._globals)
        self.names |= {"config": self._config, "__builtins__": vars(builtins) | {"__import__": self._imports}}

    @contextmanager
    def active(self, changes: Mapping[str, Any]) -> Iterator[None]:
        outer = sys.modules.get(_MODULE)
        sys.modules[_MODULE] = self._module
        CONFIGS.append(self._config)
        try:
            with self._imports.installed(), self._globals.changed(changes):
                yield
        finally:
            CONFIGS.pop()
            del sys.modules[_MODULE]
            if outer is not None:
                sys.modules[_MODULE] = outer

    def run(self, problems: ErrorList) -> bool:
        """Whether the files ran to their end."""
        set_tensorflow_defaults()
        failures = ErrorList()
        with failures.collecting():
            for code in self._code:
                self._execute(code)
        problems.add(*self._imports.refused)
        problems.take(failures)
        for key, text in dict(self._globals.texts).items():
            with problems.collecting():
                if key in self.names:
                    self.own_values[key] = self.names[key]
                    del self._globals.texts[key]
                self.names[key] = override_value(key, text, self.names)
        self._globals.is_running = False
        return not failures.errors

    def _execute(self, code: types.CodeType) -> None:
        self._module.__file__ = os.path.abspath(code.co_filename)
        # As for a script, files beside it can be imported. They come last, so that none shadows a library.
        if (folder := os.path.dirname(self._module.__file__)) not in sys.path:
            sys.path.append(folder)
        try:
            exec(code, self.names)
        except (Exception, SystemExit) as error:
            raise Error(f"running it failed with {describe_failure(error)}") from error

    def own_variables(self) -> set[str]:
        """The names that the config reads itself."""
        return {"config", *self._globals.asked, *_names_read(source.nodes for source in self._imports.sources.values())}

    def has_asked(self, key: str) -> bool:
        """Whether it has read that key through `config`."""
        return key in self._globals.asked

    def texts(self) -> set[str]:
        """The strings in its code and among its globals."""
        nodes = (node for source in self._imports.sources.values() for node in source.nodes)
        values = [*(node.value for node in nodes if isinstance(node, ast.Constant)), *self.names.values()]
        return {os.fspath(value) for value in values if isinstance(value, str | PurePath)}

    def can_see(self, key: str) -> bool:
        """Whether the config can notice `++key`: through `config`, or in a function that runs later."""
        sources = self._imports.sources.values()
        in_functions = _names_read(ast.walk(function) for source in sources for function in source.functions)
        texts = (node.value for source in sources for node in source.nodes if isinstance(node, ast.Constant))
        quoted = re.compile(rf"(^|\(['\"]){re.escape(key)}($|['\"])")
        is_quoted = any(isinstance(text, str) and quoted.search(text) for text in texts)
        return key in self._globals.asked or key in in_functions or is_quoted

    def unsupported_in_functions(self) -> list[str]:
        """Also the imports at the top level that have failed, but that only functions or nothing at all reads."""
        return [*self._imports.postponed, *unsupported_imports.in_all_functions(self._imports)]

    def unsupported_in(self, values: Iterable[object]) -> list[str]:
        """What the functions and formulas among `values` need, but cannot have."""
        return unsupported_imports.in_functions_of(values, self._imports, self.names)


def _names_read(groups: Iterable[Iterable[ast.AST]]) -> set[str]:
    return {
        node.id for nodes in groups for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)
    }


def _compiled(path: str) -> tuple[ast.Module, types.CodeType]:
    try:
        with open(path, "rb") as file:
            source = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise Error(f"the config cannot be read: {error.strerror}") from None
    if len(source) > _MAX_BYTES:
        raise Error(f"a config is at most {_MAX_BYTES >> 20} MB. Is this the right file?")
    try:
        # Windows editors and shells save UTF-16, which Python itself does not read.
        text = source.decode("utf-16") if source.startswith((b"\xff\xfe", b"\xfe\xff")) else source
        tree = ast.parse(text, path)
        return tree, compile(tree, path, "exec", dont_inherit=True)
    except SyntaxError as error:
        raise Error(f"line {error.lineno or 1}: this is not valid Python: {error.msg}") from None
    except (ValueError, RecursionError, MemoryError) as error:
        raise Error(f"this is not valid Python: {error}") from None
