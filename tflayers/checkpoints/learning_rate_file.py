"""RETURNN's `learning_rate_file`. It is written as Python, but is only parsed here, never run."""

from __future__ import annotations

import ast
import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tflayers.errors import Error, located, show

_MAX_BYTES = 32 * 2**20
_MAX_DEPTH = 20
_NAMES = {"nan": math.nan, "inf": math.inf, "infinity": math.inf}
_FLOATS = "float float16 float32 float64 double array".split()
_INTS = "int int32 int64".split()
_FIELDS = {"learningRate": "rate", "learning_rate": "rate", "error": "error", "meta": "meta"}


@dataclass(frozen=True)
class EpochEntry:
    """An epoch. Beside the scores, `values` has whatever else RETURNN noted."""

    rate: float | None
    values: Mapping[str, Any]

    @property
    def scores(self) -> dict[str, float]:
        return {key: float(value) for key, value in self.values.items() if key[:1] != ":" and _is_number(value)}


def read_learning_rate_file(path: str) -> dict[int, EpochEntry]:
    """The entries by epoch. A missing file has none."""
    try:
        with open(path, "rb") as file:
            source = file.read(_MAX_BYTES + 1)
    except FileNotFoundError:
        return {}
    except OSError as error:
        raise Error(f"the learning_rate_file {path} cannot be read: {error.strerror}") from None
    with located(f"the learning_rate_file {path}"):
        if len(source) > _MAX_BYTES:
            raise Error(f"it is over {_MAX_BYTES >> 20} MB. Is this the right file?")
        return parse_learning_rates(_decoded(source))


def _decoded(source: bytes) -> str:
    try:
        return source.decode("utf-16" if source.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig")
    except UnicodeDecodeError:
        raise Error("it is not UTF-8 text. Save it as that.") from None


def parse_learning_rates(text: str) -> dict[int, EpochEntry]:
    try:
        # In a list, so that indentation, comments and an empty file need no care.
        with warnings.catch_warnings(action="ignore"):  # about odd escapes
            tree = ast.parse(f"[{text}\n]", mode="eval").body
    except SyntaxError as error:
        line = min(error.lineno or 1, len(text.splitlines()))
        raise Error(f"line {line}: it is damaged or cut off ({error.msg}). Mend it, or move it away.") from None
    except (ValueError, RecursionError, MemoryError):
        raise Error("it is damaged or nested too deeply. Mend it, or move it away.") from None
    if isinstance(tree, ast.List) and not tree.elts:
        return {}
    if not (isinstance(tree, ast.List) and len(tree.elts) == 1 and isinstance(table := tree.elts[0], ast.Dict)):
        raise Error("it must be one dict, as in {1: EpochData(learningRate=0.01, error={'dev_score': 1.5})}.")
    entries = {}
    for key, node in zip(table.keys, table.values, strict=True):
        epoch = key and _value(key)
        if type(epoch) is not int or epoch < 0:
            raise _refusal(key or node, "an epoch's number")
        if epoch in entries:
            raise Error(f"line {node.lineno}: epoch {epoch} is there twice. Remove one.")
        entries[epoch] = _entry(node)
    return entries


def _entry(node: ast.expr) -> EpochEntry:
    expected = "EpochData(learningRate=NUMBER, error={...})"
    if not (isinstance(node, ast.Call) and _last_name(node.func) == "EpochData" and len(node.args) <= 2):
        raise _refusal(node, expected)
    given = dict(zip(("rate", "error"), map(_value, node.args), strict=False))
    for keyword in node.keywords:
        if keyword.arg not in _FIELDS or _FIELDS[keyword.arg] in given:
            raise _refusal(node, expected)
        given[_FIELDS[keyword.arg]] = _value(keyword.value)
    rate, error, meta = given.get("rate"), given.get("error"), given.get("meta") or {}
    values = {"dev_score": error} if _is_number(error) else {} if error is None else error  # the oldest form
    if not (isinstance(values, dict) and isinstance(meta, dict) and all(isinstance(key, str) for key in values)):
        raise _refusal(node, expected)
    if not (rate is None or (_is_number(rate) and 0 <= rate < math.inf)):
        raise Error(f"line {node.lineno}: the learning rate must be a number from 0, not {show(rate)}.")
    for key, value in values.items():
        if key[:1] != ":" and not (value is None or _is_number(value)):
            raise Error(f"line {node.lineno}: the epoch's {show(key)} must be a number, not {show(value)}.")
    return EpochEntry(
        None if rate is None else float(rate), values | {f":meta:{key}": one for key, one in meta.items()}
    )


def _value(node: ast.expr, depth: int = 0) -> Any:
    if depth > _MAX_DEPTH:
        raise Error(f"line {node.lineno}: this is nested too deeply. Mend it, or move the file away.")
    match node:
        case ast.Constant(value=str() | bytes() | float() | None as value):
            return value
        case ast.Constant(value=int(number)) if number.bit_length() <= 1000:
            return number
        case ast.Name() | ast.Attribute() if (name := _last_name(node).lower()) in _NAMES:
            return _NAMES[name]
        case ast.UnaryOp(op=ast.USub() | ast.UAdd() as sign) if _is_number(value := _value(node.operand, depth + 1)):
            return -value if isinstance(sign, ast.USub) else value
        case ast.List() | ast.Tuple():
            items = [_value(item, depth + 1) for item in node.elts]
            return items if isinstance(node, ast.List) else tuple(items)
        case ast.Dict() if all(isinstance(key, ast.Constant) for key in node.keys):
            pairs = zip(node.keys, node.values, strict=True)
            return {_value(key, depth + 1): _value(item, depth + 1) for key, item in pairs if key}
        case ast.Call(args=[argument]) if _last_name(node.func) in _FLOATS + _INTS:
            value = _value(argument, depth + 1)
            if isinstance(value, str) and value.lower().lstrip("+-") in _NAMES:
                value = _NAMES[value.lower().lstrip("+-")] * (-1 if value.startswith("-") else 1)
            if _is_number(value) and all(keyword.arg == "dtype" for keyword in node.keywords):
                return value
    raise _refusal(node, "a plain value")


def _last_name(node: ast.expr) -> str:
    """ "float32" for `float32`, `np.float32` and `numpy.float32`."""
    if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id in ("np", "numpy"):
        return node.attr
    return node.id if isinstance(node, ast.Name) else ""


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _refusal(node: ast.expr, expected: str) -> Error:
    return Error(f"line {node.lineno}, column {node.col_offset + 1}: expected {expected}. The file is read, never run.")


def format_learning_rates(entries: Mapping[int, EpochEntry]) -> str:
    lines = ["{"]
    for epoch, entry in sorted(entries.items()):
        lines.append(f"{epoch}: EpochData(learningRate={entry.rate!r}, error={{")
        lines += [f"{key!a}: {value!a}," for key, value in sorted(entry.values.items())]
        lines.append("}),")
    return "\n".join([*lines, "}\n"])
