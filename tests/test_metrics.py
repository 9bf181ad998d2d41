import functools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tflayers.errors import Error
from tflayers.metrics import EditCounts, edit_counts, edit_distance, error_rate, greedy_ctc

WORDS = st.text("abc", max_size=7)


def test_greedy_ctc_merges_repeats_before_it_drops_blanks():
    scores = np.eye(3)[[2, 0, 0, 2, 0, 1, 1, 2]]
    assert greedy_ctc(scores) == [0, 0, 1]
    assert greedy_ctc(scores, blank=0) == [2, 2, 1, 2]
    assert greedy_ctc(scores[:0]) == []


def test_edit_distance():
    assert edit_distance("kitten", "sitting") == 3
    assert edit_distance(np.array([1, 2, 3]), [2, 3, 4]) == 2


@functools.cache
def by_definition(a, b):
    if not a or not b:
        return len(a + b)
    return min(by_definition(a[1:], b) + 1, by_definition(a, b[1:]) + 1, by_definition(a[1:], b[1:]) + (a[0] != b[0]))


@given(WORDS, WORDS)
def test_edit_distance_follows_its_definition(a, b):
    assert edit_distance(a, b) == by_definition(a, b)


@functools.cache
def all_edits(found, wanted):
    """The substitutions, deletions and insertions of every alignment."""
    if not found or not wanted:
        return {(0, len(wanted), len(found))}
    return (
        {(s + (found[0] != wanted[0]), d, i) for s, d, i in all_edits(found[1:], wanted[1:])}
        | {(s, d + 1, i) for s, d, i in all_edits(found, wanted[1:])}
        | {(s, d, i + 1) for s, d, i in all_edits(found[1:], wanted)}
    )


@given(WORDS, WORDS)
def test_among_the_fewest_edits_substitutions_win(found, wanted):
    best = min(all_edits(found, wanted), key=lambda edits: (sum(edits), -edits[0]))
    assert edit_counts(found, wanted) == EditCounts(*best, len(wanted))


def test_items_with_one_hash_still_differ():
    assert edit_distance([-1, "a"], [-2, 97]) == 2


def test_error_rate_weighs_by_reference_length():
    assert error_rate([[1], [1, 2, 3]], [[2], [1, 2, 3]]) == 0.25
    assert error_rate([], []) == 0
    assert error_rate([[1, 2]], [[]]) == 2


def test_mistakes():
    with pytest.raises(Error, match="1 hypotheses for 2 references"):
        error_rate([[1]], [[1], [2]])
    with pytest.raises(Error, match="one sequence"):
        greedy_ctc(np.zeros((1, 2, 3)))
    with pytest.raises(Error, match="only 3 classes"):
        greedy_ctc(np.zeros((2, 3)), blank=3)
