"""`Transcript` and its words, from labels with times."""

from __future__ import annotations

import bisect
import itertools
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tflayers.datasets.text.spelling import Spelling
from tflayers.inference.transcription.joining import TimedLabel

# Chinese and Japanese are written without spaces. In UTF-8, this matches a character from U+3000 to U+9FFF
# with the punctuation after it, or else a word.
_WORD_OR_CHARACTER = rb"[\xe3-\xe9][\x80-\xbf]{2}(?:\xe3\x80.|\xef\xbc.)*|(?:(?![\xe3-\xe9])\S)+"


class Word(NamedTuple):
    """A word of a transcript: its `text`, its `start` and `end` in seconds, and its `confidence`.

    The confidence is from 0 to 1. It is the probability of the word's least certain label.
    """

    text: str
    start: float
    end: float
    confidence: float


@dataclass(frozen=True)
class Transcript:
    """What was said in one recording: its `text`, which `str` gives too, its `words`, and its `duration` in seconds.

    `words` is a list of `Word`, or None if the model gives no times.
    """

    text: str
    words: list[Word] | None
    duration: float

    def __str__(self) -> str:
        return self.text


def transcript_of(
    stretches: Sequence[Sequence[TimedLabel]], spelling: Spelling, duration: float, *, has_times: bool
) -> Transcript:
    """`stretches` are the labels between the pauses at which the recording was cut."""
    texts = [spelling.joined(spelling.names(one.label for one in labels)) for labels in stretches]
    if len(texts) > 1:
        texts = [text.strip() for text in texts if text.strip()]
    by_character = counts_characters(spelling)
    words = [word for labels in stretches for word in words_of(labels, spelling, duration, by_character)]
    return Transcript(("" if by_character else " ").join(texts), words if has_times else None, duration)


def counts_characters(spelling: Spelling) -> bool:
    """Without a space, each character of Chinese or Japanese counts as a word, while letters spell one together."""
    if spelling.units != "characters" or spelling.space is not None:
        return False
    return any(len(label) == 1 and unicodedata.east_asian_width(label) == "W" for label in spelling.labels)


def splits_words(spelling: Spelling, before: int, after: int) -> bool:
    return spelling.written(before)[-1:].isspace() or spelling.written(after)[:1].isspace()


def words_of(labels: Sequence[TimedLabel], spelling: Spelling, duration: float, by_character: bool) -> Iterator[Word]:
    written = [spelling.written(one.label) + b" " * by_character for one in labels]
    ends, last_end = list(itertools.accumulate(map(len, written))), 0.0
    pattern = _WORD_OR_CHARACTER if spelling.units == "byte_pieces" else rb"\S+"
    for found in re.finditer(pattern, b"".join(written)):  # in bytes, because a label may be part of a character
        own = labels[bisect.bisect_right(ends, found.start()) : bisect.bisect_left(ends, found.end()) + 1]
        start = min(max(own[0].start, last_end), duration)
        last_end = min(max(own[-1].end, start), duration)
        confidence = min(one.probability for one in own)
        yield Word(found[0].decode(errors="replace"), round(start, 3), round(last_end, 3), round(confidence, 4))
