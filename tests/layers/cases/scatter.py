import numpy as np

from tests.layers.case import Case
from tflayers import Dim

_time = {"same_dim_tags_as": {"T": Dim(None, name="time")}}


def _scattered(seq, p):
    result = np.zeros((len(seq["like"]), 3))
    for frame, position in zip(seq["data"], seq["to"], strict=True):
        if 0 <= position < len(result):
            result[position] += frame
    return result


CASES = [
    Case(
        "sequence_of_positions",
        {"class": "gather_nd", "from": "x", "position": "at"},
        lambda seq, p: seq["data"][seq["at"]],
        extern_data={"data": {"dim": 3}, "at": {"dim": 12, "sparse": True}},
        prepare=lambda seq: seq | {"at": seq["at"] % len(seq["data"]) if len(seq["data"]) else seq["at"][:0]},
        streams=False,
    ),
    Case(
        "filtered",
        {
            "class": "scatter_nd",
            "from": "x",
            "position": "to",
            "position_axis": "T",
            "output_dim_via_time_from": "like",
            "filter_invalid_indices": True,
        },
        _scattered,
        extern_data={
            "data": {"dim": 3, **_time},
            "to": {"shape": (None,), "dtype": "int32", **_time},
            "like": {"dim": 1},
        },
        prepare=lambda seq: seq | {"to": seq["to"] - 1},
        streams=False,
    ),
    Case(
        "max",
        {"class": "scatter", "from": "x", "position": "to", "axes": "T", "out_spatial_dim": Dim(4), "mode": "max"},
        lambda seq, p: [seq["data"][seq["to"] == at].max(0) if at in seq["to"] else np.zeros(3) for at in range(4)],
        extern_data={"data": {"dim": 3, **_time}, "to": {"shape": (None,), "dtype": "int32", **_time}},
        streams=False,
    ),
    Case(
        "features_first",
        {"class": "transpose", "from": "x", "perm": ["F", "T"]},
        lambda seq, p: seq["data"].T,
    ),
    Case(
        "static",
        {"class": "swap_axes", "from": "x", "axis1": "s:1", "axis2": "F"},
        lambda seq, p: seq["data"].swapaxes(1, 2),
        extern_data={"data": {"shape": (None, 2, 3)}},
    ),
]
