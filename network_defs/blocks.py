"""Blocks that the configs repeat. A network is a plain dict, so a block is a function that adds entries to it."""

from typing import Any

Network = dict[str, dict[str, Any]]


def residual_conv(network: Network, name: str, source: str, *, size: int, width: int, dropout: float = 0.0) -> str:
    """Adds `source + relu(conv(layer_norm(source)))`, and returns the name of the sum."""
    network[f"{name}_norm"] = {"class": "layer_norm", "from": source}
    network[f"{name}_conv"] = {
        "class": "conv",
        "from": f"{name}_norm",
        "filter_size": (size,),
        "padding": "same",
        "n_out": width,
        "activation": "relu",
        **_dropout(dropout),
    }
    network[name] = {"class": "combine", "kind": "add", "from": [source, f"{name}_conv"]}
    return name


def separable_conv(
    network: Network, name: str, source: str, *, size: int, width: int, dropout: float, ahead: int | None = None
) -> str:
    """Adds a residual block of a depthwise convolution and a linear layer, which has few parameters to overfit with.

    The convolution reads `ahead` later frames. By default it is centred.
    """
    depthwise = {"class": "conv", "filter_size": (size,), "padding": "same", "groups": width, "n_out": width}
    steps: Network = {}
    if ahead is not None:
        steps["pad"] = {"class": "pad", "axes": "T", "padding": (size - 1 - ahead, ahead)}
        depthwise["padding"] = "valid"
    steps |= {
        "depthwise": depthwise,
        "linear": {"class": "linear", "n_out": width, "batch_norm": True},
        "relu": {"class": "activation", "activation": "relu"},
        "dropout": {"class": "dropout", **_dropout(dropout)},
    }
    network[name] = {"class": "combine", "kind": "add", "from": [source, _in_turn(network, name, source, steps)]}
    return name


def pooled_front_end(network: Network, name: str, source: str, *, channels: int, width: int) -> str:
    """Quarters the frame rate. Pooling over frequency makes it tolerate the shifted formants of another voice."""
    conv = {"class": "conv", "n_out": channels, "filter_size": (3, 3), "padding": "centered", "activation": "relu"}
    steps: Network = {
        "channels": {"class": "split_dims", "axis": "F", "dims": (-1, 1)},
        "conv1": conv | {"strides": (2, 2)},
        "conv2": conv | {"strides": (2, 1)},
        "pool": {"class": "pool", "mode": "max", "pool_size": (1, 3), "padding": "same"},
        "merged": {"class": "merge_dims", "axes": "static"},
        "linear": {"class": "linear", "n_out": width, "batch_norm": True},
    }
    return _in_turn(network, name, source, steps)


def _in_turn(network: Network, name: str, source: str, steps: Network) -> str:
    """Adds layers of which each reads the one before, and returns the name of the last."""
    for part, step in steps.items():
        network[f"{name}_{part}"], source = {**step, "from": source}, f"{name}_{part}"
    return source


def blstm(network: Network, name: str, source: str, *, width: int, dropout: float = 0.0) -> str:
    """Adds an LSTM for each direction, and returns the name of both outputs joined."""
    for suffix, direction in (("fw", 1), ("bw", -1)):
        network[f"{name}_{suffix}"] = {
            "class": "rec",
            "unit": "nativelstm2",
            "from": source,
            "n_out": width,
            "direction": direction,
            **_dropout(dropout),
        }
    network[name] = {"class": "copy", "from": [f"{name}_fw", f"{name}_bw"]}
    return name


def _residual(network: Network, name: str, source: str, *steps: dict[str, Any], scale: float = 1.0) -> str:
    """Adds `source + scale * steps(layer_norm(source))`."""
    numbered = {str(index): step for index, step in enumerate(({"class": "layer_norm"}, *steps))}
    last = _in_turn(network, name, source, numbered)
    network[name] = {"class": "eval", "from": [source, last], "eval": f"source(0) + {scale} * source(1)"}
    return name


def _dropout(rate: float) -> dict[str, Any]:
    return {"dropout": rate, "dropout_noise_shape": {"*": None}}


def _feed_forward(width: int, dropout: float) -> list[dict[str, Any]]:
    return [
        {"class": "linear", "n_out": 4 * width, "activation": "swish"},
        {"class": "linear", "n_out": width, **_dropout(dropout)},
    ]


def _attention(width: int, heads: int, **options: Any) -> list[dict[str, Any]]:
    attention = {"class": "self_attention", "n_out": width, "total_key_dim": width, "num_heads": heads, **options}
    return [attention, {"class": "linear", "n_out": width}]


def causal_transformer_block(
    network: Network, name: str, source: str, *, width: int, heads: int, dropout: float
) -> str:
    last = _residual(network, f"{name}_attention", source, *_attention(width, heads, attention_left_only=True))
    return _residual(network, name, last, *_feed_forward(width, dropout))


def conformer_block(
    network: Network, name: str, source: str, *, width: int, heads: int, size: int, dropout: float
) -> str:
    network[f"{name}_positions"] = {"class": "relative_positional_encoding", "from": source, "n_out": width // heads}
    convolution: list[dict[str, Any]] = [
        {"class": "linear", "n_out": 2 * width},
        {"class": "gating", "activation": "identity"},
        {"class": "conv", "filter_size": (size,), "padding": "same", "groups": width, "n_out": width},
        {"class": "layer_norm"},
        {"class": "activation", "activation": "swish"},
        {"class": "linear", "n_out": width, **_dropout(dropout)},
    ]
    last = _residual(network, f"{name}_first", source, *_feed_forward(width, dropout), scale=0.5)
    last = _residual(network, f"{name}_attention", last, *_attention(width, heads, key_shift=f"{name}_positions"))
    last = _residual(network, f"{name}_conv", last, *convolution)
    last = _residual(network, f"{name}_last", last, *_feed_forward(width, dropout), scale=0.5)
    network[name] = {"class": "layer_norm", "from": last}
    return name


def rise_and_fall(peak: float, epochs: int) -> list[float]:
    """A learning rate for each epoch: one gentle epoch, then from `peak` linearly towards zero."""
    return [peak / 2] + [peak * (1 - epoch / (epochs - 0.75)) for epoch in range(epochs - 1)]
