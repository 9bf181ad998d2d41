import numpy as np

from tests.layers.case import Case
from tflayers import Dim, batch_dim

_TIME = Dim(name="time")


def _padded(x, axis, multiple, value):
    widths = [(0, -size % multiple if i == axis else 0) for i, size in enumerate(x.shape)]
    return np.pad(x, widths, constant_values=value)


def _halves(x):
    return _padded(x, 0, 2, 0).reshape(2, (len(x) + 1) // 2, 3).transpose(1, 0, 2)


CASES = [
    Case(
        "static",
        {"class": "expand_dims", "from": "x", "axis": "spatial", "dim": 2},
        lambda seq, p: np.stack([seq["data"]] * 2, 1),
    ),
    Case(
        "dynamic",
        {"class": "expand_dims", "from": "speaker", "axis": "T", "dim": _TIME},
        lambda seq, p: np.tile(seq["speaker"], (len(seq["data"]), 1)),
        extern_data={"data": {"dims": [batch_dim, _TIME, Dim(3)]}, "speaker": {"shape": (2,)}},
    ),
    Case(
        "middle",
        {"class": "squeeze", "from": "x", "axis": "dim:1"},
        lambda seq, p: seq["data"][:, 0],
        extern_data={"data": {"shape": (None, 1, 3)}},
    ),
    Case(
        "padded_features",
        {"class": "split_dims", "from": "x", "axis": "F", "dims": (-1, 2), "pad_to_multiples": True, "pad_value": 5},
        lambda seq, p: _padded(seq["data"], 1, 2, 5).reshape(-1, 2, 2),
    ),
    Case(
        "chunks",
        {"class": "split_dims", "from": "x", "axis": "T", "dims": (-1, 3), "pad_value": -1},
        lambda seq, p: _padded(seq["data"], 0, 3, -1).reshape(-1, 3, 3),
    ),
    Case(
        "halves",
        {"class": "split_dims", "from": "x", "axis": "T", "dims": (2, -1)},
        lambda seq, p: _halves(seq["data"]),
        streams=False,
    ),
    Case(
        "source_order_in_version_0",
        {"class": "merge_dims", "from": "x", "axes": ["F", "dim:2"]},
        lambda seq, p: seq["data"].reshape(-1, 6),
        extern_data={"data": {"shape": (None, 2, 3)}},
        behavior_version=0,
    ),
    Case(
        "time_then_static",
        {"class": "merge_dims", "from": "x", "axes": ["T", "dim:2"]},
        lambda seq, p: seq["data"].reshape(-1, 3),
        extern_data={"data": {"shape": (None, 2, 3)}},
    ),
    Case(
        "static_then_two_dynamic",
        {"class": "merge_dims", "from": "x", "axes": ["dim:2", "dyn:1", "T"]},
        lambda seq, p: seq["data"].transpose(2, 1, 0, 3).reshape(-1, 3),
        extern_data={"data": {"shape": (None, None, 2, 3)}},
        streams=False,
    ),
    Case(
        "features_first",
        {"class": "reshape", "from": "x", "in_dims": ["F", "T"], "out_dims": [_TIME, Dim(3)]},
        lambda seq, p: seq["data"].T.reshape(-1, 3),
        extern_data={"data": {"dims": [batch_dim, _TIME, Dim(3)]}},
        streams=False,
    ),
    Case(
        "images",
        {"class": "unflatten_nd", "from": "x", "sizes": "sizes", "num_axes": 2},
        lambda seq, p: seq["data"].reshape(*seq["sizes"], 3),
        extern_data={"data": {"dim": 3}, "sizes": {"shape": (2,), "dtype": "int32"}},
        prepare=lambda seq: seq | {"sizes": {12: [3, 4], 4: [2, 2]}.get(len(seq["data"]), [len(seq["data"]), 1])},
        streams=False,
    ),
]
