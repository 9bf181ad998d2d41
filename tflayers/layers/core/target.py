"""`Target`: what will run the graph that is being traced. Kernels choose their ops by it; results are the same."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Target:
    name: str  # as messages call it
    converted: bool = False
    """Whether the graph becomes one of another runtime. Then it is never packed, and is built from common ops."""
    has_lists: bool = True
    """Whether a loop can collect its steps in a `tf.TensorArray`."""
    batch_size: int | None = None
    takes_empty: bool = True
    """Whether every op can be given a sequence without frames."""


IN_PROCESS = Target("TensorFlow")
STORED = Target("a stored TensorFlow graph")
ONNX = Target("ONNX", converted=True)
LITERT = Target("LiteRT", converted=True, has_lists=False, batch_size=1, takes_empty=False)
