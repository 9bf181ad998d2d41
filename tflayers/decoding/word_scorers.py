"""Scorers of whole words, for a model whose labels spell them: a language model, a word list, phrases and counts."""

from __future__ import annotations

import abc
import functools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from tflayers.decoding.automaton import NGRAM_SWING, Automaton, cached_rows
from tflayers.decoding.ngram import NgramModel
from tflayers.decoding.prefix_tree import LabelLetters, prefix_tree
from tflayers.decoding.scorer import Array

_State: TypeAlias = tuple[Any, bytes, float]
_Words: TypeAlias = tuple[bytes, ...]

_FORBIDDEN = -math.inf
_SPACE = ord(" ")
_LOWEST_ESTIMATE = -25.0  # a word without a usable unigram may still have a bigram
# What the look-ahead adds to the log-probability of <unk>, which is that of all unknown words together. Its letters
# count as if drawn at random. The amount for the word gave the fewest errors on the benchmark's data.
_UNKNOWN_WORD, _UNKNOWN_LETTER = -10.0, -math.log(30)


class _SpelledWords(Automaton):
    """Scores a word once it is complete. Until then a hypothesis holds an estimate, which is then taken back.

    A state has the context that the complete words leave, the letters since then, and that estimate.
    """

    def __init__(self, labels: LabelLetters, end_label: int, context: Any) -> None:
        super().__init__(len(labels.parts), end_label)
        self._labels, self._parts, self.start = labels, labels.parts, (context, b"", 0.0)
        self._scored_word = functools.lru_cache(2**12)(self._word)
        self._estimates = cached_rows(self._estimates_after, self.classes)

    @abc.abstractmethod
    def _word(self, context: Any, word: bytes) -> tuple[float, Any]:
        """The word's score, and the context after it."""

    def _end(self, context: Any) -> float:
        return 0.0

    @abc.abstractmethod
    def _estimate(self, context: Any, prefix: bytes) -> float: ...

    @abc.abstractmethod
    def _estimates_after(self, context: Any, prefix: bytes) -> Array:
        """With each label's letters after `prefix`."""

    def _row_of_estimates(self, context: Any, prefix: bytes) -> Array:
        return self._estimates(context, prefix)

    def follow(self, state: _State, label: int) -> tuple[float, _State]:
        context, prefix, held = state
        score = -held
        for starts_word, letters in self._parts[label]:
            if prefix and (starts_word or prefix[-1] == _SPACE):
                word_score, context = self._scored_word(context, prefix.rstrip(b" "))
                score, prefix = score + word_score, letters
            else:
                prefix += letters
        held = self._estimate(context, prefix)
        return score + held, (context, prefix, held if held > _FORBIDDEN else 0.0)

    def end(self, state: _State) -> float:
        context, prefix, held = state
        score, context = self._scored_word(context, prefix.rstrip(b" ")) if prefix else (0.0, context)
        return score - held + self._end(context)

    def row(self, state: _State) -> Array:
        context, prefix, held = state
        score, after = self._scored_word(context, prefix.rstrip(b" ")) if prefix else (0.0, context)
        row = self._row_of_estimates(after, b"") + (score - held)
        if prefix and prefix[-1] != _SPACE:
            row = np.where(self._labels.starts_word, row, self._row_of_estimates(context, prefix) - held)
        for label in self._labels.with_several_parts:
            row[label] = self.follow(state, label)[0]
        row[self.end_label] = score - held + self._end(after)
        return row

    def total(self, labels: Sequence[int]) -> float:
        context, total = self.start[0], 0.0
        for word in self._labels.words(labels):
            score, context = self._scored_word(context, word)
            total += score
        return total + self._end(context)


class Lexicon:
    """The words that a search expects. Its tree gives each start of a word the best unigram that it may become."""

    def __init__(self, words: Collection[bytes], lm: NgramModel | None, ids: Mapping[bytes, int]) -> None:
        """`ids` has the words of `lm` as the labels spell them."""
        self.words, self.lm, self.ids = words, lm, ids
        unigrams, unknown = (np.maximum(lm.unigrams, _LOWEST_ESTIMATE).tolist(), lm.unknown) if lm else ([0.0], 0)
        self.tree = prefix_tree({word: unigrams[ids.get(word, unknown)] for word in words})
        self.unknown_estimate = unigrams[unknown]


class WordScorer(_SpelledWords):
    """The weighted sum of what the words of a hypothesis get from a lexicon.

    The weights are those of the language model, of the number of words, and of minus the number of bytes in other
    words. `wary` weights a charge for other words that is only part of the estimate. `closed` forbids them.
    """

    def __init__(
        self,
        labels: LabelLetters,
        end_label: int,
        lexicon: Lexicon,
        *,
        lm: float = 0.0,
        count: float = 0.0,
        unknown: float = 0.0,
        wary: float = 0.0,
        closed: bool = False,
    ) -> None:
        self._lm = lexicon.lm if lm else None
        super().__init__(labels, end_label, self._lm.start if self._lm else 0)
        self._lexicon, self._tree, self._continuing = lexicon, lexicon.tree, labels.continuing
        self._lm_weight, self._count, self._unknown, self._wary, self._closed = lm, count, unknown, wary, closed
        is_closed = closed or (self._lm is not None and not self._lm.has_unknown)
        self._outside = _FORBIDDEN if is_closed else lm * lexicon.unknown_estimate + wary * _UNKNOWN_WORD + count
        self._per_letter = wary * _UNKNOWN_LETTER - unknown
        self.usual_gain, self.swing = max(count, 0.0), NGRAM_SWING * abs(lm) + abs(count)

    def merged(self, weight: float, other: Automaton, other_weight: float) -> Automaton | None:
        if not isinstance(other, WordScorer) or (other._lexicon, other._labels) != (self._lexicon, self._labels):
            return None
        return WordScorer(
            self._labels,
            self.end_label,
            self._lexicon,
            lm=weight * self._lm_weight + other_weight * other._lm_weight,
            count=weight * self._count + other_weight * other._count,
            unknown=weight * self._unknown + other_weight * other._unknown,
            wary=weight * self._wary + other_weight * other._wary,
            closed=self._closed or other._closed,
        )

    def unbiased(self) -> Automaton:
        if not self._wary:
            return self
        weights = {"lm": self._lm_weight, "count": self._count, "unknown": self._unknown}
        return WordScorer(self._labels, self.end_label, self._lexicon, closed=self._closed, **weights)

    def follow(self, state: _State, label: int) -> tuple[float, _State]:
        context, prefix, held = state
        letters = self._continuing[label]
        if letters is None or (prefix and prefix[-1] == _SPACE):
            return super().follow(state, label)
        # The same within a word, in half the time.
        prefix += letters
        if (unigram := self._tree.get(prefix)) is not None:
            estimate = self._lm_weight * unigram + self._count
        elif self._outside == _FORBIDDEN:
            return _FORBIDDEN, (context, prefix, 0.0)
        else:
            estimate = self._outside + self._per_letter * len(prefix)
        return estimate - held, (context, prefix, estimate)

    def _word(self, context: int, word: bytes) -> tuple[float, int]:
        score = self._count
        if word not in self._lexicon.words:
            if self._closed:
                return _FORBIDDEN, context
            score -= self._unknown * len(word)
        if self._lm is None:
            return score, context
        log_prob, context = self._lm.score(context, self._lexicon.ids.get(word, self._lm.unknown))
        return score + self._lm_weight * log_prob if log_prob > _FORBIDDEN else log_prob, context

    def _end(self, context: int) -> float:
        log_prob = self._lm.score(context, self._lm.end)[0] if self._lm else 0.0
        return self._lm_weight * log_prob if log_prob > _FORBIDDEN else log_prob

    def _estimate(self, context: int, prefix: bytes) -> float:
        # A word counts from its first letter, where the language model starts to charge for it.
        if (unigram := self._tree.get(prefix)) is not None:
            return self._lm_weight * unigram + self._count
        return self._outside + self._per_letter * len(prefix) if prefix else 0.0

    def _row_of_estimates(self, context: int, prefix: bytes) -> Array:
        return self._estimates(0, prefix)  # the same in any context

    def _estimates_after(self, context: int, prefix: bytes) -> Array:
        unigrams, lengths = self._labels.values_after(prefix, self._tree), self._labels.lengths + len(prefix)
        outside = np.where(lengths, self._outside + self._per_letter * lengths, 0.0)
        return np.where(np.isnan(unigrams), outside, self._lm_weight * unigrams + self._count)


class PhraseBoost(_SpelledWords):
    """Gives each occurrence of a phrase its number of words. The estimate grows letter by letter.

    A context lists the starts of phrases that the words so far end with, from the longest down to the empty one.
    """

    usual_gain = 1.0

    def __init__(self, labels: LabelLetters, end_label: int, phrases: Collection[_Words]) -> None:
        super().__init__(labels, end_label, ((),))
        following: dict[_Words, dict[bytes, float]] = {}
        for phrase in phrases:
            for at, word in enumerate(phrase):
                following.setdefault(phrase[:at], {})[word] = 1 / len(word)
        self._phrases, self.swing = phrases, max(map(len, phrases))
        self._trees = {
            start: {prefix: len(start) + min(share * len(prefix), 1) for prefix, share in prefix_tree(words).items()}
            | {b"": len(start)}
            for start, words in following.items()
        }

    def _word(self, context: tuple[_Words, ...], word: bytes) -> tuple[float, tuple[_Words, ...]]:
        longer = [(*start, word) for start in context]
        earned = sum(len(words) for words in longer if words in self._phrases)
        return earned, (*(words for words in longer if words in self._trees), ())

    def _estimate(self, context: tuple[_Words, ...], prefix: bytes) -> float:
        for start in context:
            if (estimate := self._trees[start].get(prefix)) is not None:
                return estimate
        return 0.0

    def _estimates_after(self, context: tuple[_Words, ...], prefix: bytes) -> Array:
        rows = [self._labels.values_after(prefix, self._trees[start]) for start in context]
        row: Array = np.fmax.reduce(rows, initial=0.0)
        return row
