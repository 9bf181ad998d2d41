"""A network as Python that runs by itself, for `tflayers check --dict` and for a model folder."""

from __future__ import annotations

import itertools
import math
import os
import re
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from tflayers.compiler.extern_data import read_extern_data
from tflayers.config.code_source import CodeWriter
from tflayers.config.loading import Config
from tflayers.config.settings.validation import KNOWN
from tflayers.errors import located, show
from tflayers.tensor import Data, Dim, batch_dim
from tflayers.tensor.rewriting import source_of

_WIDTH = 120


class Code(str):
    """An expression that is written as it stands."""


class NetworkSource(NamedTuple):
    text: str
    has_code: bool  # whether it holds functions or classes of the user's


def network_source(
    config: Config,
    vocabularies: Mapping[str, Any] = MappingProxyType({}),
    further_settings: Mapping[str, Any] = MappingProxyType({}),
    start: tuple[str, str] | tuple[()] = (),
) -> NetworkSource:
    """`start` is an import and a statement that the others may use."""
    writer, settings = _Writer(), config.settings
    templates = {
        key: entry | ({"vocab": vocabularies[key]} if key in vocabularies else {})
        for key, entry in _entries(settings.extern_data, settings.network).items()
    }
    for key, default in config.plan.defaults.items():
        templates[key]["default"] = default
    nodes = (*config.plan.nodes, *config.search_plan.nodes)
    used = [*(node.layer for node in nodes if node.layer), *(objective.loss for objective in config.plan.objectives)]
    for kind in dict.fromkeys(map(type, used)):
        if not kind.__module__.startswith("tflayers."):
            writer.code.expression(kind)
    values: dict[str, Any] = {"behavior_version": settings.behavior_version}
    if settings.target != "classes":
        values["target"] = settings.target
    values |= {"extern_data": templates, "network": settings.network, **further_settings}
    parts = [f"{name} = {writer.block(value, '')}" for name, value in values.items()]
    imports = [*start[:1], *writer.code.imports.values()]
    head = "\n".join([*dict.fromkeys(imports), "from tflayers import Dim, batch_dim"])
    definitions = "\n".join([*start[1:], *writer.definitions])
    return NetworkSource("\n\n".join([head, definitions, *parts]), writer.code.has_definitions)


def _entries(extern_data: Any, network: object) -> dict[str, dict[str, Any]]:
    """A key's automatic dims pair with others by size, and so stay automatic unless the network names them."""
    named, entries = _dims_in(network), {}
    for key, data in read_extern_data(extern_data).items():
        entries[key], given = _entry(data), extern_data[key]
        if isinstance(given, list | tuple):
            given = {"dim": data.dim, "sparse": data.sparse}
        if isinstance(given, Mapping):
            given = {name: value for name, value in given.items() if name not in ("vocab", "default")}
            given |= {"dim": data.dim, "sparse": True} if data.sparse else {}
            automatic = _dims_in(entries[key]) - _dims_in(given) - {batch_dim}
            if any(dim.is_static() for dim in automatic) and not automatic & named:
                entries[key] = given
    return entries


def _dims_in(value: object) -> set[Dim]:
    (writer := _Writer()).block(value, "")
    return set(writer.names)


def _entry(data: Data) -> dict[str, Any]:
    entry: dict[str, Any] = {"dims": list(data.dims), "dtype": data.dtype, "sparse_dim": data.sparse_dim}
    usual = Data(data.name, data.dims, data.dtype, sparse_dim=data.sparse_dim)
    entry |= {"feature_dim": data.feature_dim} if data.feature_dim != usual.feature_dim else {}
    if data.time_dim != usual.time_dim:
        entry["time_dim_axis"] = data.time_dim and data.dims.index(data.time_dim)
    return {name: value for name, value in entry.items() if value is not None or name == "time_dim_axis"}


def _text(text: str) -> str:
    """In double quotes, where that needs no further escape."""
    return f'"{repr(text)[1:-1]}"' if '"' not in text and "'" not in text else repr(text)


class _Writer:
    def __init__(self) -> None:
        self.definitions: list[str] = []
        self.names = {batch_dim: "batch_dim"}
        self._taken = {"batch_dim", "Dim", "os", "folder", "config", *KNOWN}
        self.code = CodeWriter(self.line, self._fresh_name, self.definitions)

    def _fresh_name(self, word: str) -> str:
        name = next(
            one for count in itertools.count(1) if (one := f"{word}{count if count > 1 else ''}") not in self._taken
        )
        self._taken.add(name)
        return name

    def _dim(self, dim: Dim) -> str:
        if dim not in self.names:
            expression = source_of(dim, self._dim)
            word = re.sub(r"[^A-Za-z0-9]+", "_", dim.name).strip("_")[:24].strip("_")
            word = word.removesuffix("_dim") if word.isidentifier() else f"x{word}"
            self.names[dim] = name = self._fresh_name(f"{word}_dim")  # so that it is no keyword
            self.definitions.append(f"{name} = {expression}")
        return self.names[dim]

    def line(self, value: Any) -> str:
        if isinstance(value, Code):
            return value
        if isinstance(value, Dim):
            return self._dim(value)
        if isinstance(value, Mapping):
            return "{" + ", ".join(f"{self.line(key)}: {self.line(item)}" for key, item in value.items()) + "}"
        if isinstance(value, list | tuple | set | frozenset):
            items = ", ".join(map(self.line, value))
            if isinstance(value, tuple):
                return f"({items}{',' * (len(value) == 1)})"
            return f"[{items}]" if isinstance(value, list) else f"set([{items}])"
        if isinstance(value, np.ndarray):
            array = f"{self.code.imported(np, 'np')}.array({self.line(value.tolist())}, {_text(value.dtype.name)})"
            return array if value.size else f"{array}.reshape({value.shape})"
        value = value.item() if isinstance(value, np.generic) else value
        if isinstance(value, float) and not math.isfinite(value):
            return f'float("{value}")'
        if isinstance(value, os.PathLike):
            return _text(os.fsdecode(value))
        if value is not None and not isinstance(value, str | int | float):
            return self.code.expression(value)
        return _text(value) if isinstance(value, str) else repr(value)

    def block(self, value: Any, indent: str, room: int = 0) -> str:
        """On one line if that fits into `room`, or else a dict with a line for each entry."""
        if not isinstance(value, Mapping) or not value:
            return self.line(value)
        if not any(isinstance(item, Mapping) and "class" in item for item in value.values()):
            text = self.line(value)
            if len(text) <= room:
                return text
        inner, lines, origin = indent + "    ", [], ""
        for key, item in value.items():
            if getattr(item, "origin", origin) != origin:
                origin = item.origin
                lines.append(f"{inner}# {_text(origin)[1:-1]}")
            head = f"{inner}{self.line(key)}: "
            with located(show(key)):
                lines.append(f"{head}{self.block(item, inner, _WIDTH - len(head) - 1)},")
        return "\n".join(["{", *lines, f"{indent}}}"])
