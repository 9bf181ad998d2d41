"""Columns that hold times in an unknown unit. They may describe the whole file, but a part of it is refused."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Mapping
from typing import Any

from tflayers.errors import Error, show

_STARTS, _ENDS = "start|begin|beginning|beg|offset|onset|tmin|xmin", "end|stop|finish|tmax|xmax"
_QUALIFIERS = (
    "(?:_|time|timestamp|segment|seg|utterance|utt|audio|wav|clip|speech|in|at|pos|t|ts"
    "|s|secs?|seconds?|ms|msecs?|millis|milliseconds?|samples?|frames?)*"
)
# A whole word such as "start" counts in any name. Vaguer words count only beside the qualifiers.
_KINDS = {
    "start": re.compile(rf"(.*_)?({_STARTS})(_.*)?|{_QUALIFIERS}({_STARTS}|from){_QUALIFIERS}|t0"),
    "end": re.compile(rf"(.*_)?({_ENDS})(_.*)?|{_QUALIFIERS}({_ENDS}|to|until|duration|dur){_QUALIFIERS}|t1"),
    "range": re.compile(r"segment|span|interval|range|times?|timestamps?|time_(range|span)"),
}
_LONGEST_NAME = 40
_NOT_OF_AUDIO = re.compile(r"(^|_)(date|day|year|chars?|tokens?|words?|text|answer|page|line)(_|$)")
_PAIR = re.compile(r"[\[(]?\s*([\d.:]+)\s*(?:,|-+>?|\s)\s*([\d.:]+)\s*[\])]?")
_TIME = re.compile(r"(?:(?:(\d+):)?(\d+):)?(-?\d+(?:[.,]\d*)?(?:e[-+]?\d+)?|\.\d+)\s*(?:m?s|sec)?")


def is_time_column(name: str) -> bool:
    return _kind(name) is not None


def time_columns(row: Mapping[Any, object]) -> dict[str, str]:
    """Those of the row that hold a time, under any usual name."""
    timed = ((str(name), str(value).strip()) for name, value in row.items() if _kind(str(name)))
    return {name: value for name, value in timed if re.search(r"\d", value)}


def check_starts(times: Mapping[str, str]) -> None:
    for name, value in times.items():
        start = _bounds(name, value)[0]
        if start is not None and _number(start) != 0:
            raise _refusal(name, value, "")


def ending_elsewhere(times: Mapping[str, str], samples: int, rate: int) -> Error | None:
    """The refusal for an end or duration that is not the file's."""
    for name, value in times.items():
        end = _bounds(name, value)[1]
        if end is not None and not _is_whole(end, samples / rate, rate):
            return _refusal(name, value, f", but the file has {samples / rate:.2f} seconds")
    return None


def _refusal(name: str, value: str, contrast: str) -> Error:
    return Error(
        f"{name!r} is {show(value)}{contrast}. Reading a part of a file is not supported in this form: AudioDataset "
        f"takes 'offset' and 'duration', both in seconds. If the whole file is meant, remove or rename {name!r}."
    )


@functools.lru_cache(maxsize=256)
def _kind(name: str) -> str | None:
    words = "_".join(re.findall(r"[a-z0-9]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()))
    if len(words) > _LONGEST_NAME or _NOT_OF_AUDIO.search(words):
        return None
    return next((kind for kind, pattern in _KINDS.items() if pattern.fullmatch(words)), None)


def _bounds(name: str, value: str) -> tuple[str | None, str | None]:
    kind = _kind(name)
    if "dur" in name.lower() and math.isnan(_number(value)):  # such as a spreadsheet's "#DIV/0!"
        return None, None
    if kind == "range":
        pair = _PAIR.fullmatch(value)
        return (pair[1], pair[2]) if pair else (None, None)
    return (value, None) if kind == "start" else (None, value)


def _number(text: str) -> float:
    if not (match := _TIME.fullmatch(text.lower())):
        return math.nan
    return 3600 * float(match[1] or 0) + 60 * float(match[2] or 0) + float(match[3].replace(",", "."))


def _is_whole(end: str, seconds: float, rate: int) -> bool:
    """Names seldom give the unit, so the file's length in seconds, milliseconds or samples will do."""
    number = _number(end)
    if number <= 0:  # the usual ways to say "unknown" and "to the end"
        return True
    tolerance = min(max(seconds / 10, 0.051), 0.15)  # for rounding, and for the delay of a codec
    whole_seconds = re.fullmatch(r"[\d:]+", end) and number == math.floor(seconds)
    # A little beyond the end is the whole file too. Far beyond it, the number is in another unit.
    in_seconds = whole_seconds or seconds - tolerance <= number <= 2 * seconds + 1
    return bool(in_seconds) or any(abs(number / per_second - seconds) <= tolerance for per_second in (1000, rate))
