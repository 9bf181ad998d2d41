from functools import cache

import numpy as np

from tests.layers.case import Case

LABELS = {"data": {"dim": 3, "sparse": True}, "classes": {"dim": 3, "sparse": True}}


@cache
def distance(a, b):
    if not a or not b:
        return len(a) + len(b)
    return min(distance(a[1:], b) + 1, distance(a, b[1:]) + 1, distance(a[1:], b[1:]) + (a[0] != b[0]))


def _row(source, target):
    return [distance(tuple(source), tuple(target[:end])) for end in range(len(target) + 1)]


def _table(seq, p):
    source, target = seq["data"].tolist(), seq["classes"].tolist()
    return np.reshape([_row(source[: t + 1], target) for t in range(len(source))], (len(source), len(target) + 1))


def _completions(seq, p):
    source, target = seq["data"].tolist(), seq["classes"].tolist()
    best = [[min(_row([*source[: t + 1], label], target)) for label in range(3)] for t in range(len(source))]
    return np.reshape(best, (len(source), 3))


CASES = [
    Case(
        "two_keys",
        {"class": "edit_distance", "a": "x", "b": "classes"},
        lambda seq, p: distance(tuple(seq["data"]), tuple(seq["classes"])),
        extern_data=LABELS,
        streams=False,
    ),
    Case(
        "broadcast",
        {"class": "edit_distance", "a": "x", "b": "classes", "a_spatial_dim": "dim:4"},
        lambda seq, p: [distance(tuple(row), tuple(seq["classes"])) for row in seq["data"]],
        extern_data=LABELS | {"data": {"shape": (2, 4), "dim": 3, "sparse": True}},
        streams=False,
    ),
    Case(
        "whole",
        {"class": "edit_distance_table", "from": "x", "target": "layer:classes"},
        _table,
        extern_data=LABELS,
        streams=False,
    ),
    Case(
        "whole",
        {"class": "optimal_completions", "from": "table", "target": "classes"},
        _completions,
        extern_data=LABELS,
        others={"table": {"class": "edit_distance_table", "from": "x", "target": "classes"}},
        streams=False,
    ),
]
