"""Files that list labels or sequence tags."""

from __future__ import annotations

import re
from collections.abc import Mapping
from itertools import pairwise
from typing import Any

from tflayers.datasets.text.files import read_lines, read_text
from tflayers.datasets.text.literals import is_literal, is_pickle, parse_literal, read_pickle
from tflayers.errors import Error, located, show

_BLANKS = " \t"  # they separate columns; any other space is a character like the rest
_NUMBER = r"[-+]?[0-9][0-9.]*+(?:e[-+]?[0-9]+)?"
_TABLE_ROW = re.compile(rf"(?:^[ \t]|[ \t,;|]){_NUMBER}[ \t]*+$|^[0-9]++[ \t]++\S|[^ \t] *+\t[ \t]*+\S|\s[0-9]++ #")
_MARKER = re.compile(r"<.+>|\[.+\]|UNK")
_COUNTS = "If these numbers are counts, remove them, so that each line holds one label."


def read_label_ids(path: str, *, space_is_label: bool = False) -> dict[str, int]:
    """From a dict or a list, one label a line, or a label and its index on each line.

    Only with `space_is_label` are lines of plain spaces at the very end of the file labels.
    """
    if is_pickle(path):
        stored = read_pickle(path)
    elif is_literal(text := read_text(path)):
        stored = parse_literal(text, path)
    else:
        stored = _from_lines(path, space_is_label)
    with located(path):
        return label_ids(stored)


def label_ids(stored: object) -> dict[str, int]:
    if not isinstance(stored, Mapping | list | tuple) or not stored:
        raise Error(f"a vocabulary is a dict from label to index or a list of labels, not {show(stored)}.")
    pairs = stored.items() if isinstance(stored, Mapping) else ((label, i) for i, label in enumerate(stored))
    ids: dict[str, int] = {}
    for label, index in pairs:
        if not isinstance(label, str) or type(index) is not int or index < 0:
            raise Error(f"labels are strings, numbered from 0, but {show(label)} has the index {show(index)}.")
        if ids.setdefault(label, index) != index:
            raise Error(f"the label {show(label)} is listed twice. Remove one.")
    _check_indices(ids)
    return ids


def _check_indices(ids: Mapping[str, int]) -> None:
    """Word counts look like indices, but repeat, leave wide gaps, or fall from the first word to the last."""
    owners: dict[int, str] = {}
    for label, index in ids.items():
        owner = owners.setdefault(index, label)
        # RETURNN's vocabularies give <s> and </s> one index.
        if owner != label and not (_MARKER.fullmatch(owner) and _MARKER.fullmatch(label)):
            raise Error(
                f"{show(owner)} and {show(label)} both have the index {index}. Give each label its own; only markers "
                f"such as '<s>' and '</s>' may share one. {_COUNTS}"
            )
    unused = max(owners) + 1 - len(owners)
    falling = len(owners) > 1 and all(first > second for first, second in pairwise(owners))
    if unused > len(owners) or (unused and falling):
        raise Error(
            f"labels are numbered from 0, but the {len(ids):,} here have indices from {min(owners):,} to "
            f"{max(owners):,}. {_COUNTS} Otherwise, add a label for each unused index."
        )


def _from_lines(path: str, space_is_label: bool) -> dict[str, int]:
    lines = [line for _, line in read_lines(path, counted=True)]
    while lines and not (lines[-1] if space_is_label else lines[-1].strip(_BLANKS)):
        lines.pop()
    filled = [line for line in lines if line.strip(_BLANKS)]
    numbered = 2 * sum(bool(_TABLE_ROW.search(line)) for line in filled) >= max(len(filled), 1)
    ids: dict[str, int] = {}
    for number, line in enumerate(lines, start=1):
        if numbered and not line.strip(_BLANKS):
            continue
        try:
            if "\r" in line:
                raise Error("a carriage return is within the line, so it may be one label or two. Remove it.")
            label, index = _label_and_index(line) if numbered else (_label(line), number - 1)
            if label in ids:
                raise Error(f"the label {show(label)} is listed twice. Remove one.")
        except Error as error:
            raise Error(f"{path}, line {number}: {error}") from None
        ids[label] = index
    return ids


def _label(line: str) -> str:
    if not line:
        raise Error(
            "the line is empty, so it is unclear whether it takes an index. Remove it, or write a label such as "
            "'<unused>' there to keep the indices of the lines below."
        )
    if re.search(r"""["']: +[0-9]""", line):
        raise Error(f"{show(line)} looks like part of a dict. Remove what stands before and after the dict.")
    if re.match(r"(#|//) +\S", line):
        raise Error(f"{show(line)} would be a label and take an index. If it is a comment, remove it.")
    return _trimmed(line)


def _label_and_index(line: str) -> tuple[str, int]:
    row = line.rstrip(_BLANKS)
    before = row.rstrip("0123456789")
    index = row[len(before) :]
    if not 0 < len(index) < 10 or not before.endswith(tuple(_BLANKS)) or _TABLE_ROW.search(before.strip(_BLANKS)):
        raise Error(f"each line must hold a label and its index, or else each one label alone, not {show(line)}.")
    return _trimmed(before[:-1] or " "), int(index)


def _trimmed(label: str) -> str:
    """Without the blanks that editors leave around it. A label that is itself a blank stays."""
    return label.strip(_BLANKS) or label[0]


def read_tags(path: str) -> list[str]:
    """From one tag a line, or a list."""
    return tag_list(read_stored_tags(path), path)


def read_stored_tags(path: str) -> Any:
    if is_pickle(path):
        return read_pickle(path)
    text = read_text(path)
    return parse_literal(text, path) if is_literal(text) else list(filter(None, map(str.strip, text.split("\n"))))


def read_lengths(path: str) -> dict[str, int]:
    stored = read_stored_tags(path)
    if not isinstance(stored, Mapping) or not all(
        isinstance(tag, str) and type(length) is int and 0 <= length < 2**62 for tag, length in stored.items()
    ):
        raise Error(f"{path}: the file must hold a dict from tag to length, not {show(stored)}.")
    return dict(stored)


def tag_list(stored: object, path: str) -> list[str]:
    if not isinstance(stored, list | tuple) or not stored or not all(isinstance(tag, str) for tag in stored):
        raise Error(f"{path}: the file must list sequence tags, one a line, but holds {show(stored)}.")
    return list(stored)
