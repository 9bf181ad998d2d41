import numpy as np

from tests.layers import sliding_reference as ref
from tests.layers.case import Case
from tflayers import Dim, batch_dim

_TIME, _OTHER, _FEATURE = Dim(name="time"), Dim(name="other"), Dim(3, name="feature")
_DATA = {"data": {"dims": [batch_dim, _TIME, _FEATURE]}}
_WITH_OTHER = _DATA | {"other": {"dims": [batch_dim, _OTHER, _FEATURE]}}


def _pad(axes, padding, **options):
    return {"class": "pad", "from": "x", "axes": axes, "padding": padding, **options}


CASES = [
    Case(
        "constant",
        _pad(
            ["T", "F"], [(2, 1), (Dim(2, name="two"), 0)], value=-1.5, out_dims=[Dim(name="fresh"), Dim(5, name="five")]
        ),
        lambda seq, p: ref.pad(seq["data"], {0: (2, 1), 1: (2, 0)}, value=-1.5),
    ),
    Case(
        "reflect",
        _pad(["T", "F"], (5, 9), mode="reflect"),
        lambda seq, p: ref.pad(seq["data"], {0: (5, 9), 1: (5, 9)}, "reflect"),
    ),
    Case(
        "symmetric_two_dynamic_axes",
        _pad("dynamic", [(3, 5), (0, 2)], mode="symmetric"),
        lambda seq, p: ref.pad(seq["data"], {0: (3, 5), 1: (0, 2)}, "symmetric"),
        extern_data={"data": {"shape": (None, None, 2)}},
        streams=False,
    ),
    Case(
        "circular_dynamic_amounts",
        _pad("T", (_OTHER, _TIME), mode="circular", out_dims=_OTHER + 2 * _TIME),
        lambda seq, p: ref.pad(seq["data"], {0: (len(seq["other"]), len(seq["data"]))}, "circular"),
        extern_data=_WITH_OTHER,
        streams=False,
    ),
    Case(
        "replication_makes_an_axis_dynamic",
        _pad("F", (_OTHER, 1), mode="replication"),
        lambda seq, p: ref.pad(seq["data"], {1: (len(seq["other"]), 1)}, "replication"),
        extern_data=_WITH_OTHER,
        streams=False,
    ),
    Case(
        "one_axis_takes_the_length_of_the_next",
        _pad("dynamic", 1),
        lambda seq, p: ref.pad(seq["data"], {0: (1, 1), 1: (1, 1)}),
        extern_data={"data": {"dims": [batch_dim, _TIME, _TIME + 2, _FEATURE]}},
        streams=False,
    ),
    Case(
        "layer",
        {"class": "prefix_in_time", "from": "x", "prefix": "frame", "repeat": 2},
        lambda seq, p: np.concatenate([[seq["frame"]] * 2, seq["data"]]),
        extern_data=_DATA | {"frame": {"dims": [batch_dim, _FEATURE]}},
    ),
    Case(
        "end_label",
        {"class": "postfix_in_time", "from": "x", "postfix": 4},
        lambda seq, p: np.append(seq["data"], 4),
        extern_data={"data": {"dim": 5, "sparse": True}},
    ),
    Case(
        "layer",
        {"class": "postfix_in_time", "from": "x", "postfix": "frame", "out_dim": Dim(name="longer")},
        lambda seq, p: np.concatenate([seq["data"], [seq["frame"]]]),
        extern_data=_DATA | {"frame": {"dims": [batch_dim, _FEATURE]}},
    ),
]
