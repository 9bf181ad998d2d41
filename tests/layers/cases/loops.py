import numpy as np

from tests.layers.case import Case
from tflayers import Dim, batch_dim

TIME = Dim(None, name="time")
WITH_MASK = {"data": {"dims": [batch_dim, TIME, Dim(3)]}, "keep": {"dims": [batch_dim, TIME], "dtype": "bool"}}
KEPT = {"class": "masked_computation", "from": "x", "mask": "keep", "unit": {"class": "cumsum"}}
UNIT = {
    "output": {
        "class": "choice",
        "from": "prev:sum",
        "target": "layer:sum",
        "beam_size": 1,
        "input_type": "regression",
    },
    "sum": {"class": "combine", "kind": "add", "from": ["data:source", "prev:output"]},
}

CASES = [
    Case("cumsum", KEPT, lambda seq, p: np.cumsum(seq["data"][seq["keep"]], 0), extern_data=WITH_MASK, streams=False),
    Case(
        "held",
        {"class": "unmask", "from": "kept", "mask": "keep"},
        lambda seq, p: np.cumsum(seq["data"] * seq["keep"][:, None], 0),
        extern_data=WITH_MASK,
        others={"kept": KEPT},
        streams=False,
    ),
    Case(
        "after_a_cycle",
        {"class": "decide", "from": "loop"},
        lambda seq, p: np.cumsum(seq["data"], 0),
        others={"loop": {"class": "rec", "from": "x", "unit": UNIT}},
        streams=False,
    ),
    Case(
        "two_axes",
        {"class": "boolean_mask", "from": "x", "mask": "positive", "dims": ["F", "T"]},
        lambda seq, p: seq["data"].T[seq["data"].T > 0],
        others={"positive": {"class": "compare", "from": "x", "kind": "greater", "value": 0}},
        streams=False,
    ),
    Case(
        "zeros",
        {"class": "remove", "from": "x", "symbol": 0},
        lambda seq, p: seq["data"][seq["data"] != 0],
        extern_data={"data": {"dim": 3, "sparse": True}},
        streams=False,
    ),
]
