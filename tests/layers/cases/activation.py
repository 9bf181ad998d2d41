import numpy as np

from tests.layers.case import Case


def _sigmoid(x):
    return 1 / (1 + np.exp(-x))


def _log_softmax(x):
    return x - np.log(np.exp(x).sum(-1, keepdims=True))


CASES = [
    Case(
        "undefined_at_zero",
        {"class": "activation", "from": "x", "activation": "log + 2 * sqrt"},
        lambda seq, p: np.log(seq["data"]) + 2 * np.sqrt(seq["data"]),
        prepare=lambda seq: {"data": np.abs(seq["data"]) + 0.5},
    ),
    Case(
        "log_softmax_two_dynamic_axes",
        {"class": "activation", "from": "x", "activation": "log_softmax"},
        lambda seq, p: _log_softmax(seq["data"]),
        extern_data={"data": {"shape": (None, None, 3)}},
        streams=False,
    ),
    Case(
        "tanh",
        {"class": "gating", "from": "x", "activation": "tanh"},
        lambda seq, p: np.tanh(seq["data"][:, :2]) * _sigmoid(seq["data"][:, 2:]),
        extern_data={"data": {"dim": 4}},
    ),
    Case(
        "towards_zero",
        {"class": "cast", "from": "x", "dtype": "int32"},
        lambda seq, p: np.trunc(seq["data"]),
    ),
]
