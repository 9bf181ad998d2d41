"""What `tflayers check --dict` prints: a network as Python that runs by itself."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from tflayers.compiler.extern_data import read_extern_data
from tflayers.config.loading import Config
from tflayers.errors import Error, located, show
from tflayers.tensor import Data, Dim, batch_dim
from tflayers.tensor.rewriting import source_of

_WIDTH = 120


def network_source(config: Config) -> str:
    writer, settings = _Writer(), config.settings
    templates = {key: _entry(data) for key, data in read_extern_data(settings.extern_data).items()}
    parts = [f"behavior_version = {settings.behavior_version}"]
    parts += [] if settings.target == "classes" else [f"target = {_text(settings.target)}"]
    parts += [
        f"{name} = {writer.block(one, '')}" for name, one in (("extern_data", templates), ("network", settings.network))
    ]
    imports = ["import numpy as np\n"] * writer.needs_numpy + ["from tflayers import Dim, batch_dim"]
    return "\n\n".join(["\n".join(imports), "\n".join(writer.definitions), *parts])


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
        self.needs_numpy = False
        self._names = {batch_dim: "batch_dim"}
        self._taken = {"batch_dim"}

    def _dim(self, dim: Dim) -> str:
        if dim not in self._names:
            expression = source_of(dim, self._dim)
            word = re.sub(r"[^A-Za-z0-9]+", "_", dim.name).strip("_")[:24].strip("_")
            word = word.removesuffix("_dim") if word.isidentifier() else f"x{word}"
            name, count = f"{word}_dim", 1  # so that it is no keyword and no setting
            while name in self._taken:
                name = f"{word}_dim{(count := count + 1)}"
            self._taken.add(name)
            self._names[dim] = name
            self.definitions.append(f"{name} = {expression}")
        return self._names[dim]

    def line(self, value: Any) -> str:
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
            self.needs_numpy = True
            return f"np.array({self.line(value.tolist())}, {_text(value.dtype.name)})"
        value = value.item() if isinstance(value, np.generic) else value
        if isinstance(value, float) and not math.isfinite(value):
            return f'float("{value}")'
        if value is not None and not isinstance(value, str | int | float):
            raise Error(f"{show(value)} cannot be printed as Python. Read it in the config itself.")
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
