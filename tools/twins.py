"""Times a training step of the Conformer written with modules against its dict twin: `python -m tools.twins`."""

from __future__ import annotations

import argparse
import statistics
import time
from collections.abc import Mapping
from typing import Any

import numpy as np

import tflayers
from network_defs import spelling_conformer, spelling_modules
from tflayers.config.loading import load_config
from tflayers.runtime.network import CompiledNetwork

_IN_A_BLOCK = {
    "_first_0": "norms.0",
    "_first_1": "first.linear_ff",
    "_first_2": "first.linear_out",
    "_attention_0": "norms.1",
    "_attention_1": "attention.qkv",
    "_attention_2": "attended",
    "_positions": "attention.learned_pos_emb",
    "_conv_0": "norms.2",
    "_conv_1": "gated",
    "_conv_3": "conv",
    "_conv_4": "norms.3",
    "_conv_6": "mixed",
    "_last_0": "norms.4",
    "_last_1": "last.linear_ff",
    "_last_2": "last.linear_out",
    "": "norms.5",
}
_MODULES = {"level": "level", "front": "front", "output": "out"}
_MODULES |= {f"block{n}{layer}": f"blocks.{n}.{module}" for n in range(2) for layer, module in _IN_A_BLOCK.items()}
_PARAMETERS = {"W": "weight", "QKV": "weight", "b": "bias", "encoding_matrix": "pos_emb"}


def for_modules(arrays: Mapping[str, Any]) -> dict[str, Any]:
    """The dict's parameters, or their gradients, under the names and in the shapes that the modules have."""
    result = {}
    for name, array in arrays.items():
        layer, own = name.split("/")
        own, array = ("filter", array.T) if array.ndim == 3 else (_PARAMETERS.get(own, own), array)
        result[f"{_MODULES[layer]}.{own}"] = array
    return result


def twins() -> tuple[CompiledNetwork, CompiledNetwork]:
    """The dict's network and the modules', with the same weights."""
    configs = (load_config(str(recipe.__file__)).settings for recipe in (spelling_conformer, spelling_modules))
    as_dict, as_modules = (tflayers.compile(config.network, config.extern_data) for config in configs)
    rng = np.random.default_rng(0)
    as_dict.set_params({name: one + rng.normal(0, 0.05, one.shape) for name, one in as_dict.get_params().items()})
    as_modules.set_params(for_modules(as_dict.get_params()))
    return as_dict, as_modules


def sequences(count: int) -> list[dict[str, Any]]:
    """As long as the spoken digits."""
    rng = np.random.default_rng(0)
    return [
        {"data": rng.standard_normal((frames, 40), np.float32), "classes": rng.integers(15, size=4)}
        for frames in rng.integers(25, 60, count)
    ]


def main() -> None:
    parser = argparse.ArgumentParser("python -m tools.twins", description=__doc__)
    parser.add_argument("--rounds", type=int, default=200)
    rounds, seqs = parser.parse_args().rounds, sequences(25)  # they fill the recipes' batch
    trainers = dict(zip(("dict", "modules"), map(tflayers.Trainer, twins()), strict=True))
    times: dict[str, list[float]] = {name: [] for name in trainers}
    for number in range(-10, rounds):
        for name in list(trainers)[:: 1 if number % 2 else -1]:
            start = time.perf_counter()
            trainers[name].step(seqs)
            times[name] += [1000 * (time.perf_counter() - start)] * (number >= 0)
    for name, values in times.items():
        low, middle, high = statistics.quantiles(values)
        print(f"{name:8} {middle:.1f} ms a step (quartiles {low:.1f}-{high:.1f})")
    print(
        f"The modules take {statistics.median(times['modules']) / statistics.median(times['dict']):.3f} times as long."
    )


if __name__ == "__main__":
    main()
