"""Label and word errors against the transcripts. An unknown label never counts as right."""

from __future__ import annotations

import unicodedata
from collections.abc import Sequence

from tflayers.datasets.base import Example
from tflayers.datasets.text.normalization import normalized_words
from tflayers.metrics import EditCounts, edit_counts
from tflayers.training.data_loader import DataLoader

LOST = "\0"  # stands for what the vocabulary lacked, and so matches nothing


class ErrorRates:
    """Sums over the sequences of one key. `end` is the label that stops a decoder, which is no word."""

    def __init__(self, loader: DataLoader, key: str, end: int | None, *, normalize: bool = False) -> None:
        self._words = normalized_words if normalize else _words
        self._loader, self.key, self._end = loader, key, end
        self.spelling = loader.spelling_of(key)
        self.labels, self.words = EditCounts(), EditCounts()
        self.last_words: tuple[list[str], list[str]] = [], []  # of the last hypothesis, and of its reference

    def text(self, labels: Sequence[int]) -> str:
        labels = self._without_end(labels)
        return self.spelling.text(labels) if self.spelling else " ".join(map(str, labels))

    def add(self, record: Example, hypothesis: Sequence[int]) -> EditCounts:
        """Returns this sequence's label errors."""
        found, (labels, text) = self._without_end(hypothesis), self._reference(record)
        counts = edit_counts(found, labels)
        self.labels += counts
        self.last_words = self._words(self.text(hypothesis)), self._words(text)
        self.words += edit_counts(*self.last_words)
        return counts

    def _reference(self, record: Example) -> tuple[list[int], str]:
        stored = record.arrays[self.key].tolist()
        labels, transcript = self._without_end(stored), self._loader.transcript(record, self.key)
        if (spelling := self.spelling) is None:
            return labels, self.text(stored)
        if transcript is not None and len(labels) < len(stored):
            transcript = transcript.rstrip().removesuffix(spelling.joined(spelling.names(stored[-1:])))
        if transcript is not None and _words(transcript) == _words(spelling.text(labels)):
            return labels, transcript  # which may itself say "<unk>"
        if transcript is None:
            content = spelling.content(labels)
            names = zip(content, spelling.names(content), strict=True)
            transcript = spelling.joined(LOST if label == spelling.unknown else name for label, name in names)
        return [-1 if label == spelling.unknown else label for label in labels], transcript

    def _without_end(self, labels: Sequence[int]) -> list[int]:
        return list(labels[:-1] if list(labels[-1:]) == [self._end] else labels)


def _words(text: str) -> list[str]:
    return unicodedata.normalize("NFC", text).split()
