"""A workload's weights, and the arithmetic that they imply."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

import tflayers
from tools.benchmark.networks import extern_data_of, network_of
from tools.benchmark.workload import BEAM, END, FEATURES, LSTM_SIZE, SEARCH_STEPS, Array, Workload


def shapes_of(workload: Workload) -> Mapping[str, tuple[int, ...]]:
    return tflayers.infer(network_of(workload), extern_data_of(workload)).params


def make_weights(workload: Workload) -> dict[str, Array]:
    rng, weights = np.random.default_rng(1), {}
    for name, shape in sorted(shapes_of(workload).items()):
        spread = math.prod(shape[:-1]) ** -0.5 if len(shape) > 1 else 0.1
        weights[name] = spread * rng.standard_normal(shape, np.float32) + name.endswith("/scale")
    if workload.name == "search":
        # Larger weights make each sequence's hypotheses its own, and keep their scores apart.
        weights = {name: 3 * array if array.ndim > 1 else array for name, array in weights.items()}
        weights["decoder/rec/prob/b"][END] = -30  # so that every hypothesis takes all the steps
    return weights


def flops(workload: Workload, lengths: Array, *, training: bool) -> int:
    """The FLOPs of matrix multiplications and convolutions on real frames. A multiply-add counts as two."""
    multiply_adds = {
        name: math.prod(shape) * int(_uses(workload.name, name, lengths.astype(np.int64)).sum())
        for name, shape in shapes_of(workload).items()
        if len(shape) > 1
    }
    forward = sum(multiply_adds.values())
    if workload.name == "conformer":  # queries by keys, and weights by values
        forward += workload.blocks * 2 * workload.width * int((((lengths.astype(np.int64) + 3) // 4) ** 2).sum())
    if workload.name == "search":  # weights by the encoder's frames
        forward += SEARCH_STEPS * BEAM * 2 * LSTM_SIZE * int((lengths // 4).sum())
    # The backward pass costs twice the forward pass, except that the input data needs no gradient.
    on_data = sum(multiply_adds.get(name, 0) for name in ("image1/W", "fw0/rec/W", "bw0/rec/W", "strided1/W"))
    return 2 * (3 * forward - on_data if training else forward)


def _uses(workload: str, parameter: str, lengths: Array) -> Any:
    """How many vectors of each sequence that matrix multiplies."""
    layer = parameter.removeprefix("decoder/rec/").partition("/")[0]
    if workload == "conformer":
        return (lengths + 1) // 2 if layer == "strided1" else (lengths + 3) // 4
    if workload == "search" and parameter.startswith("decoder/"):
        each_step = {"energy": lengths // 4, "embed": np.zeros_like(lengths)}.get(layer, np.ones_like(lengths))
        return SEARCH_STEPS * BEAM * each_step
    if workload == "search":
        return lengths // {"fw1": 2, "bw1": 2, "keys": 4}.get(layer, 1)
    return lengths * FEATURES if "image" in layer else lengths
