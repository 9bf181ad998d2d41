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
        "dropout": dropout,
        "dropout_noise_shape": {"*": None},
    }
    network[name] = {"class": "combine", "kind": "add", "from": [source, f"{name}_conv"]}
    return name


def rise_and_fall(peak: float, epochs: int) -> list[float]:
    """A learning rate for each epoch: one gentle epoch, then from `peak` linearly towards zero."""
    return [peak / 2] + [peak * (1 - epoch / (epochs - 0.75)) for epoch in range(epochs - 1)]
