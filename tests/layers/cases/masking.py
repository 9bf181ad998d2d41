import numpy as np

from tests.layers.case import Case

_START = {"data": {"dim": 3}, "start": {"shape": (), "dtype": "int32"}}


def _softmax(x, axis, keep=True):
    weights = np.exp(x.astype(float)) * keep
    return weights / np.maximum(weights.sum(axis, keepdims=True), 1e-30)


def _from(seq, size=np.inf):
    offset = np.arange(len(seq["data"]))[:, None] - seq["start"]
    return (offset >= 0) & (offset < size)


CASES = [
    Case(
        "window_may_be_empty",
        {"class": "softmax_over_spatial", "from": "x", "window_start": "start", "window_size": 3, "energy_factor": 2},
        lambda seq, p: _softmax(2 * seq["data"], 0, _from(seq, 3)),
        extern_data=_START,
        streams=False,
    ),
    Case(
        "log_space_two_dynamic_axes",
        {"class": "softmax_over_spatial", "from": "x", "axis": "dyn:1", "log_space": True},
        lambda seq, p: np.log(_softmax(seq["data"], 1)),
        extern_data={"data": {"shape": (None, None, 3)}},
        streams=False,
    ),
    Case(
        "static",
        {"class": "softmax_over_spatial", "from": "x", "axis": "dim:4", "start": 1},
        lambda seq, p: _softmax(seq["data"], 1, np.arange(4)[:, None] >= 1),
        extern_data={"data": {"shape": (None, 4, 3)}},
    ),
    Case(
        "start_and_other_length",
        {"class": "seq_len_mask", "from": "x", "mask_value": -3, "start": "start", "seq_len_source": "other"},
        lambda seq, p: np.where(_from(seq, len(seq["other"]) - seq["start"]), seq["data"], -3),
        extern_data={**_START, "other": {"dim": 2}},
        streams=False,
    ),
]
