"""Tuples, lists, dicts and `State`s of tensors and dims, taken apart and put together again."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from tflayers.errors import show, suggest
from tflayers.frontend.core.errors import user_error
from tflayers.frontend.core.tensor import Tensor
from tflayers.tensor import Dim, batch_dim

_MAX_DEPTH = 100


class State(dict[Any, Any]):
    """What a module carries from step to step: a dict whose keys are attributes too."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        only = args[0] if len(args) == 1 else args
        super().__init__(only if isinstance(only, Mapping) else {"state": only} if args else {}, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"the state has no {name!r}. {suggest(name, map(str, self))}")
        return self[name]

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value

    def flatten_tensors(self) -> list[Tensor]:
        return [leaf for leaf in flattened(self).values() if isinstance(leaf, Tensor)]

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{key}={value!r}' for key, value in self.items())})"


def _items(value: Any) -> Iterable[tuple[Any, Any]] | None:
    return value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list | tuple) else None


Path = tuple[Any, ...]


def flattened(value: Any, path: Path = ()) -> dict[Path, Any]:
    """The leaves by the keys that lead to them."""
    if (items := _items(value)) is None:
        return {path: value}
    if len(path) > _MAX_DEPTH:
        raise user_error(f"the value is nested more than {_MAX_DEPTH} deep")
    return {place: leaf for key, item in items for place, leaf in flattened(item, (*path, key)).items()}


def rebuilt(value: Any, leaves: Mapping[Path, Any], path: Path = ()) -> Any:
    """`value` with other leaves."""
    if (items := _items(value)) is None:
        return leaves[path]
    parts = {key: rebuilt(item, leaves, (*path, key)) for key, item in items}
    if isinstance(value, dict):
        twin = copy.copy(value)
        twin.update(parts)
        return twin
    return type(value)(*parts.values()) if hasattr(value, "_fields") else type(value)(parts.values())


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    return rebuilt(value, {path: function(leaf) for path, leaf in flattened(value).items()})


def spell_path(name: str, path: Path) -> str:
    return name + "".join(f"[{show(key)}]" for key in path)


def need_alike(a: Mapping[Path, Any], b: Mapping[Path, Any], a_name: str, b_name: str) -> None:
    for own, other, name, other_name in ((a, b, a_name, b_name), (b, a, b_name, a_name)):
        if lacking := [path for path in own if path not in other]:
            raise user_error(f"{other_name} is not nested as {name} is: it has no {spell_path('value', lacking[0])}")


def differing_dims(a: Mapping[Path, Any], b: Mapping[Path, Any]) -> Iterator[tuple[Path, Dim, Dim]]:
    """For two nested values, each leaf's dims that stand for each other but differ.

    Those are the dims at one place, also where tensors have them, and a tensor's only differing one, if it is dynamic.
    """
    named = [(x, b[path]) for path, x in a.items() if isinstance(x, Dim) and isinstance(b[path], Dim) and x != b[path]]
    for path, x in a.items():
        y = b[path]
        if isinstance(x, Dim) and isinstance(y, Dim) and x != y:
            yield path, x, y
        elif isinstance(x, Tensor) and isinstance(y, Tensor):
            own, other = x.remaining_dims([batch_dim, *y.dims]), y.remaining_dims([batch_dim, *x.dims])
            for pair in named:
                if pair[0] in own and pair[1] in other:
                    own.remove(pair[0])
                    other.remove(pair[1])
                    yield path, *pair
            if pair := _only_pair(own, other):  # type: ignore[assignment]
                yield path, *pair


def _only_pair(own: Sequence[Dim], other: Sequence[Dim]) -> tuple[Dim, Dim] | None:
    first, second = ([dim for dim in dims if not dim.dimension] for dims in (own, other))
    if len(first) == len(second) == 1:
        return first[0], second[0]
    return (own[0], other[0]) if len(own) == len(other) == 1 and (first or second) else None
