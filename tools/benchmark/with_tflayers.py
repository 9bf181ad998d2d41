"""The workloads as network dicts. The step is `Trainer.step`, so padding the batch counts too."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

import tflayers
from tools.benchmark.workload import CLASSES, FEATURES, LEARNING_RATE, LSTM_LAYERS, LSTM_SIZE, Batch, System, Weights

EXTERN_DATA = {"data": {"dim": FEATURES}, "classes": {"dim": CLASSES, "sparse": True}}


def _conv(source: str, size: tuple[int, ...], n_out: int) -> dict[str, Any]:
    return {
        "class": "conv",
        "from": source,
        "filter_size": size,
        "n_out": n_out,
        "padding": "same",
        "activation": "relu",
    }


NETWORK = {
    "image": {"class": "split_dims", "from": "data", "axis": "F", "dims": (-1, 1)},
    "image1": _conv("image", (3, 3), 32),
    "image2": _conv("image1", (3, 3), 32),
    "pool": {"class": "pool", "from": "image2", "mode": "max", "pool_size": (1, 2)},
    "frames": {"class": "merge_dims", "from": "pool", "axes": "static"},
    "time1": _conv("frames", (5,), 256),
    "time2": _conv("time1", (5,), 256),
    "time3": _conv("time2", (5,), 256),
    "output": {"class": "softmax", "from": "time3", "loss": "ce"},
}


def build(weights: Weights) -> System:
    net = tflayers.compile(NETWORK, EXTERN_DATA)
    for name, (kernel, bias) in weights.items():
        net.set_params({f"{name}/W": kernel, f"{name}/{'b' if name == 'output' else 'bias'}": bias})
    trainer = tflayers.Trainer(net, {"class": "adam"}, LEARNING_RATE)

    def prepare(batch: Batch) -> Callable[[], float]:
        seqs = [{"data": batch.features[i, :n], "classes": batch.labels[i, :n]} for i, n in enumerate(batch.lengths)]
        return lambda: trainer.step(seqs)

    return System(sum(array.size for array in net.get_params().values()), prepare)


def build_blstm(weights: Weights) -> System:
    network: dict[str, Any] = {}
    sources = ["data"]
    for n in range(LSTM_LAYERS):
        lstm = {"class": "rec", "unit": "nativelstm2", "from": sources, "n_out": LSTM_SIZE}
        network |= {f"fw{n}": lstm, f"bw{n}": {**lstm, "direction": -1}}
        sources = [f"fw{n}", f"bw{n}"]
    network["output"] = {"class": "softmax", "from": sources, "loss": "ctc"}
    net = tflayers.compile(network, EXTERN_DATA | {"classes": {"dim": CLASSES - 1, "sparse": True}})
    # From input, forget, cell, output to cell, input, forget, output.
    columns = np.arange(4 * LSTM_SIZE).reshape(4, -1)[[2, 0, 1, 3]].ravel()
    for name, arrays in weights.items():
        if name == "output":
            net.set_params(dict(zip(("output/W", "output/b"), arrays, strict=True)))
        else:
            keys = (f"{name}/rec/{key}" for key in ("W", "W_re", "b"))
            net.set_params({key: array[..., columns] for key, array in zip(keys, arrays, strict=True)})
    trainer = tflayers.Trainer(net, {"class": "adam"}, LEARNING_RATE)

    def prepare(batch: Batch) -> Callable[[], float]:
        labels, counts = batch.ctc_targets()
        seqs = [{"data": batch.features[i, :n], "classes": labels[i, : counts[i]]} for i, n in enumerate(batch.lengths)]
        return lambda: trainer.step(seqs)

    return System(sum(array.size for array in net.get_params().values()), prepare)
