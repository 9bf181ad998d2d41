"""Joins the labels of two windows that overlap, so that none is lost or repeated."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

_TOLERANCE = 0.12  # seconds by which two windows may differ on when a label is said


class TimedLabel(NamedTuple):
    """The times are in seconds. A model that gives none leaves all three at 0."""

    label: int
    start: float = 0.0
    end: float = 0.0
    probability: float = 0.0

    @property
    def middle(self) -> float:
        return (self.start + self.end) / 2


def join_overlapping(
    labels: list[TimedLabel],
    following: Sequence[TimedLabel],
    start: float,
    end: float,
    splits_words: Callable[[int, int], bool],
) -> None:
    """Extends `labels` by `following`. Both have heard the time from `start` to `end`.

    Each window is unreliable near its edge, so they are joined in the middle half of that time. If possible, that is at
    a label on which both agree, and best at the first of a word. `splits_words` tells that from it and the one before.
    """
    first = bisect.bisect_right(labels, start, key=lambda one: one.end)
    left, right = labels[first:], [one for one in following if one.start < end]
    low, high = start + (end - start) / 4, end - (end - start) / 4

    def middle(one: TimedLabel) -> float:
        return (max(one.start, start) + min(one.end, end)) / 2

    def nearest(one: TimedLabel, others: Sequence[TimedLabel]) -> int | None:
        same = [
            (abs(middle(other) - middle(one)), at)
            for at, other in enumerate(others)
            if other.label == one.label and max(one.start - other.end, other.start - one.end) <= _TOLERANCE
        ]
        return min(same)[1] if same else None

    def starts_word(among: Sequence[TimedLabel], at: int) -> bool:
        return at == 0 or splits_words(among[at - 1].label, among[at].label)

    anchors = [
        (not (starts_word(labels, first + i) and starts_word(right, j)), abs(middle(one) - (start + end) / 2), i, j)
        for i, one in enumerate(left)
        if one.end > low and one.start < high and (j := nearest(one, right)) is not None
        if nearest(right[j], left) == i
    ]
    if anchors:
        *_, i, j = min(anchors)
        labels[first + i :] = [left[i]._replace(end=max(right[j].end, left[i].middle)), *following[j + 1 :]]
    else:
        times = sorted([low, high, *(one.middle for one in (*left, *right) if low < one.middle < high)])
        cut = sum(max(itertools.pairwise(times), key=lambda gap: gap[1] - gap[0])) / 2
        labels[first:] = [one for one in left if one.middle < cut] + [one for one in following if one.middle >= cut]
