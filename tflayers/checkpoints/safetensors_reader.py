"""Reads safetensors files by name, one array at a time."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from tflayers.errors import Error, import_extra
from tflayers.runtime.batch import Array

SAFETENSORS = ".safetensors"
_HALF = ("F16", "BF16")


class SafetensorsReader:
    """Several files are the shards of one model. Half precision is read as float32."""

    def __init__(self, paths: Sequence[str]) -> None:
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._places: dict[str, tuple[str, str]] = {}  # each array's file and type
        for path in paths:
            with _opened(path) as file:
                for name in file.keys():  # noqa: SIM118 (it is no dict)
                    if name in self._places:
                        raise Error(f"both {self._places[name][0]} and {path} have the tensor {name!r}")
                    part = file.get_slice(name)
                    self.shapes[name], self._places[name] = tuple(part.get_shape()), (path, part.get_dtype())

    def read(self, name: str, *, floats_only: bool = False) -> Array:
        path, dtype = self._places[name]
        if dtype not in (*_HALF, "F32", "F64") and (floats_only or not dtype.startswith(("I", "U", "BOOL"))):
            raise Error(f"{path}: the tensor {name!r} has the type {dtype}. Use a model that is not quantized.")
        import_extra("ml_dtypes", "pretrained")  # teaches NumPy bfloat16
        with _opened(path) as file:  # anew, since the pages of an open file count as this process's memory
            array = np.asarray(file.get_tensor(name))
        return array.astype(np.float32) if dtype in _HALF else array


@contextmanager
def _opened(path: str) -> Iterator[Any]:
    safetensors = import_extra("safetensors", "pretrained")
    if not os.path.isfile(path):
        raise Error(f"there is no file {path}")
    try:
        with safetensors.safe_open(path, "numpy") as file:
            yield file
    except safetensors.SafetensorError as error:
        raise Error(f"{path} is damaged, or is no safetensors file ({error}). Download or copy it again.") from None
    except OSError as error:
        raise Error(f"{path} cannot be read: {error.strerror or error}") from None
