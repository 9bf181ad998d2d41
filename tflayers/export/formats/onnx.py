"""ONNX files, run by ONNX Runtime."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from tflayers.errors import Error
from tflayers.export.formats.base import Format, LoadedExport, read_bytes, read_description
from tflayers.export.traced_graph import CHECK_NODE, DESCRIPTION_NODE, TracedGraph
from tflayers.layers.core.target import ONNX
from tflayers.runtime.batch import Array

_ONLY_FATAL = 4  # other errors are raised as well, so logging would say them twice


class Onnx(Format):
    name, target, suffix = "onnx", ONNX, ".onnx"
    runs_with, written_with = ("onnxruntime",), ("onnx",)

    def write(self, graph: TracedGraph, path: str) -> None:
        from tflayers.export.to_onnx.translation import translate  # it needs the extra

        Path(path).write_bytes(translate(graph).SerializeToString(deterministic=True))

    def load(self, path: str) -> LoadedExport:
        return _InOnnxRuntime(path)

    def starts(self, head: bytes) -> bool:
        return head.startswith(b"\x08")  # the first field is a number, where a GraphDef has a node


class _InOnnxRuntime(LoadedExport):
    def __init__(self, path: str) -> None:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.log_severity_level = _ONLY_FATAL
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # it shares the cores with TensorFlow
        self._session = onnxruntime.InferenceSession(read_bytes(path), options, ["CPUExecutionProvider"])
        self.description = read_description(self._session.get_modelmeta().custom_metadata_map[DESCRIPTION_NODE], path)

    def run(
        self, feeds: Mapping[str, Array], outputs: Sequence[str], seed: tuple[int, int] | None = None
    ) -> list[Array]:
        try:
            return list(self._session.run(list(outputs), dict(feeds)))
        except Exception as error:  # its errors share no other base
            if failed := re.search(rf"{CHECK_NODE}.*idx=(\d+)", str(error)):
                raise Error(self.description["checks"][int(failed[1]) - 1]) from error
            raise Error(f"ONNX Runtime failed: {' '.join(str(error).split())[:600]}") from error
