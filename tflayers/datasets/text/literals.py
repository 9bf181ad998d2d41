"""Plain data in JSON, in Python's notation or pickled. None of these readers runs code."""

from __future__ import annotations

import ast
import collections
import json
import pickle
import re
from collections.abc import Iterator
from typing import Any

from tflayers.datasets.text.files import open_binary
from tflayers.errors import Error, show

_DECODE_JSON = json.JSONDecoder().raw_decode
_GAP = r"(?:\s|#[^\n]*+)*+"
_STARTS_LITERAL = re.compile(rf"""{_GAP}[\[{{]{_GAP}(?:u?["'][^\n]|[\[{{\]}}])""")
_TOKENS = re.compile(r""""(?:[^"\\\n]|\\.)*+"|'(?:[^'\\\n]|\\.)*+'|#[^\n]*|[{}]""", re.DOTALL)
_LIST_START, _BETWEEN, _LIST_END = (re.compile(f"{_GAP}{mark}{_GAP}") for mark in (r"\[", ",", rf",?{_GAP}\]"))


def is_literal(text: str) -> bool:
    """Whether `text` is a dict or a list of strings, as against lines of which the first is, say, "[END]"."""
    return bool(_STARTS_LITERAL.match(text))


def parse_literal(text: str, name: str, first_line: int = 1) -> Any:
    try:
        value, end = _DECODE_JSON(bare := text.strip())  # twice as fast as json.loads on a short line
        if end == len(bare):
            return value
    except (ValueError, RecursionError):
        pass
    first_line += text[: len(text) - len(text.lstrip())].count("\n")
    try:
        return ast.literal_eval(text.strip())
    except SyntaxError as error:
        line, problem = error.lineno or 1, error.msg
    except (ValueError, TypeError, RecursionError, MemoryError) as error:
        found = re.search(r"on line (\d+)", str(error))
        line, problem = int(found[1]) if found else 1, "only strings, numbers, lists and dicts are allowed"
    raise Error(f"{name}, line {first_line + line - 1}: this is neither JSON nor a Python literal: {problem}.")


def dicts_of_list(text: str, name: str) -> Iterator[tuple[int, Any]]:
    """Each entry of a list of dicts, with its line. Parsing a corpus in one piece would take gigabytes."""
    depth, start, end, line = 0, 0, 0, 1

    def misplaced(position: int) -> Error:
        found = text[end:position].lstrip(" \t\n,[")
        at = text.count("\n", 0, position - len(found)) + 1
        problem = f"{show(found.strip()[:40])} is out of place" if found else "a comma or bracket is missing"
        return Error(f"{name}, line {at}: the file must be a list of dicts, but {problem}.")

    for token in _TOKENS.finditer(text):
        if token[0] == "{":
            if not depth:
                if not (_BETWEEN if end else _LIST_START).fullmatch(text, end, token.start()):
                    raise misplaced(token.start())
                line, start = line + text.count("\n", start, token.start()), token.start()
            depth += 1
        elif token[0] == "}" and depth:
            depth -= 1
            if not depth:
                end = token.end()
                yield line, parse_literal(text[start:end], name, line)
    if depth:
        raise Error(f"{name}, line {line}: this entry is never closed. A quote or a brace is missing.")
    opening = None if end else _LIST_START.match(text)
    if not (end or opening) or not _LIST_END.fullmatch(text, opening.end() if opening else end):
        raise misplaced(len(text))


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return collections.OrderedDict
        raise pickle.UnpicklingError(f"it refers to {show(f'{module}.{name}')}, and could run code")


def is_pickle(path: str) -> bool:
    return path.removesuffix(".gz").endswith((".pkl", ".pickle"))


def read_pickle(path: str) -> Any:
    with open_binary(path) as file:
        try:
            return _PlainUnpickler(file, encoding="utf-8").load()
        except Exception as error:  # damage shows as nearly any exception
            raise Error(f"{path}: this is no pickle of plain dicts, lists and strings: {error}.") from None
