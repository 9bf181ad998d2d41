"""Decoding CTC scores, and scoring label sequences against references."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from numpy.typing import ArrayLike

from tflayers.decoding import CtcBeamSearch, CtcGreedy
from tflayers.errors import Error

__all__ = [
    "EditCounts",
    "ctc_beam_search",
    "edit_alignment",
    "edit_counts",
    "edit_distance",
    "error_rate",
    "greedy_ctc",
]

T = TypeVar("T", bound=Hashable)
_PAIR, _DELETE, _INSERT = range(3)


def greedy_ctc(scores: ArrayLike, blank: int = -1) -> list[int]:
    """The best class of each frame of `scores` (time, classes), with repeats merged and then blanks removed.

    Logits, probabilities and their logarithms give the same result. A negative `blank` counts from the end.
    """
    return CtcGreedy(blank=blank).decode([{"log_probs": scores}])[0][0].labels


def ctc_beam_search(log_probs: ArrayLike, beam_size: int = 8) -> list[tuple[list[int], float]]:
    """The most probable label sequences and their log-probabilities, each summed over its paths, from the best down.

    `log_probs` is (time, classes), and the blank is the last class.
    """
    (found,) = CtcBeamSearch(beam_size=beam_size).decode([{"log_probs": log_probs}])
    return [(one.labels, one.scores[0]) for one in found]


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


def edit_counts(hypothesis: Iterable[Hashable], reference: Iterable[Hashable]) -> EditCounts:
    """The fewest edits; among those, the most substitutions."""
    from rapidfuzz.distance import Levenshtein  # here, because `tflayers check` should not wait for it

    # RapidFuzz compares hashes, so it would take "a" for 97. Small numbers are safe.
    numbers: dict[Hashable, int] = {}
    found, wanted = ([numbers.setdefault(item, len(numbers)) for item in seq] for seq in (hypothesis, reference))
    # Every edit costs `unit`, and a deletion 1 more. So the cost tells both counts, and a tie goes to substitutions.
    unit = len(wanted) + 1
    edits, deletions = divmod(Levenshtein.distance(wanted, found, weights=(unit, unit + 1, unit)), unit)
    insertions = deletions + len(found) - len(wanted)
    return EditCounts(edits - deletions - insertions, deletions, insertions, len(wanted))


def edit_alignment(hypothesis: Iterable[T], reference: Iterable[T]) -> list[tuple[T | None, T | None]]:
    """Pairs of an item of `reference` and one of `hypothesis`, with the edits that `edit_counts` counts.

    A deletion is `(item, None)`, and an insertion is `(None, item)`.
    """
    found, wanted = list(hypothesis), list(reference)
    if found == wanted:
        return list(zip(wanted, found, strict=True))
    numbers: dict[T, int] = {}
    columns = np.array([numbers.setdefault(item, len(numbers)) for item in found], int)
    unit = len(wanted) + 1  # the costs are those of `edit_counts`
    costs = inserted = np.arange(len(found) + 1) * unit
    moves = np.full((len(wanted) + 1, len(found) + 1), _INSERT, np.int8)
    for row, item in enumerate(wanted, 1):
        deleted = costs + unit + 1
        paired = np.concatenate([deleted[:1] + 1, costs[:-1] + unit * (columns != numbers.get(item, -1))])
        costs = np.minimum.accumulate(np.minimum(deleted, paired) - inserted) + inserted
        moves[row] = np.where(costs == paired, _PAIR, np.where(costs == deleted, _DELETE, _INSERT))
    pairs = []
    while found or wanted:
        move = moves[len(wanted), len(found)]
        pairs.append((None if move == _INSERT else wanted.pop(), None if move == _DELETE else found.pop()))
    return pairs[::-1]


def edit_distance(a: Iterable[Hashable], b: Iterable[Hashable]) -> int:
    """The fewest insertions, deletions and substitutions that turn `a` into `b`."""
    return edit_counts(a, b).errors


def error_rate(hypotheses: Iterable[Iterable[Hashable]], references: Iterable[Iterable[Hashable]]) -> float:
    """The summed edit distances over the summed lengths of the references (at least 1). It can exceed 1."""
    found, wanted = list(hypotheses), list(references)
    if len(found) != len(wanted):
        raise Error(f"there are {len(found)} hypotheses for {len(wanted)} references. Give one for each.")
    return sum(map(edit_counts, found, wanted), EditCounts()).rate
