"""The dataset over audio files on disk, found in a folder or listed in a manifest."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
from collections.abc import Iterator
from typing import Any

from tflayers.datasets.audio.audio_io import measure, read_blocks, read_segment, recorded_rate
from tflayers.datasets.audio.audio_stream import Samples
from tflayers.datasets.audio.corpus_entry import CorpusEntry, Segment
from tflayers.datasets.audio.manifest_times import check_starts, ending_elsewhere
from tflayers.datasets.audio.manifests import AUDIO_ENDINGS, entries, files_read
from tflayers.datasets.audio.recordings import Recording, RecordingOptions, Recordings
from tflayers.datasets.description import DataDescription
from tflayers.datasets.options import file_paths
from tflayers.errors import Error, located, show
from tflayers.options import option


class AudioFileOptions(RecordingOptions):
    path: Any = option("Give a folder of audio files, a manifest, or a list of these.")

    def description(self) -> DataDescription:
        known = super().description()
        for entry in itertools.islice(entries(file_paths(self.path, "path")[0], with_text=False), len(known.any_rate)):
            with contextlib.suppress(Error):  # reading the dataset tells what is wrong
                return known.at_rates({"data": recorded_rate(entry.file)})
        return known

    def named_files(self) -> list[str]:
        files = super().named_files()
        for path in file_paths(self.path, "path"):
            with contextlib.suppress(Error):  # a broken line must not hide the files that are known
                files.extend(files_read(path))
        return files


class AudioDataset(Recordings):
    def __init__(self, options: AudioFileOptions) -> None:
        self._working_folder = os.getcwd()  # it may change before the audio is read
        self._segments: list[Segment] = []
        super().__init__(self._listed(options), options)

    def _listed(self, options: AudioFileOptions) -> Iterator[Recording]:
        measured = functools.lru_cache(1024)(_measured)  # a file may have many segments
        for path in file_paths(options.path, "path"):
            entry = None
            for entry in entries(path, with_text=options.targets is not None):
                seconds = entry.seconds
                if seconds is None:
                    samples, rate = measured(entry.file)
                    seconds = max(samples / rate - entry.segment.start, 0)
                    if options.audio is not None:
                        _check_whole_file(entry, samples, rate)
                self._segments.append(entry.segment)
                yield Recording(entry.tag, entry.file, entry.text, seconds, entry.place)
            if entry is None:
                raise Error(f"{path}: there are no audio files in it. Their names end in {', '.join(AUDIO_ENDINGS)}.")

    def samples(self, index: int, rate: int) -> Samples:
        start, end, channels = self._segments[index]
        return read_segment(self._path(index), start, end, rate, channels)

    def recorded_rate(self, index: int) -> int:
        return recorded_rate(self._path(index))

    def _path(self, index: int) -> str:
        return os.path.join(self._working_folder, self._files[index])

    def origin(self, index: int) -> str:
        return f"{self._files[index]}, sequence {show(self.tag(index))}"


def _measured(file: str) -> tuple[int, int]:
    with located(file):
        return measure(file)


def _check_whole_file(entry: CorpusEntry, samples: int, rate: int) -> None:
    with located(entry.place):
        check_starts(entry.times)
        if ending_elsewhere(entry.times, samples, rate):
            with located(entry.file):  # the header's length may be off, or the file truncated
                samples = sum(map(len, read_blocks(entry.file)))
            if refusal := ending_elsewhere(entry.times, samples, rate):
                raise refusal
