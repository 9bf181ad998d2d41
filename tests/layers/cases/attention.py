import numpy as np

from tests.layers.case import Case
from tests.layers.cases.positional_encoding import distances, sinusoids
from tflayers import Dim


def _self_attention(x, qkv, heads, key_size, causal=False, shifts=None):
    results = []
    for columns in np.split(qkv.astype(float), heads, axis=1):
        queries, keys, values = np.split(x @ columns, [key_size, 2 * key_size], axis=1)
        result = np.zeros_like(values)
        for t, query in enumerate(queries):
            end = t + 1 if causal else len(x)
            weights = np.exp((keys if shifts is None else keys + shifts[t])[:end] @ query / np.sqrt(key_size))
            result[t] = weights @ values[:end] / weights.sum()
        results.append(result)
    return np.hstack(results)


def _softmax_over_time(energy):
    return np.exp(energy) / np.exp(energy).sum(0)


def _on_one_time(base, weights):
    time = Dim(None, name="time")
    shapes = {"data": base, "w": weights}
    return {key: {"shape": shape, "same_dim_tags_as": {"T": time}} for key, shape in shapes.items()}


CASES = [
    Case(
        "two_heads",
        {
            "class": "self_attention",
            "from": "x",
            "num_heads": 2,
            "total_key_dim": 4,
            "n_out": 6,
            "attention_dropout": 0.5,
        },
        lambda seq, p: _self_attention(seq["data"], p["QKV"], 2, 2),
        {"QKV": (3, 14)},
        streams=False,
    ),
    Case(
        "causal_relative",
        {
            "class": "self_attention",
            "from": "x",
            "num_heads": 2,
            "total_key_dim": 8,
            "n_out": 2,
            "attention_left_only": True,
            "key_shift": "rel",
        },
        lambda seq, p: _self_attention(
            seq["data"], p["QKV"], 2, 4, True, sinusoids(np.arange(7), 4)[distances(len(seq["data"]), 3)]
        ),
        {"QKV": (3, 18)},
        others={
            "rel": {"class": "relative_positional_encoding", "from": "x", "n_out": 4, "clipping": 3, "fixed": True}
        },
    ),
    Case(
        "given_heads_short_history",
        {
            "class": "self_attention",
            "from": "x",
            "num_heads": 2,
            "total_key_dim": 2,
            "n_out": 4,
            "attention_left_only": True,
            "history": 2,
            "input_projection": False,
        },
        lambda seq, p: np.array(
            [_self_attention(seq["data"][max(t - 2, 0) : t + 1], np.eye(8), 2, 1)[-1] for t in range(len(seq["data"]))]
        ).reshape(-1, 4),
        extern_data={"data": {"dim": 8}},
    ),
    Case(
        "chunks",
        {"class": "self_attention", "from": "x", "num_heads": 2, "total_key_dim": 4, "n_out": 6, "chunk_size": 3},
        lambda seq, p: np.array(
            [_self_attention(seq["data"][: t // 3 * 3 + 3], p["QKV"], 2, 2)[t] for t in range(len(seq["data"]))]
        ).reshape(-1, 6),
        {"QKV": (3, 14)},
    ),
    Case(
        "heads",
        {"class": "generic_attention", "weights": "normalised", "base": "x"},
        lambda seq, p: (_softmax_over_time(seq["w"]) * seq["data"]).sum(0),
        extern_data=_on_one_time((None, 2, 3), (None, 2, 1)),
        others={"normalised": {"class": "softmax_over_spatial", "from": "w"}},
        streams=False,
    ),
    Case(
        "raw_weights_unsqueezed",
        {"class": "generic_attention", "weights": "w", "base": "x", "auto_squeeze": False},
        lambda seq, p: seq["w"].T @ seq["data"],
        extern_data=_on_one_time((None, 3), (None, 1)),
        streams=False,
    ),
]
