"""Reads the checkpoints of RETURNN's PyTorch backend. Their pickles are never run."""

from __future__ import annotations

import pickle
import re
import zipfile
from collections.abc import Mapping
from typing import Any

import numpy as np

from tflayers.errors import Error, import_extra, located
from tflayers.runtime.batch import Array


class _Skipped:
    """Takes the place of a NumPy number among the notes beside the parameters, such as the learning rate."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass


_NUMPY_NUMBERS = ("numpy.core.multiarray.scalar", "numpy._core.multiarray.scalar", "numpy.dtype")


class TorchCheckpoint:
    """It has the methods of TensorFlow's reader. The file may also hold a plain state dict."""

    def __init__(self, path: str) -> None:
        with located(f"the checkpoint {path}"):
            torch = import_extra("torch", "torch")
            stored = _loaded(torch, path)
            notes = stored if isinstance(stored, Mapping) and isinstance(stored.get("model"), Mapping) else {}
            state = notes.get("model", stored)
            if not isinstance(state, Mapping) or not all(
                isinstance(name, str) and isinstance(x, torch.Tensor) and x.layout == torch.strided
                for name, x in state.items()
            ):
                raise Error("it holds no parameters by name. Give the model's file, and not the optimizer's.")
        self._tensors = dict(state)
        if isinstance(step := notes.get("step"), int):
            self._tensors["global_step"] = torch.tensor(step)
        # A parameter that several modules share is stored under each of its names.
        self.places = {name: (x.data_ptr(), x.shape, x.stride()) for name, x in self._tensors.items()}

    def get_variable_to_shape_map(self) -> dict[str, tuple[int, ...]]:
        return {name: tuple(x.shape) for name, x in self._tensors.items()}

    def get_tensor(self, name: str) -> Array:
        """Floats are read as float32."""
        x = self._tensors[name].detach()
        return np.array((x.float() if x.is_floating_point() else x).numpy())


def _loaded(torch: Any, path: str) -> Any:
    if torch.__version__ < (2, 10):  # CVE-2026-24747
        raise Error(f"PyTorch {torch.__version__} cannot read it safely. Install version 2.10 or later.")
    try:
        with torch.serialization.safe_globals([(_Skipped, name) for name in _NUMPY_NUMBERS]):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except PermissionError as error:
        raise Error(f"it cannot be read: {error.strerror}") from None
    except Exception as error:  # an unpickler fails in many ways. PyTorch's message advises to run the pickle.
        if isinstance(error, pickle.UnpicklingError) and (found := re.search(r"GLOBAL (\S+)", str(error))):
            raise Error(
                f"loading it would run {found[1]}, and a data file never runs code. If you trust the file, load it "
                "with PyTorch and save only its entry 'model'."
            ) from None
        raise Error("it is damaged, or was not written by torch.save. Copy it again.") from None
