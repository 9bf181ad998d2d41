"""The dataset over audio files on disk, found in a folder or listed in a manifest."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
from collections.abc import Iterator, Mapping
from typing import Any

from tflayers.datasets.audio.audio_io import measure, read_blocks, read_segment, recorded_rate
from tflayers.datasets.audio.audio_stream import Samples
from tflayers.datasets.audio.corpus import entries, files_read
from tflayers.datasets.audio.corpus_entry import CorpusEntry
from tflayers.datasets.audio.manifest_times import check_starts, ending_elsewhere
from tflayers.datasets.audio.recordings import RecordingOptions, Recordings
from tflayers.datasets.description import DataDescription
from tflayers.datasets.options import file_paths
from tflayers.errors import Error, located, show
from tflayers.options import option


class AudioFileOptions(RecordingOptions):
    path: Any = option("Give a folder of audio files, a manifest, or a list of these.")
    data_root: str | os.PathLike[str] | None = option("Where the paths in a manifest start.", default=None)

    @property
    def root(self) -> str | None:
        return None if self.data_root is None else os.fspath(self.data_root)

    def description(self) -> DataDescription:
        known = super().description()
        if not known.any_rate:
            return known
        listed = entries(file_paths(self.path, "path")[0], with_text=False, data_root=self.root)
        for entry in itertools.islice(listed, 1):
            with contextlib.suppress(Error):  # reading the dataset tells what is wrong
                return known.at_rates({"data": recorded_rate(entry.file)})
        return known

    def named_files(self) -> list[str]:
        files = super().named_files()
        for path in file_paths(self.path, "path"):
            with contextlib.suppress(Error):  # an unreadable folder must not hide the files that are known
                files.extend(files_read(path))
        return files


class AudioDataset(Recordings):
    def __init__(self, options: AudioFileOptions) -> None:
        self._working_folder = os.getcwd()  # it may change before the audio is read
        self._segments: list[tuple[Any, ...]] = []
        super().__init__(self._listed(options), options)
        self._listed_seconds = self._seconds  # at the speed of the recording

    def _listed(self, options: AudioFileOptions) -> Iterator[CorpusEntry]:
        measured = functools.lru_cache(1024)(_measured)  # a file may have many segments
        for path in file_paths(options.path, "path"):
            entry = None
            for entry in entries(path, with_text=options.targets is not None, data_root=options.root):
                if entry.seconds is None:
                    samples, rate = measured(entry.file)
                    if options.audio is not None and entry.times:
                        with located(entry.place):
                            _check_whole_file(entry.file, entry.times, samples, rate)
                    entry = entry._replace(seconds=max(samples / rate - entry.segment.start, 0))
                self._segments.append(tuple(entry.segment))  # the garbage collector skips plain tuples
                yield entry
            if entry is None:
                raise Error(f"{path}: there are no audio files in it, such as .wav, .flac or .mp3.")

    def samples(self, index: int, rate: int) -> Samples:
        path, (start, end, channels, kind) = self._path(index), self._segments[index]
        if kind == "samples":
            own_rate = recorded_rate(path)
            start, end = start / own_rate, end and end / own_rate
        elif kind != "seconds":
            seconds, (count, own_rate) = float(self._listed_seconds[index]), measure(path)
            if kind == "checked file":
                _check_whole_file(path, {"duration": f"{seconds:g}"}, count, own_rate)
            elif ending_elsewhere({"duration": repr(seconds)}, count, own_rate):
                end = seconds
        return read_segment(path, start, end, rate, channels)

    def recorded_rate(self, index: int) -> int:
        return recorded_rate(self._path(index))

    def _path(self, index: int) -> str:
        return os.path.join(self._working_folder, self._files[index])

    def origin(self, index: int) -> str:
        return f"{self._files[index]}, sequence {show(self.tag(index))}"


def _measured(file: str) -> tuple[int, int]:
    with located(file):
        return measure(file)


def _check_whole_file(file: str, times: Mapping[str, str], samples: int, rate: int) -> None:
    check_starts(times)
    if ending_elsewhere(times, samples, rate):
        with located(file):  # the header's length may be off, or the file truncated
            samples = sum(map(len, read_blocks(file)))
        if refusal := ending_elsewhere(times, samples, rate):
            raise refusal
