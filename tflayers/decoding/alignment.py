"""Forced alignment for CTC: the best path through a given label sequence."""

from __future__ import annotations

import math

import numpy as np

from tflayers.decoding.scorer import Array


def best_path(
    log_probs: Array, labels: Array, blank: int, *, merge_repeated: bool = True
) -> tuple[Array, float] | None:
    """The likeliest class of each frame among the paths that spell `labels`, and that path's log-probability.

    `log_probs` is (time, classes). None means that there is no such path.
    """
    states = np.full(2 * len(labels) + 1, blank, np.int32)
    states[1::2] = labels
    if not len(log_probs):
        return None if len(labels) else (states[:0], 0.0)
    # What it costs to stay in a state, to come from the one before, and to skip the blank before it.
    moves = np.zeros((3, len(states)))
    moves[2, ::2] = -math.inf
    if merge_repeated:
        moves[2, 3::2][labels[1:] == labels[:-1]] = -math.inf
    else:
        moves[0, 1::2] = -math.inf
    scores = np.full(len(states) + 2, -math.inf)  # two states that are never reached come first
    scores[2:4] = log_probs[0, states[:2]]
    taken = np.zeros((len(log_probs), len(states)), np.int8)
    for frame in range(1, len(log_probs)):
        candidates = np.stack([scores[2:], scores[1:-1], scores[:-2]]) + moves
        taken[frame] = candidates.argmax(axis=0)
        scores[2:] = candidates.max(axis=0) + log_probs[frame, states]
    state = len(states) - 1 - int(scores[-2] > scores[-1])
    if not math.isfinite(score := float(scores[state + 2])):
        return None
    path = np.empty(len(log_probs), np.int32)
    for frame in reversed(range(len(log_probs))):
        path[frame] = states[state]
        state -= int(taken[frame, state])
    return path, score
