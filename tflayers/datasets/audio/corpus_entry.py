"""One sequence of a corpus, as every layout's reader gives it."""

from __future__ import annotations

import math
import os
import re
import unicodedata
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, Literal, NamedTuple

from tflayers.datasets.text.files import composed
from tflayers.errors import Error, listing, show

MAX_SECONDS = 10**6
_PLACEHOLDER = re.compile(r"^(\$[\w.]+|\$?\{\w+\})[/\\]+")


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
    name = relative.replace("\\", "/").removeprefix("./")
    stem, _, ending = name.rpartition(".")
    return name if "/" in ending or stem[-1:] in "/" else stem


def find_file(file: str, folders: Sequence[str]) -> str | None:
    """In the first of `folders` that has it. The name may have been written on Windows or macOS."""
    slashed = file.replace("\\", "/")
    spellings = dict.fromkeys((file, slashed, composed(slashed), unicodedata.normalize("NFD", slashed)))
    return next(filter(os.path.isfile, (os.path.join(start, one) for start in folders for one in spellings)), None)


class FileFinder:
    """Finds the files that a manifest names. A placeholder such as SpeechBrain's `$data_root` is the first root."""

    def __init__(self, roots: Sequence[str]) -> None:
        self._roots, self._prefixes = roots, [os.path.join(root, "") for root in roots]
        self._last: tuple[str | None, str] = None, ""  # the segments of a file mostly follow each other

    def __call__(self, name: str, place: str) -> str:
        if name != self._last[0]:
            self._last = name, self._found(name, place)
        return self._last[1]

    def _found(self, name: str, place: str) -> str:
        if name.startswith(("$", "{")) and os.path.isfile(path := self._prefixes[0] + _PLACEHOLDER.sub("", name, 1)):
            return path
        for prefix in ("",) if name.startswith("/") else self._prefixes:  # the quick way, for a million lines
            if os.path.isfile(path := prefix + name):
                return path
        if found := find_file(_PLACEHOLDER.sub("", name, 1), self._roots):
            return found
        roots = listing(dict.fromkeys(root or "." for root in self._roots))
        raise Error(
            f"{place}: there is no file {show(name)}. Paths start at {roots}. For another folder, set 'data_root'."
        )


def seconds_of(value: Any, name: str, place: str) -> float:
    try:
        seconds = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        seconds = math.nan
    if not 0 <= seconds < MAX_SECONDS:
        raise Error(f"{place}: {name} must be in seconds, such as 1.25, not {show(value)}.")
    return seconds
