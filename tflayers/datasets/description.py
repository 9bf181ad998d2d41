"""What a dataset's numbers mean: the names of its labels, and the settings that made its audio features."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from tflayers.datasets.text.spelling import Spelling
from tflayers.errors import show
from tflayers.fingerprint import same_fingerprint

if TYPE_CHECKING:
    from tflayers.datasets.text.vocabulary import Vocabulary

POST_PROCESS = "post_process"
KNOWN_POST_PROCESSES = "post_processes"


@dataclass(frozen=True)
class DataDescription:
    """By data key."""

    spellings: Mapping[str, Spelling] = field(default_factory=dict)
    audio: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    any_rate: frozenset[str] = field(default=frozenset(), compare=False)
    """The keys whose audio is resampled to the model's rate. Their "sample_rate" is only the first file's."""
    starts: Mapping[str, int] = field(default_factory=dict)
    """For a key that holds another one's labels one step later, the label that it starts with."""

    @classmethod
    def of_labels(cls, names: Mapping[str, Sequence[str]], vocabularies: Mapping[str, Vocabulary]) -> DataDescription:
        named = {key: Spelling.of_names(labels) for key, labels in names.items() if labels and key not in vocabularies}
        return cls(named | {key: vocabulary.spelling for key, vocabulary in vocabularies.items()})

    @classmethod
    def of_parts(cls, parts: Mapping[str, DataDescription], data_map: Mapping[str, tuple[str, str]]) -> DataDescription:
        """`data_map` gives each key's part, and its key there."""
        return cls(
            {key: found for key, (name, own) in data_map.items() if (found := parts[name].spellings.get(own))},
            {key: audio for key, (name, own) in data_map.items() if (audio := parts[name].audio.get(own))},
            frozenset(key for key, (name, own) in data_map.items() if own in parts[name].any_rate),
            {key: parts[name].starts[own] for key, (name, own) in data_map.items() if own in parts[name].starts},
        )

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> DataDescription:
        spellings = {key: Spelling.from_json(entry) for key, entry in stored["labels"].items()}
        audio = {key: dict(settings) for key, settings in stored["audio"].items()}
        return cls(spellings, audio, starts={key: int(label) for key, label in stored.get("starts", {}).items()})

    def to_json(self) -> dict[str, Any]:
        labels = {key: one.to_json() for key, one in self.spellings.items()}
        return {"labels": labels, "audio": self.audio} | ({"starts": self.starts} if self.starts else {})

    def __or__(self, other: DataDescription) -> DataDescription:
        """Where both know a key's labels, or one of its audio settings, `other` wins."""
        spellings = dict(self.spellings)
        for key, spelling in other.spellings.items():
            own = spellings.get(key, spelling)
            knows_more = list(own.labels) == list(spelling.labels) and (spelling.is_guessed or own == spelling)
            if spelling.vocabulary is None and replace(own, is_guessed=False) == spelling:
                spelling = replace(spelling, vocabulary=own.vocabulary)  # a record has none, and saving needs it
            spellings[key] = own if knows_more else spelling
        audio = {key: {**self.audio.get(key, {}), **settings} for key, settings in other.audio.items()}
        any_rate = self.any_rate.difference(other.rates) | other.any_rate
        return DataDescription(spellings, {**self.audio, **audio}, any_rate, {**self.starts, **other.starts})

    @property
    def rates(self) -> dict[str, int]:
        return {key: settings["sample_rate"] for key, settings in self.audio.items() if "sample_rate" in settings}

    @property
    def frame_seconds(self) -> dict[str, float]:
        """The time from one frame to the next, for each key of audio."""
        shifts = {}
        for key, rate in self.rates.items():
            settings = self.audio[key]
            samples = int(settings["step_len"] * rate + 1e-9) if "step_len" in settings else 1
            shifts[key] = samples * settings.get("join_frames", 1) / rate
        return shifts

    def at_rates(self, rates: Mapping[str, int]) -> DataDescription:
        """That of the same dataset, once it is resampled where it takes any rate."""
        changed = {key: {**self.audio[key], "sample_rate": rates[key]} for key in self.any_rate.intersection(rates)}
        return replace(self, audio={**self.audio, **changed})

    def only(self, keys: Iterable[str]) -> DataDescription:
        return self.of_parts({"": self}, {key: ("", key) for key in keys})

    def beside(self, others: Sequence[DataDescription]) -> DataDescription:
        """Notes which `post_process` the other datasets of a run have. They may differ, as the training set's augments.

        Without others, nothing says what a dataset should have outside training, so it may have none.
        """
        audio = {}
        for key, own in self.audio.items():
            theirs = [other.audio[key].get(POST_PROCESS) for other in others if key in other.audio]
            audio[key] = {**own, KNOWN_POST_PROCESSES: [own.get(POST_PROCESS), *(theirs or [None])]}
        return replace(self, audio=audio)


def label_difference(expected: Sequence[str], found: Sequence[str]) -> str | None:
    """How `found` differs, in words that can follow "has"."""
    for index, (wanted, label) in enumerate(zip(expected, found, strict=False)):
        if wanted != label:
            return f"{show(label)} as label {index}, in place of {show(wanted)}"
    return None if len(expected) == len(found) else f"{len(found):,} labels, in place of {len(expected):,}"


def splitting_difference(expected: Spelling, found: Spelling) -> str | None:
    """Likewise, for vocabularies that split the same text into other labels."""
    if not (expected.is_guessed or found.is_guessed) and expected.units != found.units:
        return f"{found.units} as its units, in place of {expected.units}"
    return "other BPE merges" if expected.merges and found.merges not in (None, expected.merges) else None


def audio_differences(expected: Mapping[str, Any], found: Mapping[str, Any]) -> list[str]:
    """Likewise. A setting that only one of them knows does not count."""
    differences = [
        f"the audio setting {name!r} at {show(found[name])}, in place of {show(value)}"
        for name, value in expected.items()
        if name not in (POST_PROCESS, KNOWN_POST_PROCESSES) and found.get(name, value) != value
    ]
    known = expected.get(KNOWN_POST_PROCESSES)
    if known and POST_PROCESS in found and not any(same_fingerprint(one, found[POST_PROCESS]) for one in known):
        differences.append(f"another {POST_PROCESS!r} than the datasets of its training")
    return differences
