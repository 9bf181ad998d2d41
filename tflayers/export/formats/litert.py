"""LiteRT files of built-in ops, which TensorFlow's converter makes of a SavedModel."""

from __future__ import annotations

import contextlib
import io
import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from tflayers.errors import Error
from tflayers.export.formats.base import Format, LoadedExport, read_bytes, read_description
from tflayers.export.formats.graph_weights import with_constants
from tflayers.export.formats.litert_functions import ERROR_FUNCTIONS, FOR_FLOAT32
from tflayers.export.formats.litert_int8 import for_quantizer
from tflayers.export.formats.litert_substitutes import with_substitutes
from tflayers.export.formats.tensorflow import SavedModel
from tflayers.export.traced_graph import DESCRIPTION_NODE, TracedGraph, all_nodes
from tflayers.files import scratch_folder
from tflayers.layers.core.target import LITERT
from tflayers.lazy import stderr_muted, tf
from tflayers.runtime.batch import Array

_ALIGNMENT = 16


class LiteRt(Format):
    name, target, suffix = "litert", LITERT, ".tflite"
    runs_with = ("ai_edge_litert",)
    reserved, is_one_file = SavedModel.reserved, True

    def write(self, graph: TracedGraph, path: str) -> None:
        graph = replace(graph, graph_def=with_constants(graph.graph_def, graph.weights), weights={})
        graph = replace(graph, graph_def=for_quantizer(graph)) if graph.quantization else graph
        try:
            content = _converted(graph, FOR_FLOAT32)
        except Error:
            if not any(node.op in ERROR_FUNCTIONS for _, node in all_nodes(graph.graph_def)):
                raise
            content = _converted(graph, FOR_FLOAT32 | ERROR_FUNCTIONS)
        Path(path).write_bytes(_described(content, graph))

    def load(self, path: str) -> LoadedExport:
        return _InInterpreter(path)

    def starts(self, head: bytes) -> bool:
        return head[4:] == b"TFL3"


def _converted(graph: TracedGraph, functions: Mapping[str, Callable[[tf.Tensor], tf.Tensor]]) -> bytes:
    with scratch_folder() as folder, stderr_muted(), contextlib.redirect_stdout(io.StringIO()):
        saved = os.path.join(folder, "model")
        SavedModel().write(replace(graph, graph_def=with_substitutes(graph.graph_def, functions)), saved)
        try:
            converter = tf.lite.TFLiteConverter.from_saved_model(saved, ["serving_default"])
            converter.optimizations = [tf.lite.Optimize.DEFAULT] if graph.quantization else []
            return bytes(converter.convert())
        except Exception as error:  # the converter's own class is private
            raise _refusal(graph, str(error)) from error


def _described(content: bytes, graph: TracedGraph) -> bytes:
    import flatbuffers
    from ai_edge_litert import schema_py_generated as schema

    class Aligning(flatbuffers.Builder):  # type: ignore[misc]
        def CreateNumpyVector(self, array: Array) -> Any:
            self.Prep(_ALIGNMENT, array.nbytes)  # so that LiteRT can use the weights where they lie
            return super().CreateNumpyVector(array)

    model, text, entry = schema.ModelT.InitFromPackedBuf(content), schema.BufferT(), schema.MetadataT()
    text.data = np.frombuffer(json.dumps(graph.description).encode(), np.uint8)
    entry.name, entry.buffer = DESCRIPTION_NODE, len(model.buffers)
    model.buffers.append(text)
    model.metadata = [*(model.metadata or ()), entry]
    builder = Aligning(len(content))
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def _description(content: bytes, path: str) -> Mapping[str, Any]:
    from ai_edge_litert import schema_py_generated as schema

    model = schema.Model.GetRootAs(content)
    entries = map(model.Metadata, range(model.MetadataLength()))
    (entry,) = (entry for entry in entries if entry.Name() == DESCRIPTION_NODE.encode())
    return read_description(model.Buffers(entry.Buffer()).DataAsNumpy().tobytes(), path)


def _refusal(graph: TracedGraph, log: str) -> Error:
    found = re.search(r"error: (?:loc\((.*?)\): )?(.*)", log)
    place, cause = found.groups("") if found else ("", log)
    if op := re.match(r"'tf\.(\w+)' op is neither a custom op nor a flex op", cause):
        cause = f"it needs TensorFlow's op {op[1]}, and LiteRT has none for these arguments"
    # The place lists the op, then what it was inlined into. A name inside a function ends in @ and the function's.
    names = {node.name: name for name, node in all_nodes(graph.graph_def)}
    listed = [names[own] for own in re.findall(r'"([^"@]*)[^"]*"', place) if own in names]
    return graph.refusal("/".join(reversed(listed)), " ".join(cause.split())[:300].rstrip("."))


class _InInterpreter(LoadedExport):
    def __init__(self, path: str) -> None:
        from ai_edge_litert.interpreter import Interpreter

        content = read_bytes(path)
        self.description = _description(content, path)
        self._interpreter = Interpreter(model_content=content)
        runner = self._interpreter.get_signature_runner()
        self._inputs, self._outputs = (
            {name: details["index"] for name, details in side.items()}
            for side in (runner.get_input_details(), runner.get_output_details())
        )

    def run(
        self, feeds: Mapping[str, Array], outputs: Sequence[str], seed: tuple[int, int] | None = None
    ) -> list[Array]:
        """Without the signature's runner, which cannot pass an empty array."""
        interpreter = self._interpreter
        for name, least in self.description.get("least_lengths", {}).items():
            if (length := feeds[name].min()) < least:  # some of its kernels would crash the process
                raise Error(f"{name!r} is {length}, but LiteRT needs at least {least}, so that each layer has a frame")
        try:
            for name, array in feeds.items():
                interpreter.resize_tensor_input(self._inputs[name], array.shape)
            with stderr_muted():  # it announces its delegate
                interpreter.allocate_tensors()
            for name, array in feeds.items():
                if array.size:
                    interpreter.set_tensor(self._inputs[name], array)
            interpreter.invoke()
            details = {one["index"]: one for one in interpreter.get_output_details()}
            return [
                interpreter.get_tensor(one["index"]) if all(one["shape"]) else np.zeros(one["shape"], one["dtype"])
                for one in (details[self._outputs[name]] for name in outputs)
            ]
        except (RuntimeError, ValueError) as error:
            if "gather index out of bounds" in str(error) and (checks := self.description["checks"]):
                raise Error(" Or: ".join(checks)) from error  # it does not say which
            raise Error(f"LiteRT failed: {' '.join(str(error).split())[:600]}") from error
