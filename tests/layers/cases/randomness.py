import numpy as np

from tests.layers.case import Case
from tflayers import Dim, batch_dim

_NOISE = "its values are noise, which tests/frontend/test_noise.py measures"
_BY_VALUE = ["padded_with_nan_matches_reference", "packed_with_nan_matches_reference", "permuted_axes_match_reference"]

CASES = [
    Case(
        "uniform",
        {"class": "random", "shape": [Dim(2)], "distribution": "uniform"},
        lambda seq, p: np.zeros(2),
        known_gaps=dict.fromkeys([*_BY_VALUE, "gradients_add_up_over_sequences"], _NOISE),
        streams=False,
    ),
    Case(
        "one_choice",
        {"class": "rand_int", "shape": [batch_dim, 2], "minval": "length", "maxval": "more"},
        lambda seq, p: [len(seq["data"])] * 2,
        others={
            "length": {"class": "length", "from": "x"},
            "more": {"class": "eval", "from": "length", "eval": "source(0) + 1"},
        },
        streams=False,
    ),
    Case("seed", {"class": "random_state_init", "seed": 3}, lambda seq, p: [3, 0, 0], streams=False),
]
