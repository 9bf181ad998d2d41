"""A transcript as text, JSON, CTM or SRT."""

from __future__ import annotations

import json
import os
import re
import textwrap
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from tflayers.inference.transcription.transcript import Transcript, Word

JSON_VERSION = 1
_CJK = "[\u3000-\u9fff\uff00-\uff3f]"
_LINE_LENGTH = 42
_CUE_SECONDS, _CUE_PAUSE, _CUE_LINGERS = 6.0, 1.0, 0.5


def stem_of(path: str) -> str:
    return os.path.splitext(os.path.basename(path))[0]


def ctm_name(path: str) -> str:
    return re.sub(r"\s|^;", "_", stem_of(path))  # spaces separate the fields, and ";;" starts a comment


def _text(path: str, transcript: Transcript) -> str:
    fields = (" ".join(field.replace("\t", " ").splitlines()) for field in (path, transcript.text))
    return "\t".join(fields) + "\n"


def _json(path: str, transcript: Transcript) -> str:
    words = [
        {"word": word.text, "start": word.start, "end": word.end, "confidence": word.confidence}
        for word in transcript.words or ()
    ]
    entry = {"file": path, "duration": round(transcript.duration, 3), "text": transcript.text, "words": words}
    return json.dumps({"format_version": JSON_VERSION, **entry}, ensure_ascii=False) + "\n"


def _ctm(path: str, transcript: Transcript) -> str:
    return "".join(
        f"{ctm_name(path)} 1 {word.start:.3f} {word.end - word.start:.3f} {word.text} {word.confidence:.4f}\n"
        for word in transcript.words or ()
    )


def _srt(path: str, transcript: Transcript) -> str:
    space = " " * (" " in transcript.text)
    cues, blocks = list(_cues(transcript.words or [], space)), []
    for number, cue in enumerate(cues, 1):
        # CTC marks a word's labels with short peaks, which end before the word does.
        end = min(cue[-1].end + _CUE_LINGERS, cues[number][0].start if number < len(cues) else transcript.duration)
        lines = "\n".join(_lines(cue, space))
        blocks.append(f"{number}\n{_timestamp(cue[0].start)} --> {_timestamp(end)}\n{lines}\n\n")
    return "".join(blocks)


def _cues(words: Sequence[Word], space: str) -> Iterator[list[Word]]:
    cue: list[Word] = []
    for word in words:
        if cue and (
            word.start - cue[-1].end >= _CUE_PAUSE
            or word.end - cue[0].start > _CUE_SECONDS
            or len(_lines([*cue, word], space)) > 2
        ):
            yield cue
            cue = []
        cue.append(word)
    yield from [cue] * bool(cue)


def _lines(cue: Sequence[Word], space: str) -> list[str]:
    # Players would read "<unk>" as a tag, and an arrow as the next cue's times. SRT has no way to escape them.
    text = re.sub(r"<([^<>]*)>", r"[\1]", space.join(word.text for word in cue)).replace("-->", "->")
    text, count = re.subn(f"(?<={_CJK}) (?={_CJK})", "", text)
    return textwrap.wrap(text, _LINE_LENGTH, break_long_words=not space or count > 0, break_on_hyphens=False)


def _timestamp(seconds: float) -> str:
    minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds // 1000:02},{milliseconds % 1000:03}"


class TranscriptFormat(NamedTuple):
    ending: str
    write: Callable[[str, Transcript], str]
    """Takes the recording's path."""


TRANSCRIPT_FORMATS = {
    "text": TranscriptFormat(".txt", _text),
    "json": TranscriptFormat(".json", _json),
    "ctm": TranscriptFormat(".ctm", _ctm),
    "srt": TranscriptFormat(".srt", _srt),
}
