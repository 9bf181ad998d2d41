import numpy as np

from tests.layers.case import Case
from tflayers import Dim

_SO_FAR = Dim(None, name="so far")
# The sum over all earlier frames, times their mean.
_UNIT = {
    "frame": {"class": "rec_unstack", "from": "base:x"},
    **{name: {"class": "cum_concat", "from": "frame", "out_spatial_dim": _SO_FAR} for name in ("first", "second")},
    "sum": {"class": "reduce", "from": "first", "mode": "sum", "axes": _SO_FAR},
    "mean": {"class": "reduce", "from": "second", "mode": "mean", "axes": _SO_FAR},
    "output": {"class": "combine", "kind": "mul", "from": ["sum", "mean"]},
}
_LOOP = {"loop": {"class": "rec", "from": [], "unit": _UNIT}}

CASES = [
    Case(
        "steps_so_far",
        {"class": "get_rec_accumulated", "from": "loop", "sub_layer": "output"},
        lambda seq, p: np.cumsum(seq["data"], 0) ** 2 / np.arange(1, len(seq["data"]) + 1)[:, None],
        others=_LOOP,
    ),
    Case(
        "frame",
        {"class": "rec_last_output", "rec_layer": "loop", "sub_layer_name": "frame"},
        lambda seq, p: seq["data"][-1:].sum(0),
        others={"loop": {"class": "rec", "from": [], "unit": {"frame": _UNIT["frame"], "output": _UNIT["frame"]}}},
        streams=False,
    ),
]
