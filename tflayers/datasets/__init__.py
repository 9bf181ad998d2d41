"""Datasets, vocabularies, the HDF writer and audio features. Nothing here needs TensorFlow."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tflayers.datasets.audio.log_mel import log_mel, read_wav
    from tflayers.datasets.base import Dataset
    from tflayers.datasets.callback import ForwardCallback
    from tflayers.datasets.factory import open_dataset
    from tflayers.datasets.hdf.dataset import HDFDataset
    from tflayers.datasets.hdf.writer import SimpleHDFWriter
    from tflayers.datasets.text.vocabulary import Vocabulary
    from tflayers.datasets.vocab_building import build_vocab

__all__ = [
    "Dataset",
    "ForwardCallback",
    "HDFDataset",
    "SimpleHDFWriter",
    "Vocabulary",
    "build_vocab",
    "log_mel",
    "open_dataset",
    "read_wav",
]

# Resolved on first access, so that checking a config does not pay for importing h5py.
_MODULES = {
    "Dataset": "base",
    "ForwardCallback": "callback",
    "HDFDataset": "hdf.dataset",
    "SimpleHDFWriter": "hdf.writer",
    "Vocabulary": "text.vocabulary",
    "build_vocab": "vocab_building",
    "log_mel": "audio.log_mel",
    "open_dataset": "factory",
    "read_wav": "audio.log_mel",
}


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
