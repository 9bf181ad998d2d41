"""One sequence of a corpus, as every layout's reader gives it."""

from __future__ import annotations

import math
import os
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, Literal, NamedTuple

from tflayers.datasets.text.files import composed
from tflayers.errors import Error, listing, show

MAX_SECONDS = 10**6
_PLACEHOLDER = re.compile(r"(\$[\w.]+|\$?\{\w+\})[/\\]+")


class Segment(NamedTuple):
    """A part of a file. Without an `end` it reaches to the file's, and without `channels` it averages all."""

    start: float = 0.0
    end: float | None = None
    channels: tuple[int, ...] = ()
    kind: Literal["seconds", "samples", "checked file", "file or its start"] = "seconds"
    """The unit of the times. The last two stand for a row with only a duration, which the file must match, or which
    may also be that of the file's first part."""


WHOLE_FILE = Segment()


class CorpusEntry(NamedTuple):
    tag: str
    file: str
    text: str | None
    place: str
    """Where its transcript stands, for messages."""
    seconds: float | None = None
    """None if only the file can tell."""
    segment: Segment = WHOLE_FILE
    times: Mapping[str, str] = MappingProxyType({})
    """Further columns that say where in the file the sequence starts or ends."""


def tag_of(relative: str) -> str:
    return os.path.splitext(relative.replace("\\", "/").removeprefix("./"))[0]


def find_file(file: str, folders: Sequence[str]) -> str | None:
    """In the first of `folders` that has it. The name may have been written on Windows or macOS."""
    spellings: Iterable[str] = (file,)
    if "\\" in file or not file.isascii():
        slashed = file.replace("\\", "/")
        spellings = dict.fromkeys((file, slashed, composed(slashed), unicodedata.normalize("NFD", slashed)))
    for folder in folders:
        for spelling in spellings:
            if os.path.isfile(path := os.path.join(folder, spelling)):
                return path
    return None


class FileFinder:
    """Finds the files that a manifest names. A placeholder such as SpeechBrain's `$data_root` is the first root."""

    def __init__(self, roots: Sequence[str]) -> None:
        self._roots = roots
        self._last: tuple[str | None, str] = None, ""  # the segments of a file mostly follow each other

    def __call__(self, name: str, place: str) -> str:
        if name != self._last[0]:
            found = find_file(name, self._roots)
            if found is None and (placeholder := _PLACEHOLDER.match(name)):
                found = find_file(name[placeholder.end() :], self._roots[:1])
            if found is None:
                roots = listing(dict.fromkeys(root or "." for root in self._roots))
                raise Error(
                    f"{place}: there is no file {show(name)}. Paths start at {roots}. For another folder, set "
                    "'data_root'."
                )
            self._last = name, found
        return self._last[1]


def seconds_of(value: Any, name: str, place: str) -> float:
    try:
        seconds = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        seconds = math.nan
    if not 0 <= seconds < MAX_SECONDS:
        raise Error(f"{place}: {name} must be in seconds, such as 1.25, not {show(value)}.")
    return seconds
