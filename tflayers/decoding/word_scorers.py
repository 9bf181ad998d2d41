"""Scorers of whole words, for a model whose labels spell them: a language model, a word list, phrases and counts."""

from __future__ import annotations

import abc
import math
from collections.abc import Collection, Mapping
from typing import Any, TypeAlias

import numpy as np

from tflayers.decoding.automaton import Automaton, cached_rows
from tflayers.decoding.ngram import NgramModel
from tflayers.decoding.prefix_tree import LabelLetters, PrefixTree, ProgressTree
from tflayers.decoding.scorer import Array

_State: TypeAlias = tuple[Any, bytes, float]
_Words: TypeAlias = tuple[bytes, ...]

_LOWEST_ESTIMATE = -25.0  # a word without a usable unigram may still have a bigram
_UNKNOWN_LETTER = -math.log(30)  # as if an unknown word's letters were drawn at random


class _WordScorer(Automaton):
    """Scores a word once it is complete. Until then a hypothesis holds an estimate, which is then taken back.

    A state has the context that the complete words leave, the letters since then, and that estimate.
    """

    _tree: PrefixTree

    def __init__(self, labels: LabelLetters, end_label: int, context: Any = None) -> None:
        super().__init__(len(labels.parts), end_label)
        self._labels, self._parts, self.start = labels, labels.parts, (context, b"", 0.0)
        self._tree_row = cached_rows(lambda tree, prefix: tree.row(prefix, labels), self.classes)

    @abc.abstractmethod
    def _word(self, context: Any, word: bytes) -> tuple[float, Any]:
        """The word's score, and the context after it."""

    def _end(self, context: Any) -> float:
        return 0.0

    def _estimate(self, context: Any, prefix: bytes) -> float:
        return self._tree.value(prefix)

    def _estimates(self, context: Any, prefix: bytes) -> Array:
        """With each label's letters after `prefix`."""
        return self._tree_row(self._tree, prefix)

    def follow(self, state: _State, label: int) -> tuple[float, _State]:
        context, prefix, held = state
        score = -held
        for starts_word, letters in self._parts[label]:
            if prefix and (starts_word or prefix[-1] == 32):
                word_score, context = self._word(context, prefix.rstrip(b" "))
                score, prefix = score + word_score, letters
            else:
                prefix += letters
        held = self._estimate(context, prefix)
        return score + held, (context, prefix, held if held > -math.inf else 0.0)

    def end(self, state: _State) -> float:
        context, prefix, held = state
        score, context = self._word(context, prefix.rstrip(b" ")) if prefix else (0.0, context)
        return score - held + self._end(context)

    def row(self, state: _State) -> Array:
        context, prefix, held = state
        score, after = self._word(context, prefix.rstrip(b" ")) if prefix else (0.0, context)
        row = self._estimates(after, b"") + (score - held)
        if prefix and not prefix.endswith(b" "):
            row = np.where(self._labels.starts_word, row, self._estimates(context, prefix) - held)
        for label in self._labels.with_several_parts:
            row[label] = self.follow(state, label)[0]
        row[self.end_label] = score - held + self._end(after)
        return row


class WordNgramScorer(_WordScorer):
    """An n-gram model of words. Within a word, the estimate is the best unigram of the words that start so."""

    def __init__(
        self,
        labels: LabelLetters,
        end_label: int,
        lm: NgramModel,
        ids: Mapping[bytes, int],
        expected: Collection[bytes],
    ) -> None:
        """`ids` has the words of `lm` as the labels spell them. The estimate goes by the `expected` words."""
        super().__init__(labels, end_label, lm.start)
        self._lm, self._ids, self._unknown = lm, ids, lm.unknown
        unigrams = np.maximum(lm.unigrams, _LOWEST_ESTIMATE).tolist()
        values = {word: unigrams[ids.get(word, lm.unknown)] for word in expected if lm.has_unknown or word in ids}
        self._tree = PrefixTree(values, unigrams[lm.unknown] if lm.has_unknown else -math.inf, _UNKNOWN_LETTER)

    def _word(self, context: int, word: bytes) -> tuple[float, int]:
        return self._lm.score(context, self._ids.get(word, self._unknown))

    def _end(self, context: int) -> float:
        return self._lm.score(context, self._lm.end)[0]


class WordCount(_WordScorer):
    """Counts each word at its first letter, where a language model starts to charge for it."""

    def __init__(self, labels: LabelLetters, end_label: int) -> None:
        super().__init__(labels, end_label)
        self._tree = PrefixTree({}, 1.0)

    def _word(self, context: None, word: bytes) -> tuple[float, None]:
        return 1.0, None


class UnknownLetters(_WordScorer):
    """Gives -1 for each byte of a word that is not known."""

    def __init__(self, labels: LabelLetters, end_label: int, known: Collection[bytes]) -> None:
        super().__init__(labels, end_label)
        self._known, self._tree = known, PrefixTree(dict.fromkeys(known, 0.0), 0.0, -1.0)

    def _word(self, context: None, word: bytes) -> tuple[float, None]:
        return 0.0 if word in self._known else -len(word), None


class WordList(_WordScorer):
    """Forbids all other words."""

    def __init__(self, labels: LabelLetters, end_label: int, words: Collection[bytes]) -> None:
        super().__init__(labels, end_label)
        self._words, self._tree = words, PrefixTree(dict.fromkeys(words, 0.0), -math.inf)

    def _word(self, context: None, word: bytes) -> tuple[float, None]:
        return 0.0 if word in self._words else -math.inf, None


class PhraseBoost(_WordScorer):
    """Gives each occurrence of a phrase its number of words. The estimate grows letter by letter.

    A context lists the starts of phrases that the words so far end with. The empty start is always among them.
    """

    def __init__(self, labels: LabelLetters, end_label: int, phrases: Collection[_Words]) -> None:
        super().__init__(labels, end_label, ((),))
        following: dict[_Words, list[bytes]] = {(): []}
        for phrase in phrases:
            for at, word in enumerate(phrase):
                following.setdefault(phrase[:at], []).append(word)
        self._phrases, self._trees = phrases, {start: ProgressTree(words) for start, words in following.items()}

    def _word(self, context: tuple[_Words, ...], word: bytes) -> tuple[float, tuple[_Words, ...]]:
        longer = [(*start, word) for start in context]
        earned = sum(len(words) for words in longer if words in self._phrases)
        return earned, (*(words for words in longer if words in self._trees), ())

    def _estimate(self, context: tuple[_Words, ...], prefix: bytes) -> float:
        if not prefix:
            return len(context[0])
        return max(len(start) + share if (share := self._trees[start].value(prefix)) else 0.0 for start in context)

    def _estimates(self, context: tuple[_Words, ...], prefix: bytes) -> Array:
        shares = np.array([self._tree_row(self._trees[start], prefix) for start in context])
        row: Array = np.where(shares > 0, shares + [[len(start)] for start in context], 0.0).max(axis=0)
        return row if prefix else np.where(self._labels.lengths, row, len(context[0]))
