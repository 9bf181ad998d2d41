"""Leads a config's imports to the stand-ins while it is in use, and leaves no trace afterwards."""

from __future__ import annotations

import builtins
import functools
import importlib.abc
import importlib.machinery
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import FrameType, ModuleType, SimpleNamespace
from typing import Any, NoReturn

from tflayers.config.returnn import modules
from tflayers.config.returnn.source_files import SourceFile
from tflayers.errors import Error, Placeholder
from tflayers.layers.formula.tf_names import PARTS, TensorFlowNames
from tflayers.lazy import import_tensorflow
from tflayers.users_code import describe_failure, is_users_file

_python_import = builtins.__import__


class Missing(Placeholder):
    """Takes the place of a refused import and puts up with any use, so that the other errors show too."""

    def __getattr__(self, name: str) -> Missing:
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __call__(self, *args: Any, **options: Any) -> Missing:
        return self

    def __mro_entries__(self, bases: object) -> tuple[type, ...]:
        return (Missing,)


class Unavailable:
    """Takes the place of a failed import that the top level does not use. Any use raises its error."""

    def __init__(self, why: str) -> None:
        self.why_unavailable = why

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(name) if name.startswith("__") else Error(self.why_unavailable)

    def __call__(self, *args: Any, **options: Any) -> NoReturn:
        raise Error(self.why_unavailable)

    __bool__ = __iter__ = __getitem__ = __mro_entries__ = __str__ = __call__

    def __repr__(self) -> str:
        return "<failed import>"


class Imports:
    """The imports of one config. Those that its top level needs and cannot have are collected in `refused`.

    The other failed ones are in `postponed`.
    """

    def __init__(self, sources: Mapping[str, SourceFile]) -> None:
        self.sources, self.refused, self.postponed = sources, list[str](), list[str]()
        self._read = functools.cache(SourceFile.read)
        folders = {os.path.dirname(os.path.abspath(path)) for path in sources}
        own = {root for root in modules.ROOTS for folder in folders if _is_own(folder, root)}
        self.roots = modules.ROOTS - own

    def source(self, path: str) -> SourceFile:
        return self.sources.get(path) or self._read(path)

    def __call__(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Sequence[str] | None = (), level: int = 0
    ) -> Any:
        """Stands for `__import__`."""
        frame, root = sys._getframe(0).f_back, name.partition(".")[0]
        if level or frame is None:
            return _python_import(name, globals, locals, fromlist or (), level)
        if fromlist and name in modules.MOVED:
            return modules.find(modules.MOVED[name])
        if root in self.roots:
            return self._of_returnn(name, fromlist or (), frame)
        if root == "tensorflow" and self._is_users(frame):
            return self._of_tensorflow(name, fromlist or (), frame)
        return self._of_others(name, fromlist or (), frame)

    @contextmanager
    def installed(self) -> Iterator[None]:
        """For the files that a config imports. Its own functions have this `__import__` at any time."""
        hidden = {name: sys.modules.pop(name) for name in self._loaded()}
        before, finder = builtins.__import__, _Finder(self.roots)
        builtins.__import__ = self
        sys.meta_path.insert(0, finder)
        try:
            yield
        finally:
            builtins.__import__ = before
            sys.meta_path.remove(finder)
            for name in self._loaded():
                del sys.modules[name]
            sys.modules.update(hidden)

    def _loaded(self) -> list[str]:
        return [name for name in list(sys.modules) if name.partition(".")[0] in self.roots]

    def _of_returnn(self, name: str, fromlist: Sequence[str], frame: FrameType) -> Any:
        module = modules.find(name)
        if lacking := modules.lacking(name, fromlist):
            if not self._collects(frame):
                raise (ImportError if module else ModuleNotFoundError)(" ".join(lacking), name=name)
            if not fromlist:
                return self._failed(frame, name, lacking[0])
            texts = {item: modules.lacking(name, [item]) for item in fromlist}
            found = {
                item: self._failed(frame, item, *why) if why else getattr(module, item, None)
                for item, why in texts.items()
            }
            return SimpleNamespace(**found)
        return module if fromlist else modules.find(name.partition(".")[0])

    def _of_tensorflow(self, name: str, fromlist: Sequence[str], frame: FrameType) -> Any:
        root, parts = TensorFlowNames(self.source(frame.f_code.co_filename).tensorflow_version), name.split(".")[1:]
        if set(parts) <= {*PARTS, "v1", "v2"}:
            return functools.reduce(getattr, parts, root) if fromlist else root
        import_tensorflow()  # quietly
        real = self._of_others(name, fromlist, frame)
        return real if fromlist else root

    def _of_others(self, name: str, fromlist: Sequence[str], frame: FrameType) -> Any:
        try:
            return _python_import(name, fromlist=fromlist)
        except ImportError as error:
            if not self._collects(frame):
                raise
            text = f"the import {name!r} failed with {describe_failure(error)}"
            if not fromlist or "*" in fromlist:
                return self._failed(frame, "*" if fromlist else name, text)
            return SimpleNamespace(**{item: self._failed(frame, item, text) for item in fromlist})

    def _is_users(self, frame: FrameType) -> bool:
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        path = frame.f_code.co_filename
        return path in self.sources or (package not in ("tensorflow", "keras") and is_users_file(path))

    def _collects(self, frame: FrameType) -> bool:
        source = self.sources.get(frame.f_code.co_filename)
        return bool(source and frame.f_code.co_name == "<module>" and frame.f_lineno not in source.guarded_lines)

    def _failed(self, frame: FrameType, name: str, why: str) -> Missing | Unavailable:
        """What the config gets for that name of its import statement."""
        path, line = frame.f_code.co_filename, frame.f_lineno
        text, variable = f"{self.place(path, line)}: {why}", self.sources[path].names_imported(line).get(name, "*")
        if variable == "*" or any(variable in source.read_at_top for source in self.sources.values()):
            self.refused.append(text)
            return Missing()
        self.postponed.append(text)
        return Unavailable(text)

    def place(self, path: str, line: int) -> str:
        return f"line {line}" if [*self.sources] == [path] else f"{path}, line {line}"


def _is_own(folder: str, root: str) -> bool:
    """Whether a file beside the config, such as Util.py, is the user's and not part of an old RETURNN."""
    return os.path.isfile(os.path.join(folder, f"{root}.py")) and not os.path.exists(os.path.join(folder, "TFUtil.py"))


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Serves `importlib`, which does not go through `__import__`."""

    def __init__(self, roots: frozenset[str]) -> None:
        self.roots = roots

    def find_spec(self, name: str, path: object, target: object = None) -> importlib.machinery.ModuleSpec | None:
        if name.partition(".")[0] not in self.roots:
            return None
        if modules.find(name) is None:
            raise ModuleNotFoundError(modules.refusal(name), name=name)
        parent, _, child = name.rpartition(".")
        if callable(getattr(modules.find(parent), child, None)):  # importlib would put the module in its place
            raise ModuleNotFoundError(f"{name} is a function here. Import {parent} instead.", name=name)
        return importlib.machinery.ModuleSpec(name, self)

    def exec_module(self, module: ModuleType) -> None:
        # The importer returns what it finds here, so ours keeps its own name and spec.
        sys.modules[module.__name__] = modules.find(module.__name__) or module
