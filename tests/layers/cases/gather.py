import numpy as np

from tests.layers import sliding_reference as ref
from tests.layers.case import Case
from tflayers import Dim, batch_dim

_TIME, _OTHER = Dim(name="time"), Dim(name="other")


def _with_index(*dims, dtype="int32"):
    return {
        "data": {"dims": [batch_dim, _TIME, Dim(4, name="feature")]},
        "index": {"dims": [batch_dim, *dims], "dtype": dtype},
    }


CASES = [
    Case(
        "clipped_along_its_own_axis",
        {"class": "gather", "from": "x", "axis": "T", "position": "index", "clip_to_valid": True},
        lambda seq, p: seq["data"][np.minimum(seq["index"], len(seq["data"]) - 1)],
        extern_data=_with_index(_TIME, dtype="int64"),
        streams=False,
    ),
    Case(
        "features_for_each_frame",
        {"class": "gather", "from": "x", "axis": "F", "position": "index"},
        lambda seq, p: np.take_along_axis(seq["data"], seq["index"], 1),
        extern_data=_with_index(_TIME, _OTHER),
        streams=False,
    ),
    Case(
        "fixed_position",
        {"class": "gather", "from": "x", "axis": "T", "position": 2, "clip_to_valid": True},
        lambda seq, p: ref.read(seq["data"], min(2, len(seq["data"]) - 1)),
        streams=False,
    ),
    Case(
        "many_starts",
        {"class": "slice_nd", "from": "x", "start": "index", "size": 3},
        lambda seq, p: ref.read(seq["data"], seq["index"][:, None] + np.arange(3)),
        extern_data=_with_index(_OTHER),
        streams=False,
    ),
    Case(
        "to_the_end",
        {"class": "slice_nd", "from": "x", "start": "index", "size": None, "min_size": 1},
        lambda seq, p: ref.read(seq["data"], np.arange(seq["index"], max(len(seq["data"]), seq["index"] + 1))),
        extern_data=_with_index(),
        streams=False,
    ),
    Case(
        "size_from_a_layer",
        {"class": "slice_nd", "from": "x", "start": -1, "size": "index", "out_spatial_dim": Dim(name="fresh")},
        lambda seq, p: ref.read(seq["data"], np.arange(seq["index"]) - 1),
        extern_data=_with_index(),
        streams=False,
    ),
    Case(
        "durations",
        {"class": "repeat", "from": "x", "repetitions": "index"},
        lambda seq, p: np.repeat(seq["data"], seq["index"], 0),
        extern_data=_with_index(_TIME),
        streams=False,
    ),
    Case(
        "fixed_count",
        {"class": "repeat", "from": "x", "repetitions": 2},
        lambda seq, p: np.repeat(seq["data"], 2, 0),
    ),
    Case(
        "right",
        {"class": "search_sorted", "sorted_sequence": "x", "values": "values", "side": "right"},
        lambda seq, p: np.searchsorted(seq["data"], seq["values"], "right"),
        extern_data={"data": {"shape": (None,), "dtype": "int32"}, "values": {"shape": (None, 2), "dtype": "int32"}},
        prepare=lambda seq: seq | {"data": np.sort(seq["data"])},
        streams=False,
    ),
]
