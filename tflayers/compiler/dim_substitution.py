"""Replaces the Dims that a user has put into a layer's options or into `extern_data`."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from tflayers.options import Options
from tflayers.tensor import Data, Dim

_T = TypeVar("_T")
_PLAIN = frozenset({type(None), bool, int, float, str})


def with_changed_dims(value: _T, change: Callable[[Dim], Dim]) -> _T:
    """A copy with `change` applied to each Dim within. What holds no changed Dim stays the same object."""
    changed: _T = _changed(value, change)
    return changed


def _changed(value: Any, change: Callable[[Dim], Dim]) -> Any:
    if isinstance(value, Dim):
        return change(value)
    if isinstance(value, Options | Data):
        parts = {name: part for name, part in vars(value).items() if type(part) not in _PLAIN}
        new = {name: _changed(part, change) for name, part in parts.items()}
        if any(new[name] is not part for name, part in parts.items()):
            value = copy.copy(value)
            vars(value).update(new)
    elif isinstance(value, Mapping):
        pairs = list(value.items())
        if (new_pairs := _changed(pairs, change)) is not pairs:
            return dict(new_pairs)
    elif type(value) in (tuple, list, set, frozenset):
        items = [part if type(part) in _PLAIN else _changed(part, change) for part in value]
        if any(new_part is not part for new_part, part in zip(items, value, strict=True)):
            return type(value)(items)
    return value
