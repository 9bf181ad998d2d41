import numpy as np

from tests.layers.case import Case

_SPEAKER = {"data": {"dim": 3}, "speaker": {"shape": (3,)}}

CASES = [
    Case(
        "joins_features",
        {"class": "copy", "from": ["x", "x"]},
        lambda seq, p: np.tile(seq["data"], 2),
    ),
    Case("off_outside_training", {"class": "dropout", "from": "x", "dropout": 0.5}, lambda seq, p: seq["data"]),
    Case(
        "dynamic_static_dynamic",
        {"class": "concat", "from": [("x", "T"), ("middle", "dim:2"), ("other", "T")]},
        lambda seq, p: np.concatenate([seq["data"], seq["middle"], seq["other"]]),
        extern_data={"data": {"dim": 3}, "middle": {"shape": (2, 3)}, "other": {"dim": 3}},
        streams=False,
    ),
    Case(
        "beside_another_dynamic_axis",
        {"class": "concat", "from": [("x", "dyn:1"), ("x", "dyn:1")]},
        lambda seq, p: np.concatenate([seq["data"]] * 2, 1),
        extern_data={"data": {"shape": (None, None, 3)}},
        streams=False,
    ),
    Case(
        "stretched_source_fills_the_padding",
        {"class": "reduce", "from": "joined", "mode": "sum", "axis": "T"},
        lambda seq, p: np.concatenate([seq["data"].sum(0), seq["one"][0] * len(seq["data"])]),
        extern_data={"data": {"dim": 3}, "one": {"shape": (1, 2)}},
        others={"joined": {"class": "copy", "from": ["data:data", "data:one"]}},
        streams=False,
    ),
    Case(
        "broadcast",
        {"class": "stack", "from": ["x", "speaker"]},
        lambda seq, p: np.stack(np.broadcast_arrays(seq["data"], seq["speaker"]), 1),
        extern_data=_SPEAKER,
    ),
    Case("is_its_source", {"class": "split", "from": "x", "num_splits": 3}, lambda seq, p: seq["data"]),
    Case(
        "parts_of_a_split",
        {"class": "copy", "from": ["parts/1", "parts/0"]},
        lambda seq, p: seq["data"][:, [1, 2, 0]],
        others={"parts": {"class": "split", "from": "x", "size_splits": (1, 2)}},
    ),
    Case("plain", {"class": "identity", "from": "x"}, lambda seq, p: seq["data"]),
    Case("briefly", {"class": "print", "from": "x", "summarize": 1}, lambda seq, p: seq["data"]),
]
