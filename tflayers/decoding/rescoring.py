"""Scores that need a whole sentence. They rank the hypotheses that a search has found, and do not guide it."""

from __future__ import annotations

import abc
import math
from collections.abc import Callable, Sequence

import numpy as np

from tflayers.decoding.decoder import Hypothesis
from tflayers.decoding.scorer import Array, Scorer, Scorers


class SentenceScorer(Scorer):
    """During the search it gives 0 to each of the `classes`."""

    def __init__(self, classes: int) -> None:
        self._classes = classes

    def step(self, state: None, labels: Array) -> tuple[Array, None]:
        return np.zeros((len(labels), self._classes)), None

    @abc.abstractmethod
    def sentence_scores(self, sentences: Sequence[Sequence[int]]) -> list[float]: ...


def rescored(
    found: list[list[Hypothesis]], scorers: Scorers, divisor: Callable[[Hypothesis], int] = lambda _: 1
) -> list[list[Hypothesis]]:
    """The `scores` of a hypothesis end in those of `scorers`. `divisor` is that of length normalisation."""
    for place, (scorer, weight) in enumerate(scorers, -len(scorers)):
        if isinstance(scorer, SentenceScorer):
            scores = iter(scorer.sentence_scores([one.labels for beam in found for one in beam]))
            found = [[_with(one, place, next(scores) / divisor(one), weight) for one in beam] for beam in found]
            found = [sorted(beam, key=lambda one: math.inf if one.score is None else -one.score) for beam in found]
    return found


def _with(hypothesis: Hypothesis, place: int, score: float, weight: float) -> Hypothesis:
    scores = list(hypothesis.scores)
    scores[place] = score
    return hypothesis._replace(score=(hypothesis.score or 0) + weight * score, scores=tuple(scores))
