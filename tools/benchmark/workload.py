"""What every system gets and gives. NumPy only: peers import this too."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

# blstm is last because its scaling runs take longest: a run that is stopped then lacks only those.
WORKLOADS = ("conv", "conformer", "large", "search", "blstm")
FEATURES, CLASSES, SEQUENCES = 40, 30, 16
LEARNING_RATE = 1e-4
LSTM_LAYERS, LSTM_SIZE = 3, 256
HEADS, DEPTHWISE, DROPOUT, NORM_EPSILON = 4, 15, 0.1, 1e-6
BEAM, SEARCH_STEPS, END = 8, 25, 0

Array = NDArray[Any]
Weights = Mapping[str, Array]  # named and laid out as in the dicts


@dataclass(frozen=True)
class Workload:
    name: str
    repeats: int = 1  # of all hidden layers
    dropout: float = DROPOUT  # which only the Conformer has
    compiled: bool = False  # by a peer's own compiler
    disabled: Sequence[Any] = ()  # optimisations of tflayers
    replicas: int = 1  # among which tflayers divides a batch and the cores
    large: bool = False  # the Conformer of the size that people train, on batches of 54 s of speech

    @staticmethod
    def named(name: str) -> Workload:
        return Workload("conformer", large=True) if name == "large" else Workload(name)

    @property
    def blocks(self) -> int:
        return 12 if self.large else 4

    @property
    def width(self) -> int:
        return 256 if self.large else 144


@dataclass(frozen=True)
class Batch:
    """Padded with zeros."""

    features: Array
    labels: Array
    lengths: Array

    def targets(self, workload: str) -> tuple[Array, Array]:
        """The labels and their counts. CTC has one for every 12 frames, and its blank is the last class."""
        if workload == "conv":
            return self.labels, self.lengths
        counts = self.lengths // 12
        return self.labels[:, : counts.max()] % (CLASSES - 1), counts


@dataclass(frozen=True)
class Training:
    parameters: int
    prepare: Callable[[Batch], Callable[[], float]]  # gives one Adam step on that batch, which returns the loss
    reset: Callable[[], object]  # brings the first weights back


@dataclass(frozen=True)
class Inference:
    parameters: int
    # Gives one run on that batch. For each sequence it returns the best labels in search, and otherwise each frame's
    # probabilities, padded or not.
    prepare: Callable[[Batch], Callable[[], Sequence[Array] | Array]]


def make_batch(kind: str, *, large: bool = False) -> Batch:
    """The ragged and the equal batch both hold 2,800 frames. Of the ragged one, 42% is padding.

    The large ragged batch and the bucketed one both hold 5,400 frames.
    """
    spread = {
        "ragged": np.linspace(300, 1500, 6) if large else np.linspace(50, 300, SEQUENCES),
        "bucketed": np.linspace(850, 950, 6),
        "equal": np.full(SEQUENCES, 175),
        "long": np.full(SEQUENCES, 1750),
        "single": np.full(1, 175),
    }[kind]
    return batch_of(np.random.default_rng(0).permutation(spread.round()))


def batch_of(lengths: Sequence[int] | Array) -> Batch:
    rng, sizes = np.random.default_rng(0), np.array(lengths, np.int32)
    real = np.arange(sizes.max()) < sizes[:, None]
    features = rng.standard_normal((*real.shape, FEATURES), np.float32) * real[..., None]
    return Batch(features, rng.integers(CLASSES, size=real.shape, dtype=np.int32) * real, sizes)


def output_lengths(workload: str, lengths: Any) -> Any:
    return (lengths + 3) // 4 if workload == "conformer" else lengths


def digest(workload: str, batch: Batch, results: Sequence[Array] | Array) -> Any:
    """What systems compare of a run: the best hypotheses, or the cross entropy of the batch's labels."""
    if workload == "search":
        return [labels.tolist() for labels in results]
    rows = zip(results, batch.labels, output_lengths(workload, batch.lengths), strict=True)
    return -sum(float(np.log(probs[np.arange(n), labels[:n]]).sum(dtype=np.float64)) for probs, labels, n in rows)


def lstm_weights(weights: Weights, layer: str) -> list[Array]:
    """For the input, for the state, and the bias, with the gates as Keras and PyTorch order them."""
    columns = np.arange(4 * LSTM_SIZE).reshape(4, -1)[[1, 2, 0, 3]].ravel()
    return [weights[f"{layer}/rec/{key}"][..., columns] for key in ("W", "W_re", "b")]
