import numpy as np

from tests.layers.case import Case

PAIR = {"data": {"dim": 3}, "target": {"dim": 4}}
PARAMS = {"rec-twod/W_re": (7, 10), "rec-twod/Vh_re": (2, 10), "rec-twod/Vv_re": (2, 10)}


def reference(source, target, p, pooling):
    """Cell by cell. Row 0 and column 0 are the borders."""
    size = len(p["rec-twod/Vh_re"])
    c, h = np.zeros((2, len(target) + 1, len(source) + 1, size))
    for t, s in np.ndindex(len(target), len(source)):
        gates = np.r_[source[s], target[t]] @ p["rec-twod/W_re"]
        gates = gates + h[t + 1, s] @ p["rec-twod/Vh_re"] + h[t, s + 1] @ p["rec-twod/Vv_re"]
        i, f, share, o = np.split(1 / (1 + np.exp(-gates[: 4 * size])), 4)
        c[t + 1, s + 1] = i * np.tanh(gates[4 * size :]) + f * (share * c[t, s + 1] + (1 - share) * c[t + 1, s])
        h[t + 1, s + 1] = o * np.tanh(c[t + 1, s + 1])
    if pooling == "last" or not len(source):
        return h[1:, -1]
    h = h[1:, 1:]
    if pooling == "weighted":
        weights = np.exp(np.einsum("tf,fn,tsn->ts", target, p["rec-twod/W_att"], h))
        return np.einsum("ts,tsn->tn", weights / weights.sum(1, keepdims=True), h)
    return h.max(1) if pooling == "max" else h.mean(1)


def _case(pooling, params=PARAMS):
    return Case(
        pooling,
        {"class": "twod_lstm", "from": ["x", "target"], "n_out": 2, "pooling": pooling},
        lambda seq, p: reference(seq["data"], seq["target"], p, pooling),
        params,
        PAIR,
        streams=False,
    )


CASES = [_case("last"), _case("max"), _case("average"), _case("weighted", PARAMS | {"rec-twod/W_att": (4, 2)})]
