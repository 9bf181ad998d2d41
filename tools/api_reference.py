"""The text of docs/api.md, from the signatures and docstrings of the public names."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import tflayers
from tflayers import datasets, decoding, frontend, layers, metrics
from tflayers.api.train import Run
from tflayers.compiler.plan import Plan
from tflayers.export.frozen_model import FrozenModel
from tflayers.export.streaming_model import StreamingModel
from tflayers.inference.transcription.live import WordStream
from tflayers.inference.transcription.transcript import Transcript, Word
from tflayers.options import Options
from tflayers.runtime.streaming.stream import Stream

# The public members of each class. The others may change.
MEMBERS: dict[type, str] = {
    tflayers.Network: "run evaluate search transcribe stream stream_words gradients get_params set_params save export",
    tflayers.Trainer: "step",
    tflayers.Dim: "is_batch_dim is_dynamic is_static ceildiv_right get_size_tensor",
    tflayers.Data: "dim shape sparse replacing with_dims with_type",
    tflayers.Layer: "infer build reads_along reach",
    tflayers.Loss: "check build",
    Run: "load",
    Plan: "",
    FrozenModel: "run transcribe text description",
    Transcript: "",
    Word: "",
    StreamingModel: "stream stream_words transcribe text description",
    WordStream: "push finish",
    Stream: "push finish state_bytes",
    layers.InferContext: "param out_feature new_dim input",
    layers.BuildContext: "param lengths set_lengths input seed guarded",
    datasets.SimpleHDFWriter: "insert_batch close abort",
    datasets.Vocabulary: "create_vocab get_seq get_seq_labels text",
    datasets.ForwardCallback: "init process_seq finish",
    decoding.Scorer: "initial_state step reorder join",
    decoding.Decoder: "decode",
    decoding.TextScorers: "weighted",
}
RESULTS = (Run, Plan, FrozenModel, StreamingModel, Stream, WordStream, Transcript, Word)
_CONSTANTS = {
    "batch_dim": "The `Dim` that counts the sequences of a batch.",
    "single_step_dim": "Given in place of a time dim, it makes a recurrent module take one step.",
}
_MADE_BY_TFLAYERS = (*RESULTS, tflayers.Network, layers.InferContext, layers.BuildContext, layers.ReachContext)


class _Name(str):
    def __repr__(self) -> str:
        return self


def _signature(value: Any) -> str:
    """Without types, which name classes that are not public."""
    if isinstance(value, type) and issubclass(value, Options):
        if not issubclass(value, decoding.Decoder):
            return ""  # its options are in the layer reference
        options = [name if field.required else f"{name}={field.default!r}" for name, field in value.fields.items()]
        return f"(*, {', '.join(options)})"
    try:
        parameters = [one for one in inspect.signature(value).parameters.values() if one.name != "self"]
    except (TypeError, ValueError):
        return ""
    return str(
        inspect.Signature([one.replace(annotation=one.empty, default=_shown(one.default)) for one in parameters])
    )


def _shown(default: Any) -> Any:
    if default is inspect.Parameter.empty or not repr(default).startswith("<"):
        return default
    return _Name(getattr(default, "__name__", "..."))


def _doc(value: Any) -> str:
    return inspect.cleandoc(value.__doc__ or "") if isinstance(value, type) else inspect.getdoc(value) or ""


def _entry(name: str, value: Any) -> Iterator[str]:
    yield f"### {name}"
    if value not in _MADE_BY_TFLAYERS and (signature := _signature(value)):
        yield f"`{name}{signature}`"
    yield _CONSTANTS.get(name) or _doc(value)
    members = MEMBERS.get(value, "").split() if isinstance(value, type) else ()
    yield "\n".join(_member(member, getattr(value, member)) for member in members)


def _member(name: str, value: Any) -> str:
    return f"- `{name}{_signature(value) if callable(value) else ''}`: {' '.join(_doc(value).split())}"


def _frontend_rows(module: ModuleType, prefix: str) -> Iterator[str]:
    for name in module.__all__:
        if isinstance(value := getattr(module, name), ModuleType):
            yield from _frontend_rows(value, f"{prefix}{name}.")
        else:
            summary = " ".join(_doc(value).split()).replace("|", "\\|") if callable(value) else ""
            yield f"| `{prefix}{name}{_signature(value)}` | {summary} |"


def api_page(notice: str) -> str:
    parts = [
        f"{notice}\n\n# Python API",
        "These names keep working in later releases. The [tutorial](tutorial.md) shows the main ones at work.",
    ]
    for module in (tflayers, datasets, decoding, metrics, layers):
        parts += [f"## {module.__name__}", _doc(module)]
        for name in module.__all__:
            if module is tflayers or name not in tflayers.__all__:
                parts += _entry(name, getattr(module, name))
        if module is tflayers:
            parts += [
                "## What those functions return",
                *(part for cls in RESULTS for part in _entry(cls.__name__, cls)),
            ]
    table = "\n".join(["| Name | Meaning |", "|---|---|", *_frontend_rows(frontend, "")])
    parts += ["## tflayers.frontend", "[Models as modules](frontend.md) explains how these fit together.", table]
    return "\n\n".join(filter(None, parts)) + "\n"
