"""LibriSpeech under the options of RETURNN's class for it: from its folders, or from zip files of them."""

from __future__ import annotations

import io
import os
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Self

import numpy as np

from tflayers.datasets.audio.audio_folders import walk
from tflayers.datasets.audio.audio_io import MAX_BYTES, decode, measure_file, readable
from tflayers.datasets.audio.audio_stream import Samples
from tflayers.datasets.audio.corpus_entry import CorpusEntry
from tflayers.datasets.audio.ogg_zip import Archive
from tflayers.datasets.audio.recordings import RecordingOptions, Recordings
from tflayers.datasets.common_options import EpochFilter
from tflayers.datasets.options import one_path
from tflayers.datasets.ordering import Ints
from tflayers.datasets.text.files import lines_of
from tflayers.datasets.text.vocabulary import post_processed
from tflayers.errors import Error, listing, located, show
from tflayers.options import PositiveInt, option

_TRANSCRIPTS = ".trans.txt"
_LINE = re.compile(r"(([0-9]{1,9})-([0-9]{1,9})-([0-9]{1,9}))(?:\s+(.*))?")
_UNITS = {"bpe": "BytePairEncoding", "chars": "CharacterTargets"}


class LibriSpeechFilter(EpochFilter):
    subdirs: tuple[str, ...] = option("Keeps only these parts, such as 'train-clean-100'.", default=())

    def tag_starts(self) -> tuple[str, ...]:
        return self.subdirs


class LibriSpeechOptions(RecordingOptions):
    path: Any = option("Give the folder that holds 'train-clean-100' and the other parts.")
    prefix: str = option("Give the start of the parts' names, such as 'train' or 'dev-clean'.")
    orth_post_process: Callable[[str], str] | None = option("Changes each transcript first.", default=None)
    use_zip: bool = option("Whether each part is a zip file.", default=False)
    use_ogg: bool = option("Whether the audio files end in .flac.ogg.", default=False)
    seq_tag_format: str = option("How a tag is made.", default="%(subdir)s-%(speaker)i-%(chapter)i-%(seq)04i")
    epoch_wise_filter: Mapping[tuple[PositiveInt | None, int | None], LibriSpeechFilter] | None = option(
        "Filters by (first epoch, last epoch).", default=None
    )

    @classmethod
    def parse(cls, value: Any) -> Self:
        """The options `bpe` and `chars` hold those of a vocabulary, which `targets` may choose by that name."""
        given = dict(value)
        units = {name: options for name in _UNITS if (options := given.pop(name, None)) is not None}
        targets: Any = given.get("targets") or next(iter(units), None)
        if units or isinstance(targets, str):
            if list(units) != [targets] or not isinstance(units[targets], Mapping):
                raise Error("give a vocabulary's options once: as 'targets', or as the 'bpe' or 'chars' that it names.")
            given["targets"] = {"class": _UNITS[targets], **units[targets]}
        return super().parse(given)

    @classmethod
    def conflicts(cls, given: Mapping[str, Any]) -> Iterable[str]:
        yield from super().conflicts(given)
        try:
            isinstance(form := given.get("seq_tag_format"), str) and _tag(form, "part", (1, 2, 3))
        except (LookupError, TypeError, ValueError):
            yield "'seq_tag_format' may hold %(subdir)s, %(speaker)i, %(chapter)i and %(seq)i."

    def part_paths(self) -> dict[str, str]:
        """By the part's name."""
        _, names, files = next(os.walk(root := one_path(self.path, "path")), (root, [], []))
        names = [file.removesuffix(".zip") for file in files if file.endswith(".zip")] if self.use_zip else names
        if not (chosen := sorted(name for name in names if name.startswith(self.prefix))):
            found = f" There are {listing(sorted(names))}." if names else " Are 'path' and 'use_zip' right?"
            raise Error(f"{root} holds no {'zip file' if self.use_zip else 'folder'} {self.prefix}*.{found}")
        return {name: os.path.join(root, name + ".zip" * self.use_zip) for name in chosen}

    def named_files(self) -> list[str]:
        files = super().named_files()
        for path in self.part_paths().values():
            names = () if self.use_zip else _Folder(path).names()
            files += [path, *(os.path.join(path, name) for name in names if name.endswith(_TRANSCRIPTS))]
        return files


def _tag(form: str, subdir: str, numbers: Iterable[int]) -> str:
    return form % dict(zip(("subdir", "speaker", "chapter", "seq"), (subdir, *numbers), strict=True))


class _Folder:
    """An unpacked part, with the methods of `Archive`."""

    def __init__(self, path: str) -> None:
        self.path, self._root = path, os.path.abspath(path)

    def names(self) -> list[str]:
        folders = ((os.path.relpath(folder, self._root), names) for folder, names in walk(self._root))
        return [posixpath.join(folder.replace(os.sep, "/"), name) for folder, names in folders for name in names]

    def member(self, name: str) -> Any:
        return readable(os.path.join(self._root, name))


class LibriSpeechCorpus(Recordings):
    def __init__(self, options: LibriSpeechOptions) -> None:
        parts = options.part_paths()
        subdirs = [name for rule in (options.epoch_wise_filter or {}).values() for name in rule.subdirs]
        if unknown := [name for name in subdirs if not any(part.startswith(name) for part in parts)]:
            raise Error(f"'subdirs' in 'epoch_wise_filter' names {unknown[0]!r}, but the parts are {listing(parts)}.")
        if subdirs and not options.seq_tag_format.startswith("%(subdir)s"):
            raise Error("'subdirs' in 'epoch_wise_filter' needs a 'seq_tag_format' that starts with %(subdir)s.")
        self._part_of: list[Archive | _Folder] = []
        self._characters: list[int] = []
        super().__init__(self._listed(options), options)

    def _listed(self, options: LibriSpeechOptions) -> Iterator[CorpusEntry]:
        is_zipped_ogg = options.use_zip and options.use_ogg
        for subdir, path in options.part_paths().items():
            part = Archive(path) if options.use_zip else _Folder(path)
            if not (lines := sorted(_transcripts(part, names := set(part.names())))):
                raise Error(f"{path}: there are no files *{_TRANSCRIPTS} with transcripts in it.")
            for numbers, stem, text, place in lines:
                file, seconds = f"{stem}.flac{'.ogg' * options.use_ogg}", 0.0
                with located(place):
                    if options.audio is not None:
                        if file not in names:
                            raise Error(f"there is no file {show(file)}. Is 'use_ogg' right?")
                        with located(file), part.member(file) as opened:
                            # Ogg's length is at its end, and each seek back in a zip unpacks the member again.
                            samples, rate = measure_file(io.BytesIO(opened.read()) if is_zipped_ogg else opened)
                        seconds = samples / rate
                    self._characters.append(len(text))
                    text = post_processed(text, "orth_post_process", options.orth_post_process)
                self._part_of.append(part)
                yield CorpusEntry(_tag(options.seq_tag_format, subdir, numbers), file, text, place, seconds)

    def sorting_lengths(self) -> Ints:
        """The characters of the transcripts, which RETURNN's `max_mean_len` counts for this class."""
        return np.array(self._characters, np.int64)

    def _decoded(self, index: int, rate: int | None) -> tuple[Samples, int]:
        with self._part_of[index].member(self._files[index]) as file:
            return decode(file.read(MAX_BYTES), rate)

    def samples(self, index: int, rate: int) -> Samples:
        return self._decoded(index, rate)[0]

    def recorded_rate(self, index: int) -> int:
        return self._decoded(index, None)[1]

    def origin(self, index: int) -> str:
        return f"{self._part_of[index].path}, sequence {show(self.tag(index))}"


def _transcripts(part: Archive | _Folder, names: Iterable[str]) -> Iterator[tuple[tuple[int, ...], str, str, str]]:
    """For each recording: its numbers, its file without the ending, its text, and where that stands."""
    for name in (name for name in names if name.endswith(_TRANSCRIPTS) and "/._" not in name):
        with located(part.path), part.member(name) as file:
            lines = [(number, line.strip()) for number, line in lines_of(file, name) if line.strip()]
        for number, line in lines:
            place = f"{part.path}/{name}, line {number}"
            if not (match := _LINE.fullmatch(line)):
                raise Error(f"{place}: a line starts with a name such as 19-198-0000, but this is {show(line)}.")
            stem, text = posixpath.join(posixpath.dirname(name), match[1]), " ".join((match[5] or "").split())
            yield tuple(map(int, match.group(2, 3, 4))), stem, text, place
