import numpy as np

from tests.layers.case import Case

_GRID = {"data": {"shape": (None, 2, 3)}}


def _smoothed(x, weights):
    padded = np.pad(x, [(1, 1), (0, 0)])
    return sum(weight * padded[shift : shift + len(x)] for shift, weight in enumerate(weights))


CASES = [
    Case(
        "two_axes",
        {"class": "elemwise_prod", "from": "x", "axes": ["F", "dim:2"]},
        lambda seq, p: seq["data"] * p["W"],
        {"W": (2, 3)},
        _GRID,
    ),
    Case(
        "whole_axis",
        {"class": "weighted_sum", "from": "x", "axes": "dim:2"},
        lambda seq, p: p["W"] @ seq["data"],
        {"W": (2,)},
        _GRID,
    ),
    Case(
        "sliding",
        {"class": "weighted_sum", "from": "x", "axes": "T", "size": [3], "padding": "same"},
        lambda seq, p: _smoothed(seq["data"], p["W"]),
        {"W": (3,)},
        streams=False,
    ),
]
