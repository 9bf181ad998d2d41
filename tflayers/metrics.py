"""Decoding CTC scores, and scoring label sequences against references."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby

import numpy as np
from numpy.typing import ArrayLike

from tflayers.errors import Error

__all__ = ["EditCounts", "ctc_beam_search", "edit_counts", "edit_distance", "error_rate", "greedy_ctc"]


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


def ctc_beam_search(log_probs: ArrayLike, beam_size: int = 8) -> list[tuple[list[int], float]]:
    """The most probable label sequences and their log-probabilities, each summed over its paths, from the best down.

    `log_probs` is (time, classes), and the blank is the last class.
    """
    frames = np.asarray(log_probs, np.float64)
    if frames.ndim != 2 or not frames.shape[1] or beam_size < 1:
        raise Error(f"ctc_beam_search takes scores of shape (time, classes), not {frames.shape}, and a beam from 1.")
    # For each prefix: the paths that end in a blank, and those that end in its last label.
    beam: dict[tuple[int, ...], list[float]] = {(): [0.0, -math.inf]}
    # A label below these cannot start one of the best new prefixes.
    best_labels = np.argsort(-frames[:, :-1], axis=1)[:, : beam_size + 1]
    for frame, labels in zip(frames.tolist(), best_labels.tolist(), strict=True):
        labels = {*labels, *(prefix[-1] for prefix in beam if prefix)}
        grown: defaultdict[tuple[int, ...], list[float]] = defaultdict(lambda: [-math.inf, -math.inf])
        for prefix, (blank, label) in beam.items():
            either = _log_add(blank, label)
            grown[prefix][0] = either + frame[-1]
            if prefix:
                grown[prefix][1] = _log_add(grown[prefix][1], label + frame[prefix[-1]])
            for new in labels:
                longer = grown[(*prefix, new)]
                longer[1] = _log_add(longer[1], (blank if prefix[-1:] == (new,) else either) + frame[new])
        beam = dict(sorted(grown.items(), key=lambda item: -_log_add(*item[1]))[:beam_size])
    return [(list(prefix), total) for prefix, paths in beam.items() if (total := _log_add(*paths)) != -math.inf]


def _log_add(a: float, b: float) -> float:
    low, high = (a, b) if a < b else (b, a)
    return high if low == -math.inf else high + math.log1p(math.exp(low - high))


@dataclass(frozen=True)
class EditCounts:
    """The edits that turn references into hypotheses, and the references' length. They can be added."""

    substitutions: int = 0
    deletions: int = 0
    insertions: int = 0
    length: int = 0

    @property
    def errors(self) -> int:
        return self.substitutions + self.deletions + self.insertions

    @property
    def rate(self) -> float:
        return self.errors / max(self.length, 1)

    def __add__(self, other: EditCounts) -> EditCounts:
        return EditCounts(*(a + b for a, b in zip(vars(self).values(), vars(other).values(), strict=True)))


def edit_counts(hypothesis: Iterable[object], reference: Iterable[object]) -> EditCounts:
    """The fewest edits; among those, the most substitutions."""
    found, wanted = _items(hypothesis), _items(reference)
    row = [(j, j) for j in range(len(wanted) + 1)]  # all edits, and the deletions among them
    for i, item in enumerate(found, start=1):
        above, row = row, [(i, 0)]
        for j, other in enumerate(wanted):
            kept = above[j][0] + (item != other), above[j][1]
            row.append(min(kept, (above[j + 1][0] + 1, above[j + 1][1]), (row[j][0] + 1, row[j][1] + 1)))
    edits, deletions = row[-1]
    insertions = deletions + len(found) - len(wanted)
    return EditCounts(edits - deletions - insertions, deletions, insertions, len(wanted))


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
