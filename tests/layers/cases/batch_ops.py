import numpy as np

from tests.layers.case import Case
from tflayers import Dim

_FEATURE = Dim(3)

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
]
