"""ONNX files, run by ONNX Runtime."""

from __future__ import annotations

import contextlib
import json
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from tflayers.errors import Error
from tflayers.export.formats import wire
from tflayers.export.formats.base import Format, LoadedExport, fits_one_file, read_bytes, read_description
from tflayers.export.traced_graph import CHECK_NODE, DESCRIPTION_NODE, TracedGraph
from tflayers.files import commit
from tflayers.layers.core.target import ONNX
from tflayers.runtime.batch import Array
from tflayers.training.protected_files import replacing_output

_ONLY_FATAL = 4  # other errors are raised as well, so logging would say them twice
_DATA_FILE = "tflayers/external_data"  # in the metadata: that file's name and size
_METADATA = 14  # the number of that field


class Onnx(Format):
    name, target, suffix = "onnx", ONNX, ".onnx"
    runs_with, written_with = ("onnxruntime",), ("onnx",)

    def write(self, graph: TracedGraph, path: str) -> None:
        from tflayers.export.to_onnx.translation import translate  # these need the extra
        from tflayers.export.to_onnx.writing import write_external_data, write_model

        model, initializers = translate(graph)
        if not fits_one_file(wire.size_of(initializers.values())):
            name = write_external_data(_beside(path, _data_prefix(path)), model, initializers)
            entry = {"name": name, "bytes": os.path.getsize(_beside(path, name))}
            model.metadata_props.add(key=_DATA_FILE, value=json.dumps(entry))
        write_model(path, model, initializers)

    def draft(self, scratch: str, path: str) -> str:
        """In a folder, because the model names its external data."""
        os.mkdir(scratch)
        return os.path.join(scratch, os.path.basename(path))

    def commit(self, scratch: str, path: str) -> None:
        """New external data has a new name. So the old pair stays whole until the model's own file is replaced."""
        old, new = None, _data_file(scratch)
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError), replacing_output():
            old = _data_file(path)
        if new:
            commit(_beside(scratch, new[0]), _beside(path, new[0]))
        commit(scratch, path)
        if old and old != new and old[0].rsplit(".", 2)[0] == _data_prefix(path):  # a copy has its original's
            with contextlib.suppress(FileNotFoundError):
                os.remove(_beside(path, old[0]))

    def describe(self, path: str) -> Mapping[str, Any]:
        return read_description(_metadata(path)[DESCRIPTION_NODE], path)

    def load(self, path: str) -> LoadedExport:
        return _InOnnxRuntime(path)

    def starts(self, head: bytes) -> bool:
        return head.startswith(b"\x08")  # the first field is a number, where a GraphDef has a node


def _metadata(path: str) -> dict[str, bytes]:
    with wire.mapped(path) as data:
        entries = (wire.fields(data, one) for one in wire.fields(data) if one.number == _METADATA)
        return {data[key.content].decode(): data[value.content] for key, value in entries}


def _data_file(path: str) -> tuple[str, int] | None:
    if (entry := json.loads(_metadata(path).get(_DATA_FILE, b"null"))) is None:
        return None
    if not re.fullmatch(r"[\w.-]+\.[0-9a-f]{8}\.data", entry["name"]):
        raise ValueError("that is no name of external data")
    return entry["name"], entry["bytes"]


def _data_prefix(path: str) -> str:
    return re.sub(r"[^\w.-]", "_", os.path.basename(path))


def _beside(path: str, name: str) -> str:
    return os.path.join(os.path.dirname(path), name)


class _InOnnxRuntime(LoadedExport):
    def __init__(self, path: str) -> None:
        import onnxruntime

        if external := _data_file(path):
            file, size = _beside(path, external[0]), external[1]
            if not os.path.isfile(file) or os.path.getsize(file) != size:
                raise Error(f"{path} needs its weights, {size:,} bytes in {file}. Copy both files together.")
        options = onnxruntime.SessionOptions()
        options.log_severity_level = _ONLY_FATAL
        # Its threads spin between the many small ops of a decoder's step. After a run, TensorFlow may need the cores.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        options.add_session_config_entry("session.load_model_format", "ONNX")  # whatever the name ends in
        source = path if path.isprintable() else read_bytes(path)  # it takes only UTF-8, and keeps bytes in memory
        self._session = onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])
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
