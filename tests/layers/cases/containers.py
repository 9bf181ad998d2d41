import numpy as np

from tests.layers.case import Case


def _cond(flag):
    return Case(
        str(flag).lower(),
        {
            "class": "cond",
            "condition": "flag",
            "true_layer": {"class": "linear", "from": "x", "n_out": 3, "activation": "tanh"},
            "false_layer": {"class": "cumsum", "from": "x", "reverse": True},
        },
        lambda seq, p: np.tanh(seq["data"] @ p["W"] + p["b"]) if flag else seq["data"][::-1].cumsum(0)[::-1],
        {"W": (3, 3), "b": (3,)},
        others={"flag": {"class": "constant", "value": flag}},
        streams=flag,  # the other branch sums backwards
    )


CASES = [
    Case(
        "residual",
        {
            "class": "subnetwork",
            "from": "x",
            "subnetwork": {
                "inner": {"class": "linear", "from": "data", "n_out": 3, "with_bias": False},
                "output": {"class": "combine", "kind": "add", "from": ["inner", "base:x"]},
            },
        },
        lambda seq, p: seq["data"] @ p["inner/W"] + seq["data"],
        {"inner/W": (3, 3)},
    ),
    _cond(True),
    _cond(False),
]
