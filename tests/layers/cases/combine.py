import numpy as np

from tests.layers.case import Case
from tflayers import Dim, batch_dim

_TIME = Dim(name="time")
_SPEAKER = {"data": {"dim": 3}, "speaker": {"shape": (3,)}}
_TWO_TIMES = {"data": {"dim": 3}, "other": {"dim": 3}}
_INTS = {"data": {"dim": 3, "dtype": "int32"}}


def _positive(seq):
    return {key: np.abs(x) + 0.5 for key, x in seq.items()}


CASES = [
    Case(
        "average_with_bias",
        {"class": "combine", "kind": "average", "from": ["speaker", "x"], "with_bias": True, "activation": "tanh"},
        lambda seq, p: np.tanh((seq["data"] + seq["speaker"]) / 2 + p["b"]),
        {"b": (3,)},
        _SPEAKER,
    ),
    Case(
        "divisor_is_zero_for_an_empty_sequence",
        {"class": "combine", "kind": "truediv", "from": ["x", "sum"]},
        lambda seq, p: seq["data"] / seq["data"].sum(0),
        others={"sum": {"class": "reduce", "from": "x", "mode": "sum", "axis": "T"}},
        prepare=_positive,
        streams=False,
    ),
    Case(
        "mod_length",
        {"class": "combine", "kind": "mod", "from": ["x", "length"]},
        lambda seq, p: seq["data"] % len(seq["data"]),
        extern_data=_INTS,
        others={"length": {"class": "length", "from": "x"}},
        streams=False,
    ),
    Case(
        "pow_of_all_pairs",
        {"class": "combine", "kind": "pow", "from": ["x", "other"], "allow_broadcast_all_sources": True},
        lambda seq, p: seq["data"][:, None] ** seq["other"],
        extern_data=_TWO_TIMES,
        prepare=lambda seq: {key: np.tanh(x) / 2 + 1 for key, x in seq.items()},
        streams=False,
    ),
    Case(
        "padding_meets_a_value_for_each_sequence",
        {
            "class": "eval",
            "from": ["x", "speaker"],
            "eval": "tf.sqrt(source(0) - source(1)) * a",
            "eval_locals": {"a": 2},
        },
        lambda seq, p: np.sqrt(seq["data"] - seq["speaker"]) * 2,
        extern_data=_SPEAKER,
        prepare=lambda seq: {"data": np.abs(seq["data"]) + 4, "speaker": np.tanh(seq["speaker"]) + 2.5},
    ),
    Case(
        "log_over_a_constant",
        {"class": "eval", "from": ["x", "scale"], "eval": "tf.log(source(0)) / source(1)"},
        lambda seq, p: np.log(seq["data"]) / [1, 2, 4],
        others={"scale": {"class": "constant", "value": [1.0, 2.0, 4.0]}},
        prepare=_positive,
    ),
    Case(
        "unread_source_gives_the_time_axis",
        {"class": "eval", "from": ["x", "speaker"], "eval": "source(1) * 2"},
        lambda seq, p: np.tile(seq["speaker"] * 2, (len(seq["data"]), 1)),
        extern_data=_SPEAKER,
    ),
    Case(
        "whole_number_division",
        {"class": "eval", "from": "x", "eval": "7 // source(0)"},
        lambda seq, p: 7 // seq["data"],
        extern_data=_INTS,
        prepare=lambda seq: {"data": seq["data"] + 1},
    ),
    Case(
        "sum_over_time",
        {"class": "eval", "from": "x", "eval": "tf.reduce_sum(source(0), 1, keepdims=True)[..., :2]", "n_out": 2},
        lambda seq, p: np.tile(seq["data"].sum(0)[:2], (len(seq["data"]), 1)),
        streams=False,
    ),
    Case(
        "chain",
        {"class": "compare", "kind": "less", "from": ["speaker", "x"], "value": 1},
        lambda seq, p: (seq["speaker"] < seq["data"]) & (seq["data"] < 1),
        extern_data=_SPEAKER,
    ),
    Case(
        "value_outside_the_dtype",
        {"class": "compare", "kind": "greater", "from": "x", "value": -1},
        lambda seq, p: np.ones(seq["data"].shape),
        extern_data={"data": {"dim": 3, "dtype": "uint8"}},
    ),
    Case(
        "by_frame",
        {"class": "switch", "condition": "keep", "true_from": "x", "false_from": -2},
        lambda seq, p: np.where(seq["keep"][:, None], seq["data"], -2),
        extern_data={
            "data": {"dims": [batch_dim, _TIME, Dim(3)]},
            "keep": {"dims": [batch_dim, _TIME], "dtype": "bool"},
        },
    ),
    Case(
        "by_sequence",
        {"class": "switch", "condition": "flag", "true_from": "speaker", "false_from": "x"},
        lambda seq, p: np.where(seq["flag"], seq["speaker"], seq["data"]),
        extern_data={**_SPEAKER, "flag": {"shape": (), "dtype": "bool"}},
    ),
]
