import numpy as np

from tests.layers.case import Case
from tflayers import Dim


def attend(queries, keys, values, heads, kv_heads, *, causal=False, scale=None):
    results = []
    for head, query in enumerate(np.split(queries.astype(float), heads, 1)):
        key, value = (np.split(x, kv_heads, 1)[head * kv_heads // heads] for x in (keys, values))
        energy = query @ key.T * (scale or key.shape[1] ** -0.5)
        energy = np.where(np.tri(*energy.shape) if causal else True, energy, -np.inf)
        weights = np.exp(energy - energy.max(1, keepdims=True, initial=-np.inf))
        results.append(weights @ value / np.maximum(weights.sum(1, keepdims=True), 1e-30))
    return np.hstack(results)


def rotate(x, size, base, factors=1):
    """As complex numbers, whose real parts are the first half of each head."""
    heads = x.reshape(len(x), x.shape[1] // size, 2, size // 2)
    angles = np.arange(len(x))[:, None, None] / base ** (np.arange(size // 2) / (size // 2)) / np.array(factors)
    turned = (heads[:, :, 0] + 1j * heads[:, :, 1]) * np.exp(1j * angles)
    return np.concatenate([turned.real, turned.imag], 2).reshape(x.shape)


def transformer(x, params, options, memory=None):
    """One block of two heads."""
    p = {name.removeprefix("block1/"): value for name, value in params.items()}

    def linear(name, x):
        return x @ p[f"{name}/W"] + p.get(f"{name}/b", 0)

    def norm(name, x):
        x = x if options.get("norm") else x - x.mean(1, keepdims=True)
        return x / np.sqrt((x**2).mean(1, keepdims=True) + 1e-5) * p[f"{name}/scale"] + p.get(f"{name}/bias", 0)

    def attention(x):
        query, key, value = (linear(name, x) for name in ("query", "key", "value"))
        if base := options.get("rotary_base"):
            query, key = rotate(query, 2, base), rotate(key, 2, base)
        return attend(query, key, value, 2, options.get("num_kv_heads", 2), causal=options.get("causal"))

    def cross(x):
        return attend(linear("cross_query", x), linear("cross_key", memory), linear("cross_value", memory), 2, 2)

    def ff(x):
        hidden = linear("ff_hidden", x)
        return np.tanh(linear("ff_gate", x)) * hidden if options.get("gated") else np.tanh(hidden)

    for part in (attention, ff) if memory is None else (attention, cross, ff):
        name = part.__name__
        if options.get("norm_first", True):
            x = x + linear(f"{name}_out", part(norm(f"{name}_norm", x)))
        else:
            x = norm(f"{name}_norm", x + linear(f"{name}_out", part(x)))
    return norm("norm", x) if options.get("norm_first", True) else x


def _shapes(norms, linears, *, biases=True, more_norms=()):
    shapes = {f"block1/{name}/W": shape for name, shape in linears.items()}
    shapes |= {f"block1/{name}/b": shape[1:] for name, shape in linears.items() if biases}
    for name in (*(f"block1/{name}_norm" for name in norms), *more_norms):
        shapes |= {f"{name}/{part}": (4,) for part in ("scale", "bias")[: 1 + biases]}
    return shapes


SMALL = {"class": "transformer", "n_out": 4, "num_layers": 1, "num_heads": 2, "ff_dim": 5, "activation": "tanh"}
GATED = {"causal": True, "gated": True, "norm": "rms_norm", "num_kv_heads": 1, "rotary_base": 50, "with_bias": False}
_FF = {"ff_hidden": (4, 5), "ff_out": (5, 4)}
_SELF = dict.fromkeys(("query", "key", "value", "attention_out"), (4, 4))
_CROSS = {"cross_query": (4, 4), "cross_key": (3, 4), "cross_value": (3, 4), "cross_out": (4, 4)}
_TIME, _OTHER = Dim(None, name="time"), Dim(None, name="other")


def _qkv(key_time, key_size, value_size):
    sizes = {"data": (8, _TIME), "k": (key_size, key_time), "v": (value_size, key_time)}
    return {key: {"dim": size, "same_dim_tags_as": {"T": time}} for key, (size, time) in sizes.items()}


CASES = [
    Case(
        "grouped_causal",
        {"class": "attention", "from": ["x", "k", "v"], "num_heads": 4, "num_kv_heads": 2, "causal": True},
        lambda seq, p: attend(seq["data"], seq["k"], seq["v"], 4, 2, causal=True),
        extern_data=_qkv(_TIME, 4, 6),
    ),
    Case(
        "other_time",
        {"class": "attention", "from": ["x", "k", "v"], "num_heads": 2, "num_kv_heads": 1, "scale": 0.3},
        lambda seq, p: attend(seq["data"], seq["k"], seq["v"], 2, 1, scale=0.3),
        extern_data=_qkv(_OTHER, 4, 3),
        streams=False,
    ),
    Case(
        "two",
        {"class": "split_heads", "from": "x", "num_heads": 2},
        lambda seq, p: seq["data"].reshape(-1, 2, 3),
        extern_data={"data": {"dim": 6}},
    ),
    Case(
        "plain",
        {"class": "rms_norm", "from": "x", "epsilon": 0.1},
        lambda seq, p: seq["data"] / np.sqrt((seq["data"] ** 2).mean(1, keepdims=True) + 0.1) * p["scale"],
        {"scale": (3,)},
    ),
    Case(
        "table",
        {"class": "positional_embedding", "from": "x", "max_length": 12},
        lambda seq, p: seq["data"] + p["W"][: len(seq["data"])],
        {"W": (12, 3)},
    ),
    Case(
        "two_heads",
        {"class": "rotary_encoding", "from": "x", "head_dim": 4, "base": 9, "factors": (1, 2)},
        lambda seq, p: rotate(seq["data"], 4, 9, (1, 2)),
        extern_data={"data": {"dim": 8}},
    ),
    Case(
        "post_norm",
        {**SMALL, "from": "x", "norm_first": False},
        lambda seq, p: transformer(seq["data"], p, {"norm_first": False}),
        _shapes(["attention", "ff"], _SELF | _FF),
        {"data": {"dim": 4}},
        streams=False,
    ),
    Case(
        "gated_rotary",
        {**SMALL, **GATED, "from": "x"},
        lambda seq, p: transformer(seq["data"], p, GATED),
        _shapes(
            ["attention", "ff"],
            _SELF | _FF | {"key": (4, 2), "value": (4, 2), "ff_gate": (4, 5)},
            biases=False,
            more_norms=["norm"],
        ),
        {"data": {"dim": 4}},
    ),
    Case(
        "memory",
        {**SMALL, "from": "x", "causal": True, "memory": "encoded"},
        lambda seq, p: transformer(seq["data"], p, {"causal": True}, seq["encoded"]),
        _shapes(["attention", "cross", "ff"], _SELF | _CROSS | _FF, more_norms=["norm"]),
        {"data": {"dim": 4}, "encoded": {"dim": 3}},
        streams=False,
    ),
]
