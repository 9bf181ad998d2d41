"""When each label is said, from the weights with which a decoder attends to the encoder's frames."""

from __future__ import annotations

import itertools

import numpy as np

from tflayers.datasets.base import Array

_KEPT = 0.05, 0.95  # quantiles


def monotonic_borders(weights: Array) -> Array:
    """Gives each row of `weights` (labels, frames) a run of frames, in order, so that those hold the most weight.

    Row n gets the frames from `borders[n]` to before `borders[n + 1]`, which may be none.
    """
    sums = np.cumsum(np.pad(weights.astype(np.float64), [(0, 0), (1, 0)]), axis=1)
    best, starts, frames = sums[0], [], np.arange(sums.shape[1])
    for row in sums[1:]:
        before = np.maximum.accumulate(gain := best - row)
        starts.append(np.maximum.accumulate(np.where(gain == before, frames, 0)))
        best = before + row
    borders = [frames[-1]]
    for start in reversed(starts):
        borders.append(start[borders[-1]])
    return np.array([0, *reversed(borders)])


def spans(weights: Array) -> list[tuple[int, int]]:
    """For each row, the first frame and the end of the part of its run that holds most of its weight."""
    found = []
    for row, (start, end) in zip(weights, itertools.pairwise(monotonic_borders(weights).tolist()), strict=True):
        sums = np.cumsum(row[start:end])
        first, last = np.searchsorted(sums, sums[-1] * np.array(_KEPT)).tolist() if end > start else (0, -1)
        found.append((start + first, start + last + 1))
    return found
