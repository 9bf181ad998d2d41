import numpy as np

from tests.layers.case import Case


def _softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


CASES = [
    Case(
        "relu",
        {"class": "linear", "from": "x", "n_out": 4, "activation": "relu"},
        lambda seq, p: np.maximum(seq["data"] @ p["W"] + p["b"], 0),
        {"W": (3, 4), "b": (4,)},
    ),
    Case(
        "embedding",
        {"class": "hidden", "from": "x", "n_out": 4, "with_bias": False, "use_transposed_weights": True},
        lambda seq, p: p["W"].T[seq["data"]],
        {"W": (4, 5)},
        {"data": {"dim": 5, "sparse": True}},
    ),
    Case(
        "two_sources",
        {"class": "softmax", "from": ["x", "speaker"], "n_out": 4},
        lambda seq, p: _softmax(seq["data"] @ p["W"][:3] + seq["speaker"] @ p["W"][3:] + p["b"]),
        {"W": (5, 4), "b": (4,)},
        {"data": {"dim": 3}, "speaker": {"shape": (2,)}},
    ),
    Case(
        "without_bias",
        {"class": "forward", "from": "x", "n_out": 2, "with_bias": False},
        lambda seq, p: seq["data"] @ p["W"],
        {"W": (3, 2)},
    ),
]
