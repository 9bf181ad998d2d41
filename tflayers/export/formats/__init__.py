"""The kinds of file that a `TracedGraph` can become."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Literal, TypeAlias

from tflayers.errors import Error
from tflayers.export.formats.base import Format, LoadedExport, reading
from tflayers.export.formats.litert import LiteRt
from tflayers.export.formats.onnx import Onnx
from tflayers.export.formats.tensorflow import Frozen, SavedModel
from tflayers.export.traced_graph import TracedGraph
from tflayers.files import scratch_prefix

__all__ = ["FORMATS", "Format", "FormatName", "LoadedExport", "described", "load", "written"]

FormatName: TypeAlias = Literal["frozen", "saved-model", "litert", "onnx"]
FORMATS: dict[str, Format] = {one.name: one for one in (Frozen(), SavedModel(), LiteRt(), Onnx())}


@contextmanager
def written(graph: TracedGraph, form: Format, path: str) -> Iterator[LoadedExport]:
    """The export, loaded again from a hidden file. It gets its name only if the block ends without an error."""
    form.check_place(path)
    with scratch_prefix(form.replaced(path)) as prefix:
        form.write(graph, scratch := form.draft(prefix, path))
        try:
            loaded = form.load(scratch)
        except Error:
            raise
        except Exception as error:  # each runtime has errors of its own, as for an op that it lacks for a dtype
            cause = " ".join(str(error).split())
            raise graph.refusal(cause, f"its runtime cannot load it ({cause[:300]})") from error
        yield loaded
        form.commit(scratch, path)


def load(path: str) -> LoadedExport:
    """An export of any format, which its content tells."""
    form = format_of(path)
    form.check_installed(to_write=False)
    with reading(path):
        return form.load(path)


def described(path: str) -> tuple[Format, Mapping[str, Any]]:
    form = format_of(path)
    form.check_installed(to_write=False)
    with reading(path):
        return form, form.describe(path)


def format_of(path: str) -> Format:
    if os.path.isdir(path):
        return FORMATS["saved-model"]
    try:
        with open(path, "rb") as file:
            head = file.read(8)
    except OSError as error:
        raise Error(f"{path} cannot be read: {error.strerror}") from None
    return next((one for one in FORMATS.values() if one.starts(head)), FORMATS["frozen"])
