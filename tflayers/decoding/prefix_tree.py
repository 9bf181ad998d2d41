"""What each label adds to a word, and what a word that has only been begun may be worth."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

import numpy as np

from tflayers.decoding.scorer import Array

_PART = re.compile(rb"( *)([^ ]+ ?|$)")


class LabelLetters:
    """Each label's text in UTF-8, also as *parts*: whether a space comes first, and the letters up to the next space.

    Letters that end a word keep the space after them. Nearly all labels have one part.
    """

    def __init__(self, texts: Sequence[bytes]) -> None:
        self.texts = texts
        self.parts = [
            [(bool(space), letters) for space, letters in _PART.findall(text) if space or letters] or [(False, b"")]
            for text in texts
        ]
        self.with_several_parts = [label for label, parts in enumerate(self.parts) if len(parts) > 1]
        self.starts_word = np.array([parts[0][0] for parts in self.parts])
        self._letters = [parts[0][1] for parts in self.parts]
        self.continuing = [text if text and b" " not in text else None for text in texts]
        self.lengths = np.array(list(map(len, self._letters)))
        self._by_first_byte: dict[bytes, list[int]] = {}
        for label, letters in enumerate(self._letters):
            self._by_first_byte.setdefault(letters[:1], []).append(label)

    def words(self, labels: Sequence[int]) -> list[bytes]:
        return list(filter(None, b"".join(map(self.texts.__getitem__, labels)).split(b" ")))

    def values_after(self, prefix: bytes, tree: Mapping[bytes, float]) -> Array:
        """The value of `prefix` with each label's letters after it. NaN where no word starts so."""
        values = np.full(len(self._letters), np.nan)
        for first, labels in self._by_first_byte.items():
            if not prefix or prefix + first in tree:
                values[labels] = [tree.get(prefix + self._letters[label], np.nan) for label in labels]
        return values


def prefix_tree(values: Mapping[bytes, float]) -> dict[bytes, float]:
    """For each start of a word, the highest value of the words that start so. A whole word ends in a space."""
    tree: dict[bytes, float] = {}
    for word in sorted(values, key=values.__getitem__, reverse=True):
        value, prefix = values[word], word + b" "
        while prefix and prefix not in tree:
            tree[prefix], prefix = value, prefix[:-1]
    return tree
