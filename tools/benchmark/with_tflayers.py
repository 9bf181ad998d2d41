"""The workload as a network dict. The step is `Trainer.step`, so padding the batch counts too."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tflayers
from tools.benchmark.workload import CLASSES, FEATURES, LEARNING_RATE, Batch, System, Weights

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
