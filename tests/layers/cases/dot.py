import numpy as np

from tests.layers.case import Case

CASES = [
    Case(
        "self_attention_energy",
        {"class": "dot", "from": ["x", "x"], "reduce": "F", "var1": "T", "var2": "T"},
        lambda seq, p: seq["data"] @ seq["data"].T,
        streams=False,
    ),
    Case(
        "over_time",
        {"class": "dot", "from": ["x", "x"], "reduce": "T", "var1": "F", "var2": "F"},
        lambda seq, p: seq["data"].T @ seq["data"],
        streams=False,
    ),
    Case(
        "heads",
        {"class": "dot", "from": ["x", "other"], "reduce": "F"},
        lambda seq, p: np.einsum("thf,shf->tsh", seq["data"], seq["other"]),
        extern_data={"data": {"shape": (None, 2, 3)}, "other": {"shape": (None, 2, 3)}},
        behavior_version=13,
        streams=False,
    ),
    Case(
        "version_0_is_a_matrix_product",
        {"class": "dot", "from": ["x", "matrix"]},
        lambda seq, p: seq["data"] @ seq["matrix"],
        extern_data={"data": {"dim": 3}, "matrix": {"shape": (3, 2)}},
        behavior_version=0,
    ),
    Case(
        "first_source_without_batch",
        {"class": "dot", "from": ["vector", "x"], "red2": "F", "var1": "auto", "var2": "auto"},
        lambda seq, p: seq["data"] @ [1, 2, 3],
        others={"vector": {"class": "constant", "value": [1.0, 2.0, 3.0]}},
        behavior_version=0,
    ),
    Case(
        "one_query",
        {"class": "dot_attention", "from": "query", "base": "x", "base_ctx": "x"},
        lambda seq, p: (weights := np.exp(seq["data"] @ seq["query"])) @ seq["data"] / max(weights.sum(), 1e-30),
        extern_data={"data": {"dim": 3}, "query": {"shape": (3,)}},
        streams=False,
    ),
]
