"""A network compiler for sequence models: from a dict of layers to a trained, frozen TensorFlow graph."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from tflayers.errors import Error, NetworkWarning
from tflayers.tensor import Data, Dim, batch_dim, single_step_dim

if TYPE_CHECKING:
    from tflayers.api.load import load
    from tflayers.api.network import Network, compile
    from tflayers.api.train import train
    from tflayers.compiler.build_plan import infer
    from tflayers.export.frozen_model import load_frozen
    from tflayers.export.streaming_model import load_streaming
    from tflayers.layers import Layer, Loss
    from tflayers.training.trainer import Trainer

__version__ = "0.2.0"
__all__ = [
    "Data",
    "Dim",
    "Error",
    "Layer",
    "Loss",
    "Network",
    "NetworkWarning",
    "Trainer",
    "batch_dim",
    "compile",
    "infer",
    "load",
    "load_frozen",
    "load_streaming",
    "single_step_dim",
    "train",
]

_ON_FIRST_ACCESS = {
    "Layer": "tflayers.layers",
    "Loss": "tflayers.layers",
    "Network": "tflayers.api.network",
    "load": "tflayers.api.load",
    "Trainer": "tflayers.training.trainer",
    "compile": "tflayers.api.network",
    "infer": "tflayers.compiler.build_plan",
    "load_frozen": "tflayers.export.frozen_model",
    "load_streaming": "tflayers.export.streaming_model",
    "train": "tflayers.api.train",
}


def __getattr__(name: str) -> Any:
    if name not in _ON_FIRST_ACCESS:
        raise AttributeError(f"module 'tflayers' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(_ON_FIRST_ACCESS[name]), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
