import numpy as np

from tests.layers.case import Case
from tflayers import Dim

_FEATURE = Dim(3)
_VARIABLE = {
    "ones": {"class": "constant", "value": 1.0, "shape": [_FEATURE]},
    "total": {"class": "variable", "shape": [_FEATURE], "trainable": False, "name_scope": "output"},
}
_ADD = {"class": "variable_assign", "var": "total", "value": "ones", "op": "add"}

# With one sequence, the batch is that sequence. tests/frontend/cases/reduction.py has batches of several.
CASES = [
    *(
        Case(
            mode,
            {"class": "reduce_batch", "from": "x", "mode": mode, "axes": "T"},
            lambda seq, p, mode=mode: getattr(np, mode)(seq["data"], 0),
            lengths=(5,),
            streams=False,
        )
        for mode in ("mean", "max")
    ),
    Case(
        "outside_training",
        {"class": "assign", "from": "ones", "variable": "zeros"},
        lambda seq, p: np.ones(3),
        others={
            "ones": {"class": "constant", "value": 1.0, "shape": [_FEATURE]},
            "zeros": {"class": "variable", "shape": [_FEATURE], "trainable": False, "name_scope": "output"},
        },
        params={"zeros": (3,)},
        streams=False,
    ),
    Case(
        "zero",
        _ADD,
        lambda seq, p: 0,
        others=_VARIABLE,
        params={"total": (3,)},
        streams=False,
    ),
    Case(
        "after_adding_twice",
        {"class": "variable_read", "var": "total", "control_dependencies": ["again"]},
        lambda seq, p: p["total"] + 2,
        others=_VARIABLE | {"add": _ADD, "again": _ADD | {"control_dependencies": ["add"]}},
        params={"total": (3,)},
        streams=False,
    ),
    Case(
        "outside_training",
        {"class": "accumulate_mean", "from": "x", "exp_average": 0.5},
        lambda seq, p: p["mean_1"],
        {"mean_1": (3,)},
        streams=False,
    ),
]
