import numpy as np

from tests.layers import sliding_reference as ref
from tests.layers.case import Case


def _linear(x, factor):
    ahead = np.concatenate([x[1:], x[-1:]])
    return np.stack([x + (ahead - x) * i / factor for i in range(factor)], 1).reshape(-1, x.shape[1])


CASES = [
    Case(
        "backwards",
        {"class": "slice", "from": "x", "axis": "T", "slice_start": -2, "slice_end": 1, "slice_step": -2},
        lambda seq, p: seq["data"][-2:1:-2],
        streams=False,
    ),
    Case(
        "features",
        {"class": "slice", "from": "x", "axis": "F", "slice_start": 1},
        lambda seq, p: seq["data"][:, 1:],
    ),
    Case(
        "right",
        {"class": "shift_axis", "from": "x", "axis": "T", "amount": 2, "pad_value": 7},
        lambda seq, p: ref.pad(seq["data"], {0: (2, 0)}, value=7)[:-2],
    ),
    Case(
        "left_two_dynamic_axes",
        {"class": "shift_axis", "from": "x", "axis": "s:1", "amount": -2},
        lambda seq, p: seq["data"][:, 2:],
        extern_data={"data": {"shape": (None, None, 2)}},
        streams=False,
    ),
    Case(
        "linear",
        {"class": "resize", "from": "x", "axis": "T", "factor": 3, "kind": "linear"},
        lambda seq, p: _linear(seq["data"], 3),
    ),
    Case(
        "fill_features",
        {"class": "resize", "from": "x", "axis": "F", "factor": 2, "kind": "fill", "fill_value": 5},
        lambda seq, p: np.insert(seq["data"], [1, 2, 3], 5, axis=1),
    ),
    Case(
        "time_and_features",
        {"class": "tile", "from": "x", "multiples": {"T": 3, "F": 2}},
        lambda seq, p: np.tile(seq["data"], (3, 2)),
        streams=False,
    ),
]
