import numpy as np

from tests.layers.case import Case
from tflayers import Dim, batch_dim

_TIME = Dim(name="time")

CASES = [
    Case(
        "for_each_frame",
        {"class": "constant", "value": [1, 2], "shape": [_TIME, 2]},
        lambda seq, p: np.tile([1, 2], (len(seq["data"]), 1)),
        extern_data={"data": {"dims": [batch_dim, _TIME, Dim(3)]}},
    ),
    Case(
        "batch_and_time",
        {"class": "variable", "shape": (2, 3), "add_batch_axis": True, "add_time_axis": True},
        lambda seq, p: p["output"][None],
        {"output": (2, 3)},
        streams=False,
    ),
    Case(
        "second_dynamic_axis",
        {"class": "length", "from": "x", "axis": "dyn:1", "dtype": "float32", "add_time_axis": True},
        lambda seq, p: [seq["data"].shape[1]],
        extern_data={"data": {"shape": (None, None, 3)}},
        streams=False,
    ),
    Case(
        "one_more",
        {"class": "range_from_length", "from": "more"},
        lambda seq, p: np.arange(len(seq["data"]) + 1),
        others={
            "length": {"class": "length", "from": "x"},
            "more": {"class": "eval", "from": "length", "eval": "source(0) + 1"},
        },
        streams=False,
    ),
    Case("time", {"class": "range_in_axis", "from": "x", "axis": "T"}, lambda seq, p: np.arange(len(seq["data"]))),
    Case(
        "static",
        {"class": "range_in_axis", "from": "x", "axis": "F", "sparse": True},
        lambda seq, p: [0, 1, 2],
        streams=False,
    ),
    Case("down", {"class": "range", "start": 7, "limit": 2, "delta": -2}, lambda seq, p: [7, 5, 3], streams=False),
]
