"""What the datasets of audio share: features and labels for a list of recordings."""

from __future__ import annotations

import copy
import zlib
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any, TypeAlias

import numpy as np

from tflayers.datasets.audio.audio_io import resample
from tflayers.datasets.audio.audio_stream import Samples
from tflayers.datasets.audio.corpus_entry import CorpusEntry
from tflayers.datasets.audio.features import AudioOptions, Features
from tflayers.datasets.base import Array, Dataset, KeyInfo
from tflayers.datasets.common_options import IndexedOptions
from tflayers.datasets.description import DataDescription
from tflayers.datasets.ordering import Ints, seeded
from tflayers.datasets.text.label_store import LabelStore
from tflayers.datasets.text.spelling import Spelling
from tflayers.datasets.text.vocabulary import Utf8ByteTargets, Vocabulary, VocabularyOptions, opened, post_processed
from tflayers.errors import Error, located, show
from tflayers.options import Limit, option

_Speed: TypeAlias = Annotated[float, Limit("a factor from 0.5 to 2, such as 0.9", lambda x: 0.5 <= x <= 2)]


class RecordingOptions(IndexedOptions):
    paths = (*IndexedOptions.paths, "path", "segment_file")

    audio: AudioOptions | None = option("The features; None for no audio.", default={})
    targets: Vocabulary | VocabularyOptions | None = option("The vocabulary; None for no labels.", default=None)
    targets_post_process: Callable[[str], str] | None = option("Changes each transcript first.", default=None)
    segment_file: Any = option("Keeps only the tags that it lists.", default=None)
    speed_perturbation: tuple[_Speed, ...] = option("Training plays each sequence at one of these speeds.", default=())

    @property
    def is_augmented(self) -> bool:
        return self.audio is not None and bool(self.audio.pre_process or self.speed_perturbation)

    def idle(self) -> Iterable[str]:
        yield from super().idle()
        if self.targets is None:
            yield from self.left_idle("targets_post_process", "without 'targets'")
        if self.audio is None:
            yield from self.left_idle("speed_perturbation", "without 'audio'")

    def tag_files(self) -> dict[str, Any]:
        return {**super().tag_files(), "segment_file": self.segment_file}

    def description(self) -> DataDescription:
        spellings = {} if self.targets is None else {"classes": opened(self.targets).spelling}
        return _described(spellings, None if self.audio is None else Features(self.audio), None)

    def declared_keys(self) -> tuple[Mapping[str, KeyInfo], Mapping[str, Vocabulary]]:
        vocabularies = {} if self.targets is None else {"classes": opened(self.targets)}
        keys = {key: LabelStore(one.num_labels).info for key, one in vocabularies.items()}
        return ({} if self.audio is None else {"data": Features(self.audio).info}) | keys, vocabularies


def _described(spellings: Mapping[str, Spelling], features: Features | None, rate: int | None) -> DataDescription:
    if features is None:
        return DataDescription(spellings)
    any_rate = frozenset(() if features.options.sample_rate else ["data"])
    return DataDescription(spellings, {"data": features.settings(rate)}, any_rate)


class Recordings(Dataset):
    """The keys are "data" (features), "classes" (labels) and "orth" (the transcript's bytes). No audio is kept."""

    exact_lengths = False  # durations are rounded, and the user's functions may change them
    reads_in_parallel = True

    def __init__(self, recordings: Iterable[CorpusEntry], options: RecordingOptions) -> None:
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
            if vocabularies:
                self._add_labels(recording, vocabularies["classes"], options)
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
        self._speed_choices = options.speed_perturbation if options.audio else ()
        self._speeds: Array | None = None

    def _add_labels(self, one: CorpusEntry, vocabulary: Vocabulary, options: RecordingOptions) -> None:
        try:
            if one.text is None:
                raise Error("there is no transcript. Add one, or set 'targets' to None.")
            text = post_processed(one.text, "targets_post_process", options.targets_post_process)
            self._stores["classes"].append(vocabulary.get_seq(text))
            self._stores["orth"].append(text.encode(errors="replace"))
        except Error as error:  # `located` would spell out a million places that are never shown
            error.at(f"{one.place}, sequence {show(one.tag)}")
            raise

    @abstractmethod
    def samples(self, index: int, rate: int) -> Samples:
        """Those of sequence `index`, resampled to `rate`."""

    @abstractmethod
    def recorded_rate(self, index: int) -> int: ...

    def at_rates(self, rates: Mapping[str, int]) -> Dataset:
        if "data" not in rates or self._features is None or self._features.options.sample_rate:
            return self
        resampled = copy.copy(self)
        resampled._rate = rates["data"]
        return resampled

    def for_training(self, epoch: int, seed: int) -> Dataset:
        if not self._speed_choices or not len(self):
            return self
        self._common_rate()  # once, and not in each copy
        perturbed = copy.copy(self)
        perturbed._speeds = speeds = seeded(seed, epoch, len(self)).choice(self._speed_choices, len(self))
        perturbed._seconds = self._seconds / speeds
        return perturbed

    def __len__(self) -> int:
        return len(self._tags)

    def tag(self, index: int) -> str:
        return self._tags[index]

    def description(self) -> DataDescription:
        features = self._features if len(self) else None
        return _described(super().description().spellings, features, self._common_rate() if features else None)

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
        tag, rate = self._tags[index], self._common_rate()
        with located(self.origin(index)):
            samples = self.samples(index, rate)
            if self._speeds is not None:
                samples = resample(samples, rate * float(self._speeds[index]), rate)
            return self._features(samples, rate, tag, (seed, epoch, zlib.crc32(tag.encode(errors="replace"))))

    def _common_rate(self) -> int:
        if not self._rate:
            with located(self.origin(0)):
                self._rate = self.recorded_rate(0)
        return self._rate
