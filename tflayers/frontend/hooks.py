"""Changes what one object's attribute gives, and leaves the other objects of its class alone."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tflayers.errors import show
from tflayers.frontend.core.errors import user_error

__all__ = ["setup_post_hook_on_method"]

Change = Callable[[Any, Any], Any]
"""Takes the object and the attribute's value, and returns the value to give instead."""

_CHANGES = "_changed_attributes"


@dataclass(frozen=True)
class Handle:
    obj: Any
    attr: str
    change: Change

    def remove(self) -> None:
        changes = vars(self.obj).get(_CHANGES, {})
        changes[self.attr] = [one for one in changes.get(self.attr, ()) if one is not self.change]
        _update(self.obj, changes)


@functools.cache
def _with_changes(cls: type, attrs: frozenset[str]) -> type:
    """Python looks `__call__` up on the class, so the object needs a class of its own."""

    def changed(attr: str) -> property:
        def get(obj: Any) -> Any:
            value = vars(obj)[attr] if attr in vars(obj) else getattr(super(own, obj), attr)
            for change in vars(obj)[_CHANGES].get(attr, ()):
                value = change(obj, value)
            return value

        return property(get, lambda obj, value: vars(obj).__setitem__(attr, value))

    names = {"__module__": cls.__module__, "__qualname__": cls.__qualname__, "_plain_class": cls, "__slots__": ()}
    own: Any = type(cls.__name__, (cls,), names | {attr: changed(attr) for attr in attrs})
    return own  # type: ignore[no-any-return]


def _update(obj: Any, changes: dict[str, list[Change]]) -> None:
    plain, changes = vars(type(obj)).get("_plain_class", type(obj)), {a: some for a, some in changes.items() if some}
    obj.__class__ = _with_changes(plain, frozenset(changes)) if changes else plain
    vars(obj)[_CHANGES] = changes
    if not changes:
        del vars(obj)[_CHANGES]


def changes_of(obj: Any, attr: str) -> list[Change]:
    return list(getattr(obj, _CHANGES, {}).get(attr, ()))


def change_attribute(obj: Any, attr: str, change: Change, *, prepend: bool = False) -> Handle:
    changes = dict(getattr(obj, _CHANGES, {}))
    changes[attr] = [change, *changes.get(attr, ())] if prepend else [*changes.get(attr, ()), change]
    try:
        _update(obj, changes)
    except TypeError:
        raise user_error(
            f"{show(obj)} cannot be changed: it must be an instance of a class written in Python"
        ) from None
    return Handle(obj, attr, change)


def setup_post_hook_on_method(obj: Any, attr: str, hook: Callable[..., Any], *, prepend: bool = False) -> Handle:
    """Calls `hook(obj, args, kwargs, result)` after the method. What it returns, unless None, replaces the result."""
    if not isinstance(attr, str) or not callable(getattr(obj, attr, None)):
        raise user_error(f"{show(obj)} has no method {show(attr)}")
    if not callable(hook):
        raise user_error(f"the argument 'hook' must be a function, not {show(hook)}")

    def hooked(owner: Any, method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            result = method(*args, **kwargs)
            return result if (other := hook(owner, args, kwargs, result)) is None else other

        return call

    return change_attribute(obj, attr, hooked, prepend=prepend)
