"""What each label adds to a word, and what a word that has only been begun may be worth."""

from __future__ import annotations

import functools
import re
from bisect import bisect_left
from collections.abc import Mapping, Sequence

import numpy as np

from tflayers.decoding.scorer import Array

_PART = re.compile(rb"( *)([^ ]+ ?|$)")


class LabelLetters:
    """Each label's text in UTF-8, as *parts*: whether a space comes first, and the letters up to the next space.

    Letters that end a word keep the space after them. Nearly all labels have one part.
    """

    def __init__(self, texts: Sequence[bytes]) -> None:
        self.parts = [
            [(bool(space), letters) for space, letters in _PART.findall(text) if space or letters] or [(False, b"")]
            for text in texts
        ]
        self.with_several_parts = [label for label, parts in enumerate(self.parts) if len(parts) > 1]
        self.starts_word = np.array([parts[0][0] for parts in self.parts])
        self.lengths = np.array([len(parts[0][1]) for parts in self.parts])
        self.by_letters: dict[bytes, list[int]] = {}
        for label, parts in enumerate(self.parts):
            self.by_letters.setdefault(parts[0][1], []).append(label)


class PrefixTree:
    """Gives a prefix the highest value of the words that start with it, and the empty prefix 0.

    A prefix of no word gets `outside`, and `per_letter` for each of its bytes. The tree is a sorted list, in which a
    prefix's words are neighbours, so that it takes no time to build.
    """

    def __init__(self, values: Mapping[bytes, float], outside: float, per_letter: float = 0.0) -> None:
        self._words = sorted(word + b" " for word in values)
        self._values = np.array([values[word[:-1]] for word in self._words])
        self._outside, self._per_letter = outside, per_letter
        self.value = functools.lru_cache(2**17)(self._value)

    def _value(self, prefix: bytes) -> float:
        if not prefix:
            return 0.0
        first, end = self._range(prefix)
        if first == end:
            return self._outside + self._per_letter * len(prefix)
        return self._inside(prefix, float(self._values[first:end].max()))

    def _inside(self, prefix: bytes, highest: float) -> float:
        return highest

    def _range(self, prefix: bytes) -> tuple[int, int]:
        first = bisect_left(self._words, prefix)
        return first, bisect_left(self._words, prefix + b"\xff", first)  # a byte that UTF-8 never uses

    def row(self, prefix: bytes, labels: LabelLetters) -> Array:
        """The value of `prefix` with each label's letters after it."""
        row: Array = self._outside + self._per_letter * (labels.lengths + len(prefix))
        (first, end), at = self._range(prefix), len(prefix)
        tried = set(labels.by_letters) if end - first > len(labels.by_letters) else {b""}
        if end - first <= len(labels.by_letters):
            tried.update(word[at : stop + 1] for word in self._words[first:end] for stop in range(at, len(word)))
        for letters in tried & labels.by_letters.keys():
            row[labels.by_letters[letters]] = self.value(prefix + letters)
        return row


class ProgressTree(PrefixTree):
    """Gives a prefix the largest share of a word that it spells, and 0 if it starts no word."""

    def __init__(self, words: Sequence[bytes]) -> None:
        super().__init__({word: 1 / len(word) for word in words}, 0.0)

    def _inside(self, prefix: bytes, highest: float) -> float:
        return min(highest * len(prefix), 1.0)
