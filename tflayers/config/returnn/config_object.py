"""The `config` that a RETURNN config finds among its globals, and that `get_config()` returns."""

from __future__ import annotations

import builtins
import numbers
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from tflayers.errors import Error, show, suggest
from tflayers.layers.formula.tf_names import NoSuchName

_TRUTH = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
_ABSENT = object()


class Globals:
    """A config's names, with the command line's pairs and an epoch's changes over them."""

    def __init__(self, names: dict[str, Any], texts: Mapping[str, Any], value_of: Callable[[str, Any], Any]) -> None:
        self.names, self.texts, self.value_of = names, dict(texts), value_of
        self.asked: set[str] = set()
        self.is_running = True
        self._changes: Mapping[str, Any] = {}
        self._hidden: dict[str, Any] = {}

    def get(self, key: str, *, typed: bool = False) -> Any:
        """A pair whose key the config does not set is text, unless `typed`."""
        self.asked.add(key)
        if key not in self.texts or key in self._changes:
            return self.names.get(key)
        if typed or not isinstance(self.texts[key], str) or (self.is_running and key in self.names):
            return self.value_of(key, self.texts[key]) if self.is_running else self.names[key]
        return _Text(self.texts[key])

    @contextmanager
    def changed(self, changes: Mapping[str, Any]) -> Iterator[None]:
        outer = self._changes
        self._switch_to(changes)
        try:
            yield
        finally:
            self._switch_to(outer)

    def _switch_to(self, changes: Mapping[str, Any]) -> None:
        for key, value in self._hidden.items():
            if value is _ABSENT:
                self.names.pop(key, None)
            else:
                self.names[key] = value
        self._changes, self._hidden = changes, {key: self.names.get(key, _ABSENT) for key in changes}
        self.names.update(changes)


class _Text(str):
    """From the command line, where commas separate the items of a list."""


class ConfigObject:
    """Reads a config's globals and `++key value` pairs. A key that is missing or None gives the default."""

    def __init__(self, scope: Globals) -> None:
        self._scope = scope
        self.typed_dict = scope.names

    def has(self, key: str) -> builtins.bool:
        self._scope.asked.add(key)
        return key in self._scope.names or key in self._scope.texts

    def is_typed(self, key: str) -> builtins.bool:
        return key in self._scope.names and not isinstance(self._scope.get(key), _Text)

    def set(self, key: str, value: Any) -> None:
        self._scope.names[key] = value

    def update(self, dikt: Mapping[str, Any]) -> None:
        self._scope.names.update(dikt)

    def typed_value(self, key: str, default: Any = None, index: builtins.int | None = None) -> Any:
        value = self._scope.get(key, typed=True)
        if value is None:
            return default
        return value[index] if index is not None and isinstance(value, builtins.list | tuple) else value

    def opt_typed_value(self, key: str, default: Any = None) -> Any:
        value = self._scope.get(key)
        return default if value is None else str(value) if isinstance(value, _Text) else value

    def value(self, key: str, default: Any = None, index: builtins.int | None = None, list_join_str: str = ",") -> Any:
        if self._scope.get(key) is None:
            return default
        items = [str(item) for item in self.list(key)]
        return list_join_str.join(items) if index is None else items[index]

    def list(self, key: str, default: Any = None) -> Any:
        value = self._scope.get(key)
        if value is None:
            return [] if default is None else default
        if isinstance(value, _Text):
            return value.split(",")
        return [*value] if isinstance(value, builtins.list | tuple) else [value]

    def int(self, key: str, default: Any = None, index: builtins.int = 0) -> Any:
        return self._item(key, default, index, _whole_number, "a whole number")

    def float(self, key: str, default: Any = None, index: builtins.int = 0) -> Any:
        return self._item(key, default, index, builtins.float, "a number")

    def bool(self, key: str, default: Any = None, index: builtins.int = 0) -> Any:
        return self._item(key, default, index, _truth, "True or False")

    def int_list(self, key: str, default: Any = None) -> Any:
        return [self.int(key, index=i) for i in range(len(self.list(key)))] or default or []

    def float_list(self, key: str, default: Any = None) -> Any:
        return [self.float(key, index=i) for i in range(len(self.list(key)))] or default or []

    def is_true(self, key: str, default: builtins.bool = False) -> builtins.bool:
        value = self._scope.get(key)
        return builtins.bool(default if value is None else self.bool(key) if isinstance(value, _Text) else value)

    def bool_or_other(self, key: str, default: Any = None) -> Any:
        value = self._scope.get(key)
        return _TRUTH.get(value.lower(), str(value)) if isinstance(value, _Text) else self.typed_value(key, default)

    def _item(self, key: str, default: Any, index: builtins.int, convert: Callable[[Any], Any], kind: str) -> Any:
        if not (items := self.list(key)):
            return default
        try:
            return convert(items[index])
        except (TypeError, ValueError, LookupError):
            name = f"++{key}" if key in self._scope.texts else repr(key)
            raise Error(f"{name} must be {kind}, not {show(self.opt_typed_value(key))}") from None

    def __getattr__(self, name: str) -> Any:
        methods = [known for known in vars(ConfigObject) if not known.startswith("_")]
        raise NoSuchName(f"config.{name} is not supported. {suggest(name, methods)}")


def _whole_number(value: Any) -> int:
    if not isinstance(value, str | numbers.Integral):
        raise TypeError
    return int(value)


def _truth(value: Any) -> bool:
    return bool(value) if isinstance(value, numbers.Integral) else _TRUTH[str(value).lower()]
