"""Decoding CTC scores, and scoring label sequences against references."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import groupby

import numpy as np
from numpy.typing import ArrayLike

from tflayers.errors import Error

__all__ = ["edit_distance", "error_rate", "greedy_ctc"]


def greedy_ctc(scores: ArrayLike, blank: int = -1) -> list[int]:
    """The best class of each frame of `scores` (time, classes), with repeats merged and then blanks removed.

    Logits, probabilities and their logarithms give the same result. A negative `blank` counts from the end.
    """
    scores = np.asarray(scores)
    if scores.ndim != 2:
        raise Error(f"greedy_ctc takes the scores of one sequence, of shape (time, classes), not {scores.shape}.")
    num_classes = scores.shape[1]
    if not -num_classes <= blank < num_classes:
        raise Error(f"the blank is class {blank}, but the scores have only {num_classes} classes.")
    return [label for label, _ in groupby(scores.argmax(axis=1).tolist()) if label != blank % num_classes]


def edit_distance(a: Iterable[object], b: Iterable[object]) -> int:
    """The fewest insertions, deletions and substitutions that turn `a` into `b`."""
    a, b = _items(a), _items(b)
    row = list(range(len(b) + 1))  # from the part of `a` seen so far to each prefix of `b`
    for i, item in enumerate(a, start=1):
        above, row = row, [i]
        for j, other in enumerate(b):
            row.append(above[j] if item == other else 1 + min(above[j], above[j + 1], row[j]))
    return row[-1]


def error_rate(hypotheses: Iterable[Iterable[object]], references: Iterable[Iterable[object]]) -> float:
    """The summed edit distances over the summed lengths of the references (at least 1). It can exceed 1."""
    found, wanted = [_items(seq) for seq in hypotheses], [_items(seq) for seq in references]
    if len(found) != len(wanted):
        raise Error(f"there are {len(found)} hypotheses for {len(wanted)} references. Give one for each.")
    return sum(map(edit_distance, found, wanted)) / max(sum(map(len, wanted)), 1)


def _items(seq: Iterable[object]) -> list[object]:
    return list(seq.tolist() if isinstance(seq, np.ndarray) else seq)  # NumPy's scalars are slow to compare
