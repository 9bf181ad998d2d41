"""Writes the text of an imported model's config.py. A model's own values get into it only as literals."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from typing import Any

from tflayers.config.network_source import Code
from tflayers.errors import Error, show

_WIDTH = 120
_PLACEHOLDER = re.compile(r"\$(\w+)")


def in_folder(name: str) -> Code:
    return Code(f"os.path.join(folder, {_line(name)})")


def fill(template: str, **values: Any) -> str:
    """Replaces each `$name`. Pass the result to no further `fill`, which would read a "$" in the model's text."""

    def literal(match: re.Match[str]) -> str:
        before = template[: match.start()].rpartition("\n")[2]
        return _block(values[match[1]], " " * (len(before) - len(before.lstrip())), len(before))

    return _PLACEHOLDER.sub(literal, template)


def _line(value: Any) -> str:
    if isinstance(value, Code):
        return value
    if isinstance(value, Mapping | list | tuple):
        opening, closing = _brackets(value)
        items = [start + _line(item) for start, item in _items(value)]
        return opening + ", ".join(items) + "," * (opening == "(" and len(items) == 1) + closing
    if isinstance(value, str):
        return repr(value) if '"' in value or "'" in value else f'"{repr(value)[1:-1]}"'
    if value is None or type(value) in (bool, int) or (isinstance(value, float) and math.isfinite(value)):
        return repr(float(value) if isinstance(value, float) else value)
    raise Error(f"{show(value)} cannot be written into a config")


def _brackets(value: Any) -> tuple[str, str]:
    return ("{", "}") if isinstance(value, Mapping) else ("[", "]") if isinstance(value, list) else ("(", ")")


def _items(value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, Mapping):
        return [(f"{_line(key)}: ", item) for key, item in value.items()]
    return [("", item) for item in value]


def _is_layer(value: Any) -> bool:
    return isinstance(value, Mapping) and "class" in value


def _block(value: Any, indent: str, column: int) -> str:
    """On one line if that fits. Otherwise each layer starts a line, and other items fill their lines."""
    if not isinstance(value, Mapping | list | tuple):
        return _line(value)
    items = _items(value)
    if column + len(text := _line(value)) < _WIDTH and not any(_is_layer(item) for _, item in items):
        return text
    inner, lines, has_room = indent + "    ", list[str](), False
    for start, item in items:
        text = f"{start}{_block(item, inner, len(inner + start))},"
        can_share = "\n" not in text and not _is_layer(item)
        if has_room and can_share and len(lines[-1]) + len(text) < _WIDTH:
            lines[-1] += f" {text}"
        else:
            lines.append(inner + text)
        has_room = can_share
    opening, closing = _brackets(value)
    return "\n".join([opening, *lines, indent + closing])
