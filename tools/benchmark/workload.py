"""The workloads' batches and weights, the same for every system. NumPy only: peers import this too."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

FEATURES, CLASSES, SEQUENCES = 40, 30, 16
LEARNING_RATE = 1e-4
KINDS = ("ragged", "equal")
WORKLOADS = ("conv", "blstm")
LSTM_LAYERS, LSTM_SIZE = 3, 256

# Filters as (window..., in, out). Each layer has a bias too.
SHAPES = {
    "image1": (3, 3, 1, 32),
    "image2": (3, 3, 32, 32),
    "time1": (5, 640, 256),
    "time2": (5, 256, 256),
    "time3": (5, 256, 256),
    "output": (256, CLASSES),
}

Weights = dict[str, tuple[NDArray[Any], ...]]


@dataclass(frozen=True)
class Batch:
    """Padded with zeros."""

    features: NDArray[Any]
    labels: NDArray[Any]
    lengths: NDArray[Any]

    def ctc_targets(self) -> tuple[NDArray[Any], NDArray[Any]]:
        """One label for every 12 frames, and their counts. The last class is the blank."""
        counts = self.lengths // 12
        return self.labels[:, : counts.max()] % (CLASSES - 1), counts


@dataclass(frozen=True)
class System:
    parameters: int
    prepare: Callable[[Batch], Callable[[], float]]  # returns one Adam step on that batch, which returns the loss


def make_batch(kind: str) -> Batch:
    """Both kinds hold 2,800 frames. In the ragged one, 42% of the padded batch is padding."""
    rng = np.random.default_rng(0)
    spread = np.linspace(50, 300, SEQUENCES) if kind == "ragged" else np.full(SEQUENCES, 175)
    lengths = rng.permutation(spread.round().astype(np.int32))
    real = np.arange(lengths.max()) < lengths[:, None]
    features = rng.standard_normal((*real.shape, FEATURES), np.float32) * real[..., None]
    return Batch(features, rng.integers(CLASSES, size=real.shape, dtype=np.int32) * real, lengths)


def make_weights() -> Weights:
    rng = np.random.default_rng(1)
    return {
        name: (
            rng.normal(0, np.prod(shape[:-1]) ** -0.5, shape).astype(np.float32),
            rng.normal(0, 0.1, shape[-1]).astype(np.float32),
        )
        for name, shape in SHAPES.items()
    }


def make_blstm_weights() -> Weights:
    """For an LSTM the input's weights, the state's, and the bias, with the gates as Keras and PyTorch order them."""
    rng = np.random.default_rng(1)

    def layer(outputs: int, *inputs: int) -> tuple[NDArray[Any], ...]:
        matrices = [rng.normal(0, size**-0.5, (size, outputs)) for size in inputs]
        return tuple(array.astype(np.float32) for array in (*matrices, rng.normal(0, 0.1, outputs)))

    return {
        f"{way}{n}": layer(4 * LSTM_SIZE, 2 * LSTM_SIZE if n else FEATURES, LSTM_SIZE)
        for n in range(LSTM_LAYERS)
        for way in ("fw", "bw")
    } | {"output": layer(CLASSES, 2 * LSTM_SIZE)}
