import numpy as np

from tests.layers.case import Case

_GRID = {"data": {"shape": (None, None, 3)}}


def _or_zero(function, x, axis):
    return function(x, axis) if x.shape[axis] else x.sum(axis)


def _reduce(name, mode, axes, reference, **more):
    layer = {"class": "reduce", "from": "x", "mode": mode, "axes": axes, "keep_dims": name == "kept"}
    return Case(f"{mode}_{name}", layer, lambda seq, p: reference(seq["data"]), **more)


CASES = [
    _reduce(
        "two_dynamic_axes",
        "mean",
        "dynamic",
        lambda x: x.sum((0, 1)) / max(x.size / 3, 1),
        extern_data=_GRID,
        streams=False,
    ),
    _reduce(
        "one_of_two", "logsumexp", "T", lambda x: _or_zero(np.logaddexp.reduce, x, 0), extern_data=_GRID, streams=False
    ),
    _reduce("kept", "max", "T", lambda x: _or_zero(np.max, x, 0)[None], streams=False),
    _reduce("time", "prod", "T", lambda x: x.prod(0), streams=False),
    _reduce("features", "prod", "F", lambda x: x.prod(1)),
    _reduce("time", "argmin", "T", lambda x: _or_zero(np.argmin, x, 0), streams=False),
    _reduce("kept", "argmax", "F", lambda x: x.argmax(1)[:, None]),
    _reduce("time", "all", "T", lambda x: x.all(0), extern_data={"data": {"dim": 3, "dtype": "bool"}}, streams=False),
    Case(
        "maxout",
        {"class": "reduce_out", "from": "x", "mode": "max", "num_pieces": 2},
        lambda seq, p: seq["data"].reshape(-1, 3, 2).max(2),
        extern_data={"data": {"dim": 6}},
    ),
    Case(
        "summand",
        {"class": "cumsum", "from": "x", "additional_left_summand_per_element": 1},
        lambda seq, p: (seq["data"] + 1).cumsum(0),
    ),
    Case(
        "features",
        {"class": "top_k", "from": "x", "axis": "F", "k": 2},
        lambda seq, p: -np.sort(-seq["data"])[:, :2],
    ),
    Case(
        "more_than_the_length",
        {"class": "top_k", "from": "x", "axis": "T", "k": 3},
        lambda seq, p: -np.sort(-seq["data"], 0)[:3],
        streams=False,
    ),
    Case(
        "indices_of_top_k",
        {"class": "copy", "from": "best/indices"},
        lambda seq, p: np.argsort(-seq["data"], 0)[:3],
        others={"best": {"class": "top_k", "from": "x", "axis": "T", "k": 3}},
        streams=False,
    ),
    Case(
        "cubes_over_time",
        {"class": "math_norm", "from": "x", "p": 3, "axes": "T"},
        lambda seq, p: (np.abs(seq["data"]) ** 3).sum(0) ** (1 / 3),
        streams=False,
    ),
]
