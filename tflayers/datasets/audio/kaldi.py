"""Kaldi's data folders: `wav.scp` and `text`, and optionally `segments`, `utt2dur` and `reco2file_and_channel`."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence

from tflayers.datasets.audio.corpus_entry import WHOLE_FILE, CorpusEntry, FileFinder, Segment, seconds_of
from tflayers.datasets.text.files import composed, filled_lines
from tflayers.errors import Error, show

KALDI_FILES = ("wav.scp", "text", "segments", "utt2dur", "reco2file_and_channel")
_SIDES = {"A": 0, "1": 0, "B": 1, "2": 1}  # of a telephone call


class _Table:
    """A file in which each line is an ID and its value."""

    def __init__(self, path: str, *, is_read: bool = True) -> None:
        self.path, self.rows = path, dict[str, tuple[int, str]]()
        for number, line in filled_lines(path) if is_read else ():
            key, *value = line.split(maxsplit=1)
            first, _ = self.rows.setdefault(composed(key), (number, "".join(value)))
            if first != number:
                raise Error(f"{path}, line {number}: the ID {show(key)} is also in line {first}. Make the IDs unique.")

    def __getitem__(self, key: str) -> str:
        return self.rows[key][1]

    def place(self, key: str) -> str:
        return f"{self.path}, line {self.rows[key][0]}"

    def check_all_in(self, other: _Table, what: str) -> None:
        if missing := [key for key in self.rows if key not in other.rows]:
            raise Error(
                f"{self.place(missing[0])}: {show(missing[0])} has no {what} in {other.path}, which lacks "
                f"{len(missing):,} of these {len(self.rows):,} IDs. Give both files the same IDs, as Kaldi's "
                "utils/fix_data_dir.sh does."
            )


def kaldi_entries(folder: str, roots: Sequence[str], *, with_text: bool) -> Iterator[CorpusEntry]:
    wav_scp, text, segments, utt2dur, sides = (os.path.join(folder, name) for name in KALDI_FILES)
    recordings = _Table(wav_scp)
    utterances = _Table(segments) if os.path.lexists(segments) else recordings
    if with_text and not os.path.lexists(text):
        raise Error(f"{text}: there is no such file. Put the transcripts in it, or set 'targets' to None.")
    texts, durations = _Table(text, is_read=with_text), _Table(utt2dur, is_read=os.path.exists(utt2dur))
    if with_text:
        utterances.check_all_in(texts, "transcript")
        texts.check_all_in(utterances, "audio")
    find, channels = FileFinder(roots), _channels(recordings, _Table(sides, is_read=os.path.exists(sides)))
    for tag in utterances.rows:
        place, recording, segment = utterances.place(tag), tag, WHOLE_FILE
        if utterances is not recordings:
            recording, segment = _segment(utterances[tag], place)
            if recording not in recordings.rows:
                raise Error(f"{place}: the recording {show(recording)} is not in {wav_scp}.")
        if recording in channels and not segment.channels:
            segment = segment._replace(channels=(channels[recording],))
        seconds = None if segment.end is None else segment.end - segment.start
        if seconds is None and tag in durations.rows:
            seconds = seconds_of(durations[tag], "the duration", durations.place(tag))
        transcript, place = (" ".join(texts[tag].split()), texts.place(tag)) if with_text else (None, place)
        file = _file(recordings[recording], find, recordings.place(recording))
        yield CorpusEntry(tag, file, transcript, place, seconds, segment)


def _channels(recordings: _Table, sides: _Table) -> dict[str, int]:
    """Of the recordings that share their file with the other side of a call. Any other file is one side already."""
    named = ((key, sides[key].split()[-1:]) for key in sides.rows if key in recordings.rows)
    channels = {key: _SIDES[side[0]] for key, side in named if side and side[0] in _SIDES}
    used = {(recordings[key], channel) for key, channel in channels.items()}
    return {key: channel for key, channel in channels.items() if (recordings[key], 1 - channel) in used}


def _file(name: str, find: FileFinder, place: str) -> str:
    if name.endswith("|") or name.startswith("|"):
        raise Error(
            f"{place}: {show(name)} is a piped command, and data never runs code. Give the audio file's path in its "
            "place: it may have any usual format and sample rate. If the command picks a channel, name that in "
            "'segments' or 'reco2file_and_channel'."
        )
    if re.search(r":\d+(\[.*\])?$", name):
        raise Error(
            f"{place}: {show(name)} is an offset into an ark file, which is not supported. Write the recordings to "
            "files of their own, for example with Kaldi's wav-copy."
        )
    return find(name, place)


def _segment(line: str, place: str) -> tuple[str, Segment]:
    fields = line.split()
    if len(fields) not in (3, 4) or not re.fullmatch(r"[0-9]{0,4}", "".join(fields[3:])):
        raise Error(
            f"{place}: a line holds an utterance's ID, a recording's ID, the start, the end and optionally the "
            f"number of a channel, but this one goes on with {show(line)}."
        )
    start = seconds_of(fields[1], "the start", place)
    end = None if re.fullmatch(r"-1(\.0*)?", fields[2]) else seconds_of(fields[2], "the end", place)
    if end is not None and end <= start:
        raise Error(f"{place}: the end {end:g} is not after the start {start:g}. For the recording's end, write -1.")
    return composed(fields[0]), Segment(start, end, tuple(map(int, fields[3:])))
