"""The dataset over audio files on disk, found in a folder or listed in a manifest."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Iterator
from typing import Any

from tflayers.datasets.audio.audio_io import decode, measure, read_bytes
from tflayers.datasets.audio.manifest_times import check_starts, ending_elsewhere
from tflayers.datasets.audio.manifests import AUDIO_ENDINGS, ManifestEntry, entries, files_read
from tflayers.datasets.audio.recordings import Recording, RecordingOptions, Recordings, other_rate
from tflayers.datasets.description import DataDescription
from tflayers.datasets.options import file_paths
from tflayers.errors import Error, located, show
from tflayers.options import option


class AudioFileOptions(RecordingOptions):
    path: Any = option("Give a folder of audio files, a manifest, or a list of these.")

    def description(self) -> DataDescription:
        """The files must have one sample rate, so the first one tells it."""
        known = super().description()
        for entry in itertools.islice(entries(file_paths(self.path, "path")[0], with_text=False), len(known.audio)):
            if "sample_rate" not in known.audio["data"] and os.path.isfile(entry.file):
                known |= DataDescription(audio={"data": {"sample_rate": measure(entry.file)[1]}})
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
        super().__init__(_measured(options), options)

    def content(self, index: int) -> bytes:
        return read_bytes(os.path.join(self._working_folder, self._files[index]))

    def origin(self, index: int) -> str:
        return f"{self._files[index]}, sequence {show(self.tag(index))}"


def _measured(options: AudioFileOptions) -> Iterator[Recording]:
    common_rate, source = options.audio and options.audio.sample_rate, "'sample_rate' is"
    for path in file_paths(options.path, "path"):
        entry = None
        for entry in entries(path, with_text=options.targets is not None):
            with located(entry.file):
                if not os.path.isfile(entry.file):  # opening a pipe would wait for ever
                    raise Error("this is a broken link, or no regular file.")
                samples, rate = measure(entry.file)
                if not common_rate:
                    common_rate, source = rate, f"{entry.file} has"
                if rate != common_rate and options.audio is not None:
                    raise Error(other_rate(rate, f"{source} {common_rate}"))
            if options.audio is not None:
                _check_whole_file(entry, samples, rate)
            yield Recording(entry.tag, entry.file, entry.text, samples / rate, entry.place)
        if entry is None:
            raise Error(f"{path}: there are no audio files in it. Their names end in {', '.join(AUDIO_ENDINGS)}.")


def _check_whole_file(entry: ManifestEntry, samples: int, rate: int) -> None:
    with located(entry.place):
        check_starts(entry.times)
        if ending_elsewhere(entry.times, samples, rate):
            with located(entry.file):  # the header's length may be off, or the file truncated
                samples = len(decode(read_bytes(entry.file))[0])
            if refusal := ending_elsewhere(entry.times, samples, rate):
                raise refusal
