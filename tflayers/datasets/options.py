"""Checks of option values that several parts of the package share."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from numbers import Integral
from typing import TypeAlias

from tflayers.errors import Error, show

PathName: TypeAlias = str | os.PathLike[str]
Files: TypeAlias = PathName | Sequence[PathName | Callable[[], PathName]] | Callable[[], PathName | Sequence[PathName]]


def whole_number(name: str, value: object, minimum: int = 1) -> int:
    """`value` as an int, or an error about the option `name`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise Error(f"{name} must be a whole number of at least {minimum}, not {show(value)}.")
    return int(value)


def file_entries(files: object) -> list[object]:
    """The paths and functions that a `files` option lists. No function is called."""
    entries = list(files) if isinstance(files, list | tuple) else [files]
    if not entries:
        raise Error("'files' is empty. Name at least one file; if the list comes from a pattern, nothing matched it.")
    for entry in entries:
        if not (isinstance(entry, str | os.PathLike) or callable(entry)):
            raise Error(f"'files' must be a path, a list of paths or a function that returns them, not {show(entry)}.")
    return entries


def file_paths(files: object) -> list[str]:
    """The paths that a `files` option stands for."""
    paths: list[str] = []
    for entry in file_entries(files):
        if isinstance(entry, str | os.PathLike):
            paths.append(os.fsdecode(entry))
        elif callable(entry):
            try:
                result = entry()
            except Error:
                raise
            except Exception as error:
                raise Error(f"the function given as 'files' raised {type(error).__name__}: {error}") from error
            paths += file_paths(result)
    return paths
