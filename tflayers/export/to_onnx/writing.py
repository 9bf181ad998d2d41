"""Writes an ONNX model's weights straight from their arrays, into its file or into a second one."""

from __future__ import annotations

import os
import zlib
from collections.abc import Mapping

import numpy as np
import onnx
from onnx import helper

from tflayers.export.formats import wire
from tflayers.runtime.batch import Array

_GRAPH, _INITIALIZER, _RAW_DATA = 7, 5, 9  # the numbers of those fields
_LEAST_EXTERNAL = 1024  # bytes. Shape inference reads the smaller ones, and only from the model's own file.
_ALIGNMENT = 4096  # so that a runtime can map each tensor into memory


def write_model(path: str, model: onnx.ModelProto, initializers: Mapping[str, Array]) -> None:
    """Takes the graph out of `model`."""
    graph: list[wire.Piece] = [model.graph.SerializeToString(deterministic=True)]
    for name, array in initializers.items():
        graph += wire.field(_INITIALIZER, _described(name, array).SerializeToString(), *wire.field(_RAW_DATA, array))
    model.ClearField("graph")
    with open(path, "wb") as file:
        wire.write(file, [model.SerializeToString(deterministic=True), *wire.field(_GRAPH, *graph)])


def write_external_data(prefix: str, model: onnx.ModelProto, initializers: dict[str, Array]) -> str:
    """Moves the large initializers to `<prefix>.<checksum>.data`, and returns that file's own name.

    With the checksum in the name, a model can never be loaded with another one's weights.
    """
    places, checksum = {}, 0
    with open(scratch := f"{prefix}.data", "wb") as file:
        for name, array in initializers.items():
            if array.nbytes >= _LEAST_EXTERNAL:
                file.write(bytes(-file.tell() % _ALIGNMENT))
                places[name] = file.tell()
                file.write(content := np.ascontiguousarray(array).data)
                checksum = zlib.crc32(content, checksum)
    os.rename(scratch, path := f"{prefix}.{checksum:08x}.data")
    for name, offset in places.items():
        tensor = _described(name, array := initializers.pop(name))
        tensor.data_location = onnx.TensorProto.EXTERNAL
        for key, value in {"location": os.path.basename(path), "offset": offset, "length": array.nbytes}.items():
            tensor.external_data.add(key=key, value=str(value))
        model.graph.initializer.append(tensor)
    return os.path.basename(path)


def _described(name: str, array: Array) -> onnx.TensorProto:
    return onnx.TensorProto(name=name, dims=array.shape, data_type=helper.np_dtype_to_tensor_dtype(array.dtype))
