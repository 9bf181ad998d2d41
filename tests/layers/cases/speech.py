import numpy as np

from tests.layers.case import Case

_SHAPES = {"front/linear/W": (3, 4), "front/linear/b": (4,), "block1/positions/encoding_matrix": (33, 2)}
for _name in "ff1_norm attention_norm conv_norm conv_depthwise_norm ff2_norm output".split():
    _SHAPES |= {f"block1/{_name}/scale": (4,), f"block1/{_name}/bias": (4,)}
for _name, _shape in {
    **dict.fromkeys(("ff1_hidden", "ff2_hidden"), (4, 5)),
    **dict.fromkeys(("ff1_out", "ff2_out"), (5, 4)),
    **dict.fromkeys(("attention_out", "conv_out"), (4, 4)),
    "conv_in": (4, 8),
}.items():
    _SHAPES |= {f"block1/{_name}/W": _shape, f"block1/{_name}/b": _shape[1:]}
_SHAPES |= {"block1/attention_heads/QKV": (4, 12), "block1/conv_depthwise/W": (3, 1, 4)}
_SHAPES |= {"block1/conv_depthwise/bias": (4,)}


def _sigmoid(x):
    return 1 / (1 + np.exp(-x))


def _conformer(seq, params, *, causal):
    p = {name.removeprefix("block1/"): value for name, value in params.items()}

    def linear(name, x):
        return x @ p[f"{name}/W"] + p[f"{name}/b"]

    def norm(name, x):
        x = x - x.mean(1, keepdims=True)
        return x / np.sqrt((x**2).mean(1, keepdims=True) + 1e-6) * p[f"{name}/scale"] + p[f"{name}/bias"]

    def feed_forward(name, x):
        hidden = linear(f"{name}_hidden", norm(f"{name}_norm", x))
        return x + linear(f"{name}_out", hidden * _sigmoid(hidden)) / 2

    x = feed_forward("ff1", linear("front/linear", seq["data"]))
    distance = np.arange(len(x)) - np.arange(len(x))[:, None]
    query, key, value = np.split((norm("attention_norm", x) @ p["attention_heads/QKV"]).reshape(-1, 2, 6), 3, 2)
    energy = np.einsum("qhd,khd->hqk", query, key)
    energy += np.einsum("qhd,qkd->hqk", query, p["positions/encoding_matrix"][distance + 16])
    weights = np.exp(energy / np.sqrt(2)) * (distance <= 0 if causal else 1)
    heads = np.einsum("hqk,khd->qhd", weights / weights.sum(2, keepdims=True), value)
    x = x + linear("attention_out", heads.reshape(-1, 4))
    kept, gate = np.split(linear("conv_in", norm("conv_norm", x)), 2, 1)
    padded = np.pad(kept * _sigmoid(gate), ((2, 0) if causal else (1, 1), (0, 0)))
    y = sum(padded[tap : tap + len(x)] * p["conv_depthwise/W"][tap] for tap in range(3)) + p["conv_depthwise/bias"]
    y = norm("conv_depthwise_norm", y)
    return norm("output", feed_forward("ff2", x + linear("conv_out", y * _sigmoid(y))))


_SMALL = {"n_out": 4, "num_layers": 1, "num_heads": 2, "ff_dim": 5, "conv_kernel_size": 3, "subsampling": 1}
CASES = [
    Case("passes", {"class": "specaugment", "from": "x"}, lambda seq, p: seq["data"]),
    *(
        Case(
            "causal" if causal else "whole",
            {"class": "conformer", "from": "x", "causal": causal, **_SMALL},
            lambda seq, p, causal=causal: _conformer(seq, p, causal=causal),
            _SHAPES,
            streams=causal,
        )
        for causal in (False, True)
    ),
]
