"""Scorers with a small state that can be compared, so that their scores can be cached."""

from __future__ import annotations

import abc
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tflayers.decoding.ngram import NgramModel
from tflayers.decoding.scorer import NO_LABEL, Array, Scorer, Scorers, Seqs, checked_scorers

NGRAM_SWING = 4.0
_CACHED_SCORES = 2**21
_WIDE_BEAM = 1000


def cached_rows(function: Callable[..., Array], classes: int) -> Callable[..., Array]:
    """Keeps the latest results, up to about 16 MB. They must not be changed."""
    return functools.lru_cache(_CACHED_SCORES // (classes + 50) + 8)(function)


class Automaton(Scorer):
    """A scorer that can also score one label of one hypothesis. A hypothesis's state is hashable."""

    start: Any
    usual_gain = 0.0
    """The most that one label usually adds. A search may skip a label that this would not bring into the beam."""
    swing = 0.0
    """How much it may soon change the distance between two hypotheses. A search keeps that much more of them."""

    def __init__(self, classes: int, end_label: int) -> None:
        self.classes, self.end_label = classes, end_label
        self._row = cached_rows(self.row, classes)

    @abc.abstractmethod
    def follow(self, state: Any, label: int) -> tuple[float, Any]:
        """The score of a label other than the end label, and the state after it."""

    @abc.abstractmethod
    def end(self, state: Any) -> float:
        """The score of the sentence's end."""

    @abc.abstractmethod
    def row(self, state: Any) -> Array:
        """What `follow` and `end` give, for all labels at once."""

    def total(self, labels: Sequence[int]) -> float:
        """The score of a whole sentence."""
        state, total = self.start, 0.0
        for label in labels:
            score, state = self.follow(state, label)
            total += score
        return total + self.end(state)

    def merged(self, weight: float, other: Automaton, other_weight: float) -> Automaton | None:
        """The weighted sum of the two, if that is faster than both."""
        return None

    def unbiased(self) -> Automaton:
        """The same final scores, without estimates that steer a narrow beam away from some hypotheses."""
        return self

    def initial_state(self, seqs: Seqs) -> list[Any]:
        return [self.start] * len(seqs)

    def step(self, state: list[Any], labels: Array) -> tuple[Array, list[Any]]:
        pairs = zip(state, labels.tolist(), strict=True)
        state = [one if label == NO_LABEL else self.follow(one, label)[1] for one, label in pairs]
        return np.array(list(map(self._row, state))), state


def for_beam(scorers: Scorers, beam_size: int) -> Scorers:
    """A beam that could hold every pair of labels is meant to find the best score, so nothing may steer it away."""
    return [
        (one.unbiased() if isinstance(one, Automaton) and beam_size >= min(one.classes**2, _WIDE_BEAM) else one, weight)
        for one, weight in checked_scorers(scorers)
    ]


class _WeightedSum:
    def __init__(self, parts: Sequence[tuple[Automaton, float]]) -> None:
        self._parts, self.start = parts, tuple(part.start for part, _ in parts)
        self.usual_gain = sum(max(weight, 0) * part.usual_gain for part, weight in parts)

    def follow(self, states: tuple[Any, ...], label: int) -> tuple[float, tuple[Any, ...]]:
        total, after = 0.0, []
        for (part, weight), state in zip(self._parts, states, strict=True):
            score, state = part.follow(state, label)
            total += weight * score if score > -math.inf else score
            after.append(state)
        return total, tuple(after)

    def end(self, states: tuple[Any, ...]) -> float:
        scores = [(part.end(state), weight) for (part, weight), state in zip(self._parts, states, strict=True)]
        return sum(weight * score if score > -math.inf else score for score, weight in scores)


def weighted_sum(scorers: Sequence[tuple[Automaton, float]]) -> Automaton | _WeightedSum:
    """What has `start`, `usual_gain`, `follow` and `end` for all of them."""
    parts: list[tuple[Automaton, float]] = []
    for scorer, weight in scorers:
        if not weight:
            continue
        if parts and (both := parts[-1][0].merged(parts[-1][1], scorer, weight)):
            parts[-1] = both, 1.0
        elif scaled := scorer.merged(weight, scorer, 0.0):
            parts.append((scaled, 1.0))
        else:
            parts.append((scorer, weight))
    return parts[0][0] if len(parts) == 1 and parts[0][1] == 1 else _WeightedSum(parts)


class LabelNgramScorer(Automaton):
    """An n-gram model whose words are the labels. A state is one of its contexts."""

    swing = NGRAM_SWING

    def __init__(self, lm: NgramModel, words: list[int | None], end_label: int) -> None:
        """`words` has each label's word in `lm`, or None if the label is no part of the text."""
        super().__init__(len(words), end_label)
        self._lm, self._words, self.start = lm, words, lm.start
        self._silent = [label for label, word in enumerate(words) if word is None and label != end_label]
        self._used, self._columns = np.unique([lm.end if word is None else word for word in words], return_inverse=True)
        self._after = cached_rows(self._scores_after, len(self._used))

    def follow(self, state: int, label: int) -> tuple[float, int]:
        return (0.0, state) if (word := self._words[label]) is None else self._lm.score(state, word)

    def end(self, state: int) -> float:
        return self._lm.score(state, self._lm.end)[0]

    def row(self, state: int) -> Array:
        row: Array = self._after(state)[self._columns]
        row[self._silent] = 0
        return row

    def _scores_after(self, context: int) -> Array:
        words, log_probs, back_off, shorter = self._lm.listed_after(context)
        scores = self._after(shorter) + back_off if context else np.empty(len(self._used))
        places = self._used.searchsorted(words)
        is_used = self._used.take(places, mode="clip") == words
        scores[places[is_used]] = log_probs[is_used]
        return scores
