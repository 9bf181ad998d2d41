"""CTC as a scorer of the next label, for joint decoding with an attention decoder (Watanabe et al., 2017)."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tflayers.decoding.scorer import NO_LABEL, Array, Scorer, Seqs
from tflayers.errors import Error

# No frame's log-probability counts as less. The running sums below would lose their precision otherwise.
_FLOOR = -1e4
# Factors below exp(_TINY) are left out of the matrix product, whose sums are exact to float64 from exp(_TRUSTED).
_TINY, _TRUSTED = -300.0, -250.0


class _Frames(NamedTuple):
    """One sequence, as (time, classes)."""

    log_probs: Array
    probs: Array


class _PrefixPaths(NamedTuple):
    """For each hypothesis. The last two have a column for each number of frames, from 0."""

    frames: list[_Frames]
    last: Array  # its last label
    prefix: Array  # the log-probability of all label sequences that start with it
    in_label: Array  # that of the paths that spell it, and end in its last label
    in_blank: Array


class CtcPrefixScorer(Scorer):
    """Scores a label by the probability, under a sequence's `"log_probs"`, of all texts that go on with it.

    So the scores of an ended hypothesis sum to its CTC log-probability. If CTC has a class for the end label, a text
    counts with that label after it and without, because the targets of its training may have been of either kind.
    """

    def __init__(self, classes: int, end_label: int, blank: int = -1) -> None:
        """`classes` and `end_label` are those of the search. Its labels have the same numbers in CTC."""
        self._classes, self._end, self._blank = classes, end_label, blank

    def initial_state(self, seqs: Seqs) -> _PrefixPaths:
        arrays = [np.asarray(seq["log_probs"]) for seq in seqs]
        if not -(own := arrays[0].shape[1]) <= self._blank < own:
            raise Error(f"the blank is class {self._blank}, but the scores have only {own} classes.")
        has_nan = np.array([np.isnan(one).any() for one in arrays])
        frames = [_frames(one[:0] if is_bad else one) for one, is_bad in zip(arrays, has_nan, strict=True)]
        in_blank = np.full((len(frames), 1 + max(len(one.probs) for one in frames)), -np.inf)
        in_blank[:, 0] = 0
        last = np.full(len(frames), NO_LABEL)
        in_blank[:, 1:] = _columns(frames, np.full(len(frames), self._blank), in_blank.shape[1] - 1).cumsum(axis=1)
        in_blank[has_nan] = -np.inf  # as in the other searches, such a sequence gets no hypothesis
        return _PrefixPaths(frames, last, np.zeros(len(frames)), np.full_like(in_blank, -np.inf), in_blank)

    def step(self, state: _PrefixPaths, labels: Array) -> tuple[Array, _PrefixPaths]:
        own = state.frames[0].probs.shape[1]
        # A label that CTC lacks comes only under the weight 0. It is taken as the blank, which no path spells.
        labels = np.where(labels < own, labels, self._blank % own)
        state = state if labels[0] == NO_LABEL else self._extended(state, labels)
        scores = np.full((len(labels), self._classes), -np.inf)
        either, shared = np.logaddexp(state.in_label, state.in_blank), min(own, self._classes)
        for frames, rows in _by_sequence(state.frames):
            scores[rows, :shared] = _summed(either[rows], frames)[:, :shared]
        # The same label again needs a blank in between.
        (rows,) = (state.last != NO_LABEL).nonzero()
        again = state.in_blank[:, :-1] + _columns(state.frames, state.last, either.shape[1] - 1, -np.inf)
        scores[rows, state.last[rows]] = _log_sum(again[rows])
        if (blank := self._blank % own) < self._classes:
            scores[:, blank] = -np.inf
        scores[:, self._end] = _whole(state)
        if self._end < own and self._end != blank:
            with_end = _whole(self._extended(state, np.full(len(labels), self._end)))
            scores[:, self._end] = np.logaddexp(scores[:, self._end], with_end)
        return scores - np.where(state.prefix > -np.inf, state.prefix, 0)[:, None], state

    def _extended(self, state: _PrefixPaths, labels: Array) -> _PrefixPaths:
        frames, width = state.frames, state.in_label.shape[1] - 1
        before = np.logaddexp(state.in_blank, np.where((labels == state.last)[:, None], -np.inf, state.in_label))
        before[labels == self._blank % frames[0].probs.shape[1]] = -np.inf
        own = _columns(frames, labels, width)
        is_real = np.arange(width) < _lengths(frames)[:, None]
        in_label = _staying(before, own)
        in_blank = _staying(in_label, _columns(frames, np.full(len(labels), self._blank), width))
        return _PrefixPaths(
            frames, labels, _log_sum(np.where(is_real, before[:, :-1] + own, -np.inf)), in_label, in_blank
        )


def log_likelihood(log_probs: Array, labels: list[int], blank: int) -> float:
    """That of exactly these labels, summed over all paths."""
    scorer = CtcPrefixScorer(log_probs.shape[1], blank, blank)
    state = scorer.initial_state([{"log_probs": log_probs}])
    for label in labels:
        state = scorer._extended(state, np.array([label]))
    return float(_whole(state)[0])


def _frames(log_probs: Array) -> _Frames:
    probs = np.exp(log_probs, out=np.zeros(log_probs.shape), where=log_probs > _TINY, dtype=np.float64)
    return _Frames(log_probs, probs)


def _lengths(frames: list[_Frames]) -> Array:
    return np.array([len(one.probs) for one in frames])


def _by_sequence(frames: list[_Frames]) -> list[tuple[_Frames, list[int]]]:
    groups: dict[int, tuple[_Frames, list[int]]] = {}
    for row, one in enumerate(frames):
        groups.setdefault(id(one), (one, []))[1].append(row)
    return list(groups.values())


def _columns(frames: list[_Frames], labels: Array, width: int, padding: float = 0) -> Array:
    """Each hypothesis's log-probability of its own label in each frame."""
    result = np.full((len(labels), width), padding, np.float64)
    for one, rows in _by_sequence(frames):
        result[rows, : len(one.probs)] = np.maximum(one.log_probs[:, labels[rows]].T, _FLOOR)
    return result


def _staying(entering: Array, log_probs: Array) -> Array:
    """Solves paths[t + 1] = (paths[t] + entering[t]) * probs[t] in logarithms, without a loop over the frames."""
    sums = log_probs.cumsum(axis=1)
    paths = np.full_like(entering, -np.inf)
    paths[:, 1:] = sums + np.logaddexp.accumulate(entering[:, :-1] - (sums - log_probs), axis=1)
    return paths


def _whole(state: _PrefixPaths) -> Array:
    """The log-probability of exactly each hypothesis's labels."""
    at = np.arange(len(state.last)), _lengths(state.frames)
    whole: Array = np.logaddexp(state.in_label[at], state.in_blank[at])
    return whole


def _summed(paths: Array, frames: _Frames) -> Array:
    """For each hypothesis and class, the log of the sum over t of paths[t] * probs[t]. It is one matrix product."""
    paths = paths[:, : len(frames.probs)]
    best = paths.max(axis=1, keepdims=True, initial=-np.inf)
    scaled = paths - np.where(best > -np.inf, best, 0)
    weights = np.exp(scaled, out=np.zeros_like(scaled), where=scaled > _TINY)
    (used,) = weights.any(axis=0).nonzero()
    window = slice(used[0], used[-1] + 1) if len(used) else slice(0)
    with np.errstate(divide="ignore"):
        sums: Array = np.log(weights[:, window] @ frames.probs[window])
    is_lost = (sums < _TRUSTED) & (best > -np.inf)
    for row in is_lost.any(axis=1).nonzero()[0]:
        # The term of the best frame is part of each sum, so frames far below the least of those terms add nothing.
        least = max(frames.log_probs[scaled[row].argmax(), is_lost[row]].min(), _FLOOR)
        (times,) = (scaled[row] > least + _TINY - _TRUSTED).nonzero()
        own = np.maximum(frames.log_probs[times][:, is_lost[row]].T, _FLOOR)
        sums[row, is_lost[row]] = _log_sum(scaled[row, times] + own)
    sums += best
    return sums


def _log_sum(terms: Array) -> Array:
    best = terms.max(axis=1, initial=-np.inf)
    with np.errstate(divide="ignore"):
        total: Array = best + np.log(np.exp(terms - np.where(best > -np.inf, best, 0)[:, None]).sum(axis=1))
    return total
