import numpy as np

from tests.layers.case import Case
from tflayers import Dim

_FRAMES = {"same_dim_tags_as": {"T": Dim(None, name="time")}}
_DATA = {"data": {"dim": 3, **_FRAMES}, "classes": {"dim": 3, "sparse": True, **_FRAMES}}


def _cross_entropy(seq, p):
    return np.log(np.exp(seq["data"]).sum(1)) - seq["data"][np.arange(len(seq["data"])), seq["classes"]]


CASES = [
    Case(
        "one_hot",
        {"class": "loss", "from": "x", "loss_": "l1", "target_": "layer:classes"},
        lambda seq, p: np.abs(seq["data"] - np.eye(3)[seq["classes"]]).sum(1),
        extern_data=_DATA,
        streams=False,
    ),
    Case(
        "frames",
        {"class": "sparse_softmax_cross_entropy_with_logits", "logits": "x", "targets": "classes"},
        _cross_entropy,
        extern_data=_DATA,
        streams=False,
    ),
]
