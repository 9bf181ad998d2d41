"""Files that list labels or sequence tags."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tflayers.datasets.literals import is_literal, is_pickle, parse_literal, read_pickle
from tflayers.datasets.text_files import read_text
from tflayers.errors import Error, located, show

_MOST_UNUSED = 2**16


def read_label_ids(path: str, *, space_is_label: bool = False) -> dict[str, int]:
    """From a dict or a list, one label a line, or a label and its index on each line."""
    if is_pickle(path):
        stored = read_pickle(path)
    elif is_literal(text := read_text(path)):
        stored = parse_literal(text, path)
    else:
        stored = _from_lines(text, path, space_is_label)
    with located(path):
        return label_ids(stored)


def label_ids(stored: object) -> dict[str, int]:
    if not isinstance(stored, Mapping | list | tuple) or not stored:
        raise Error(f"a vocabulary is a dict from label to index or a list of labels, not {show(stored)}.")
    pairs = stored.items() if isinstance(stored, Mapping) else ((label, i) for i, label in enumerate(stored))
    ids: dict[str, int] = {}
    for label, index in pairs:
        if not isinstance(label, str) or type(index) is not int or not 0 <= index < len(stored) + _MOST_UNUSED:
            raise Error(f"labels are strings, numbered from 0, but {show(label)} has the index {show(index)}.")
        if ids.setdefault(label, index) != index:
            raise Error(f"the label {show(label)} is listed twice. Remove one.")
    return ids


def _from_lines(text: str, path: str, space_is_label: bool) -> dict[str, int]:
    rows = [
        (number, line.split() or [" "])
        for number, line in enumerate(text.split("\n"), start=1)
        if line.strip() or (space_is_label and line == " ")
    ]
    numbered = bool(rows) and len(rows[0][1]) > 1
    ids: dict[str, int] = {}
    for number, (label, *rest) in rows:
        if len(rest) != numbered or not all(part.isdecimal() and len(part) < 10 for part in rest):
            form = "a label and its index" if numbered else "one label"
            raise Error(f"{path}, line {number}: each line must hold {form}, not {show(' '.join([label, *rest]))}.")
        if label in ids:
            raise Error(f"{path}, line {number}: the label {show(label)} is listed twice. Remove one.")
        ids[label] = int(rest[0]) if rest else len(ids)
    if ids and min(ids.values()) and sorted(ids.values()) != list(range(1, len(ids) + 1)):
        raise Error(f"{path}: the second column must number the labels from 0. If it holds counts, remove it.")
    return ids


def read_tags(path: str) -> list[str]:
    """From one tag a line, or a list."""
    return tag_list(read_stored_tags(path), path)


def read_stored_tags(path: str) -> Any:
    if is_pickle(path):
        return read_pickle(path)
    text = read_text(path)
    return parse_literal(text, path) if is_literal(text) else list(filter(None, map(str.strip, text.split("\n"))))


def tag_list(stored: object, path: str) -> list[str]:
    if not isinstance(stored, list | tuple) or not stored or not all(isinstance(tag, str) for tag in stored):
        raise Error(f"{path}: the file must list sequence tags, one a line, but holds {show(stored)}.")
    return list(stored)
