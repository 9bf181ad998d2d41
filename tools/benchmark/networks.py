"""The workloads as network dicts, the same for tflayers and RETURNN."""

from __future__ import annotations

from typing import Any

from tools.benchmark.workload import (
    BEAM,
    CLASSES,
    DEPTHWISE,
    END,
    FEATURES,
    HEADS,
    LSTM_LAYERS,
    LSTM_SIZE,
    SEARCH_STEPS,
    Workload,
)

Layers = dict[str, Any]
_ATTENTION_SIZE, _EMBEDDING_SIZE = 128, 128


def extern_data_of(workload: Workload) -> dict[str, Any]:
    blanks = workload.name in ("blstm", "conformer")
    return {"data": {"dim": FEATURES}, "classes": {"dim": CLASSES - blanks, "sparse": True}}


def network_of(workload: Workload) -> Layers:
    net: Layers = {}
    if workload.name == "search":
        return _search(net)
    if workload.name == "conformer":
        last = _conformer(net, workload)
    else:
        stack = _convs if workload.name == "conv" else _blstms
        last = stack(net, "data", "")
        # Each repeat starts from as many features as the data has, so it is as much work as the first.
        for n in range(1, workload.repeats):
            last = stack(net, _linear(net, f"again{n}", last, FEATURES), f"again{n}_")
    _add(
        net, "output", "softmax", last, n_out=CLASSES, target="classes", loss="ce" if workload.name == "conv" else "ctc"
    )
    return net


def _add(net: Layers, name: str, kind: str, source: str | list[str], /, **options: Any) -> str:
    net[name] = {"class": kind, "from": source, **options}
    return name


def _linear(net: Layers, name: str, source: str, size: int, activation: str | None = None, **options: Any) -> str:
    return _add(net, name, "linear", source, n_out=size, activation=activation, **options)


def _convs(net: Layers, x: str, prefix: str) -> str:
    same = {"padding": "same", "activation": "relu", "with_bias": True}
    image = {"in_spatial_dims": ["T", f"dim:{FEATURES}"]}
    x = _add(net, f"{prefix}image", "split_dims", x, axis="F", dims=(-1, 1))
    for n in (1, 2):
        x = _add(net, f"{prefix}image{n}", "conv", x, filter_size=(3, 3), n_out=32, **same, **image)
    x = _add(net, f"{prefix}pool", "pool", x, mode="max", pool_size=(1, 2), **image)
    x = _add(net, f"{prefix}frames", "merge_dims", x, axes=[f"dim:{FEATURES // 2}", "F"])
    for n in (1, 2, 3):
        x = _add(net, f"{prefix}time{n}", "conv", x, filter_size=(5,), n_out=256, **same)
    return x


def _blstm(net: Layers, x: str, prefix: str, n: int) -> str:
    both = [
        _add(net, f"{prefix}{way}{n}", "rec", x, unit="nativelstm2", n_out=LSTM_SIZE, direction=direction)
        for way, direction in (("fw", 1), ("bw", -1))
    ]
    return _add(net, f"{prefix}both{n}", "copy", both)


def _blstms(net: Layers, x: str, prefix: str) -> str:
    for n in range(LSTM_LAYERS):
        x = _blstm(net, x, prefix, n)
    return x


def _conformer(net: Layers, workload: Workload) -> str:
    rate, width = workload.dropout, workload.width

    def norm(name: str, x: str) -> str:
        return _add(net, f"{name}_norm", "layer_norm", x)

    def dropped(x: str) -> str:
        return _add(net, f"{x}_dropped", "dropout", x, dropout=rate, dropout_noise_shape={"*": None})

    def added(name: str, x: str, y: str, formula: str = "source(0) + source(1)") -> str:
        return _add(net, name, "eval", [x, dropped(_linear(net, f"{name}_out", y, width))], eval=formula)

    def feed_forward(name: str, x: str) -> str:
        hidden = dropped(_linear(net, f"{name}_in", norm(name, x), 4 * width, "swish"))
        return added(name, x, hidden, "source(0) + 0.5 * source(1)")

    def attention(name: str, x: str) -> str:
        options = {"num_heads": HEADS, "total_key_dim": width, "n_out": width}
        return added(name, x, _add(net, f"{name}_heads", "self_attention", norm(name, x), **options))

    def convolution(name: str, x: str) -> str:
        y = _linear(net, f"{name}_in", norm(name, x), 2 * width)
        y = _add(net, f"{name}_gated", "gating", y, activation="identity")
        options = {"filter_size": (DEPTHWISE,), "padding": "same", "groups": width, "n_out": width, "with_bias": True}
        y = _add(net, f"{name}_depthwise", "conv", y, **options)
        return added(name, x, _add(net, f"{name}_swish", "activation", norm(y, y), activation="swish"))

    x = "data"
    for n in (1, 2):
        options = {"filter_size": (3,), "strides": 2, "padding": 1, "activation": "relu", "with_bias": True}
        x = _add(net, f"strided{n}", "conv", x, n_out=width, **options)
    for n in range(workload.blocks):
        x = convolution(f"conv{n}", attention(f"attention{n}", feed_forward(f"before{n}", x)))
        x = norm(f"block{n}", feed_forward(f"after{n}", x))
    return x


def _search(net: Layers) -> Layers:
    x = "data"
    for n in range(2):
        x = _add(net, f"pool{n}", "pool", _blstm(net, x, "", n), mode="max", pool_size=(2,), padding="valid")
    _linear(net, "keys", x, _ATTENTION_SIZE)
    unit: Layers = {"context": {"class": "generic_attention", "weights": "weights", "base": f"base:{x}"}}
    _add(unit, "state", "rec", ["prev:embed", "prev:context"], unit="nativelstm2", n_out=LSTM_SIZE)
    _linear(unit, "query", "state", _ATTENTION_SIZE, with_bias=False)
    _add(unit, "summed", "combine", ["base:keys", "query"], kind="add", n_out=_ATTENTION_SIZE)
    _linear(unit, "energy", _add(unit, "squashed", "activation", "summed", activation="tanh"), 1, with_bias=False)
    _add(unit, "weights", "softmax_over_spatial", "energy")
    _add(unit, "prob", "softmax", ["state", "context"], target="classes", loss="ce")
    _add(unit, "output", "choice", "prob", target="classes", beam_size=BEAM, initial_output=0)
    _add(unit, "end", "compare", "output", value=END)
    _linear(unit, "embed", "output", _EMBEDDING_SIZE, with_bias=False, initial_output=0)
    _add(net, "decoder", "rec", [], unit=unit, target="classes", max_seq_len=SEARCH_STEPS)
    _add(net, "output", "decide", "decoder")
    return net
