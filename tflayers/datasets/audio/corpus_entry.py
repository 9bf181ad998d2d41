"""One sequence of a corpus, as every layout's reader gives it."""

from __future__ import annotations

import math
import os
import unicodedata
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

from tflayers.datasets.text.files import composed
from tflayers.errors import Error, show

MAX_SECONDS = 10**6


class Segment(NamedTuple):
    """A part of a file. Without an `end` it reaches to the file's, and without `channels` it averages all."""

    start: float = 0.0
    end: float | None = None
    channels: tuple[int, ...] = ()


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


def find_file(file: str, folders: Sequence[str]) -> str | None:
    """In the first of `folders` that has it. The name may have been written on Windows or macOS."""
    slashed = file.replace("\\", "/")
    spellings = dict.fromkeys((file, slashed, composed(slashed), unicodedata.normalize("NFD", slashed)))
    return next(filter(os.path.isfile, (os.path.join(start, one) for start in folders for one in spellings)), None)


def seconds_of(value: Any, name: str, place: str) -> float:
    try:
        seconds = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        seconds = math.nan
    if not 0 <= seconds < MAX_SECONDS:
        raise Error(f"{place}: {name} must be in seconds, such as 1.25, not {show(value)}.")
    return seconds
