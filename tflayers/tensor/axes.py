"""Finds the dims that an axis description such as "T", "dim:40" or "s:0" means."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import Annotated, TypeAlias

from tflayers.errors import Error, closest, show
from tflayers.options import Limit
from tflayers.tensor.data import Data, batch_parts
from tflayers.tensor.dim import Dim, batch_dim, plain

Axis: TypeAlias = Dim | int | str
Axes: TypeAlias = Annotated[Axis | tuple[Axis, ...], Limit('an axis such as "T", or a list of axes')]

_GROUPS: dict[str, Callable[[Data, Dim], bool]] = {
    "batch": lambda data, dim: dim == batch_dim,
    "time": lambda data, dim: dim == data.time_dim or (data.time_dim is None and dim.is_dynamic()),
    "feature": lambda data, dim: dim == data.feature_dim,
    "spatial": lambda data, dim: dim not in (batch_dim, data.feature_dim),
    "static": lambda data, dim: dim.is_static(),
    "dynamic": lambda data, dim: dim.is_dynamic(),
    "except_batch": lambda data, dim: dim != batch_dim,
    "except_time": lambda data, dim: dim not in (batch_dim, data.time_dim),
    "spatial_except_time": lambda data, dim: dim not in (batch_dim, data.time_dim, data.feature_dim),
    "all": lambda data, dim: True,
}
_SHORT = {"b": "batch", "t": "time", "f": "feature", "s": "spatial", "dyn": "dynamic", "*": "all"}


def find_axes(data: Data, axes: Axes | None) -> tuple[Dim, ...]:
    """The dims of `data` that `axes` names, in the order written."""
    parts = () if axes is None else axes if isinstance(axes, tuple) else (axes,)
    dims = tuple(dim for part in parts for dim in _find(data, part))
    if len(set(dims)) < len(dims):
        raise Error(f"the axes {show(axes)} name one axis of {data} twice")
    return dims


def find_axis(data: Data, axis: Axes) -> Dim:
    """The one dim of `data` that `axis` names."""
    dims = find_axes(data, axis)
    if len(dims) != 1:
        raise Error(f"axis {show(axis)} must name one axis of {data}, but names {len(dims)}. {_hint(data)}")
    return dims[0]


def permuted(data: Data, perm: Mapping[Axes, Axes]) -> tuple[Dim, ...]:
    """The dims of `data`, where the place of each key of `perm` has the axis that its value names."""
    moved = {find_axis(data, place): find_axis(data, axis) for place, axis in perm.items()}
    if set(moved) != set(moved.values()):
        raise Error("it must have the same axes as its keys and as its values, each of them once")
    return tuple(moved.get(dim, dim) for dim in data.dims)


def _find(data: Data, axis: Axis) -> list[Dim]:
    if isinstance(axis, Dim):
        same_lengths = [dim for dim in data.dims if dim.is_dynamic() and plain(dim) == plain(axis)]
        return [axis] if axis in data.dims else _some(same_lengths, data, axis)
    if parts := batch_parts(data):  # no description sees them
        data = data.with_dims(dim for dim in data.dims if dim not in parts)
    if isinstance(axis, int):
        return _at(list(data.dims), axis, data, axis)
    text = axis.strip().lower()
    name = _SHORT.get(text, text)
    if name in _GROUPS:
        dims = [dim for dim in data.dims if _GROUPS[name](data, dim)]
        return _some(dims, data, axis) if name in ("batch", "time", "feature") else dims
    if text == "t?":
        return [data.time_dim] if data.time_dim else []
    if re.fullmatch("[btf]+", text):
        return [dim for letter in text for dim in _find(data, letter.upper())]
    if match := re.fullmatch(r"t\+(\d{1,9})", text):
        return _at(list(data.dims), data.dims.index(_find(data, "T")[0]) + int(match[1]), data, axis)
    if match := re.fullmatch(r"dim:(\d{1,18})", text):
        return _some([dim for dim in data.dims if dim.dimension == int(match[1])], data, axis)
    if match := re.fullmatch(r"stag(?:-single:(-?\d{1,9}))?:(.+)", text):
        dims = [dim for dim in data.dims if dim != batch_dim and match[2] in dim.name.lower()]
        dims = dims or [dim for dim in data.dims if match[2] in dim._maker.lower()]
        return _some(dims, data, axis) if match[1] is None else _at(dims, int(match[1]), data, axis)
    if (match := re.fullmatch(r"([a-z_]+):(-?\d{1,9})", text)) and _SHORT.get(match[1], match[1]) in _GROUPS:
        return _at(_find(data, match[1]), int(match[2]), data, axis)
    near = closest(text, _GROUPS)
    raise Error(f"unknown axis {show(axis)}. {f'Did you mean {near!r}? ' if near else ''}{_hint(data)}")


def _at(dims: list[Dim], index: int, data: Data, axis: Axis) -> list[Dim]:
    return _some([dims[index]] if -len(dims) <= index < len(dims) else [], data, axis)


def _some(dims: list[Dim], data: Data, axis: Axis) -> list[Dim]:
    if not dims:
        raise Error(f"there is no axis {show(axis)} in {data}. {_hint(data)}")
    return dims


def _hint(data: Data) -> str:
    names = [repr(_description(data, dim)) for dim in data.dims if dim not in (batch_dim, *batch_parts(data))]
    return f"Its axes are {', '.join(names)}." if names else "It has no axis to choose."


def _description(data: Data, dim: Dim) -> str:
    if dim in (data.time_dim, data.feature_dim):
        return "T" if dim == data.time_dim else "F"
    if dim.is_static() and data.shape.count(dim.dimension) == 1:
        return f"dim:{dim.dimension}"
    return f"s:{_find(data, 'spatial').index(dim)}"
