import numpy as np

from tests.layers.case import Case
from tflayers import Dim

_NOISE = "its values are noise, which tests/frontend/test_noise.py measures"
_BY_VALUE = ["padded_with_nan_matches_reference", "packed_with_nan_matches_reference", "permuted_axes_match_reference"]

CASES = [
    Case("epoch", {"class": "run_state", "key": "epoch"}, lambda seq, p: 1, streams=False),
    Case(
        "uniform",
        {"class": "random", "shape": [Dim(2)], "distribution": "uniform"},
        lambda seq, p: np.zeros(2),
        known_gaps=dict.fromkeys([*_BY_VALUE, "gradients_add_up_over_sequences"], _NOISE),
        streams=False,
    ),
]
