"""What the columns of a manifest mean, in NeMo's, SpeechBrain's and most other tools' names."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

from tflayers.datasets.audio.corpus_entry import (
    MAX_SECONDS,
    WHOLE_FILE,
    CorpusEntry,
    FileFinder,
    Segment,
    seconds_of,
    tag_of,
)
from tflayers.datasets.audio.manifest_times import is_time_column, time_columns
from tflayers.errors import Error, listing, show

FILE_COLUMNS = "file audio_filepath path audio file_name filename wav_filename wav audio_path audio_file".split()
_TEXT_COLUMNS = ("text", "transcript", "transcription", "sentence", "wrd")
_TAG_COLUMNS = ("seq_name", "seq_tag", "tag", "id")
_MAX_PLAIN_SECONDS = 100  # a larger duration may be in milliseconds or samples, so the file is asked
_LOWEST_RATE = 4000
_SPACES = re.compile(r"[\s-]+")
_SIDES = {"A": (0,), "B": (1,)}  # of a telephone call
_CHECKED_FILE, _FILE_OR_ITS_START = Segment(kind="checked file"), Segment(kind="file or its start")


def column_name(cell: object) -> str:
    return _SPACES.sub("_", str(cell).strip().lower())


@functools.lru_cache(maxsize=256)
def columns_of(keys: tuple[Any, ...]) -> Columns:
    return Columns(keys)


class Columns:
    """Finds the columns once for all rows that have these keys."""

    def __init__(self, keys: Iterable[Any]) -> None:
        self._keys = by_name = {column_name(key): key for key in keys}
        self._is_speechbrain = by_name.keys() >= {"id", "duration", "wav"}
        self._is_nemo = "audio_filepath" in by_name
        self.file, self._tag = self._first(FILE_COLUMNS), self._first(_TAG_COLUMNS)
        self._text = self._first([*_TEXT_COLUMNS, *["words"] * self._is_speechbrain])
        self._offset, self._duration = by_name.get("offset"), by_name.get("duration")
        self._times = [key for key in by_name.values() if is_time_column(str(key))]
        self._other_times = [key for key in self._times if key not in (self._offset, self._duration)]

    def _first(self, names: Iterable[str]) -> Any:
        return next((self._keys[name] for name in names if name in self._keys), None)

    def entry(self, row: Mapping[Any, Any], find: FileFinder, place: str) -> CorpusEntry:
        file, text, tag = row.get(self.file), row.get(self._text), row.get(self._tag)
        if not isinstance(file, str) or not (file := file.strip()):
            raise Error(f"{place}: no audio file is named. Put its path under one of {listing(FILE_COLUMNS[:3])}.")
        if text is not None:
            if not isinstance(text, str):
                raise Error(f"{place}: the transcript must be a string, not {show(text)}.")
            text = " ".join(text.split())
        seconds, segment, unclear = self._part(row, place)
        if self._is_speechbrain and (side := _SIDES.get(str(row.get(self._keys.get("channel"))).strip())):
            segment = segment._replace(channels=side)
        if tag is None or not (tag := str(tag).strip()):
            tag = f"{tag_of(file)}@{segment.start}" if segment.start else tag_of(file)
        if unclear:
            times = time_columns({key: row[key] for key in unclear})
            return CorpusEntry(tag, find(file, place), text, place, seconds, segment, times)
        return CorpusEntry(tag, find(file, place), text, place, seconds, segment)

    def _part(self, row: Mapping[Any, Any], place: str) -> tuple[float | None, Segment, list[Any]]:
        """The duration, the part of the file, and the columns whose times can only be compared with the file's."""
        given = row.get(self._offset)
        offset, duration = _number(given), _number(row.get(self._duration))
        has_duration = 0 < duration < MAX_SECONDS
        if 0 <= offset < MAX_SECONDS:
            if has_duration:
                return duration, Segment(offset, offset + duration), []
            if offset and math.isnan(duration) and _is_filled(row.get(self._duration)):
                seconds_of(row[self._duration], "'duration'", place)
            return None, Segment(offset), [key for key in self._times if key != self._offset]
        if _is_filled(given) and str(given).strip("0:.,"):  # but 00:00 is the start in any unit
            seconds_of(given, "'offset'", place)
        if self._is_speechbrain and "start" in self._keys and (segment := self._in_samples(row, duration, place)):
            return duration, segment, []
        if not has_duration:
            return None, WHOLE_FILE, self._times
        if self._other_times and time_columns({key: row[key] for key in self._other_times}):
            return None, WHOLE_FILE, self._times
        if self._is_nemo:
            return duration, _FILE_OR_ITS_START, []
        if duration <= _MAX_PLAIN_SECONDS or self._is_speechbrain:
            return duration, _CHECKED_FILE, []
        return None, WHOLE_FILE, self._times

    def _in_samples(self, row: Mapping[Any, Any], duration: float, place: str) -> Segment | None:
        """SpeechBrain's part of a file. None for a row that may mean the whole file in another unit."""
        cells = [row.get(self._keys.get(name)) for name in ("start", "stop")]
        start, stop = map(_number, cells)
        if start.is_integer() and stop.is_integer() and start >= 0 and stop < 2**53 and 0 < duration < MAX_SECONDS:
            if start == stop:  # SpeechBrain then reads to the end
                return Segment(start, kind="samples")
            if stop - start > duration * _LOWEST_RATE:
                return Segment(start, stop, kind="samples")
        if start == 0 or not _is_filled(cells[0]):
            return None
        raise Error(
            f"{place}: 'start' and 'stop' must be whole numbers of samples that span the 'duration' in seconds, but "
            f"the three are {listing([*cells, row[self._duration]])}."
        )


def _is_filled(value: object) -> bool:
    return value is not None and bool(str(value).strip())


def _number(value: Any) -> float:
    try:
        return math.nan if value is None else float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan
