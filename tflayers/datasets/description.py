"""What a dataset's numbers mean: the names of its labels, and the settings that made its audio features."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from tflayers.datasets.text.spelling import Spelling
from tflayers.errors import show

if TYPE_CHECKING:
    from tflayers.datasets.text.vocabulary import Vocabulary


@dataclass(frozen=True)
class DataDescription:
    """Each field is a dict by data key."""

    spellings: Mapping[str, Spelling] = field(default_factory=dict)
    audio: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)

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
        )

    def __or__(self, other: DataDescription) -> DataDescription:
        """Where both know a key's labels, or one of its audio settings, `other` wins."""
        audio = {key: {**self.audio.get(key, {}), **settings} for key, settings in other.audio.items()}
        return DataDescription({**self.spellings, **other.spellings}, {**self.audio, **audio})

    def only(self, keys: Sequence[str]) -> DataDescription:
        return self.of_parts({"": self}, {key: ("", key) for key in keys})


def label_difference(expected: Sequence[str], found: Sequence[str]) -> str | None:
    """How `found` differs, in words that can follow "has"."""
    for index, (wanted, label) in enumerate(zip(expected, found, strict=False)):
        if wanted != label:
            return f"{show(label)} as label {index}, in place of {show(wanted)}"
    return None if len(expected) == len(found) else f"{len(found):,} labels, in place of {len(expected):,}"


def audio_differences(expected: Mapping[str, Any], found: Mapping[str, Any]) -> list[str]:
    """Likewise. A setting that only one of them knows does not count."""
    return [
        f"the audio setting {name!r} at {show(found[name])}, in place of {show(value)}"
        for name, value in expected.items()
        if found.get(name, value) != value
    ]
