import numpy as np

from tests.layers.case import Case
from tflayers.tensor.dim import single_step_dim

NATIVE = {"rec/W": (3, 8), "rec/W_re": (2, 8), "rec/b": (8,)}
STANDARD = {"rec/lstm_cell/kernel": (5, 8), "rec/lstm_cell/bias": (8,)}
ZONEOUT = {"zoneout_factor_cell": 0.2, "zoneout_factor_output": 0.4}
SPEAKER = {"data": {"dim": 3}, "speaker": {"shape": (2,)}}


def _sigmoid(x):
    return 1 / (1 + np.exp(-x))


def unrolled(step, frames, c=0.0, h=0.0, size=2):
    """The outputs, and the last c and h. `step` gives the output and the next c and h."""
    c, h, outputs = np.zeros(size) + c, np.zeros(size) + h, []
    for x in frames:
        y, c, h = step(x, c, h)
        outputs.append(y)
    return np.reshape(outputs, (len(frames), size)), c, h


def _lstm(i, j, f, o, c):
    c = _sigmoid(f) * c + _sigmoid(i) * np.tanh(j)
    h = _sigmoid(o) * np.tanh(c)
    return h, c, h


def native(p):
    def step(x, c, h):
        j, i, f, o = np.split((x @ p["rec/W"] + p["rec/b"] if "rec/W" in p else x) + h @ p["rec/W_re"], 4)
        return _lstm(i, j, f, o, c)

    return step


def standard(p, forget_bias=1.0):
    def step(x, c, h):
        i, j, f, o = np.split(np.r_[x, h] @ p["rec/lstm_cell/kernel"] + p["rec/lstm_cell/bias"], 4)
        return _lstm(i, j, f + forget_bias, o, c)

    return step


def zoneout(p, zoned_output=True):
    def step(x, c, h):
        y, new_c, new_h = standard(p)(x, c, h)
        c, h = 0.2 * c + 0.8 * new_c, 0.4 * h + 0.6 * new_h
        return h if zoned_output else y, c, h

    return step


def gru(p):
    def step(x, c, h):
        r, u = np.split(_sigmoid(np.r_[x, h] @ p["rec/gru_cell/gates/kernel"] + p["rec/gru_cell/gates/bias"]), 2)
        candidate = np.tanh(np.r_[x, r * h] @ p["rec/gru_cell/candidate/kernel"] + p["rec/gru_cell/candidate/bias"])
        h = u * h + (1 - u) * candidate
        return h, c, h

    return step


def _normed(p, name, x, epsilon):
    return (x - x.mean()) / np.sqrt(x.var() + epsilon) * p[f"rec/gamma_{name}"] + p.get(f"rec/beta_{name}", 0)


def _layer_norm_case(name, opts, shapes, gates):
    """`gates` takes a norm and the shares of the input and the state. A large epsilon keeps the slopes gentle."""

    def reference(seq, p):
        def norm(name, x):
            return _normed(p, name, x, 0.5)

        def step(x, c, h):
            i, j, f, o = gates(p, norm, x @ p["rec/W_ff"], h @ p["rec/W_re"])
            raw = _lstm(i, j, f, o, c)[1]
            c = norm("new_c", raw) if opts.get("cell_norm", True) else raw
            h = _sigmoid(o) * np.tanh(c if opts.get("cell_norm_in_output", True) else raw)
            return h, c, h

        return unrolled(step, seq["data"], size=3)[0]

    layer = _rec("LayerNormVariantsLSTM", n_out=3, unit_opts={**opts, "variance_epsilon": 0.5})
    params = {"rec/W_ff": (3, 12), "rec/W_re": (3, 12)} | {f"rec/{key}": (size,) for key, size in shapes.items()}
    return Case(name, layer, reference, params)


def _both(size, *norms):
    return {f"{kind}_{name}": size for name in norms for kind in ("gamma", "beta")}


def _rec(unit, **options):
    return {"class": "rec", "from": "x", "unit": unit, "n_out": 2, **options}


CASES = [
    Case("native", _rec("NativeLstm2"), lambda seq, p: unrolled(native(p), seq["data"])[0], NATIVE),
    Case(
        "backward_from_a_state",
        _rec("lstmp", direction=-1, initial_state=["speaker", 0.5]),
        lambda seq, p: unrolled(native(p), seq["data"][::-1], seq["speaker"], 0.5)[0][::-1],
        NATIVE,
        SPEAKER,
        streams=False,
    ),
    Case(
        "sparse",
        _rec("lstm"),
        lambda seq, p: unrolled(native(p), np.eye(3)[seq["data"]])[0],
        NATIVE,
        {"data": {"dim": 3, "sparse": True}},
    ),
    Case(
        "gates_on_a_static_axis",
        _rec("lstmblock", input_projection=False, axis="dim:5", initial_state="ones"),
        lambda seq, p: unrolled(native(p), seq["data"], 1, 1)[0],
        {"rec/W_re": (2, 8)},
        {"data": {"shape": (5, 8)}},
        streams=False,
    ),
    Case(
        "block",
        {**_rec("LSTMBlock", unit_opts={"forget_bias": 0.3}), "class": "rnn_cell"},
        lambda seq, p: unrolled(standard(p, 0.3), seq["data"])[0],
        STANDARD,
    ),
    Case(
        "zoneout",
        _rec("zoneoutlstm", unit_opts=ZONEOUT, direction=-1),
        lambda seq, p: unrolled(zoneout(p), seq["data"][::-1])[0][::-1],
        STANDARD,
        streams=False,
    ),
    Case(
        "zoneout_before_version_17",
        {**_rec("zoneoutlstm", unit_opts=ZONEOUT), "class": "rnn_cell"},
        lambda seq, p: unrolled(zoneout(p, zoned_output=False), seq["data"])[0],
        STANDARD,
        behavior_version=16,
    ),
    Case(
        "gru",
        _rec("gru", initial_state="speaker"),
        lambda seq, p: unrolled(gru(p), seq["data"], h=seq["speaker"])[0],
        {
            "rec/gru_cell/gates/kernel": (5, 4),
            "rec/gru_cell/gates/bias": (4,),
            "rec/gru_cell/candidate/kernel": (5, 2),
            "rec/gru_cell/candidate/bias": (2,),
        },
        SPEAKER,
    ),
    _layer_norm_case(
        "global_norm",
        {},
        {**_both(12, "input_below"), "gamma_state_below": 12, **_both(3, "new_c")},
        lambda p, norm, x, h: np.split(norm("input_below", x) + norm("state_below", h), 4),
    ),
    _layer_norm_case(
        "joined_norm",
        {"global_norm": False, "global_norm_joined": True, "cell_norm": False},
        _both(12, "lstm_in"),
        lambda p, norm, x, h: np.split(norm("lstm_in", x + h), 4),
    ),
    _layer_norm_case(
        "per_gate_norm",
        {"global_norm": False, "per_gate_norm": True, "cell_norm_in_output": False},
        _both(3, "i_gate", "j_gate", "f_gate", "o_gate", "new_c"),
        lambda p, norm, x, h: [norm(f"{gate}_gate", y) for gate, y in zip("ijfo", np.split(x + h, 4), strict=True)],
    ),
    _layer_norm_case(
        "cell_norm_alone",
        {"global_norm": False},
        {"bias_ff": 12, **_both(3, "new_c")},
        lambda p, norm, x, h: np.split(x + h + p["rec/bias_ff"], 4),
    ),
    Case(
        "both_directions",
        {"class": "get_last_hidden_state", "from": ["fw", "bw"], "n_out": 8},
        lambda seq, p: np.concatenate(
            [part for way in (1, -1) for part in unrolled(native(p), seq["data"][::way], 0.5, -1.0)[1:]]
        ),
        NATIVE,
        others={
            # Their parameters go by the output's name, where the laws look for them.
            "fw": _rec("lstm", initial_state=[0.5, -1], name_scope="output/rec"),
            "bw": _rec("lstm", initial_state=[0.5, -1], direction=-1, reuse_params="fw"),
        },
        streams=False,
    ),
    Case(
        "further_axis",
        _rec("vanillalstm", initial_state={"c": "var", "h": "speaker"}),
        lambda seq, p: np.stack(
            [unrolled(native(p), seq["data"][:, n], p["rec/initial_c"], seq["speaker"])[0] for n in range(4)], 1
        ),
        NATIVE | {"rec/initial_c": (2,)},
        {"data": {"shape": (None, 4, 3)}, "speaker": {"shape": (2,)}},
    ),
    Case(
        "one_step_from_each_frame",
        _rec("BasicRNNCell", axis=single_step_dim, state="speaker"),
        lambda seq, p: np.tanh(
            np.c_[seq["data"], np.tile(seq["speaker"], (len(seq["data"]), 1))] @ p["rec/basic_rnn_cell/kernel"]
            + p["rec/basic_rnn_cell/bias"]
        ),
        {"rec/basic_rnn_cell/kernel": (5, 2), "rec/basic_rnn_cell/bias": (2,)},
        SPEAKER,
        streams=False,
    ),
]
