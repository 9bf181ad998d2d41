"""What the datasets of audio share: features and labels for a list of recordings."""

from __future__ import annotations

import zlib
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from tflayers.datasets.audio.audio_io import decode
from tflayers.datasets.audio.features import AudioOptions, Features
from tflayers.datasets.base import Array, Dataset, KeyInfo
from tflayers.datasets.common_options import IndexedOptions
from tflayers.datasets.description import DataDescription
from tflayers.datasets.ordering import Ints
from tflayers.datasets.text.label_store import LabelStore
from tflayers.datasets.text.vocabulary import Utf8ByteTargets, Vocabulary, VocabularyOptions, opened, post_processed
from tflayers.errors import Error, located, show
from tflayers.options import option


class RecordingOptions(IndexedOptions):
    paths = (*IndexedOptions.paths, "path", "segment_file")

    audio: AudioOptions | None = option("The features; None for no audio.", default={})
    targets: Vocabulary | VocabularyOptions | None = option("The vocabulary; None for no labels.", default=None)
    targets_post_process: Callable[[str], str] | None = option("Changes each transcript first.", default=None)
    segment_file: Any = option("Keeps only the tags that it lists.", default=None)

    @property
    def is_augmented(self) -> bool:
        return self.audio is not None and self.audio.pre_process is not None

    def idle(self) -> Iterable[str]:
        yield from super().idle()
        if self.targets is None:
            yield from self.left_idle("targets_post_process", "without 'targets'")

    def tag_files(self) -> dict[str, Any]:
        return {**super().tag_files(), "segment_file": self.segment_file}

    def description(self) -> DataDescription:
        spellings = {} if self.targets is None else {"classes": opened(self.targets).spelling}
        return DataDescription(spellings, {} if self.audio is None else {"data": Features(self.audio).settings()})

    def declared_keys(self) -> tuple[Mapping[str, KeyInfo], Mapping[str, Vocabulary]]:
        vocabularies = {} if self.targets is None else {"classes": opened(self.targets)}
        keys = {key: LabelStore(one.num_labels).info for key, one in vocabularies.items()}
        return ({} if self.audio is None else {"data": Features(self.audio).info}) | keys, vocabularies


class Recording(NamedTuple):
    tag: str
    file: str
    text: str | None
    seconds: float
    place: str
    """Where its transcript stands, for messages."""


class Recordings(Dataset):
    """The keys are "data" (features), "classes" (labels) and "orth" (the transcript's bytes). No audio is kept."""

    exact_lengths = False  # durations are rounded, and the user's functions may change them

    def __init__(self, recordings: Iterable[Recording], options: RecordingOptions) -> None:
        super().__init__()
        self._features = None if options.audio is None else Features(options.audio)
        vocabularies: dict[str, Vocabulary] = {}
        if options.targets is not None:
            vocabularies = {"classes": opened(options.targets), "orth": Utf8ByteTargets()}
        self._stores = {key: LabelStore(vocabulary.num_labels) for key, vocabulary in vocabularies.items()}
        self._tags: list[str] = []
        self._files: list[str] = []
        seconds = []
        for recording in recordings:
            self._add_labels(recording, vocabularies, options)
            self._tags.append(recording.tag)
            self._files.append(recording.file)
            seconds.append(recording.seconds)
        self._seconds = np.array(seconds, np.float64)
        keys = {key: store.info for key, store in self._stores.items()}
        if self._features is not None:
            keys = {"data": self._features.info, **keys}
        if not keys:
            raise Error("'audio' and 'targets' are both None, so there is nothing to read.")
        self.keys, self.vocabularies = keys, vocabularies
        self.labels = {"classes": vocabularies["classes"].labels} if vocabularies else {}
        self._rate = options.audio and options.audio.sample_rate
        self._rate_source = "'sample_rate' is"

    def _add_labels(self, one: Recording, vocabularies: Mapping[str, Vocabulary], options: RecordingOptions) -> None:
        if not vocabularies:
            return
        with located(f"{one.place}, sequence {show(one.tag)}"):
            if one.text is None:
                raise Error("there is no transcript. Add one, or set 'targets' to None.")
            text = post_processed(one.text, "targets_post_process", options.targets_post_process)
            for key, vocabulary in vocabularies.items():
                self._stores[key].append(vocabulary.get_seq(text))

    @abstractmethod
    def content(self, index: int) -> bytes:
        """The audio file of sequence `index`."""

    def __len__(self) -> int:
        return len(self._tags)

    def tag(self, index: int) -> str:
        return self._tags[index]

    def description(self) -> DataDescription:
        spellings = super().description().spellings
        if self._features is None or not len(self):
            return DataDescription(spellings)
        return DataDescription(spellings, {"data": self._features.settings(self._common_rate())})

    def transcript(self, index: int, key: str) -> str | None:
        if key not in self.vocabularies:
            return None
        return self.vocabularies[key].as_spelled(bytes(self._stores["orth"][index].tolist()).decode())

    def lengths(self, key: str) -> Ints:
        if self.known([key]) != ["data"] or self._features is None:
            return self._stores[key].lengths()
        if not len(self):
            return np.arange(0)
        rate = self._common_rate()
        return self._features.lengths(np.rint(self._seconds * rate).astype(np.int64), rate)

    def sorting_lengths(self) -> Ints:
        """Hundredths of a second, whatever the features are."""
        return (self._seconds * 100).astype(np.int64)

    def read(self, index: int, keys: Iterable[str]) -> dict[str, Array]:
        return self.read_in_epoch(index, keys, 1, 0)

    def read_in_epoch(self, index: int, keys: Iterable[str], epoch: int, seed: int) -> dict[str, Array]:
        return {
            key: self._audio(index, epoch, seed) if key == "data" else self._stores[key][index]
            for key in self.known(keys)
        }

    def _audio(self, index: int, epoch: int, seed: int) -> Array:
        assert self._features is not None
        tag, wanted = self._tags[index], self._common_rate()
        with located(self.origin(index)):
            samples, rate = decode(self.content(index))
            if rate != wanted:
                raise Error(other_rate(rate, f"{self._rate_source} {wanted}"))
            return self._features(samples, rate, tag, (seed, epoch, zlib.crc32(tag.encode(errors="replace"))))

    def _common_rate(self) -> int:
        if not self._rate:
            with located(self.origin(0)):
                self._rate, self._rate_source = decode(self.content(0))[1], f"{self._files[0]} has"
        return self._rate


def other_rate(rate: int, instead: str) -> str:
    return f"the sample rate is {rate} Hz, but {instead} Hz. Resample the files to one rate."
