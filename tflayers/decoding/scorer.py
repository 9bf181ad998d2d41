"""`Scorer`, and the weighted sum of several scorers that a decoder searches with."""

from __future__ import annotations

import abc
import functools
import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tflayers.errors import Error, located, show
from tflayers.users_code import run_users_code

Array: TypeAlias = NDArray[Any]
Seqs: TypeAlias = Sequence[Mapping[str, Any]]
Scorers: TypeAlias = Sequence[tuple["Scorer", float]]

NO_LABEL = -1
ROW = "row in batch"  # the key under which a network's scorer notes which of its sequences one is


def log_softmax(scores: Array) -> Array:
    """Over the last axis. A row with NaN or infinity becomes NaN."""
    with np.errstate(invalid="ignore"):
        shifted: Array = scores - scores.max(axis=-1, keepdims=True)
        shifted -= np.log(np.exp(shifted).sum(axis=-1, keepdims=True))
    return shifted


class RowStates:
    """Moves the rows of a state, which has one for each hypothesis."""

    def reorder(self, state: Any, parents: Array) -> Any:
        """The state whose row i is row `parents[i]` of `state`. Rows may be repeated or left out."""
        return _map_rows(
            lambda rows: [rows[i] for i in parents.tolist()] if isinstance(rows, list) else rows[parents], state
        )

    def join(self, first: Any, second: Any) -> Any:
        """The rows of both states. CTC and transducers need it: a frame extends only some of the hypotheses."""
        return _map_rows(lambda a, b: a + b if isinstance(a, list) else np.concatenate([a, b]), first, second)


class Scorer(RowStates, abc.ABC):
    """Scores the next label of many hypotheses at once, as a language model or an attention decoder does.

    A state has one row for each hypothesis. It is an array, a list, None, or a dict or tuple of those. For any other
    kind, define `reorder` and `join` too.
    """

    def initial_state(self, seqs: Seqs) -> Any:
        """The state before the first step, with one row for each sequence."""
        return None

    @abc.abstractmethod
    def step(self, state: Any, labels: Array) -> tuple[ArrayLike, Any]:
        """Reads each hypothesis's last label, which is -1 at the first step, and must not change `state` in place.

        Returns the log-probabilities of the next label, as (hypotheses, classes), and the new state. -inf forbids a
        label. The column of the end label, or else that of the blank, scores the end of the sentence.
        """


def _map_rows(function: Callable[..., Any], *states: Any) -> Any:
    state = states[0]
    if isinstance(state, np.ndarray | list):
        return function(*states)
    if isinstance(state, dict):
        return {key: _map_rows(function, *(one[key] for one in states)) for key in state}
    if isinstance(state, tuple):
        parts = (_map_rows(function, *items) for items in zip(*states, strict=True))
        return getattr(state, "_make", tuple)(parts)  # a named tuple stays one
    if state is not None:
        raise Error(f"its state holds {show(state)}. Use an array or a list with a row for each hypothesis.")
    return None


def checked_scorers(scorers: object) -> Scorers:
    def is_pair(item: Any) -> bool:
        match item:
            case (Scorer(), numbers.Real() as weight):
                return math.isfinite(weight)
        return False

    if not isinstance(scorers, list | tuple) or not all(map(is_pair, scorers)):
        raise Error(f"'scorers' must list pairs of a Scorer and its weight, as in [(lm, 0.5)], not {show(scorers)}")
    return scorers


class WeightedScorers:
    """The scorers' states and scores for the hypotheses of a search. It starts with one for each sequence."""

    def __init__(self, scorers: Scorers, seqs: Seqs, classes: int | None = None) -> None:
        self._scorers = [scorer for scorer, _ in checked_scorers(scorers)]
        self._weights, self._classes = [float(weight) for _, weight in scorers], classes
        self._states: list[Any] = [None] * len(scorers)
        self._next: list[Array] = [np.empty(0)] * len(scorers)  # each scorer's log-probabilities of the next label
        self._sums = np.zeros((len(seqs), len(scorers)))  # each scorer's total for the labels so far
        for index in range(len(scorers)):
            self._run(self._start, index, seqs)

    def __len__(self) -> int:
        return len(self._scorers)

    def next_scores(self) -> Array:
        """The weighted log-probabilities of the next label: (hypotheses, classes)."""
        return functools.reduce(np.add, map(_weighted, self._next, self._weights))

    def sums_with(self, rows: Array, labels: Array | int) -> Array:
        """Each scorer's own total for these hypotheses, with one more label: (hypotheses, scorers)."""
        sums: Array = self._sums[rows]
        for index, log_probs in enumerate(self._next):
            sums[:, index] += log_probs[rows, labels]
        return sums

    def total(self, sums: Array) -> Array:
        """The weighted sum over the scorers."""
        return sum(map(_weighted, sums.T, self._weights), np.zeros(len(sums)))

    def advance(self, parents: Array, labels: Array | None = None) -> None:
        """Makes hypothesis i that of `parents[i]`, extended by `labels[i]` unless that is `NO_LABEL`."""
        if not self._scorers or not len(parents):
            self._sums = self._sums[parents]
            return
        labels = np.full(len(parents), NO_LABEL) if labels is None else labels
        (new,) = (labels != NO_LABEL).nonzero()
        extended, labels, order = parents[new], labels[new], parents.copy()
        order[new] = np.arange(len(self._sums), len(self._sums) + len(new))  # the new rows follow the old ones
        self._sums = np.concatenate([self._sums, self.sums_with(extended, labels)])[order]
        for index in range(len(self._scorers)):
            self._run(self._advance, index, extended, labels, order)

    def _run(self, method: Callable[..., tuple[Array, Any]], index: int, *arguments: Any) -> None:
        with located(f"the scorer {type(self._scorers[index]).__name__}"):
            self._next[index], self._states[index] = run_users_code("it", lambda: method(index, *arguments))

    def _start(self, index: int, seqs: Seqs) -> tuple[Array, Any]:
        scorer = self._scorers[index]
        return self._step(scorer, scorer.initial_state(seqs), np.full(len(seqs), NO_LABEL))

    def _advance(self, index: int, extended: Array, labels: Array, order: Array) -> tuple[Array, Any]:
        scorer, log_probs, state = self._scorers[index], self._next[index], self._states[index]
        if len(extended):
            new_log_probs, new_state = self._step(scorer, scorer.reorder(state, extended), labels)
            if len(extended) == len(order):
                return new_log_probs, new_state
            log_probs, state = np.concatenate([log_probs, new_log_probs]), scorer.join(state, new_state)
        return log_probs[order], scorer.reorder(state, order)

    def _step(self, scorer: Scorer, state: Any, labels: Array) -> tuple[Array, Any]:
        if not isinstance(result := scorer.step(state, labels), tuple) or len(result) != 2:
            raise Error(f"step() must return the log-probabilities and the new state, not {show(result)}")
        log_probs = np.asarray(result[0], np.float64)
        self._classes = self._classes or (log_probs.shape[-1] if log_probs.ndim else None)
        if log_probs.shape != (len(labels), self._classes):
            raise Error(
                f"step() must give scores of the shape {len(labels), self._classes}, not {log_probs.shape}: a row for "
                "each hypothesis, and a column for each class of the model, its end label or blank included."
            )
        if not log_probs.max() < math.inf:
            raise Error("step() gave NaN or +inf. To forbid a label, give it -inf.")
        return log_probs, result[1]


def _weighted(log_probs: Array, weight: float) -> Array:
    """A weight of 0 switches a scorer off. Under a negative one, what it forbids stays forbidden."""
    if weight > 0:
        return weight * log_probs
    return np.where(log_probs == -math.inf, log_probs, weight * log_probs) if weight else np.zeros_like(log_probs)
