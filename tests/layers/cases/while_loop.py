import numpy as np

from tests.layers.case import Case
from tflayers import Dim, batch_dim

_TIME, _FEATURE = Dim(name="time"), Dim(3)

CASES = [
    Case(
        "steps_until_the_sum_is_large",
        {
            "class": "while_loop",
            "condition": "yes",
            "axis": _TIME,
            "frames": {"frame": "x"},
            "state": {"total": ("zero", "next")},
            "body": {
                "size": {"class": "activation", "from": "data:frame", "activation": "abs"},
                "summed": {"class": "reduce", "from": "size", "mode": "sum", "axes": "F"},
                "next": {"class": "combine", "kind": "add", "from": ["data:total", "summed"]},
                "output": {"class": "compare", "from": "next", "kind": "less", "value": 9.0},
            },
        },
        lambda seq, p: min(np.sum(np.abs(seq["data"]).sum(1).cumsum() < 9) + 1, len(seq["data"])),
        extern_data={"data": {"dims": [batch_dim, _TIME, _FEATURE]}},
        others={"yes": {"class": "constant", "value": True}, "zero": {"class": "constant", "value": 0.0}},
        streams=False,
    ),
]
